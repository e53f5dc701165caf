"""Plan a new sweep: the full-length trial, its shared stages, and the rungs."""

from dataclasses import dataclass

from raypipe.config import Config, StageKind
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.scan import DatasetScan
from raypipe.errors import InputError
from raypipe.training.plan import Plan, WorkerResources
from raypipe.training.planner import create_plan
from raypipe.tuning.parameter_dependencies import count_shared_stages
from raypipe.tuning.space import SearchSpace
from raypipe.tuning.successive_halving import MIN_RUN_SECONDS, MIN_RUN_STEPS, Rungs, fit_rungs_to_budget, select_rungs

SINGLE_WORKER_STARTUP_SECONDS = 1.5  # of each run
WORKER_GROUP_STARTUP_SECONDS = 20  # of each run that starts Ray Train
MIN_TRIAL_SECONDS = 1  # used when the budget is too small for any trial


@dataclass(frozen=True)
class SweepPlan:
    trial_plan: Plan  # of a full-length trial with the default values
    shared_stage_count: int
    rungs: Rungs


@dataclass(frozen=True)
class SweepPlanner:
    config: Config
    space: SearchSpace
    scan_result: DatasetScan
    manifest: Manifest
    worker_resources: WorkerResources  # of one trial
    trial_count: int
    slot_count: int

    @property
    def _startup_seconds(self) -> float:
        return SINGLE_WORKER_STARTUP_SECONDS if self.worker_resources.workers == 1 else WORKER_GROUP_STARTUP_SECONDS

    def plan_with_trial_budget(self) -> SweepPlan:
        """Plan a sweep whose full-length trial has the steps or minutes of `config`."""
        plan = self._plan_trial(self.config)
        shared_count = self._count_shared_stages(plan)
        trial_stages = plan.stages[shared_count:]
        if plan.steps:
            steps = sum(stage.steps or 0 for stage in trial_stages if stage.kind is StageKind.TRAINING)
            rungs = select_rungs(self.trial_count, steps, MIN_RUN_STEPS)
        else:
            seconds = 60 * (plan.config.train.minutes or 0) * sum(stage.share for stage in trial_stages)
            rungs = select_rungs(self.trial_count, seconds, max(MIN_RUN_SECONDS, self._startup_seconds))
        return SweepPlan(plan, shared_count, rungs)

    def plan_with_sweep_budget(self, budget_seconds: float) -> SweepPlan:
        """Plan a sweep whose runs take `budget_seconds` in total."""
        # The plan depends on the trial length, which depends on the plan's shared fraction. Start from an estimate.
        estimated_fraction = 0.5 if self.config.round else 0
        config, _ = self._fit_to_budget(self.config, budget_seconds, estimated_fraction)
        plan = self._plan_trial(config)
        shared_count = self._count_shared_stages(plan)
        if estimated_fraction and not shared_count:
            config, rungs = self._fit_to_budget(self.config, budget_seconds, 0)
            return SweepPlan(self._plan_trial(config), 0, rungs)
        shared_fraction = 1 - sum(stage.share for stage in plan.stages[shared_count:]) if shared_count else 0
        config, rungs = self._fit_to_budget(plan.config, budget_seconds, shared_fraction)
        return SweepPlan(plan.model_copy(update={"config": config}), shared_count, rungs)

    def _plan_trial(self, config: Config) -> Plan:
        return create_plan(config, self.scan_result, self.manifest, self.worker_resources)[0]

    def _count_shared_stages(self, plan: Plan) -> int:
        shared_count = count_shared_stages(plan, self.space)
        if all(stage.kind is StageKind.PSEUDO_LABELING for stage in plan.stages[shared_count:]):
            raise InputError("With so few steps, no stage of a trial depends on the searched settings. Raise --steps.")
        return shared_count

    def _fit_to_budget(self, config: Config, budget_seconds: float, shared_fraction: float) -> tuple[Config, Rungs]:
        slot_count = min(self.slot_count, self.trial_count)
        full_seconds, rungs = fit_rungs_to_budget(
            budget_seconds, shared_fraction, self.trial_count, slot_count, self._startup_seconds
        )
        return config.with_overrides({"train.minutes": max(full_seconds, MIN_TRIAL_SECONDS) / 60}), rungs
