"""Forward events from Ray Train's workers and controller to the driver.

`ray.train.report` is no substitute: it is a barrier for all ranks, and its results end at the controller.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any

import ray

from raypipe.distributed.process_priority import lower_helper_priority


class EventQueue:
    """An actor on the driver's node. This module imports no torch, so it starts quickly."""

    def __init__(self, start_time: float) -> None:
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self._start_time: float | None = start_time
        self._wait_seconds = 0.0

    async def put(self, *events: Any) -> None:
        for event in events:
            self._events.put_nowait(event)

    async def get(self) -> Any:
        return await self._events.get()

    async def add_wait_seconds(self, seconds: float) -> None:
        """Record time in which the cluster could not schedule the workers, which no budget counts."""
        self._wait_seconds += seconds

    async def get_wait_seconds(self) -> float:
        return self._wait_seconds

    async def pop_startup_seconds(self) -> float:
        """The seconds since `start_time` for the first worker group, and 0 for a restarted one.

        They are measured here because the clocks of the workers' nodes may differ from the driver's.
        """
        seconds = 0 if self._start_time is None else time.time() - self._start_time - self._wait_seconds
        self._start_time = None
        return seconds


def create_driver_node_actor(actor_class: type, *arguments: Any) -> Any:
    """An actor that reserves no CPU, on the one node that outlives every worker."""
    label_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    options = {"num_cpus": 0, "label_selector": label_selector, "scheduling_strategy": "DEFAULT"}
    return ray.remote(actor_class).options(**options).remote(*arguments)


@contextmanager
def forward_events(callback: Callable[[Any], None], start_time: float) -> Iterator[Any]:
    """Yield an `EventQueue` handle, and call `callback` on a thread with each event that is put in it."""
    queue = create_driver_node_actor(EventQueue, start_time)

    def forward() -> None:
        event = ray.get(queue.get.remote())
        lower_helper_priority()  # all have started by the first event
        while event:
            callback(event)
            event = ray.get(queue.get.remote())

    thread = Thread(target=forward, daemon=True)
    thread.start()
    try:
        yield queue
    finally:
        queue.put.remote(None)
        thread.join(10)
