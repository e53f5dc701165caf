"""Execute a plan from its last checkpoint. Ray Train workers, `--local` and tests all call `run_stages`."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from raypipe.config import StageKind
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.loading.sampler import CropBatchSampler, TaskExecutor, get_loader_count
from raypipe.errors import Failure
from raypipe.models import build_network
from raypipe.models.serialization import deserialize_state_dict
from raypipe.report.text import format_metrics
from raypipe.training.checkpoints import CheckpointManager
from raypipe.training.context import TrainingContext
from raypipe.training.distributed_context import DistributedContext
from raypipe.training.events import EventCallback
from raypipe.training.finalization import save_final_model
from raypipe.training.loop import train_stage
from raypipe.training.model_selection import select_best_stage
from raypipe.training.plan import Plan
from raypipe.training.pseudo_labeling import generate_pseudo_labels
from raypipe.training.run_directory import RunDirectory
from raypipe.training.stages import needs_pseudo_labels
from raypipe.training.time_budget import TimeBudget
from raypipe.training.trainer import StateDict, TeacherStudentTrainer
from raypipe.utils.device import DeviceContext, configure_malloc, select_device
from raypipe.utils.formatting import format_count
from raypipe.utils.prefetch import map_with_prefetch


@dataclass(frozen=True)
class TrainingJob:
    plan: Plan
    manifest: Manifest
    run_directory: RunDirectory
    initial_weights: bytes  # serialised by the driver, so that workers need no access to a model hub
    initial_fingerprints: list[bytes]  # of the images that the initial weights were trained on
    start_time: float  # Unix time at which the command started
    shutdown_reserve_seconds: float  # reserved from the budget for writing the results and shutting down
    is_trial: bool = False  # a trial saves no final model; its scores are in its last checkpoint
    shared_checkpoint_directory: str | None = None  # the checkpoints of the first stages, which a sweep's trials share


def run_stages(
    job: TrainingJob,
    distributed: DistributedContext,
    executor: TaskExecutor,
    event_callback: EventCallback,
    is_restart_pending: Callable[[], bool] = lambda: False,
) -> None:
    """Run the remaining stages. Every rank calls this; rank 0 emits events, and writes checkpoints and results.

    Args:
        job: Its manifest has this rank's shard.
        distributed: This rank's distributed context.
        executor: Runs the data-loading tasks.
        event_callback: Receives log messages and progress updates.
        is_restart_pending: Returns whether the workers are about to restart, after a preemption notice or to resize.
    """
    plan = job.plan
    configure_malloc()
    local_device_context = DeviceContext.create(distributed.device, plan.config.train.precision)
    device_context = distributed.agree_on_precision(local_device_context)
    network = build_network(plan.card.network)
    network.load_state_dict(deserialize_state_dict(job.initial_weights))
    trainer = TeacherStudentTrainer(network, plan.config, device_context, distributed)
    checkpoints = CheckpointManager(
        job.run_directory.checkpoint_directory, distributed, job.shared_checkpoint_directory
    )
    state, trainer_state = checkpoints.load()
    # All trials get the same training time, regardless of their processes' start-up time.
    start_time = time.time() if job.is_trial else job.start_time
    context = TrainingContext(
        plan=plan,
        run_manifest=job.manifest,
        distributed=distributed,
        trainer=trainer,
        sampler=CropBatchSampler(executor),
        state=state,
        time_budget=TimeBudget(plan, state, start_time, job.shutdown_reserve_seconds, job.is_trial, is_restart_pending),
        checkpoints=checkpoints,
        event_callback=event_callback if distributed.is_main_process else lambda event: None,
        initial_weights=trainer.copy_teacher_weights(),
    )

    workers_text = format_count(distributed.world_size, f"{distributed.device.type} worker")
    context.log_message(f"Training on {workers_text} in {device_context.precision}.")
    if distributed.is_main_process and not job.is_trial:
        job.run_directory.write_config(plan.config.with_overrides({"train.precision": device_context.precision}))
    if state.steps:
        context.log_message(f"Resuming at step {state.steps:,}, after {state.seconds / 60:.1f} minutes.")
        if state.latest:
            context.load_stage_weights(state.latest)

    try:
        while state.position < len(plan.stages):
            _run_stage(context, trainer_state)
            trainer_state = {}
        if not job.is_trial:
            save_final_model(context, job.run_directory, job.initial_fingerprints)
    except torch.OutOfMemoryError:
        raise Failure(
            "The GPU ran out of memory. Train into a new --out with a smaller train.batch or train.crop."
        ) from None
    finally:
        checkpoints.wait_for_writes()


def run_locally(job: TrainingJob, core_count: int, event_callback: EventCallback) -> None:
    """Run `job` in this process, on a GPU if there is one, and load data on threads."""
    device = select_device()
    on_gpu = device.type != "cpu"
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1 if on_gpu else core_count)
    try:
        executor = partial(map_with_prefetch, thread_count=get_loader_count(core_count, on_gpu))
        run_stages(job, DistributedContext(device), executor, event_callback)
    finally:
        torch.set_num_threads(original_thread_count)


def _run_stage(context: TrainingContext, trainer_state: StateDict) -> None:
    """Run or skip the current stage, advance to the next, and save a checkpoint."""
    state = context.state
    stage = context.stage
    (is_budget_exhausted,) = context.distributed.broadcast_values(context.time_budget.is_exhausted())
    stage_weights = None
    if is_budget_exhausted and state.latest:
        context.log_message(f"{stage.name}: skipped, because the time budget is exhausted.", logging.WARNING)
    elif needs_pseudo_labels(stage.method) and not state.pseudo_labels.windows:
        context.log_message(f"{stage.name}: skipped, because no unlabelled image was usable.", logging.WARNING)
    elif stage.kind is StageKind.PSEUDO_LABELING:
        _run_pseudo_labeling_stage(context)
    else:
        _run_training_stage(context, trainer_state)
        stage_weights = (stage.name, context.trainer.copy_teacher_weights())
    state.position += 1
    state.current = None
    state.progress = 0
    context.save_checkpoint({}, stage_weights)


def _run_pseudo_labeling_stage(context: TrainingContext) -> None:
    result = generate_pseudo_labels(context)
    context.state.finished.append(result)
    retention_text = ", ".join(f"{row['kept']:.0%} of {row['name']}" for row in result.pseudo_labels or [])
    context.log_message(f"{result.name}: {format_count(result.steps, 'tile')}, retaining {retention_text}")


def _run_training_stage(context: TrainingContext, trainer_state: StateDict) -> None:
    state = context.state
    stage = context.stage
    earlier_results = [result for result in state.list_trained_stages() if result.fold in (stage.fold, None)]
    if not earlier_results or stage.start == "fresh":
        parent_name = None
    elif stage.start == "best":
        parent_name, _ = select_best_stage(earlier_results)
    else:
        parent_name = earlier_results[-1].name
    method_name = stage.method
    if stage.all_labels:
        method_name = next(result.method for result in earlier_results if result.name == parent_name)

    if not trainer_state:
        context.load_stage_weights(parent_name)
    context.begin_training()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):  # training batches have one shape, so autotune
        result = train_stage(context, method_name, parent_name, trainer_state)
    if stage.scored:
        context.validate_stage(result)
    state.finished.append(result)
    state.latest = stage.name

    message = f"{stage.name}: {format_count(result.steps, 'step')}"
    if result.scores:
        message += f"; on {format_count(result.scores['images'], 'validation image')}: {format_metrics(result.scores)}"
    context.log_message(message)
