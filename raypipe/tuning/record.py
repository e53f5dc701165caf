"""`sweep.json`: the request, the plan and every result so far. A sweep resumes from it.

The field names of the models in this module are the keys of that file.
"""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from raypipe.data.datasets.manifest import Manifest
from raypipe.storage import filesystem
from raypipe.storage.output_checks import find_existing_files, validate_no_conflicts, validate_same_run_spec
from raypipe.storage.versioned_json import read_versioned_json, read_versioned_json_if_exists, write_versioned_json
from raypipe.training.plan import Plan, WorkerResources
from raypipe.tuning.space import ParameterValues, SampledParameters, SearchSpace

FORMAT_VERSION = 1
_OUTPUT_FILES = ("best.yaml", "trials.csv", "report.html", "summary.json", "manifest.parquet", "run.json")

TrialStatus = Literal["running", "waiting", "finished", "stopped", "out of time", "failed"]


class TrialResult(BaseModel):
    """The result of one run: a trial at one rung."""

    scores: dict[str, Any] | None
    steps: int
    seconds: float
    busy_seconds: float  # training and pseudo-labelling; the remainder is startup, validation and checkpointing

    def get_scalar_metrics(self) -> dict[str, float]:
        """Return the validation metrics that are single numbers."""
        return {name: value for name, value in (self.scores or {}).items() if isinstance(value, float)}


class Trial(BaseModel):
    """One configuration with one seed."""

    number: int  # 0 runs the shared stages, 1 has the default values, and the others are sampled
    values: ParameterValues = {}
    point: SampledParameters | None = None  # sampled parameters
    repeat: int = 0  # seed offset
    rung: int = 0  # the current rung, or the last one
    outcomes: dict[int, TrialResult] = {}  # results by rung
    status: TrialStatus = "running"
    error: str | None = None

    @property
    def name(self) -> str:
        return "shared" if self.is_shared else f"trial-{self.number}-{self.repeat}"

    @property
    def is_shared(self) -> bool:
        return self.number == 0

    @property
    def is_default(self) -> bool:
        return self.number == 1


class SweepRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    request: dict[str, Any]
    space: SearchSpace
    count: int  # --trials
    minutes: float | None
    hardware: WorkerResources  # of one trial
    plan: Plan  # of a full-length trial with the default values
    shared: int  # the number of leading stages of `plan` that run once for all trials
    rungs: tuple[float, ...]  # the run length at each rung, as a fraction of the full length
    trials: list[Trial] = []
    seconds: float = 0

    @property
    def top_rung(self) -> int:
        return len(self.rungs) - 1

    @property
    def metric_sign(self) -> int:
        """-1 if the metric is minimised, otherwise 1."""
        return -1 if self.space.metric == "vi" else 1

    @property
    def trial_seconds(self) -> float | None:
        """The time budget of a full-length run, without the shared stages. None for a budget in steps."""
        minutes = self.plan.config.train.minutes
        return minutes and 60 * minutes * sum(stage.share for stage in self.plan.stages[self.shared :])

    def get_search_trials(self) -> list[Trial]:
        """Return the default and the sampled trials, without the shared stages and the repeats with other seeds."""
        return [trial for trial in self.trials if not trial.is_shared and not trial.repeat]

    def count_evaluated_trials(self) -> int:
        """Count the search trials that have a result or an error."""
        return sum(bool(trial.outcomes or trial.error) for trial in self.get_search_trials())

    def get_parameters(self, trial: Trial) -> ParameterValues:
        """Return the trial's value for every searched key, default values included."""
        return {
            key: trial.values[key] if key in trial.values else self.plan.config.get_value(key)
            for key in self.space.search
        }

    def get_score(self, result: TrialResult) -> float:
        return float((result.scores or {})[self.space.metric])

    def get_objective(self, trial: Trial, rung: int) -> float:
        """Return the trial's score at `rung`, signed so that higher is better."""
        return self.metric_sign * self.get_score(trial.outcomes[rung])

    def get_best_trial(self) -> Trial | None:
        """Return the best trial with the first seed. A result at a higher rung outranks any at a lower one."""

        def get_sort_key(trial: Trial) -> tuple[int, float]:
            rung = max(trial.outcomes)
            return rung, self.get_objective(trial, rung)

        candidates = [trial for trial in self.get_search_trials() if trial.outcomes and trial.status != "failed"]
        return max(candidates, key=get_sort_key, default=None)


@dataclass(frozen=True)
class SweepDirectory:
    """The `--out` of a sweep."""

    uri: str

    @property
    def record_uri(self) -> str:
        return f"{self.uri}/sweep.json"

    @property
    def summary_uri(self) -> str:
        return f"{self.uri}/summary.json"

    @property
    def checkpoint_directory(self) -> str:
        """The trials' weights and pseudo-labels, removed when the sweep is complete."""
        return f"{self.uri}/checkpoints"

    @property
    def tensorboard_directory(self) -> str:
        return f"{self.uri}/tensorboard"

    def load_record(self, request: dict[str, Any]) -> SweepRecord | None:
        """Return the record of an earlier attempt at `request`, or None if there is none to resume.

        Raises:
            InputError: The directory contains another request, or files that the sweep would overwrite.
        """
        if not filesystem.is_file(self.record_uri):
            validate_no_conflicts(self.uri, self._list_existing_outputs())
            return None
        fields = read_versioned_json(self.record_uri, FORMAT_VERSION)
        validate_same_run_spec(self.uri, "sweep", fields["request"], request)
        return SweepRecord.model_validate(fields) if filesystem.is_file(f"{self.uri}/manifest.parquet") else None

    def initialize(self, record: SweepRecord, manifest: Manifest) -> None:
        self.save_record(record)
        manifest.write(self.uri)

    def save_record(self, record: SweepRecord) -> None:
        write_versioned_json(self.record_uri, record.model_dump(mode="json"))

    def load_manifest(self) -> Manifest:
        return Manifest.read(self.uri)

    def load_summary(self) -> dict[str, Any] | None:
        """Return the content of `summary.json`, which exists once the sweep is complete."""
        return read_versioned_json_if_exists(self.summary_uri, FORMAT_VERSION)

    def _list_existing_outputs(self) -> list[str]:
        uris = find_existing_files(self.uri, _OUTPUT_FILES)
        uris += [file.uri for file in filesystem.list_files(self.checkpoint_directory)]
        event_files = filesystem.list_files(self.tensorboard_directory)
        uris += [file.uri for file in event_files if file.path.startswith("trial-")]
        return uris
