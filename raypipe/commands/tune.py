"""The `tune` command."""

import logging
import time
from dataclasses import replace
from typing import Any

from raypipe.commands.validation import build_run_spec, format_dataset_summary, resolve_output_directory
from raypipe.config import Config, Overrides, load_config, parse_overrides
from raypipe.data.datasets.inspection import validate_samples_unchanged
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.scan import DatasetScan, scan_and_validate_dataset
from raypipe.data.datasets.splits import MIN_IMAGES_FOR_VALIDATION_SPLIT, build_manifest
from raypipe.errors import Failure, InputError
from raypipe.models.encoders import resolve_timm_name
from raypipe.models.mit import MIT_STAGE_DEPTHS
from raypipe.report.text import format_trial_length
from raypipe.storage import filesystem
from raypipe.storage.filesystem import PathOrUri
from raypipe.training.plan import WorkerResources
from raypipe.training.planner import validate_thresholds
from raypipe.training.stages import validate_stages
from raypipe.tuning.parameter_dependencies import validate_search_keys
from raypipe.tuning.planner import SweepPlanner
from raypipe.tuning.record import SweepDirectory, SweepRecord
from raypipe.tuning.scheduler import SweepScheduler
from raypipe.tuning.space import SearchSpace, load_search_space
from raypipe.tuning.tensorboard_logger import TensorBoardLogger
from raypipe.tuning.trial_spec import TrialSpecBuilder
from raypipe.tuning.writer import write_results
from raypipe.utils.formatting import format_count, format_item_list

logger = logging.getLogger(__name__)

MAX_TRIAL_COUNT = 1000
OVERHEAD_SECONDS = 16  # of a sweep: planning, starting the actors, and shutting down


def tune(
    data: PathOrUri | None = None,
    out: PathOrUri | None = None,
    *,
    space: PathOrUri = "joint",
    trials: int = 12,
    minutes: float | None = None,
    steps: int | None = None,
    workers: int = 1,
    parallel: int | None = None,
    seed: int | None = None,
    images: PathOrUri | None = None,
    masks: PathOrUri | None = None,
    unlabeled: PathOrUri | None = None,
    set: Overrides = (),
    started: float | None = None,
) -> dict[str, Any]:
    """Run a hyperparameter sweep, or resume the same request in `out`.

    Args:
        data: The dataset directory or S3 URI. `images`, `masks` and `unlabeled` name its parts separately.
        out: The output directory or S3 URI.
        space: The name of a built-in search space, or a YAML file.
        trials: The number of configurations, including the defaults.
        minutes: The wall time of the whole sweep.
        steps: The length of one full-length trial, as an alternative to `minutes`.
        workers: The number of workers of each trial.
        parallel: The number of concurrent trials. By default, as many as the running nodes hold.
        seed: The seed of the sampler and of the trials.
        set: Config overrides for all trials.
        started: The Unix time from which `minutes` is counted. By default, now.

    Returns:
        The content of `summary.json`.
    """
    start_time = started or time.time()
    search_space = load_search_space(space)
    _validate_options(trials, minutes, steps, workers, parallel)
    overrides = {**search_space.set, **parse_overrides(set)}
    user_config = load_config(search_space.recipe, overrides, seed=seed)
    validate_stages(user_config)
    config = load_config(search_space.recipe, {**overrides, "train.refit": False}, seed=seed, steps=steps)
    search_space = search_space.resolve_domains(config)
    _validate_search_space(search_space, config)
    sources = DatasetUris.from_paths(data, images, masks, unlabeled)
    directory = SweepDirectory(resolve_output_directory(out, sources))
    request = {
        **build_run_spec(config, sources),
        "space": search_space.model_dump(mode="json", include={"search", "metric"}),
        "--trials": trials,
        "--minutes": minutes,
        "--workers": workers,
    }
    record = directory.load_record(request)
    if record and (summary := directory.load_summary()):
        filesystem.remove_directory(directory.checkpoint_directory)
        logger.info("The sweep in %s is already complete. %s", directory.uri, summary["verdict"])
        return summary

    scan_result = scan_and_validate_dataset(sources, config.data)
    if record:
        manifest = directory.load_manifest()
        scan_result = _restrict_to_manifest(scan_result, manifest, config)
    else:
        manifest = build_manifest(scan_result, config.data.held_out)
        _validate_dataset(scan_result, manifest, search_space, config)
        logger.info("%s", format_dataset_summary(scan_result, manifest))
    from raypipe.distributed.cluster import connect_to_cluster
    from raypipe.distributed.resources import resolve_trial_resources, wait_for_resources
    from raypipe.distributed.tuner import run_trials

    with connect_to_cluster():
        wait_start_time = time.monotonic()
        worker_resources, slot_count = resolve_trial_resources(workers, parallel)
        wait_for_resources(worker_resources)
        start_time += time.monotonic() - wait_start_time  # the wait for nodes is excluded from the budget
        if record is None:
            planner = SweepPlanner(config, search_space, scan_result, manifest, worker_resources, trials, slot_count)
            record = _create_record(planner, request, minutes, start_time)
            directory.initialize(record, manifest)
        elif record.trial_seconds:
            worker_resources = _match_recorded_resources(worker_resources, record.hardware)
        logger.info("%s", _describe_sweep(record, slot_count))
        scheduler = SweepScheduler(record, directory, slot_count, start_time)
        run_trials(scheduler, TrialSpecBuilder(record, directory, config, scan_result, manifest), worker_resources)
    return _finalize_sweep(directory, record, user_config)


def _validate_options(
    trials: int, minutes: float | None, steps: int | None, workers: int, parallel: int | None
) -> None:
    if not 1 <= trials <= MAX_TRIAL_COUNT:
        raise InputError(f"--trials must be from 1 to {MAX_TRIAL_COUNT:,}.")
    if minutes is not None and not 0 < minutes < float("inf"):
        raise InputError("--minutes must be above 0.")
    if minutes and steps:
        raise InputError("Give --minutes for the whole sweep, or --steps for a trial, not both.")
    if workers < 1 or (parallel is not None and parallel < 1):
        raise InputError("--workers and --parallel must be 1 or more.")


def _validate_search_space(space: SearchSpace, config: Config) -> None:
    if config.train.folds > 1:
        raise InputError("Trials share one split, so train.folds must be 1. Use --folds when you train with best.yaml.")
    validate_search_keys(space, config)
    for key, domain in space.search.items():
        for choice in domain.choices:
            validate_stages(config.with_overrides({key: choice}))
            if key == "model.encoder" and choice not in ("auto", *MIT_STAGE_DEPTHS):
                resolve_timm_name(choice)


def _validate_dataset(scan_result: DatasetScan, manifest: Manifest, space: SearchSpace, config: Config) -> None:
    if not manifest.get_validation_samples():
        raise InputError(
            f"There are no validation images to compare the trials on. Label {MIN_IMAGES_FOR_VALIDATION_SPLIT} "
            "different images or more, put some in val/, or add --set data.held_out=0.3"
        )
    if space.metric == "object_f1" and scan_result.schema.label_kind != "objects":
        raise InputError("The metric object_f1 needs instance labels, but the dataset has class labels. Use miou.")
    validate_search_keys(space, config, manifest, scan_result.channel_count)
    if threshold_domain := space.search.get("pseudo_labels.threshold"):
        for choice in threshold_domain.choices:
            validate_thresholds(config.with_overrides({"pseudo_labels.threshold": choice}), scan_result)


def _restrict_to_manifest(scan_result: DatasetScan, manifest: Manifest, config: Config) -> DatasetScan:
    """Drop the labelled images that were added after the sweep started, and reject changes to the others."""
    validate_samples_unchanged(manifest.filter_by_split("train", "held-out", "val"), config.data.crop_bottom)
    labeled_uris = {sample.uri for sample in manifest.samples if sample.mask_uri}
    labeled = [item for item in scan_result.labeled if item.pair.image.uri in labeled_uris]
    return replace(scan_result, labeled=labeled, schema=manifest.scheme)


def _create_record(
    planner: SweepPlanner, request: dict[str, Any], minutes: float | None, start_time: float
) -> SweepRecord:
    if minutes:
        sweep_plan = planner.plan_with_sweep_budget(60 * minutes - (time.time() - start_time) - OVERHEAD_SECONDS)
    else:
        sweep_plan = planner.plan_with_trial_budget()
    return SweepRecord(
        request=request,
        space=planner.space,
        count=planner.trial_count,
        minutes=minutes,
        hardware=planner.worker_resources,
        plan=sweep_plan.trial_plan,
        shared=sweep_plan.shared_stage_count,
        rungs=sweep_plan.rungs,
    )


def _match_recorded_resources(available: WorkerResources, recorded: WorkerResources) -> WorkerResources:
    """Trials with equal time budgets are comparable only with equal worker resources."""
    if available.device != recorded.device or (available.device == "cpu" and available.cores < recorded.cores):
        resources = "a GPU" if recorded.device == "gpu" else format_count(recorded.cores, "CPU core")
        raise InputError(
            f"The earlier trials had {resources} for each worker. Resume with the same, or choose another --out."
        )
    return available if available.device == "gpu" else recorded


def _describe_sweep(record: SweepRecord, slot_count: int) -> str:
    plan = record.plan
    length = format_count(plan.steps, "step") if plan.steps else f"{plan.config.train.minutes:.1f} minutes"
    lines = [
        plan.format_summary(),
        f"{format_count(record.count, 'trial')}, {slot_count} at a time. A full-length trial is {length}.",
    ]
    if record.shared:
        lines.append(f"Shared by all trials: {', '.join(stage.name for stage in plan.stages[: record.shared])}.")
    if record.top_rung:
        lines.append(f"Each trial first runs {format_trial_length(record.rungs[0])}, and the best are promoted.")
    if record.trials:
        evaluated = format_count(record.count_evaluated_trials(), "trial")
        lines.append(f"Resuming after {evaluated} and {record.seconds / 60:.1f} minutes.")
    return "\n".join(lines)


def _finalize_sweep(directory: SweepDirectory, record: SweepRecord, user_config: Config) -> dict[str, Any]:
    best_trial = record.get_best_trial()
    if best_trial is None:
        # Clear the trials, so that repeating the command retries them.
        TensorBoardLogger(record, directory).remove_runs()
        directory.save_record(record.model_copy(update={"trials": [], "seconds": 0}))
        causes = list(dict.fromkeys(trial.error for trial in record.trials if trial.error))
        raise Failure(format_item_list("Every trial failed", causes))
    summary = write_results(directory, record, best_trial, user_config)
    logger.info("%s", summary["verdict"])
    logger.info("The settings are in %s/best.yaml, and a report in %s/report.html", directory.uri, directory.uri)
    return summary
