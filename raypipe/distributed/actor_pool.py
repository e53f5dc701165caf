"""Process batches on Ray Data, with an actor for each device. The actors read and write the images themselves."""

import logging
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any

import pyarrow as pa
import ray
import torch

from raypipe.distributed.autoscaler import Resources, list_live_nodes
from raypipe.distributed.cluster import connect_to_cluster
from raypipe.distributed.data_loader import configure_ray_data
from raypipe.distributed.event_queue import create_driver_node_actor
from raypipe.distributed.resources import (
    AUTOSCALING_TIMEOUT_SECONDS,
    MAX_CORES_PER_WORKER,
    get_resource_request,
    resolve_worker_resources,
    wait_for_resources,
)
from raypipe.distributed.worker_factory import WorkerFactory
from raypipe.distributed.worker_setup import (
    MALLOC_ENV_VARS,
    get_usable_core_count,
    select_worker_device,
    validate_storage_access,
)
from raypipe.errors import Failure, InputError, SchedulingTimeoutError
from raypipe.training.plan import WorkerResources
from raypipe.utils.formatting import format_count

logger = logging.getLogger(__name__)

MAX_BLOCKS = 4096
MAX_ATTEMPTS = 4  # Ray would retry a batch without limit, though one of its images may be what kills the actor
NODE_POLL_SECONDS = 10


def run_on_actors(
    create_worker: WorkerFactory,
    batches: Sequence[list[Any]],
    progress_label: str,
    sentinel_uri: str,
    worker_count: int | None,
    advance: Callable[[int], None],
) -> list[str]:
    """Return an error message for each skipped image. Ray restarts a dead actor, and retries its batch."""
    with connect_to_cluster():
        worker_resources = resolve_worker_resources(worker_count, MAX_CORES_PER_WORKER)
        worker_resources = worker_resources.model_copy(update={"workers": min(worker_resources.workers, len(batches))})
        wait_for_resources(worker_resources)
        workers_text = format_count(worker_resources.workers, f"{worker_resources.device} worker")
        logger.info("%s on %s.", progress_label.capitalize(), workers_text)
        resources = get_resource_request(worker_resources)
        configure_ray_data()
        table = pa.table({"index": range(len(batches)), "batch": [pickle.dumps(batch) for batch in batches]})
        block_count = min(len(batches), MAX_BLOCKS)
        blocks = [table.take(list(range(start, len(batches), block_count))) for start in range(block_count)]

        # Defined here so that it is pickled by value, and its process does not import torch with this module.
        class AttemptCounter:
            def __init__(self, max_attempts: int) -> None:
                self._max_attempts = max_attempts
                self._counts: Counter[int] = Counter()

            def try_begin(self, batch_index: int) -> bool:
                self._counts[batch_index] += 1
                return self._counts[batch_index] <= self._max_attempts

        attempt_counter = create_driver_node_actor(AttemptCounter, MAX_ATTEMPTS)
        results = ray.data.from_blocks(blocks).map(
            _BatchActor,
            fn_constructor_args=([ray.put(create_worker)], sentinel_uri, worker_resources, attempt_counter),
            compute=ray.data.ActorPoolStrategy(size=worker_resources.workers, max_tasks_in_flight_per_actor=2),
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            runtime_env={"env_vars": MALLOC_ENV_VARS},
        )
        skip_reasons: list[str] = []
        for row in _iterate_while_schedulable(iter(results.iter_rows()), resources):
            if row["error"]:
                raise pickle.loads(row["error"])
            skip_reasons += filter(None, row["skipped"].split("\0"))
            advance(int(row["images"]))
    return skip_reasons


def _iterate_while_schedulable(rows: Iterator[dict[str, Any]], resources: Resources) -> Iterator[dict[str, Any]]:
    """Restarting actors make an autoscaler replace lost nodes. If no node starts, Ray would wait without limit."""
    while True:
        next_row: Future[dict[str, Any] | None] = Future()
        Thread(target=_fetch_row, args=(rows, next_row), daemon=True).start()
        last_schedulable_time = time.monotonic()
        while not next_row.done():
            with suppress(TimeoutError):
                next_row.result(NODE_POLL_SECONDS)
                break
            if any(all(node.get(name, 0) >= resources[name] for name in resources) for node in list_live_nodes()):
                last_schedulable_time = time.monotonic()
            elif time.monotonic() - last_schedulable_time > AUTOSCALING_TIMEOUT_SECONDS:
                raise SchedulingTimeoutError(
                    f"The cluster has had no node for a worker for {AUTOSCALING_TIMEOUT_SECONDS} s. Add nodes, and "
                    "repeat the command to resume."
                )
        if (row := next_row.result()) is None:
            return
        yield row


def _fetch_row(rows: Iterator[dict[str, Any]], future: Future[dict[str, Any] | None]) -> None:
    try:
        future.set_result(next(rows, None))
    except Exception as error:
        future.set_exception(error)


class _BatchActor:
    def __init__(
        self, factory_reference: list[Any], sentinel_uri: str, worker_resources: WorkerResources, attempt_counter: Any
    ) -> None:
        (self._factory_reference,) = factory_reference  # in a list, Ray passes the reference and not its value
        self._sentinel_uri = sentinel_uri
        self._worker_resources = worker_resources
        self._attempt_counter = attempt_counter
        self._process_batch: Callable[..., list[str]] | None = None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        tasks = pickle.loads(row["batch"])
        try:
            if not ray.get(self._attempt_counter.try_begin.remote(int(row["index"]))):
                raise Failure(
                    "Workers died repeatedly on one batch of images, and may have run out of memory. "
                    "Repeat the command to resume, with fewer --workers or on larger nodes."
                )
            self._process_batch = self._process_batch or self._create_worker()
            return {"images": len(tasks), "skipped": "\0".join(self._process_batch(tasks)), "error": b""}
        except (InputError, Failure) as error:  # raised here, Ray would print its traceback
            error_type = Failure if isinstance(error, Failure) else InputError
            return {"images": 0, "skipped": "", "error": pickle.dumps(error_type(str(error)))}

    def _create_worker(self) -> Callable[..., list[str]]:
        """Not in the constructor, where Ray would answer an error by starting the actor again."""
        validate_storage_access(self._sentinel_uri)
        on_gpu = select_worker_device(self._worker_resources.device).type == "cuda"
        torch.set_num_threads(1 if on_gpu else min(self._worker_resources.cores, get_usable_core_count()))
        return ray.get(self._factory_reference)()
