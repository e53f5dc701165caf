"""The `retrain` command. torch and Ray are imported only after dataset changes have been detected."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from raypipe.commands.validation import build_run_spec, resolve_output_directory, validate_worker_count
from raypipe.config import Overrides, load_config
from raypipe.data.datasets.layout import DatasetUris
from raypipe.errors import Failure, InputError
from raypipe.model_store.locator import resolve_model_directory
from raypipe.model_store.registry import DriftMetrics, NewImageCounts, Registry, RegistryIndex, VersionInfo
from raypipe.retraining.change_detection import DatasetChanges, RetrainOptions, SkipDecision, detect_dataset_changes
from raypipe.retraining.changes import compute_digest, count_new_images, get_sample_key
from raypipe.retraining.schedule import parse_interval, run_periodically
from raypipe.storage import filesystem
from raypipe.storage.filesystem import PathOrUri
from raypipe.storage.lease import acquire_lease
from raypipe.utils.formatting import format_count

logger = logging.getLogger(__name__)

# The time reserved for the promotion check when no earlier version has measured its duration.
DEFAULT_PROMOTION_CHECK_SECONDS = 3


@dataclass(frozen=True)
class _RetrainResult:
    status: Literal["promoted", "rejected", "unchanged", "busy"]
    current_version_number: int | None
    reason: str
    candidate: VersionInfo | None = None  # None if nothing was trained

    def to_dict(self) -> dict[str, Any]:
        """Return the documented result of `retrain`."""
        candidate_fields = self.candidate or {"version": None}
        return {
            **candidate_fields,
            "status": self.status,
            "current": self.current_version_number,
            "reason": self.reason,
        }


def retrain(
    data: PathOrUri | None = None,
    registry: PathOrUri | None = None,
    *,
    every: str | None = None,
    min_new: int = 1,
    force: bool = False,
    cold: bool = False,
    renew_held_out: bool = False,
    recipe: PathOrUri = "auto",
    minutes: float | None = None,
    steps: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    init: PathOrUri | None = None,
    folds: int | None = None,
    local: bool = False,
    images: PathOrUri | None = None,
    masks: PathOrUri | None = None,
    unlabeled: PathOrUri | None = None,
    set: Overrides = (),
    started: float | None = None,
    on_result: Callable[[dict[str, Any]], None] = lambda result: None,
) -> dict[str, Any]:
    """Train a new version if the dataset has changed, and make it current if it passes the promotion check.

    Args:
        data: The dataset directory, as a local path or an `s3://` URI. Optional if `images` is given.
        registry: The registry directory or `s3://` URI. It is created if it does not exist.
        every: An interval such as "6h". If given, retraining repeats at this interval and the call never returns.
        min_new: The minimum number of new images or changed labels that starts a run.
        force: Train once even if nothing is new.
        cold: Do not warm-start from the current version.
        renew_held_out: Train once, and replace the registry's evaluation set with a new selection.
        recipe: The name of a built-in recipe, or a YAML file.
        minutes: The time budget of each run, including the promotion check.
        steps: The budget of each run in optimiser steps.
        workers: The number of data-parallel workers. By default it is derived from the available hardware.
        seed: The random seed.
        init: The model that the first version warm-starts from. Ignored once the registry has a current version.
        folds: The number of cross-validation folds. More than one implies `cold`.
        local: Train in this process, without Ray.
        images: The image directory, if it is not in `data`.
        masks: The directory of masks or annotations, or one annotation file, if it is not in `data`.
        unlabeled: A directory of unlabelled images, if it is not in `data`.
        set: Configuration overrides, as `key=value` strings or a mapping.
        started: The Unix time from which the first run's `minutes` are counted. By default, the time of this call.
        on_result: Called with each result. With `every`, an attempt that raises is reported as
            `{"status": "failed", "reason": ...}`.

    Returns:
        `status` ("promoted", "rejected", "unchanged", or "busy" if another process is retraining), `reason`,
        `current` (the current version's number) and `version` (the candidate's number, or None). If a candidate was
        trained, the result also has its other fields from `raypipe.registry("list", ...)`.

    Raises:
        InputError: The options or the dataset are invalid, or the classes differ from the current version's.
        Failure: Training or storage failed, or another process took over the lease.
    """
    started = started or time.time()
    interval_seconds = None if every is None else parse_interval(every)
    if min_new < 1:
        raise InputError("--min-new must be 1 or more.")
    validate_worker_count(workers, local)
    config = load_config(recipe, set, minutes=minutes, steps=steps, seed=seed, folds=folds)
    if config.train.refit is True or config.train.shared_teacher:
        raise InputError(
            "Versions are scored on an evaluation set, so train.refit and train.shared_teacher must be off."
        )
    sources = DatasetUris.from_paths(data, images, masks, unlabeled)
    runner = _RetrainRunner(Registry(resolve_output_directory(registry, sources, "--registry")), workers, local)
    recurring_options = RetrainOptions(
        sources=sources,
        config=config.with_overrides({"train.refit": False}),
        min_new_images=min_new,
        cold_start=cold,
        renew_evaluation_set=False,
        init_model_uri=resolve_model_directory(init) if init else None,
    )
    options = replace(
        recurring_options,
        min_new_images=0 if force or renew_held_out else min_new,
        renew_evaluation_set=renew_held_out,
    )
    if interval_seconds is None:
        result = runner.run_once(options, started).to_dict()
        on_result(result)
        return result

    from raypipe.training.stages import validate_stages

    validate_stages(config)

    def run_scheduled_attempt() -> None:
        nonlocal options, started
        start_time = started or time.time()
        started = None  # it applies to the first attempt only
        attempt_result = runner.run_once(options, start_time)
        if attempt_result.candidate:  # `force` and `renew_held_out` apply until they have produced a version
            options = recurring_options
        on_result(attempt_result.to_dict())

    def report_failure(error: Exception) -> None:
        on_result({"status": "failed", "reason": str(error)})

    run_periodically(run_scheduled_attempt, interval_seconds, report_failure)


@dataclass(frozen=True)
class _RetrainRunner:
    registry: Registry
    worker_count: int | None
    local: bool

    def run_once(self, options: RetrainOptions, start_time: float) -> _RetrainResult:
        """Detect changes, train a candidate while holding the lease, and register it."""
        index = self.registry.read_index() if self.registry.exists() else RegistryIndex()
        changes = detect_dataset_changes(self.registry, index, options)
        if isinstance(changes, SkipDecision):
            return _skip_training("unchanged", changes.reason, index)

        from raypipe.retraining.promotion import register_candidate
        from raypipe.training.stages import validate_stages

        validate_stages(options.config)
        self.registry.create()
        lease_request_time = time.time()
        with acquire_lease(f"{self.registry.uri}/lease.json") as is_lease_held:
            if not is_lease_held():
                return _skip_training("busy", "Another retraining is using this registry", index)
            if self.registry.read_index() == index:
                new_image_counts = count_new_images(changes.manifest)
                drift = self._report_changes(index, changes, new_image_counts)
                # The wait for the lease and the drift measurement are not charged to the time budget.
                budget_start_time = start_time + time.time() - lease_request_time
                run_uri = self._train_candidate(index, options.sources, changes, budget_start_time)
                if not is_lease_held():
                    raise Failure("This retraining's lease expired and another took over, so its result is not used.")
                candidate = register_candidate(
                    self.registry,
                    index,
                    f"{run_uri}/model",
                    renew_evaluation_set=options.renew_evaluation_set,
                    new_image_counts=new_image_counts,
                    drift=drift,
                    listing_digest=changes.listing_digest,
                )
                filesystem.remove_directory(run_uri)
                return _RetrainResult(
                    status="promoted" if candidate["current"] else "rejected",
                    current_version_number=self.registry.read_index().current,
                    reason=candidate["reason"],
                    candidate=candidate,
                )
        # Another process updated the index in the meantime, so the detected changes are stale.
        return self.run_once(options, start_time)

    def _report_changes(
        self, index: RegistryIndex, changes: DatasetChanges, new_image_counts: NewImageCounts
    ) -> DriftMetrics | None:
        """Log the new image counts and the drift since the current version, and return the drift."""
        from raypipe.inference.segmenter import load
        from raypipe.retraining.drift import format_drift, measure_drift

        current_version = index.get_current_version()
        if current_version is None:
            return None
        labeled_text = format_count(new_image_counts.labeled, "new or changed label")
        unlabeled_text = format_count(new_image_counts.unlabeled, "new unlabelled image")
        logger.info("%s and %s since version %d.", labeled_text, unlabeled_text, current_version.version)
        drift = measure_drift(load(self.registry.get_version_directory(current_version)), changes.manifest)
        if drift:
            logger.info("%s", format_drift(drift))
        return drift

    def _train_candidate(
        self, index: RegistryIndex, sources: DatasetUris, changes: DatasetChanges, start_time: float
    ) -> str:
        """Train a candidate, and return its run directory.

        The directory is named by a digest of the run specification and the data, so that a repeated command resumes.
        """
        from raypipe.commands.training_run import run_training
        from raypipe.training.run_directory import RunDirectory

        current_version = index.get_current_version()
        manifest = changes.manifest
        if not (current_version and changes.init_model_uri):
            # Without a warm start from the current version, no image is newer to the model than another.
            manifest = replace(manifest, samples=[replace(sample, new=False) for sample in manifest.samples])
        run_spec = {**build_run_spec(changes.config, sources), "init": changes.init_model_uri}
        sample_keys = [
            (sample.uri, sample.mask_uri, sample.role, get_sample_key(sample)) for sample in manifest.samples
        ]
        run_name = compute_digest([run_spec, len(index.versions), *sample_keys])

        runs_directory = self.registry.unfinished_runs_directory
        _, existing_run_names = filesystem.list_directory(runs_directory)
        for stale_run_name in set(existing_run_names) - {run_name}:
            filesystem.remove_directory(f"{runs_directory}/{stale_run_name}")

        run_directory = RunDirectory(f"{runs_directory}/{run_name}")
        if not run_directory.read_metrics():
            reserved_seconds = current_version.gate_seconds if current_version else DEFAULT_PROMOTION_CHECK_SECONDS
            run_training(
                run_directory,
                run_spec,
                changes.config,
                load_dataset=lambda *_: (changes.dataset, manifest),
                init_model_uri=changes.init_model_uri,
                worker_count=self.worker_count,
                local=self.local,
                start_time=start_time,
                reserved_seconds=reserved_seconds,
            )
        return run_directory.uri


def _skip_training(status: Literal["unchanged", "busy"], reason: str, index: RegistryIndex) -> _RetrainResult:
    logger.info("%s, so nothing is trained.", reason)
    return _RetrainResult(status, index.current, reason)
