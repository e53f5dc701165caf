"""An advisory lease in a file, renewed by a heartbeat, that lets one process at a time retrain into a registry.

It only avoids duplicate work: the registry stays consistent without it.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from uuid import uuid4

from raypipe.errors import Failure, InputError
from raypipe.storage import filesystem

HEARTBEAT_INTERVAL_SECONDS = 2
# The lease expires after this long without a heartbeat. The waiting process measures it, so clocks need not agree.
LEASE_TIMEOUT_SECONDS = 15
RELEASED_CONTENT = b"{}"


@contextmanager
def acquire_lease(uri: str) -> Iterator[Callable[[], bool]]:
    """Try to acquire the lease at `uri`, and yield a function that returns whether this process holds it.

    If another process holds the lease, this blocks until its next heartbeat, its release or its timeout. The context is
    entered whether or not the lease was acquired.
    """
    holder_id = uuid4().hex.encode()
    stop_event = Event()

    def is_held() -> bool:
        content, _ = filesystem.read_with_etag(uri)
        return holder_id in (content or b"")

    def write_if_held(new_content: bytes) -> None:
        with suppress(Failure, InputError, OSError):
            content, etag = filesystem.read_with_etag(uri)
            if holder_id in (content or b""):
                filesystem.compare_and_swap(uri, etag, new_content)

    def encode_heartbeat() -> bytes:
        return b'{"holder": "%b", "time": %f}' % (holder_id, time.time())

    def send_heartbeats() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            write_if_held(encode_heartbeat())

    initial_content, etag = filesystem.read_with_etag(uri)
    content = initial_content
    deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
    while content == initial_content and content not in (None, RELEASED_CONTENT) and time.monotonic() < deadline:
        time.sleep(HEARTBEAT_INTERVAL_SECONDS / 4)
        content, etag = filesystem.read_with_etag(uri)
    if content in (initial_content, None, RELEASED_CONTENT):
        filesystem.compare_and_swap(uri, etag, encode_heartbeat())

    heartbeat_thread = Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield is_held
    finally:
        stop_event.set()
        heartbeat_thread.join()
        write_if_held(RELEASED_CONTENT)
