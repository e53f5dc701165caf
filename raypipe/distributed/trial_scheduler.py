"""The Ray Tune scheduler of a sweep, which applies the decisions of `SweepScheduler` to Tune's trials.

Ray's own schedulers do not fit. ASHA stops a trial by the results that arrived before it, and never revises that.
HyperBand sets its own bracket sizes, and pauses through checkpoints in storage that all nodes share. `Tuner.restore`
restores the state of neither, and neither supports a time budget.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raypipe.distributed.trainable import REQUEST_KEY, RESPONSE_KEY, RunRequest, RunResponse, format_error
from raypipe.errors import EndpointUnreachableError, InputError, SchedulingTimeoutError, StorageError
from raypipe.training.plan import WorkerResources
from raypipe.tuning.record import Trial
from raypipe.tuning.scheduler import SweepScheduler
from raypipe.tuning.trial_spec import TrialSpecBuilder


@dataclass(frozen=True)
class _QueuedRun:
    trial: Trial
    config: dict[str, Any]


class SuccessiveHalvingScheduler(FIFOScheduler):
    """Pauses a Tune trial after each rung, and then resumes it at the next rung or stops it.

    A configuration is one Tune trial. It gets a new one only if the previous one ended: after its process died, after
    the sweep was resumed, or when a stopped trial replaces a promoted trial that failed.
    """

    _supports_buffered_results = False

    def __init__(
        self, policy: SweepScheduler, spec_builder: TrialSpecBuilder, worker_resources: WorkerResources
    ) -> None:
        super().__init__()
        self.is_finished = False
        self._policy = policy
        self._spec_builder = spec_builder
        self._worker_resources = worker_resources
        self._trials_by_tune_id: dict[str, Trial] = {}
        self._paused_tune_trials: dict[str, TuneTrial] = {}  # by `Trial.name`
        self._tune_trials_to_resume: deque[TuneTrial] = deque()
        self._runs_without_tune_trial: deque[_QueuedRun] = deque()
        self._trial_names_by_actor_id: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles this for `Tuner.restore`, but a sweep resumes from its record

    def suggest_config(self, tune_trial_id: str) -> dict[str, Any] | None:
        """Return the config of the next new Tune trial, or None if none is needed now."""
        self._fill_free_slots()
        if not self._runs_without_tune_trial:
            return None
        run = self._runs_without_tune_trial.popleft()
        self._trials_by_tune_id[tune_trial_id] = run.trial
        return run.config

    def choose_trial_to_run(self, tune_controller: TuneController) -> TuneTrial | None:
        self._record_actor_ids(tune_controller)
        self._fill_free_slots()
        for name, tune_trial in list(self._paused_tune_trials.items()):
            if self._trials_by_tune_id[tune_trial.trial_id].status != "waiting":
                del self._paused_tune_trials[name]
                tune_controller.stop_trial(tune_trial)
        while self._tune_trials_to_resume and self._tune_trials_to_resume[0].status != TuneTrial.PAUSED:
            self._tune_trials_to_resume.popleft()
        if self._tune_trials_to_resume:
            return self._tune_trials_to_resume[0]
        # The chosen trial gets the next idle actor, so the oldest pending trial does not wait for a new node.
        return next((trial for trial in tune_controller.get_trials() if trial.status == TuneTrial.PENDING), None)

    def on_trial_result(self, tune_controller: TuneController, trial: TuneTrial, result: dict[str, Any]) -> str:
        sweep_trial = self._trials_by_tune_id[trial.trial_id]
        self._apply_response(sweep_trial, RunResponse.model_validate_json(result[RESPONSE_KEY]))
        if sweep_trial.status not in ("waiting", "running"):
            return self.STOP
        # Returning PAUSE would save a Tune checkpoint, which needs a `storage_path` that all nodes share.
        tune_controller.pause_trial(trial, should_checkpoint=False)
        self._paused_tune_trials[sweep_trial.name] = trial
        return self.NOOP

    def on_trial_error(self, tune_controller: TuneController, trial: TuneTrial) -> None:
        """Restart a run whose process died. Tune's `max_failures` does not retry an actor that died while idle."""
        self._policy.on_process_death(self._trials_by_tune_id[trial.trial_id])

    def on_out_of_memory(self, message: str) -> None:
        """Requeue every active run after Tune has exited with an OutOfMemoryError from Ray's memory monitor.

        The death counts only for the runs whose actor ID is in `message`, or for all if none is.
        """
        active_trials = [trial for trial in self._policy.record.trials if trial.name in self._policy.active_trial_names]
        killed_names = {name for actor_id, name in self._trial_names_by_actor_id.items() if actor_id in message}
        killed_names &= self._policy.active_trial_names
        for trial in active_trials:
            if trial.name in killed_names or not killed_names:
                self._policy.on_process_death(trial)
            else:
                self._policy.requeue_trial(trial)

    def debug_string(self) -> str:
        return f"Using successive halving with run lengths {self._policy.record.rungs}."

    def _record_actor_ids(self, tune_controller: TuneController) -> None:
        for tune_trial in tune_controller.get_live_trials():
            if (actor := tune_trial.temporary_state.ray_actor) is not None:
                self._trial_names_by_actor_id[actor._actor_id.hex()] = self._trials_by_tune_id[tune_trial.trial_id].name

    def _apply_response(self, trial: Trial, response: RunResponse) -> None:
        if response.result:
            self._policy.budget.exclude_wait_time(response.wait_seconds / self._policy.slot_count)
            self._policy.on_trial_result(trial, response.result)
        elif response.status == "missed_deadline":
            self._policy.on_missed_deadline(trial)
        elif response.status == "storage_error":
            raise StorageError(response.error)
        elif response.status == "scheduling_error":
            raise SchedulingTimeoutError(response.error)
        elif response.status == "device_error":
            raise InputError(response.error)
        else:
            self._policy.on_trial_failure(trial, response.error)

    def _fill_free_slots(self) -> None:
        while trial := self._policy.start_next_run():
            try:
                config = self._build_config(trial)
            except (StorageError, EndpointUnreachableError):
                raise
            except Exception as error:
                self._policy.on_trial_failure(trial, format_error(error))
                continue
            if tune_trial := self._paused_tune_trials.pop(trial.name, None):
                tune_trial.set_config(config)
                self._tune_trials_to_resume.append(tune_trial)
            else:
                self._runs_without_tune_trial.append(_QueuedRun(trial, config))
        self.is_finished = not self._policy.active_trial_names

    def _build_config(self, trial: Trial) -> dict[str, Any]:
        spec = self._spec_builder.build_spec(trial)
        request = RunRequest(
            sweep_uri=self._policy.directory.uri,
            spec=spec,
            worker_resources=self._worker_resources,
            rung=trial.rung,
            start_deadline=self._policy.budget.get_start_deadline(trial),
        )
        parameters = {} if trial.is_shared else self._policy.record.get_parameters(trial)
        seed = spec.plan.config.train.seed
        return {"trial": trial.number, **parameters, "train.seed": seed, REQUEST_KEY: request.model_dump_json()}


class SweepSearcher(Searcher):
    """Creates the Tune trials that `scheduler` needs. Tune adds trials only through a searcher."""

    def __init__(self, scheduler: SuccessiveHalvingScheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    def suggest(self, trial_id: str) -> Any:
        config = self._scheduler.suggest_config(trial_id)
        return self.FINISHED if self._scheduler.is_finished else config

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """The scheduler has already passed the result to the sampler."""
