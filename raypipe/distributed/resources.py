"""Decide how many workers a cluster gets and what each reserves, and wait until they can be scheduled."""

import logging
import math

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from raypipe.distributed.autoscaler import Resources, list_launchable_nodes, list_live_nodes
from raypipe.errors import InputError
from raypipe.training.plan import WorkerResources
from raypipe.utils.formatting import format_count

logger = logging.getLogger(__name__)

SCHEDULING_TIMEOUT_SECONDS = 30
AUTOSCALING_TIMEOUT_SECONDS = 900
MAX_CORES_PER_WORKER = 4  # a tile or a small batch keeps no more cores busy


def resolve_worker_resources(worker_count: int | None, max_cores: int | None = None) -> WorkerResources:
    """Call `select_worker_resources` with the cluster's nodes, including those that an autoscaler has yet to start."""
    launchable_nodes = list_launchable_nodes()
    if launchable_nodes is None:
        launchable_nodes = _discover_launchable_nodes(worker_count or 1)
    return select_worker_resources(list_live_nodes(), launchable_nodes, worker_count, max_cores)


def resolve_trial_resources(worker_count: int, trial_count: int | None) -> tuple[WorkerResources, int]:
    """Return the resources of one trial of `worker_count` workers, and how many trials run concurrently.

    Without a `trial_count`, as many run as the running nodes hold.
    """
    single_trial_resources = resolve_worker_resources(worker_count)
    try:
        total = resolve_worker_resources(trial_count and trial_count * worker_count, MAX_CORES_PER_WORKER)
    except InputError:
        raise InputError(
            f"The cluster cannot hold {trial_count} concurrent trials. Lower --parallel, or add nodes."
        ) from None
    if total.workers < worker_count:
        return single_trial_resources, 1
    return total.model_copy(update={"workers": worker_count}), total.workers // worker_count


def select_worker_resources(
    live_nodes: list[Resources], launchable_nodes: list[Resources], worker_count: int | None, max_cores: int | None
) -> WorkerResources:
    """Choose the device, the worker count and each worker's cores. GPUs are used if the cluster can have any.

    Args:
        live_nodes: The resources of each running node.
        launchable_nodes: The resources of each node that an autoscaler may add, largest first.
        worker_count: By default one for each running GPU; without GPUs, one for every `max_cores` cores, or one in all.
            If no such node is running, the default fills one new node.
        max_cores: How many cores one worker can keep busy. None if it can use a whole node.
    """
    all_nodes = live_nodes + launchable_nodes
    if gpu_nodes := [node for node in all_nodes if node.get("GPU")]:
        live_gpu_count = int(sum(node.get("GPU", 0) for node in live_nodes))
        worker_count = worker_count or live_gpu_count or int(gpu_nodes[0]["GPU"])
        _validate_worker_count(worker_count, int(sum(node["GPU"] for node in gpu_nodes)), "GPU")
        core_count = min(int(node.get("CPU", 0) // node["GPU"]) for node in gpu_nodes)
        return WorkerResources(device="gpu", workers=worker_count, cores=core_count)

    live_core_counts = [int(node["CPU"]) for node in live_nodes if node.get("CPU")]
    all_core_counts = [int(node["CPU"]) for node in all_nodes if node.get("CPU")]
    if not worker_count:
        default_nodes = live_core_counts or all_core_counts[:1]
        worker_count = max(1, sum(math.ceil(count / max_cores) for count in default_nodes)) if max_cores else 1
    _validate_worker_count(worker_count, sum(all_core_counts), "CPU")
    if sum(live_core_counts) >= worker_count:
        core_counts = live_core_counts
        core_limit = max(live_core_counts)
    else:
        core_counts = all_core_counts
        core_limit = max_cores or max(all_core_counts)
    core_count = max(
        cores for cores in range(1, core_limit + 1) if sum(count // cores for count in core_counts) >= worker_count
    )
    return WorkerResources(device="cpu", workers=worker_count, cores=core_count)


def get_resource_request(worker_resources: WorkerResources) -> Resources:
    """What one worker reserves. A GPU worker leaves its node's other cores to the tasks that decode images."""
    if worker_resources.device == "cpu":
        return {"CPU": worker_resources.cores}
    return {"GPU": 1, "CPU": 1} if worker_resources.cores else {"GPU": 1}


def wait_for_resources(worker_resources: WorkerResources) -> None:
    """Wait until the workers can be scheduled.

    The pending placement group is what makes an autoscaler start nodes.
    """
    resources = get_resource_request(worker_resources)
    group = placement_group([resources] * worker_resources.workers)
    try:
        if group.wait(2):
            return
        is_fixed_size = list_launchable_nodes() == []
        timeout_seconds = SCHEDULING_TIMEOUT_SECONDS if is_fixed_size else AUTOSCALING_TIMEOUT_SECONDS
        request = f"{format_count(worker_resources.workers, 'worker')} with {_format_resources(resources)} each"
        logger.info("Waiting up to %d s for %s.", timeout_seconds, request)
        if not group.wait(timeout_seconds):
            available = {name: ray.available_resources().get(name, 0) for name in resources}
            raise InputError(
                f"After {timeout_seconds} s the cluster still cannot schedule {request}; it has "
                f"{_format_resources(available)} available. Wait for other jobs to end, add nodes, or lower --workers. "
                "`ray status` shows why an autoscaler's nodes did not start."
            )
    finally:
        remove_placement_group(group)


def _discover_launchable_nodes(worker_count: int) -> list[Resources]:
    """For an autoscaler whose config cannot be read: have it start a node, and expect more of the same kind."""
    if not any(node.get("CPU") or node.get("GPU") for node in list_live_nodes()):
        wait_for_resources(WorkerResources(device="cpu", workers=1, cores=1))
    largest_node = max(list_live_nodes(), key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)))
    return [largest_node] * worker_count


def _format_resources(resources: Resources) -> str:
    return " and ".join(format_count(int(amount), name) for name, amount in resources.items())


def _validate_worker_count(worker_count: int, capacity: int, resource_name: str) -> None:
    if worker_count > capacity:
        raise InputError(
            f"--workers {worker_count} needs {format_count(worker_count, resource_name)}, and the cluster can give "
            f"{capacity}. " + (f"Use --workers {capacity} or fewer, or add nodes." if capacity else "Add nodes.")
        )
