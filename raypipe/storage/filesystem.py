"""One interface to local files, named by absolute path, and S3 objects, named by `s3://` URI."""

import errno
import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, BinaryIO, cast

from filelock import FileLock

from raypipe.errors import AccessDeniedError, InputError, StorageError
from raypipe.storage import s3
from raypipe.storage.s3_reader import ObjectReader

logger = logging.getLogger(__name__)

PathOrUri = str | os.PathLike[str]

MAX_READER_THREADS = min(32, 4 * (os.cpu_count() or 1))
MAX_CONCURRENT_READ_BYTES = 2**27
DISK_FULL_HINT = "Free disk space, and repeat the command to resume."

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_ACCESS_DENIED_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
JOB_DIRECTORY_MARKER = "/runtime_resources/working_dir_files/"  # in the path of a Ray job's working directory


@dataclass(frozen=True)
class FileInfo:
    uri: str
    path: str  # relative to the listed directory, with forward slashes
    size: int  # in bytes
    etag: str  # for a local file, its modification time


def get_reader_count(files: Iterable[Any]) -> int:
    """Return the number of threads for decoding `files`, which have a `size` in bytes. Large files get fewer."""
    max_file_bytes = max((file.size for file in files), default=0)
    return max(1, min(MAX_READER_THREADS, MAX_CONCURRENT_READ_BYTES // (1 + max_file_bytes)))


def is_s3(uri: str) -> bool:
    return uri.startswith("s3://")


def resolve_uri(path_or_uri: PathOrUri) -> str:
    """Return the canonical absolute path or S3 URI, which does not depend on the process's working directory."""
    location = os.fspath(path_or_uri)
    if is_s3(location):
        return location.rstrip("/")
    if "://" in location:
        raise InputError(f"{location} is neither a local path nor an s3:// URI. Copy the files to one of those.")
    return Path(location).expanduser().resolve().as_posix()


def resolve_output_uri(path_or_uri: PathOrUri) -> str:
    """Like `resolve_uri`, but raise `InputError` for a path in a Ray job's temporary working directory."""
    uri = resolve_uri(path_or_uri)
    if JOB_DIRECTORY_MARKER in uri:
        raise InputError(
            f"--out {path_or_uri} is inside the job's copy of its working directory, which Ray deletes when the job "
            "ends. Use an s3:// URI, or an absolute path that all nodes share."
        )
    return uri


def contains_uri(directory: str, uri: str) -> bool:
    """Return whether `uri` is `directory` or is inside it."""
    return f"{uri}/".startswith(f"{directory}/")


def list_files(directory: str) -> list[FileInfo]:
    """List the non-hidden files in `directory` recursively, sorted by path. A missing directory is empty."""
    files = _list_s3_entries(directory) if is_s3(directory) else _list_local_files(directory)
    visible_files = [file for file in files if not any(_is_hidden(name) for name in file.path.split("/"))]
    return sorted(visible_files, key=lambda file: file.path)


def list_directory(directory: str) -> tuple[list[FileInfo], list[str]]:
    """Return the non-hidden files directly in `directory`, and the names of its subdirectories, both sorted."""
    entries = _list_s3_entries(directory, recursive=False) if is_s3(directory) else _list_local_entries(directory)
    visible_entries = [entry for entry in entries if not _is_hidden(entry.path.removesuffix("/"))]
    visible_entries.sort(key=lambda entry: entry.path)
    files = [entry for entry in visible_entries if not entry.path.endswith("/")]
    subdirectory_names = [entry.path.removesuffix("/") for entry in visible_entries if entry.path.endswith("/")]
    return files, subdirectory_names


def get_file_info(uri: str) -> FileInfo:
    directory, _, filename = uri.rpartition("/")
    if not is_s3(uri):
        return _get_local_file_info(directory, filename)
    size, etag = s3.get_size_and_etag(uri)
    return FileInfo(uri, filename, size, etag)


def open_file(uri: str) -> BinaryIO:
    """Open a seekable binary file for reading. An S3 object is downloaded in ranges, on demand."""
    if is_s3(uri):
        return cast(BinaryIO, ObjectReader(uri))
    with _translate_os_errors(uri):
        return open(uri, "rb")


def is_file(uri: str) -> bool:
    """Return whether `uri` exists and is not a directory."""
    return s3.is_object(uri) if is_s3(uri) else os.path.isfile(uri)


def read_bytes(uri: str) -> bytes:
    if is_s3(uri):
        content, _ = s3.get_object(uri)
        return content
    with _translate_os_errors(uri):
        return Path(uri).read_bytes()


def write_bytes(uri: str, content: bytes, durable: bool = False) -> None:
    """Write `content` with `atomic_write`."""
    with atomic_write(uri, durable) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def atomic_write(uri: str, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary local path, whose file then replaces `uri` atomically, so readers never see a partial file.

    Args:
        uri: The destination. Missing parent directories are created.
        durable: Whether to fsync a local file before the rename, so that a power failure cannot leave it empty. That
            is too slow to do for every mask.
    """
    if is_s3(uri):
        with _translate_os_errors(gettempdir()), TemporaryDirectory() as temporary_directory:
            temporary_path = Path(temporary_directory, "upload")
            yield temporary_path
            s3.upload_file(temporary_path, uri)
        return
    temporary_path = Path(uri).with_name(f".{uuid.uuid4().hex}.part")
    with _translate_os_errors(uri):
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            if durable:
                with temporary_path.open("r+b") as file:
                    os.fsync(file)
            temporary_path.replace(uri)
        finally:
            temporary_path.unlink(missing_ok=True)


def read_with_etag(uri: str) -> tuple[bytes, str] | tuple[None, None]:
    """Return a small file's content and its ETag for `compare_and_swap`, or (None, None) if the file is missing."""
    try:
        if is_s3(uri):
            return s3.get_object(uri)
        content = read_bytes(uri)
    except FileNotFoundError:
        return None, None
    return content, hashlib.sha256(content).hexdigest()


def compare_and_swap(uri: str, expected_etag: str | None, content: bytes) -> bool:
    """Write `content` only if the file's ETag is `expected_etag` (None for a missing file). Return whether it was."""
    if is_s3(uri):
        return s3.put_object_conditionally(uri, expected_etag, content)
    lock_path = Path(uri).with_name(f".{Path(uri).name}.lock")
    with _translate_os_errors(uri), FileLock(lock_path):
        _, current_etag = read_with_etag(uri)
        if current_etag != expected_etag:
            return False
        write_bytes(uri, content, durable=True)
    return True


def remove_files(uris: list[str]) -> None:
    """Delete files that are all local or all in one bucket. Missing files are ignored."""
    if uris and is_s3(uris[0]):
        s3.delete_objects(uris)
        return
    for uri in uris:
        with _translate_os_errors(uri):
            Path(uri).unlink(missing_ok=True)


def remove_obsolete_files(uris: list[str]) -> None:
    """Delete files that are no longer needed. A failure is logged and does not raise."""
    with _log_cleanup_failure(uris[0] if len(uris) == 1 else f"{len(uris):,} obsolete files"):
        remove_files(uris)


def remove_directory(directory: str) -> None:
    """Delete a directory that is no longer needed. A failure does not raise."""
    if not is_s3(directory):
        shutil.rmtree(directory, ignore_errors=True)
        return
    with _log_cleanup_failure(directory):
        remove_files([file.uri for file in _list_s3_entries(directory)])


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("", "__MACOSX")


def _list_local_files(directory: str) -> Iterator[FileInfo]:
    for parent, subdirectory_names, filenames in os.walk(directory, followlinks=True):
        resolved_parent = os.path.realpath(parent)
        # A symbolic link to an ancestor directory would make the traversal cyclic.
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if not _is_hidden(name) and not contains_uri(os.path.realpath(f"{parent}/{name}"), resolved_parent)
        ]
        prefix = Path(parent).relative_to(directory).as_posix()
        for filename in filenames:
            yield _get_local_file_info(directory, filename if prefix == "." else f"{prefix}/{filename}")


def _list_local_entries(directory: str) -> Iterator[FileInfo]:
    """Yield the direct children of `directory`. A subdirectory's path ends in a slash."""
    with _translate_os_errors(directory):
        paths = list(Path(directory).iterdir()) if os.path.isdir(directory) else []
    for path in paths:
        yield _get_local_file_info(directory, f"{path.name}/" if path.is_dir() else path.name)


def _get_local_file_info(directory: str, relative_path: str) -> FileInfo:
    uri = f"{directory}/{relative_path}"
    try:
        stat_result = os.stat(uri)
    except OSError:
        stat_result = os.lstat(uri)  # a dangling symbolic link, which is reported when it is read
    return FileInfo(uri, relative_path, stat_result.st_size, str(stat_result.st_mtime_ns))


def _list_s3_entries(directory: str, recursive: bool = True) -> Iterator[FileInfo]:
    """Yield the objects in `directory` and, unless `recursive`, its subdirectories, whose paths end in a slash."""
    for relative_path, size, etag in s3.list_objects(directory, recursive):
        yield FileInfo(f"{directory}/{relative_path}", relative_path, size, etag)


@contextmanager
def _log_cleanup_failure(description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("Could not delete %s; continuing. %s", description, error)


@contextmanager
def _translate_os_errors(uri: str) -> Iterator[None]:
    """Convert the `OSError` of a full disk or of an inaccessible path into an error that names `uri`."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:
            raise StorageError(f"Cannot write {uri}: {error.strerror}. {DISK_FULL_HINT}") from None
        if error.errno in _ACCESS_DENIED_ERRNOS:
            raise AccessDeniedError(f"Cannot use {uri}: {error.strerror}. Specify an accessible directory.") from None
        raise
