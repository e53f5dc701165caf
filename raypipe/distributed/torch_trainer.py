"""Run a training job on an elastic Ray Train worker group."""

import time
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import ray
import ray.train
import torch
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator
from ray.data._internal.stats import get_or_create_stats_actor
from ray.train.torch import TorchTrainer

from raypipe.distributed.data_loader import configure_ray_data, execute_load_tasks
from raypipe.distributed.dataset_shards import BlockSplitConfig, add_rank_shards, create_datasets
from raypipe.distributed.event_queue import forward_events
from raypipe.distributed.policies import CheckpointFailurePolicy, LiveNodeScalingPolicy, find_user_facing_error
from raypipe.distributed.process_state import restore_sigint_handler, set_environment_variables
from raypipe.distributed.resources import AUTOSCALING_TIMEOUT_SECONDS, get_resource_request
from raypipe.distributed.restart_notice import is_restart_pending
from raypipe.distributed.torch_backend import GlooConfig
from raypipe.distributed.worker_setup import (
    MALLOC_ENV_VARS,
    get_usable_core_count,
    select_worker_device,
    validate_dataset_access,
    validate_storage_access,
)
from raypipe.training.distributed_context import DistributedContext
from raypipe.training.events import EventCallback
from raypipe.training.plan import WorkerResources
from raypipe.training.runner import TrainingJob, run_stages

RESIZE_INTERVAL_SECONDS = 30  # a smaller group trains at least this long before it restarts with more workers
CONTROLLER_ENV_VARS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",  # then the group is sized again, without a node that has just died
}


class _ElasticTorchTrainer(TorchTrainer):
    """`TorchTrainer` has no argument for the policies that it passes to its controller."""

    policies: dict[str, Any]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        return super()._initialize_and_run_controller(**arguments | self.policies)  # type: ignore[misc]


def run_on_workers(
    job: TrainingJob, worker_resources: WorkerResources, event_callback: EventCallback, sentinel_uri: str
) -> float:
    """Train `job` to its end. Ray Train restarts the workers after a fault, on as many as the cluster then has.

    Args:
        job: With the whole manifest, which is sharded here.
        worker_resources: Its `workers` is the group's full size.
        event_callback: Called in this process with each event.
        sentinel_uri: A file of the output directory that every worker must be able to read.

    Returns:
        The seconds spent waiting for the cluster to schedule the workers.
    """
    configure_ray_data()
    _prestart_shared_actors()
    manifest, datasets = create_datasets(job.manifest, worker_resources.workers)
    max_worker_count = worker_resources.workers
    # A trial on fewer workers could not be compared with the others.
    min_worker_count = max_worker_count if job.is_trial else 1
    scaling_config: Any = ray.train.ScalingConfig(
        num_workers=(min_worker_count, max_worker_count),  # type: ignore[arg-type]  # the annotations are Train V1's
        use_gpu=worker_resources.device == "gpu",
        resources_per_worker=get_resource_request(worker_resources),
        elastic_resize_monitor_interval_s=RESIZE_INTERVAL_SECONDS,  # type: ignore[call-arg]
    )
    # Ray Train's storage path stays empty: checkpoints go to the run directory, so that any cluster can resume it.
    with (
        forward_events(event_callback, job.start_time) as event_queue,
        TemporaryDirectory() as storage_path,
        set_environment_variables(**CONTROLLER_ENV_VARS),
    ):
        job_reference = ray.put(replace(job, manifest=manifest))
        trainer = _ElasticTorchTrainer(
            partial(_train_loop_per_worker, job_reference, list(datasets), worker_resources, event_queue, sentinel_uri),
            torch_config=GlooConfig(),
            scaling_config=scaling_config,
            datasets=datasets,  # type: ignore[arg-type]
            dataset_config=BlockSplitConfig(),
            run_config=ray.train.RunConfig(  # type: ignore[call-arg]
                name="raypipe", storage_path=storage_path, worker_runtime_env={"env_vars": MALLOC_ENV_VARS}
            ),
        )
        checkpoint_directory = job.run_directory.checkpoint_directory
        trainer.policies = {
            "scaling_policy": LiveNodeScalingPolicy(
                scaling_config, AUTOSCALING_TIMEOUT_SECONDS, checkpoint_directory, event_queue
            ),
            "failure_policy": CheckpointFailurePolicy(checkpoint_directory, event_queue),
        }
        _fit_trainer(trainer)
        return ray.get(event_queue.get_wait_seconds.remote())


def _prestart_shared_actors() -> None:
    """Start, alongside the controller, two actors that Ray would otherwise start one by one before the first step."""
    get_or_create_autoscaling_coordinator()
    get_or_create_stats_actor()


def _fit_trainer(trainer: TorchTrainer) -> None:
    try:
        with restore_sigint_handler():
            trainer.fit()
    except SystemExit:  # how Ray Train's own handler ends on Ctrl-C
        raise KeyboardInterrupt from None
    except ray.train.TrainingFailedError as error:
        if cause := find_user_facing_error(error):
            raise cause from None
        raise


def _train_loop_per_worker(
    job_reference: Any, dataset_names: list[str], worker_resources: WorkerResources, event_queue: Any, sentinel_uri: str
) -> None:
    job: TrainingJob = ray.get(job_reference)
    device = select_worker_device(worker_resources.device)
    configure_ray_data()
    manifest = add_rank_shards(job.manifest, dataset_names)
    validate_storage_access(sentinel_uri)
    validate_dataset_access(manifest)
    distributed = DistributedContext.from_process_group(device)
    startup_seconds = ray.get(event_queue.pop_startup_seconds.remote()) if distributed.is_main_process else 0
    startup_seconds, is_finished = distributed.broadcast_values(
        startup_seconds, distributed.is_main_process and bool(job.run_directory.read_metrics())
    )
    if is_finished:  # the previous group failed while shutting down
        return

    on_gpu = device.type == "cuda"
    node_core_count = get_usable_core_count() // ray.train.get_context().get_local_world_size()
    core_count = max(1, min(worker_resources.cores, node_core_count))
    torch.set_num_threads(1 if on_gpu else core_count)
    try:
        run_stages(
            replace(job, manifest=manifest, start_time=time.time() - startup_seconds),
            distributed,
            partial(execute_load_tasks, core_count=core_count, on_gpu=on_gpu, world_size=distributed.world_size),
            event_queue.put.remote,
            is_restart_pending,
        )
    finally:
        ray.get(event_queue.put.remote())  # calls are served in order, so every event has now arrived
