"""The output directory (`--out`) of a training run: its run specification, plan, manifest and results."""

from dataclasses import dataclass
from typing import Any

import yaml

from raypipe.config import Config
from raypipe.data.datasets.manifest import MANIFEST_FILENAME, Manifest
from raypipe.model_store.locator import PRE_REFIT_DIRECTORY_NAME
from raypipe.storage import filesystem
from raypipe.storage.output_checks import find_existing_files, validate_no_conflicts, validate_same_run_spec
from raypipe.storage.versioned_json import read_versioned_json, read_versioned_json_if_exists, write_versioned_json
from raypipe.training.plan import Plan

FORMAT_VERSION = 1
_OUTPUT_FILES = (
    "metrics.json",
    "report.html",
    "config.yaml",
    MANIFEST_FILENAME,
    "model/model.json",
    "model/weights.safetensors",
    f"{PRE_REFIT_DIRECTORY_NAME}/model.json",
)


@dataclass(frozen=True)
class RunDirectory:
    """A local or S3 run directory. `run.json` marks the run as started, and `metrics.json` as complete."""

    uri: str

    @property
    def model_directory(self) -> str:
        return f"{self.uri}/model"

    @property
    def checkpoint_directory(self) -> str:
        """The checkpoints and pseudo-labels, removed when the run is complete."""
        return f"{self.uri}/checkpoints"

    @property
    def _run_spec_uri(self) -> str:
        return f"{self.uri}/run.json"

    @property
    def _metrics_uri(self) -> str:
        return f"{self.uri}/metrics.json"

    def is_started(self) -> bool:
        return filesystem.is_file(self._run_spec_uri)

    def load_run_spec(self, run_spec: dict[str, Any]) -> tuple[Plan, Manifest] | None:
        """Return the plan and manifest of an earlier attempt at `run_spec`, or None if there is none to resume.

        Raises:
            InputError: The directory contains a run with other settings, or files that the run would overwrite.
        """
        if not self.is_started():
            validate_no_conflicts(self.uri, self._list_existing_outputs())
            return None
        document = read_versioned_json(self._run_spec_uri, FORMAT_VERSION)
        validate_same_run_spec(self.uri, "run", document["request"], run_spec)
        manifest = Manifest.read_if_exists(self.uri)
        if manifest is None:
            return None
        return Plan.model_validate(document["plan"]), manifest

    def save_run_spec(self, run_spec: dict[str, Any], plan: Plan, manifest: Manifest) -> None:
        """Write `run.json` and the manifest, from which an interrupted run resumes."""
        document = {"format_version": FORMAT_VERSION, "request": run_spec, "plan": plan.model_dump()}
        write_versioned_json(self._run_spec_uri, document)
        manifest.write(self.uri)

    def write_config(self, config: Config) -> None:
        config_yaml = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
        filesystem.write_bytes(f"{self.uri}/config.yaml", config_yaml.encode())

    def write_results(self, metrics: dict[str, Any], report: bytes) -> None:
        """Write `report.html`, and then `metrics.json`, which marks the run as complete."""
        filesystem.write_bytes(f"{self.uri}/report.html", report)
        write_versioned_json(self._metrics_uri, {"format_version": FORMAT_VERSION, **metrics})

    def read_metrics(self) -> dict[str, Any] | None:
        """Return the content of `metrics.json`, or None if the run is not complete."""
        return read_versioned_json_if_exists(self._metrics_uri, FORMAT_VERSION)

    def _list_existing_outputs(self) -> list[str]:
        uris = find_existing_files(self.uri, _OUTPUT_FILES)
        uris += [file.uri for file in filesystem.list_files(self.checkpoint_directory)]
        uris += [file.uri for file in filesystem.list_files(f"{self.uri}/stages") if file.path.endswith("model.json")]
        return uris
