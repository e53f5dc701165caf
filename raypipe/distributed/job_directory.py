"""A working directory for a job's driver that Ray does not replace while the job runs."""

from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from raypipe.storage.filesystem import JOB_DIRECTORY_MARKER


@contextmanager
def use_stable_working_directory() -> Iterator[None]:
    """In a job's uploaded directory, change to a sibling that links to each of its entries.

    Every node deletes and unpacks the upload again for its first worker. If nodes share a machine, that removes the
    driver's working directory, and `os.getcwd()` then fails, for example inside an import of torch.
    """
    upload_directory = Path.cwd()
    if JOB_DIRECTORY_MARKER not in upload_directory.as_posix():
        yield
        return
    with TemporaryDirectory(dir=upload_directory.parent) as directory, chdir(directory):
        for path in upload_directory.iterdir():
            Path(path.name).symlink_to(path)
        yield
