"""Divide a run's time between its stages, and schedule its checkpoints."""

import time
from collections.abc import Callable

from raypipe.config import StageKind
from raypipe.training.checkpoints import TrainState
from raypipe.training.plan import Plan

CHECKPOINT_INTERVAL_FRACTION = 0.09
CHECKPOINT_INTERVAL_SECONDS = 280
PENDING_RESTART_CHECKPOINT_SECONDS = 20  # between checkpoints, from a preemption notice until the node terminates


class TimeBudget:
    """Measures a run's elapsed time: the time since `start_time`, plus the time of earlier attempts.

    Args:
        plan: The stages, and the budget of minutes or steps.
        state: The run's mutable state.
        start_time: The Unix time at which this attempt started.
        shutdown_reserve_seconds: The part of the budget that is reserved for the work after the last stage.
        is_trial: Whether the run is a trial of a sweep.
        is_restart_pending: Returns whether the workers are about to restart, after a preemption notice or to resize.
    """

    def __init__(
        self,
        plan: Plan,
        state: TrainState,
        start_time: float,
        shutdown_reserve_seconds: float,
        is_trial: bool,
        is_restart_pending: Callable[[], bool],
    ) -> None:
        self.plan = plan
        self.state = state
        self.has_restart_checkpoint = False
        self.is_restart_pending = is_restart_pending
        self._is_trial = is_trial
        self._total_steps = plan.steps
        self._total_seconds = 60 * (plan.config.train.minutes or 0)
        self._shutdown_reserve_seconds = shutdown_reserve_seconds
        self._monotonic_origin = time.monotonic() - (time.time() - start_time) - state.seconds
        self._resume_seconds = self.get_elapsed_seconds()
        self._resume_progress = self.get_progress()
        self._checkpoint_seconds = self._resume_seconds
        self._checkpoint_progress = self._resume_progress

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._monotonic_origin

    def get_progress(self) -> float:
        """Return the completed fraction of the whole run."""
        if self._total_steps is None:
            return min(1, self.get_elapsed_seconds() / self._total_seconds)
        step_counts = [(stage.steps or 0) if stage.kind is StageKind.TRAINING else 0 for stage in self.plan.stages]
        stage_index = self.state.position
        current_stage_steps = step_counts[stage_index] if stage_index < len(step_counts) else 0
        return (sum(step_counts[:stage_index]) + self.state.progress * current_stage_steps) / self._total_steps

    def get_remaining_seconds(self) -> float:
        """Return the remaining time. Under a step budget, it is extrapolated from this attempt's throughput."""
        if self._total_steps is None:
            return max(0, self._total_seconds - self.get_elapsed_seconds())
        progress = self.get_progress()
        attempt_seconds = self.get_elapsed_seconds() - self._resume_seconds
        attempt_progress = max(1 / self._total_steps, progress - self._resume_progress)
        return (1 - progress) * attempt_seconds / attempt_progress

    def get_stage_deadline(self, start_seconds: float, start_progress: float, step_seconds: float = 0) -> float:
        """Return the elapsed time at which the current stage must end.

        The remaining time is divided again for each stage, so that one stage's overrun or saving is spread over the
        later stages.

        Args:
            start_seconds: The elapsed time at which the stage started or resumed.
            start_progress: The stage's completed fraction at `start_seconds`.
            step_seconds: The duration of a supervised step. It estimates the validation time until that is measured.
        """
        remaining_stages = self.plan.stages[self.state.position :]
        # In validation passes at a stage scale of 1.
        validation_count = sum(
            stage.scale**2 for stage in remaining_stages if stage.kind is StageKind.TRAINING and stage.scored
        )
        validation_count += self.plan.final_scorings
        validation_seconds = self.state.scoring_seconds or self.plan.scoring_steps * step_seconds
        available_seconds = self._total_seconds - self._shutdown_reserve_seconds - start_seconds
        training_seconds = max(available_seconds / 2, available_seconds - validation_count * validation_seconds)
        current_weight = remaining_stages[0].share * (1 - start_progress)
        later_weight = sum(stage.share for stage in remaining_stages[1:])
        stage_fraction = current_weight / (current_weight + later_weight) if current_weight else 0
        return start_seconds + training_seconds * stage_fraction

    def is_exhausted(self) -> bool:
        """Return whether the remaining stages must be skipped. A trial runs all, or it would not test its settings."""
        if self._total_steps is not None or self._is_trial:
            return False
        return self.get_elapsed_seconds() > self._total_seconds - self._shutdown_reserve_seconds

    def is_checkpoint_due(self) -> bool:
        seconds_since_checkpoint = self.get_elapsed_seconds() - self._checkpoint_seconds
        if self.is_restart_pending():
            return not self.has_restart_checkpoint or seconds_since_checkpoint > PENDING_RESTART_CHECKPOINT_SECONDS
        if seconds_since_checkpoint > CHECKPOINT_INTERVAL_SECONDS:
            return True
        # A whole trial is a small fraction of its sweep.
        interval_fraction = 1 if self._is_trial else CHECKPOINT_INTERVAL_FRACTION
        return self.get_progress() - self._checkpoint_progress >= interval_fraction

    def record_checkpoint(self) -> None:
        self.state.seconds = self.get_elapsed_seconds()
        self.has_restart_checkpoint = self.is_restart_pending()
        self._checkpoint_seconds = self.get_elapsed_seconds()
        self._checkpoint_progress = self.get_progress()
