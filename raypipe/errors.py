"""Exceptions that the CLI reports as a message, without a traceback."""


class InputError(Exception):
    """Invalid data or settings. The message names the cause and the fix. The exit status is 2."""


class ImageDecodeError(InputError):
    """A file is not a usable image, for a reason other than a storage failure."""


class AccessDeniedError(InputError):
    """Access to one file or directory is denied. Others may still be accessible."""


class EndpointUnreachableError(InputError):
    """The S3 endpoint does not respond: its URL is wrong, or the server is down."""


class UnusableDeviceError(InputError):
    """torch cannot run on a GPU that the machine has, or that Ray assigned."""


class Failure(Exception):
    """An execution error that the input did not cause, and that its message fully explains. The exit status is 1."""


class SchedulingTimeoutError(Failure):
    """The cluster lost the nodes of a running command, and did not replace them in time."""


class StorageError(Failure):
    """An S3 or disk operation failed, which does not imply that the file is invalid."""


class TrainingDivergedError(Failure):
    """The loss was non-finite for too many consecutive steps."""
