"""The interface between a command and whatever processes its batches of images."""

from collections.abc import Callable

# Creates a worker, in the process that will use it. The worker is called with a batch and, outside Ray, with a callback
# that takes a count of finished images. It returns an error message for each image that it skipped.
WorkerFactory = Callable[[], Callable[..., list[str]]]
