"""Run a sweep on Ray Tune, whose actors are reused from run to run."""

import logging
import time
from contextlib import closing, suppress
from tempfile import TemporaryDirectory
from typing import Any

from ray import tune
from ray.exceptions import OutOfMemoryError
from ray.tune.experiment import Trial as TuneTrial

from raypipe.distributed.process_state import restore_sigint_handler, set_environment_variables
from raypipe.distributed.resources import (
    AUTOSCALING_TIMEOUT_SECONDS,
)
from raypipe.distributed.trainable import TrialTrainable
from raypipe.distributed.trial_scheduler import SuccessiveHalvingScheduler, SweepSearcher
from raypipe.errors import Failure, InputError, SchedulingTimeoutError
from raypipe.training.plan import WorkerResources
from raypipe.tuning.scheduler import SweepScheduler
from raypipe.tuning.tensorboard_logger import TensorBoardLogger
from raypipe.tuning.trial_spec import TrialSpecBuilder
from raypipe.utils.progress import ProgressBar

SAVE_INTERVAL_SECONDS = 30
ACTOR_STARTUP_SECONDS = 30  # if no trial runs for longer than this, the sweep is waiting for a node
TUNE_ENV_VARS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new progress reporter prints at any verbosity
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "1",  # after Ctrl-C, do not wait for a run: it resumes from its checkpoint
    "TUNE_WARN_THRESHOLD_S": "3600",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
}


def run_trials(
    policy: SweepScheduler, spec_builder: TrialSpecBuilder, worker_resources: WorkerResources
) -> tune.ResultGrid:
    """Run trials, each on `worker_resources`, until `policy` has none left.

    Tune's experiment directory is temporary: the sweep's state is in its record, so any cluster can resume it.

    Returns:
        The trials of the last Tune experiment, with their configs and last results.
    """
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    tensorboard_logger = TensorBoardLogger(policy.record, policy.directory)
    # Every slot may have a pending placement group, which is what makes an autoscaler add nodes.
    env_vars = {**TUNE_ENV_VARS, "TUNE_MAX_PENDING_TRIALS_PG": str(policy.slot_count)}
    result_grid = None
    try:
        with closing(ProgressBar()) as progress_bar, set_environment_variables(**env_vars):
            while result_grid is None:
                scheduler = SuccessiveHalvingScheduler(policy, spec_builder, worker_resources)
                result_grid = _run_experiment(scheduler, _ProgressCallback(policy, progress_bar, tensorboard_logger))
    except BaseException:
        with suppress(InputError, Failure):  # a failed save must not hide the cause
            policy.save_record()
        raise
    policy.save_record()
    tensorboard_logger.write_new_runs()
    if not scheduler.is_finished:  # Tune returns normally after Ctrl-C
        raise KeyboardInterrupt
    return result_grid


def _run_experiment(scheduler: SuccessiveHalvingScheduler, callback: tune.Callback) -> tune.ResultGrid | None:
    """Return None if Ray's memory monitor ended the experiment, in which case its runs have been requeued."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as storage_path, restore_sigint_handler():
        tuner = tune.Tuner(
            TrialTrainable,
            tune_config=tune.TuneConfig(
                search_alg=SweepSearcher(scheduler),
                scheduler=scheduler,
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,  # the default name contains the config
            ),
            run_config=tune.RunConfig(
                name="raypipe",
                storage_path=storage_path,
                verbose=0,
                callbacks=[callback],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        try:
            return tuner.fit()
        except tune.TuneError as error:
            # Tune wraps what the scheduler raises while it handles a result, such as a full disk.
            if isinstance(error.__context__, InputError | Failure):
                raise error.__context__ from None
            raise
        except RuntimeError as error:
            # Tune does not treat an OutOfMemoryError as the death of an actor, but as an internal error.
            if not isinstance(error.__cause__, OutOfMemoryError):
                raise
            scheduler.on_out_of_memory(str(error.__cause__))
            return None


class _ProgressCallback(tune.Callback):
    """Reports and saves progress, and bounds the wait for resources."""

    def __init__(
        self, policy: SweepScheduler, progress_bar: ProgressBar, tensorboard_logger: TensorBoardLogger
    ) -> None:
        self._policy = policy
        self._progress_bar = progress_bar
        self._tensorboard_logger = tensorboard_logger
        self._last_step_time = time.monotonic()
        self._last_running_time = self._last_step_time

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles this for `Tuner.restore`, but a sweep resumes from its record

    def on_trial_result(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, result: dict[str, Any], **info: Any
    ) -> None:
        self._tensorboard_logger.write_new_runs()

    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        self._track_wait_time(is_running=any(trial.status == TuneTrial.RUNNING for trial in trials))
        record = self._policy.record
        budget = self._policy.budget
        if budget.get_elapsed_seconds() - record.seconds > SAVE_INTERVAL_SECONDS:
            self._policy.save_record()
        detail = f"{record.count_evaluated_trials()} of {record.count} trials"
        self._progress_bar.update("searching", budget.get_progress(), budget.get_remaining_seconds(), detail)

    def _track_wait_time(self, is_running: bool) -> None:
        now = time.monotonic()
        if is_running:
            self._last_running_time = now
        elif now - self._last_running_time > AUTOSCALING_TIMEOUT_SECONDS:
            raise SchedulingTimeoutError(
                f"The cluster has had no resources for any trial for {AUTOSCALING_TIMEOUT_SECONDS} s. "
                "Add nodes, and repeat the command to resume."
            )
        elif now - self._last_running_time > ACTOR_STARTUP_SECONDS:
            self._policy.budget.exclude_wait_time(now - self._last_step_time)
        self._last_step_time = now
