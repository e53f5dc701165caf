"""Helpers for sweep tests: records, a simulation without Ray or training, and TensorBoard's view of a sweep."""

import math
import random
import time
from dataclasses import dataclass

from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from raypipe.config import Config, load_config
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.scan import DatasetScan, scan_and_validate_dataset
from raypipe.data.datasets.splits import build_manifest
from raypipe.training.plan import Plan, WorkerResources
from raypipe.training.planner import create_plan
from raypipe.tuning.parameter_dependencies import count_shared_stages
from raypipe.tuning.record import SweepDirectory, SweepRecord, TrialResult
from raypipe.tuning.scheduler import SweepScheduler
from raypipe.tuning.space import SearchSpace
from raypipe.tuning.trial_spec import TrialSpecBuilder
from support import TINY_SETTINGS

ONE_CORE = WorkerResources(device="cpu", workers=1, cores=1)
THRESHOLD_KEY = "pseudo_labels.threshold"
THRESHOLD_SEARCH = {THRESHOLD_KEY: {"low": 0.5, "high": 0.99}}
FULL_RUN_SECONDS = 40


@dataclass(frozen=True)
class PlannedDataset:
    config: Config
    scan_result: DatasetScan
    manifest: Manifest
    plan: Plan

    def build_record(self, search=THRESHOLD_SEARCH, trial_count=12, minutes=None, rungs=(0.25, 1), metric="miou"):
        space = SearchSpace(search=search, metric=metric).resolve_domains(self.config)
        return SweepRecord(
            request={},
            space=space,
            count=trial_count,
            minutes=minutes,
            hardware=ONE_CORE,
            plan=self.plan,
            shared=count_shared_stages(self.plan, space),
            rungs=rungs,
        )

    def create_spec_builder(self, record, directory):
        return TrialSpecBuilder(record, directory, self.config, self.scan_result, self.manifest)


def plan_dataset(data_directory):
    config = load_config("auto", {**TINY_SETTINGS, "train.refit": False}, steps=40)
    scan_result = scan_and_validate_dataset(DatasetUris.from_paths(data_directory), config.data)
    manifest = build_manifest(scan_result, "auto")
    return PlannedDataset(config, scan_result, manifest, create_plan(config, scan_result, manifest, ONE_CORE)[0])


class UnsavedDirectory(SweepDirectory):
    def save_record(self, record):
        pass


@dataclass
class FakeClock:
    now: float = 0

    def time(self):
        return self.now


def simulate_sweep(record, directory, get_score, slot_count=1, max_run_count=math.inf, clock=None, seed=0):
    """Fill the slots as Tune does, and end the active runs in random order. A score of None fails the run.

    Returns the name and rung of each run, in the order in which they ended.
    """
    scheduler = SweepScheduler(record, directory, slot_count, clock.now if clock else time.time())
    rng = random.Random(seed)
    active_trials = []
    ended_runs = []
    while len(ended_runs) < max_run_count:
        active_trials += iter(scheduler.start_next_run, None)
        if not active_trials:
            break
        assert len(active_trials) <= slot_count
        trial = active_trials.pop(rng.randrange(len(active_trials)))
        ended_runs.append((trial.name, trial.rung))
        seconds = FULL_RUN_SECONDS * record.rungs[trial.rung]
        if clock:
            clock.now += seconds
        score = get_score(record.get_parameters(trial), trial)
        if score is None:
            scheduler.on_trial_failure(trial, "diverged")
        else:
            scores = {record.space.metric: float(score), "images": 1}
            scheduler.on_trial_result(trial, TrialResult(scores=scores, steps=1, seconds=seconds, busy_seconds=seconds))
    return ended_runs


def score_threshold(parameters, trial):
    """The maximum is at a threshold of 0.6, and each further seed adds 0.001."""
    return 0.9 - abs(parameters[THRESHOLD_KEY] - 0.6) + 0.001 * trial.repeat


@dataclass(frozen=True)
class HParamsRow:
    parameters: dict
    metrics: dict
    session_statuses: list


def read_hparams_table(log_directory):
    """Return the rows of TensorBoard's hyperparameter view by name, as its plugin computes them."""
    multiplexer = EventMultiplexer().AddRunsFromDirectory(str(log_directory)).Reload()
    context = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(multiplexer, str(log_directory))))
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=1000)
    response = list_session_groups.Handler(RequestContext(), context, "", request).run()
    return {
        group.name: HParamsRow(
            parameters={key: getattr(value, value.WhichOneof("kind")) for key, value in group.hparams.items()},
            metrics={metric.name.tag: metric.value for metric in group.metric_values},
            session_statuses=[api_pb2.Status.Name(session.status) for session in group.sessions],
        )
        for group in response.session_groups
    }
