"""Start or resume a training run, locally or on Ray, for the `train` and `retrain` commands."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from raypipe.commands.validation import format_dataset_summary
from raypipe.config import Config
from raypipe.data.datasets.inspection import validate_samples_unchanged
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.scan import DatasetScan
from raypipe.data.labels.schema import LabelSchema
from raypipe.model_store.locator import load_training_fingerprints
from raypipe.models.ensemble import Ensemble
from raypipe.models.serialization import ModelMetadata, load_model, serialize_state_dict
from raypipe.models.spec import Network
from raypipe.storage import filesystem
from raypipe.training.metrics_logger import MetricsLogger
from raypipe.training.plan import WorkerResources
from raypipe.training.planner import create_initial_network, create_plan
from raypipe.training.run_directory import RunDirectory
from raypipe.training.runner import TrainingJob, run_locally
from raypipe.utils.device import select_training_device
from raypipe.utils.formatting import format_count

logger = logging.getLogger(__name__)

LOCAL_SHUTDOWN_RESERVE_SECONDS = 1.5
RAY_SHUTDOWN_RESERVE_SECONDS = 5
STEP_COUNT_WARNING_THRESHOLD = 30


def run_training(
    run_directory: RunDirectory,
    run_spec: dict[str, Any],
    config: Config,
    *,
    load_dataset: Callable[[LabelSchema | None, list[bytes]], tuple[DatasetScan, Manifest]],
    init_model_uri: str | None,
    worker_count: int | None,
    local: bool,
    start_time: float,
    reserved_seconds: float = 0,
) -> dict[str, Any]:
    """Start a run, or resume an unfinished one, and return the content of its `metrics.json`.

    Args:
        run_directory: The output directory.
        run_spec: The settings and sources that identify the run. A resumed run must have the same.
        config: The settings of a new run.
        load_dataset: Returns the data of a new run, given the initial model's label schema and training fingerprints.
        init_model_uri: A model to warm-start from.
        worker_count: The number of data-parallel workers, or None to derive it from the cluster.
        local: Whether to train in this process, without Ray.
        start_time: The Unix time from which the time budget is counted.
        reserved_seconds: The part of the time budget that the caller needs after the run.
    """
    init_model = _load_init_model(init_model_uri) if init_model_uri else None
    initial_fingerprints = load_training_fingerprints(init_model_uri) if init_model_uri else []
    saved_run = run_directory.load_run_spec(run_spec)
    if saved_run:
        plan, manifest = saved_run
        validate_samples_unchanged(manifest.filter_by_split("train", "held-out", "val"), config.data.crop_bottom)
    else:
        dataset, manifest = load_dataset(init_model[0].labels if init_model else None, initial_fingerprints)
        logger.info("%s", format_dataset_summary(dataset, manifest))

    with _acquire_resources(local, worker_count) as (worker_resources, wait_seconds):
        if saved_run:
            network = init_model[1] if init_model else create_initial_network(plan.card.network, plan.config)
        else:
            plan, network = create_plan(config, dataset, manifest, worker_resources, init_model)
            run_directory.save_run_spec(run_spec, plan, manifest)
        logger.info("%s", plan.format_summary())
        shutdown_seconds = LOCAL_SHUTDOWN_RESERVE_SECONDS if local else RAY_SHUTDOWN_RESERVE_SECONDS
        job = TrainingJob(
            plan=plan,
            manifest=manifest,
            run_directory=run_directory,
            initial_weights=serialize_state_dict(network.state_dict()),
            initial_fingerprints=initial_fingerprints,
            start_time=start_time + wait_seconds,
            shutdown_reserve_seconds=reserved_seconds + shutdown_seconds,
        )
        del network, init_model  # the job has the serialised weights
        with closing(MetricsLogger(f"{run_directory.uri}/tensorboard")) as metrics_logger:
            if local:
                run_locally(job, worker_resources.cores, metrics_logger)
            else:
                from raypipe.distributed.torch_trainer import run_on_workers

                run_on_workers(job, worker_resources, metrics_logger, f"{run_directory.uri}/run.json")

    metrics = run_directory.read_metrics()
    if metrics is None:  # Ray Train returns normally after Ctrl-C
        raise KeyboardInterrupt
    filesystem.remove_directory(run_directory.checkpoint_directory)
    if plan.steps is None and metrics["steps"] < STEP_COUNT_WARNING_THRESHOLD:
        logger.warning(
            "The time allowed only %s, too few to converge: start-up took %.0f s of it. Increase --minutes.",
            format_count(metrics["steps"], "step"),
            metrics["stages"][0]["started"],
        )
    return metrics


@contextmanager
def _acquire_resources(local: bool, worker_count: int | None) -> Iterator[tuple[WorkerResources, float]]:
    """Yield the workers' resources, and the seconds spent waiting for them, which are excluded from the budget."""
    if local:
        has_cuda = select_training_device().type == "cuda"
        yield WorkerResources(device="gpu" if has_cuda else "cpu", workers=1, cores=torch.get_num_threads()), 0
        return
    from raypipe.distributed.cluster import connect_to_cluster
    from raypipe.distributed.resources import resolve_worker_resources, wait_for_resources

    with connect_to_cluster():
        wait_start_time = time.monotonic()
        worker_resources = resolve_worker_resources(worker_count)
        wait_for_resources(worker_resources)
        yield worker_resources, time.monotonic() - wait_start_time


def _load_init_model(model_uri: str) -> tuple[ModelMetadata, Network]:
    """Load a model for a warm start. Of an ensemble, only the first member is used."""
    metadata, network = load_model(model_uri)
    return metadata, network.get_first_member() if isinstance(network, Ensemble) else network
