"""The training loop, which all methods use."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from raypipe.errors import TrainingDivergedError
from raypipe.training.batch_sizes import BatchSizes, compute_batch_sizes
from raypipe.training.batches import open_batches
from raypipe.training.checkpoints import StageResult
from raypipe.training.context import TrainingContext
from raypipe.training.trainer import StateDict

LOG_INTERVAL_SECONDS = 1
MAX_CONSECUTIVE_SKIPPED_STEPS = 10
MAX_VALIDATION_TIME_FRACTION = 0.03  # within a stage, the limit on a validation pass over the time since the last one


def train_stage(
    context: TrainingContext, method_name: str, parent_name: str | None, trainer_state: StateDict
) -> StageResult:
    """Train until the current stage's budget of steps or time is exhausted.

    Args:
        context: Its trainer has the stage's initial weights, unless `trainer_state` is given.
        method_name: A key of `METHODS`.
        parent_name: The stage that produced the initial weights, or None for the run's initial weights.
        trainer_state: A checkpoint from the middle of the stage to resume from, or an empty dictionary.
    """
    state = context.state
    stage = context.stage
    trainer = context.trainer
    time_budget = context.time_budget
    freeze_fraction = 0 if parent_name else float(context.plan.config.train.frozen_encoder)
    trainer.begin_stage(method_name, stage.rate, freeze_fraction)
    if trainer_state:
        trainer.load_state_dict(trainer_state)
    seed_sequence = np.random.SeedSequence(context.derive_seed(stream_index=2))
    torch.manual_seed(int(seed_sequence.generate_state(1)[0]))
    loss_buffer = _LossBuffer()
    batch_sizes = _configure_batching(context, has_parent=parent_name is not None)

    with open_batches(context, batch_sizes) as batches:
        first_batch_pair = next(batches)  # the loaders' start-up time is not part of the stage
        start_seconds = time_budget.get_elapsed_seconds()
        first_step_end_seconds = last_log_seconds = last_validation_seconds = start_seconds
        start_progress = state.progress
        if state.current is None:
            state.current = StageResult(
                name=stage.name, method=method_name, fold=stage.fold, started=start_seconds, parent=parent_name
            )
        result = state.current
        for iteration, (labeled_batch, unlabeled_batch) in enumerate(chain([first_batch_pair], batches)):
            loss_buffer.append(trainer.train_step(labeled_batch, unlabeled_batch, result.steps, state.progress))
            result.steps += 1
            state.steps += 1
            elapsed_seconds = time_budget.get_elapsed_seconds()
            result.ended = elapsed_seconds
            if iteration == 0:
                first_step_end_seconds = elapsed_seconds
            else:
                result.seconds_per_step = (elapsed_seconds - first_step_end_seconds) / iteration
            step_seconds = result.seconds_per_step or 0

            if stage.steps and not context.plan.config.train.steps:  # an epoch counts crops, at any batch size
                planned_steps = start_progress * stage.steps + (iteration + 1) * batch_sizes.global_ratio
                progress = min(1, round(planned_steps, 6) / stage.steps)
            elif stage.steps:
                progress = result.steps / stage.steps
            else:
                progress = _compute_time_progress(context, start_seconds, start_progress, elapsed_seconds, step_seconds)
            validation_seconds = context.plan.scoring_steps * step_seconds
            max_validation_seconds = MAX_VALIDATION_TIME_FRACTION * (elapsed_seconds - last_validation_seconds)
            # Clocks differ between ranks, so rank 0 decides.
            state.progress, should_checkpoint, should_log, should_validate = context.distributed.broadcast_values(
                progress,
                time_budget.is_checkpoint_due(),
                iteration == 0 or elapsed_seconds - last_log_seconds > LOG_INTERVAL_SECONDS,
                validation_seconds < max_validation_seconds and not time_budget.is_restart_pending(),
            )

            if should_log or should_checkpoint or state.progress >= 1:
                context.log_metrics(loss_buffer.pop_mean_losses())
                last_log_seconds = elapsed_seconds
            if state.progress >= 1:
                break
            if should_checkpoint:
                if should_validate and stage.scored:
                    context.validate_stage(result)
                    last_validation_seconds = elapsed_seconds
                context.save_checkpoint(trainer.state_dict() if context.distributed.is_main_process else {})
    if loss_buffer.consecutive_skip_count == result.steps:
        raise _create_divergence_error(result.steps)
    if trainer.method.retention_counts is not None:
        result.record_retention(trainer.method.retention_counts, context.plan.card.labels.classes)
    context.distributed.average_buffers(trainer.teacher)
    return result


def _configure_batching(context: TrainingContext, has_parent: bool) -> BatchSizes:
    """Return this rank's batch sizes, and freeze BatchNorm if they are too small for it.

    BatchNorm on one crop would make the network rely on statistics that inference does not have. A trained network
    can use its running statistics instead; an untrained one needs a second crop.
    """
    trainer = context.trainer
    world_size = context.distributed.world_size
    needs_two_crops = not has_parent and world_size > 1 and trainer.has_batch_norm
    batch_sizes = compute_batch_sizes(context.plan, context.stage, type(trainer.method), world_size, needs_two_crops)
    trainer.freeze_batch_norm(has_parent and batch_sizes.labeled + batch_sizes.unlabeled == 1)
    if world_size > 1 and batch_sizes.global_ratio > 1:
        context.log_message(
            f"{context.stage.name}: the global batch is {batch_sizes.global_ratio:.3g} times as large as planned, "
            f"to divide it between {world_size} workers."
        )
    return batch_sizes


def _compute_time_progress(
    context: TrainingContext, start_seconds: float, start_progress: float, elapsed_seconds: float, step_seconds: float
) -> float:
    """Return the stage's progress under a time budget. It is 1 once at most half a step fits before the deadline."""
    stage = context.stage
    base_step_seconds = step_seconds / (stage.batch * stage.crop**2 * context.trainer.method.relative_step_cost)
    duration = context.time_budget.get_stage_deadline(start_seconds, start_progress, base_step_seconds) - start_seconds
    if elapsed_seconds + step_seconds / 2 >= start_seconds + duration:
        return 1.0
    elapsed_fraction = (elapsed_seconds - start_seconds) / duration
    return 1 - (1 - start_progress) * (1 - elapsed_fraction)


class _LossBuffer:
    """Keeps losses on the device until they are logged, to avoid a device synchronisation in every step."""

    def __init__(self) -> None:
        self._step_losses: list[dict[str, Tensor]] = []
        self.consecutive_skip_count = 0

    def append(self, losses: dict[str, Tensor]) -> None:
        self._step_losses.append(losses)

    def pop_mean_losses(self) -> dict[str, float]:
        """Empty the buffer, and return each loss's mean over the steps that were not skipped.

        Raises:
            TrainingDivergedError: Too many consecutive steps were skipped.
        """
        loss_names = [name for name in self._step_losses[0] if name != "skipped"]
        values = torch.stack([losses[name] for losses in self._step_losses for name in ("skipped", *loss_names)])
        rows = values.cpu().numpy().reshape(len(self._step_losses), -1)
        self._step_losses = []
        skip_flags = rows[:, 0]
        for is_skipped in skip_flags:
            self.consecutive_skip_count = self.consecutive_skip_count + 1 if is_skipped else 0
        if self.consecutive_skip_count >= MAX_CONSECUTIVE_SKIPPED_STEPS:
            raise _create_divergence_error(self.consecutive_skip_count)
        finite_losses = rows[skip_flags == 0, 1:]
        if not len(finite_losses):
            return {}
        return {f"loss/{name}": float(finite_losses[:, index].mean()) for index, name in enumerate(loss_names)}


def _create_divergence_error(step_count: int) -> TrainingDivergedError:
    return TrainingDivergedError(
        f"The loss was not finite for {step_count} consecutive steps. They were not applied, and the last checkpoint "
        "is intact. Train into a new --out with a lower train.learning_rate, or with train.precision=float32."
    )
