"""Compute results ahead of their consumer on background threads, preserving their order and bounding memory."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from queue import Empty, Queue
from threading import Event, Thread

CLOSE_POLL_INTERVAL_SECONDS = 0.01


def map_with_prefetch[Item](tasks: Iterator[Callable[[], Item]], thread_count: int = 1) -> Iterator[Item]:
    """Yield the result of each task in order, with at most `thread_count` tasks pending. One thread means inline."""
    if thread_count == 1:
        for task in tasks:
            yield task()
        return
    with ThreadPoolExecutor(thread_count) as executor:
        pending_futures = deque(executor.submit(task) for task in islice(tasks, thread_count))
        while pending_futures:
            result = pending_futures.popleft().result()
            if (next_task := next(tasks, None)) is not None:
                pending_futures.append(executor.submit(next_task))
            yield result


class PrefetchIterator[Item]:
    """Buffers up to `buffer_size` items on a thread that starts at once, so that loading overlaps with computation."""

    def __init__(self, items: Iterator[Item], buffer_size: int) -> None:
        # Each item is wrapped in a tuple, which distinguishes it from an exception that the iterator raised.
        self._queue: Queue[tuple[Item] | BaseException] = Queue(buffer_size)
        self._stop_event = Event()
        self._thread = Thread(target=self._fill_queue, args=(items,), daemon=True)
        self._thread.start()

    def __iter__(self) -> "PrefetchIterator[Item]":
        return self

    def __next__(self) -> Item:
        entry = self._queue.get()
        if isinstance(entry, BaseException):
            self._queue.put(entry)  # later calls raise it again instead of blocking
            raise entry
        return entry[0]

    def close(self) -> None:
        """Stop the thread and join it, because a thread that is inside native code can abort the process at exit."""
        self._stop_event.set()
        while self._thread.is_alive():
            try:
                self._queue.get_nowait()
            except Empty:
                self._thread.join(CLOSE_POLL_INTERVAL_SECONDS)

    def _fill_queue(self, items: Iterator[Item]) -> None:
        try:
            while not self._stop_event.is_set():
                self._queue.put((next(items),))
        except BaseException as error:  # including StopIteration, which `__next__` raises in the consumer
            self._queue.put(error)
