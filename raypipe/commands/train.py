"""The `train` command."""

import logging
import time
from typing import Any

from raypipe.commands.training_run import run_training
from raypipe.commands.validation import build_run_spec, resolve_output_directory, validate_worker_count
from raypipe.config import Overrides, load_config
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.scan import DatasetScan, scan_and_validate_dataset
from raypipe.data.datasets.splits import build_manifest
from raypipe.data.labels.schema import LabelSchema
from raypipe.model_store.locator import resolve_model_directory
from raypipe.storage import filesystem
from raypipe.storage.filesystem import PathOrUri
from raypipe.training.run_directory import RunDirectory
from raypipe.training.stages import validate_stages

logger = logging.getLogger(__name__)


def train(
    data: PathOrUri | None = None,
    out: PathOrUri | None = None,
    *,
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
) -> dict[str, Any]:
    """Train a segmentation model, or resume the run in `out` if it has the same settings and sources.

    Args:
        data: The dataset directory, as a local path or an `s3://` URI. Optional if `images` is given.
        out: The output directory or `s3://` URI, for the model, the metrics and the report.
        recipe: The name of a built-in recipe, or a YAML file.
        minutes: The time budget. By default, the recipe's budget applies.
        steps: The budget in optimiser steps, as an alternative to `minutes`.
        workers: The number of data-parallel workers. By default it is derived from the available hardware.
        seed: The random seed.
        init: A run directory, model directory or registry whose model initialises the weights.
        folds: The number of cross-validation folds. With more than one, the model is an ensemble of the folds.
        local: Train in this process, without Ray.
        images: The image directory, if it is not in `data`.
        masks: The directory of masks or annotations, or one annotation file, if it is not in `data`.
        unlabeled: A directory of unlabelled images, if it is not in `data`.
        set: Configuration overrides, as `key=value` strings or a mapping with dotted keys.
        started: The Unix time from which `minutes` are counted. By default, the time of this call.

    Returns:
        The content of `metrics.json`: `format_version` and the keys of `RunSummary`. If the run in `out` is already
        complete, nothing is trained.

    Raises:
        InputError: The options or the dataset are invalid, or `out` contains a run with other settings.
        Failure: Training diverged or ran out of GPU memory, or the cluster or the storage failed.
    """
    start_time = started or time.time()
    config = load_config(recipe, set, minutes=minutes, steps=steps, seed=seed, folds=folds)
    validate_stages(config)
    validate_worker_count(workers, local)
    sources = DatasetUris.from_paths(data, images, masks, unlabeled)
    run_directory = RunDirectory(resolve_output_directory(out, sources))
    init_model_uri = resolve_model_directory(init) if init else None
    run_spec = {**build_run_spec(config, sources), "init": init_model_uri}
    if run_directory.load_run_spec(run_spec) and (metrics := run_directory.read_metrics()):
        # The earlier command may have been interrupted just before it removed the checkpoints.
        filesystem.remove_directory(run_directory.checkpoint_directory)
        logger.info(
            "The run in %s is already complete. To train on new images, choose another --out, or use retrain.",
            run_directory.uri,
        )
        return metrics

    def load_dataset(schema: LabelSchema | None, initial_fingerprints: list[bytes]) -> tuple[DatasetScan, Manifest]:
        dataset = scan_and_validate_dataset(sources, config.data, schema)
        return dataset, build_manifest(dataset, config.data.held_out, initial_fingerprints, config.train.folds)

    metrics = run_training(
        run_directory,
        run_spec,
        config,
        load_dataset=load_dataset,
        init_model_uri=init_model_uri,
        worker_count=workers,
        local=local,
        start_time=start_time,
    )
    logger.info("The model is in %s, and a report in %s/report.html", run_directory.model_directory, run_directory.uri)
    return metrics
