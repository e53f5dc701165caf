"""Build the training plan of a trial's run from its parameters, and execute it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from pydantic import BaseModel

from raypipe.config import Config, StageKind
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.scan import DatasetScan
from raypipe.errors import InputError
from raypipe.models.serialization import serialize_state_dict
from raypipe.storage import filesystem
from raypipe.training.checkpoints import read_checkpoint
from raypipe.training.plan import Plan
from raypipe.training.planner import create_initial_network, create_plan, validate_thresholds
from raypipe.training.run_directory import RunDirectory
from raypipe.training.runner import TrainingJob
from raypipe.training.stages import expand_stages, validate_stages
from raypipe.tuning.record import SweepDirectory, SweepRecord, Trial, TrialResult
from raypipe.tuning.space import EMA_KEYS

SHUTDOWN_RESERVE_SECONDS = 0.7


class TrialSpec(BaseModel):
    """What a worker needs for one run, apart from the manifest in the sweep directory."""

    run_directory: str
    plan: Plan
    initial_weights_uri: str
    shared_checkpoint_directory: str | None


@dataclass
class TrialSpecBuilder:
    """Runs on the driver, which has the dataset scan and access to the model hub."""

    record: SweepRecord
    directory: SweepDirectory
    config: Config  # with its `auto` values unresolved
    scan_result: DatasetScan
    manifest: Manifest

    def build_spec(self, trial: Trial) -> TrialSpec:
        """Plan the run of `trial` at its `rung`, and write the initial weights."""
        record = self.record
        run_directory = self._get_run_directory(trial)
        shared_directory = self._get_run_directory(Trial(number=0))
        base_config = record.plan.config
        overrides = {**trial.values, "train.seed": (base_config.train.seed + trial.repeat) % 2**32}
        weights_uri = f"{shared_directory if record.shared else run_directory}/initial.safetensors"
        if record.shared:
            plan = self._plan_after_shared_stages(base_config.with_overrides(overrides), weights_uri)
        else:
            budget = {"train.minutes": base_config.train.minutes, "train.steps": base_config.train.steps}
            plan = self._plan_all_stages(self.config.with_overrides(overrides | budget), weights_uri)
        if trial.is_shared:
            shared_plan = record.plan.model_copy(update={"stages": record.plan.stages[: record.shared]})
            plan = _scale_plan(shared_plan, 0, 1)
        else:
            plan = _scale_plan(plan, record.shared, record.rungs[trial.rung])
        uses_shared_stages = record.shared and not trial.is_shared
        return TrialSpec(
            run_directory=run_directory,
            plan=plan,
            initial_weights_uri=weights_uri,
            shared_checkpoint_directory=RunDirectory(shared_directory).checkpoint_directory
            if uses_shared_stages
            else None,
        )

    def _get_run_directory(self, trial: Trial) -> str:
        return f"{self.directory.checkpoint_directory}/{trial.name}/{trial.rung}"

    def _plan_after_shared_stages(self, config: Config, weights_uri: str) -> Plan:
        """Apply `config` to the default trial's plan, so that the shared stages stay exactly as they ran."""
        base_plan = self.record.plan
        shared_count = self.record.shared
        validate_thresholds(config, self.scan_result)
        if not filesystem.is_file(weights_uri):
            network = create_initial_network(base_plan.card.network, base_plan.config)
            filesystem.write_bytes(weights_uri, serialize_state_dict(network.state_dict()))
        stages = (*base_plan.stages[:shared_count], *expand_stages(config, self.manifest)[shared_count:])
        return base_plan.model_copy(update={"config": config, "stages": stages})

    def _plan_all_stages(self, config: Config, weights_uri: str) -> Plan:
        validate_stages(config)
        plan, network = create_plan(config, self.scan_result, self.manifest, self.record.hardware)
        filesystem.write_bytes(weights_uri, serialize_state_dict(network.state_dict()))
        return plan.model_copy(update={"scored_images": self.record.plan.scored_images})


def run_trial(spec: TrialSpec, manifest: Manifest, run_job: Callable[[TrainingJob], float | None]) -> TrialResult:
    """Train with `run_job`, from the checkpoint of an earlier attempt at the same run if there is one.

    `run_job` may return seconds that it waited for workers, which are not part of the run's cost.
    """
    start_time = time.time()
    run_directory = RunDirectory(spec.run_directory)
    initial_weights = filesystem.read_bytes(spec.initial_weights_uri)
    job = TrainingJob(spec.plan, manifest, run_directory, initial_weights, [], start_time, SHUTDOWN_RESERVE_SECONDS)
    job = replace(job, is_trial=True, shared_checkpoint_directory=spec.shared_checkpoint_directory)
    start_time += run_job(job) or 0

    state = read_checkpoint(run_directory.checkpoint_directory)[0]
    stage_results = state.finished
    if spec.shared_checkpoint_directory:
        shared_state = read_checkpoint(spec.shared_checkpoint_directory)[0]
        stage_results = stage_results[len(shared_state.finished) :]
    training_results = [result for result in stage_results if result.kind is StageKind.TRAINING]
    scores = training_results[-1].scores if training_results else None
    if not scores:
        raise InputError("The run has no score: no unlabelled image was usable, or no validation pixel has a label.")
    return TrialResult(
        scores=dict(scores),
        steps=sum(result.steps for result in training_results),
        seconds=max(state.seconds, time.time() - start_time),
        busy_seconds=sum(result.ended - result.started for result in stage_results),
    )


def _scale_plan(plan: Plan, shared_count: int, length: float) -> Plan:
    """Scale the stages after the first `shared_count` to the fraction `length` of their budget.

    Only the last training stage is validated, unless a stage starts from the best earlier one.
    """
    config = plan.config
    trial_stages = plan.stages[shared_count:]
    last_training_stages = [stage for stage in trial_stages if stage.kind is StageKind.TRAINING][-1:]
    needs_all_scores = any(stage.start == "best" for stage in (*config.stages, *config.round))
    scaled_stages = [
        stage.model_copy(
            update={
                "steps": stage.steps and max(1, round(stage.steps * length)),
                "scored": needs_all_scores or stage in last_training_stages,
            }
        )
        for stage in trial_stages
    ]
    if length < 1:  # the EMA window spans the same fraction of a stage as in a full-length run
        config = config.with_overrides({key: max(0, 1 - (1 - config.get_value(key)) / length) for key in EMA_KEYS})
    if config.train.minutes:
        trial_fraction = sum(stage.share for stage in trial_stages)
        config = config.with_overrides({"train.minutes": config.train.minutes * length * trial_fraction})
    return plan.model_copy(update={"config": config, "stages": (*plan.stages[:shared_count], *scaled_stages)})
