"""Decode and crop a rank's images in Ray Data tasks. Each task's process imports this, so it must not import torch."""

import logging
import pickle
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice

import cv2
import pyarrow as pa
import ray
from ray._private.state import available_resources_per_node
from ray.data import DataContext, TaskPoolStrategy
from ray.exceptions import RayTaskError

from raypipe.data.loading.crops import ColumnBatch
from raypipe.data.loading.sampler import MAX_LOADERS, LoadTask, get_loader_count
from raypipe.errors import Failure, InputError
from raypipe.storage import s3
from raypipe.utils.prefetch import PrefetchIterator, map_with_prefetch

TASKS_PER_SLOT = 3  # in one execution
NODE_LABEL = "ray.io/node-id"


def execute_load_tasks(
    tasks: Iterator[LoadTask], core_count: int, on_gpu: bool, world_size: int
) -> Iterator[ColumnBatch]:
    """Run `tasks` where cores are free: on nodes without GPUs, and on a GPU worker's own node.

    A CPU worker that has no such node runs them on its own threads, since more processes would only compete with it.
    Ray Data gets short executions, of which the next runs while the last is consumed: one endless dataset would run
    ahead until the object store is full.
    """
    free_core_counts = _count_free_cores_on_cpu_nodes()
    if not free_core_counts and not on_gpu:
        yield from map_with_prefetch(tasks, get_loader_count(core_count, on_gpu))
        return
    configure_ray_data()
    node_ids = list(free_core_counts)
    slot_count = get_loader_count(core_count, on_gpu)
    if on_gpu:
        node_ids.append(ray.get_runtime_context().get_node_id())
        stream_count = 2 * world_size  # each rank has one of labelled and one of unlabelled crops
        slot_count += min(MAX_LOADERS, sum(free_core_counts.values()) // stream_count)
    execute = partial(_run_ray_data_execution, slot_count=slot_count, node_ids=node_ids)
    executions = PrefetchIterator(map(execute, _batch_tasks(tasks, slot_count)), buffer_size=1)
    try:
        for column_batches in executions:
            yield from column_batches
    finally:
        executions.close()


def configure_ray_data() -> None:
    context = DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.raise_original_map_exception = True
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _count_free_cores_on_cpu_nodes() -> dict[str, int]:
    available = available_resources_per_node()
    cpu_node_ids = [node["NodeID"] for node in ray.nodes() if not node["Resources"].get("GPU")]
    counts = {node_id: int(available.get(node_id, {}).get("CPU", 0)) for node_id in cpu_node_ids}
    return {node_id: count for node_id, count in counts.items() if count}


def _batch_tasks(tasks: Iterator[LoadTask], slot_count: int) -> Iterator[list[LoadTask]]:
    size = 1  # minimises the latency of the first batch
    while batch := list(islice(tasks, size)):
        yield batch
        size = min(2 * size, slot_count * TASKS_PER_SLOT)


def _run_ray_data_execution(tasks: list[LoadTask], slot_count: int, node_ids: list[str]) -> list[ColumnBatch]:
    dataset = ray.data.from_blocks([pa.table({"task": [pickle.dumps(task)]}) for task in tasks]).map_batches(
        _run_load_tasks,
        batch_size=None,
        compute=TaskPoolStrategy(size=slot_count),
        num_cpus=0,  # a pending reservation would starve behind the workers, or make an autoscaler add GPU nodes
        label_selector={NODE_LABEL: f"in({','.join(node_ids)})"},
        fallback_strategy=[{"label_selector": {NODE_LABEL: ray.get_runtime_context().get_node_id()}}],
    )
    dataset.context.execution_options.preserve_order = True
    try:
        return list(dataset.iter_batches(batch_size=None, prefetch_batches=0))
    except RayTaskError as error:
        raise error.cause if isinstance(error.cause, InputError | Failure) else error from None


def _run_load_tasks(rows: ColumnBatch) -> Iterator[ColumnBatch]:
    _initialize_loader_process()
    for task in rows["task"]:
        yield pickle.loads(task)()


@cache
def _initialize_loader_process() -> object:
    """Ray ends an idle process after a second unless it owns an object, and this one caches decoded images."""
    cv2.setNumThreads(0)
    s3.enable_outage_retries()
    return ray.put(None)
