"""Create a training plan: resolve every `auto` setting from the dataset, the workers' resources and the budget."""

import numpy as np
import torch

from raypipe.config import Config
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.scan import DatasetScan
from raypipe.data.images.io import compute_scaled_shape
from raypipe.data.images.preprocessing import PreprocessingConfig
from raypipe.data.labels.instance_targets import InstancePostprocessingConfig, fit_instance_postprocessing
from raypipe.data.labels.masks import read_mask
from raypipe.data.labels.schema import compute_nearest_indices
from raypipe.errors import InputError
from raypipe.models import build_network
from raypipe.models.encoders import fetch_pretrained_weights
from raypipe.models.serialization import ModelMetadata
from raypipe.models.spec import Network, NetworkSpec
from raypipe.training import model_settings, schedule_settings
from raypipe.training.config_resolver import ConfigResolver
from raypipe.training.plan import Plan, WorkerResources, compute_tile_size
from raypipe.training.stages import expand_stages

DEFAULT_LEARNING_RATE = 2e-3
# Under a time budget, validation is limited to this fraction of the steps, but uses at least this many images.
VALIDATION_BUDGET_FRACTION = 0.1
MIN_VALIDATION_IMAGE_COUNT = 8
# Limits on the masks that the instance post-processing is fitted to.
MAX_FITTED_MASK_COUNT = 24
MAX_FITTED_MASK_SIZE = 1024


def create_plan(
    config: Config,
    dataset: DatasetScan,
    manifest: Manifest,
    resources: WorkerResources,
    init: tuple[ModelMetadata, Network] | None = None,
) -> tuple[Plan, Network]:
    """Return the plan and the initial network.

    Args:
        config: The settings, which may have `auto` values.
        dataset: The dataset's statistics and label schema.
        manifest: The samples and their splits.
        resources: The workers that will train.
        init: The metadata and the network of a model to warm-start from.
    """
    validate_thresholds(config, dataset)
    resolver = ConfigResolver(config)
    has_epoch_budget = not (config.train.minutes or config.train.steps)
    if has_epoch_budget:
        for key, value in config.full_schedule.items():
            resolver.resolve_auto(key, value, "the recipe's full schedule")
    resolver.set_default("train.learning_rate", DEFAULT_LEARNING_RATE)
    if init:
        model_settings.inherit_init_settings(resolver, init[0], dataset)
    scale = model_settings.resolve_scale(resolver, dataset)
    crop_size = model_settings.resolve_crop_size(resolver, dataset, resources, scale)
    model_settings.resolve_batch_sizes(resolver, resources, crop_size)
    if init:
        _, network = init
        spec = network.spec
    else:
        spec = model_settings.resolve_network_spec(resolver, dataset, resources)
        network = create_initial_network(spec, config)
    model_settings.resolve_encoder_learning_rate(resolver, spec)
    if spec.encoder and config.model.pretrained and not init:
        resolver.resolve_auto("train.frozen_encoder", 0.25, "faster steps while the decoder is still untrained")
    resolver.set_default("train.frozen_encoder", 0)

    fold_count = config.train.folds
    fold_manifest = manifest.select_fold(1 if fold_count > 1 else None)
    step_seconds = schedule_settings.estimate_step_seconds(network, resolver, resources)
    total_steps = _estimate_total_steps(config, fold_manifest, step_seconds)
    fold_steps = total_steps if has_epoch_budget else total_steps / fold_count
    schedule_settings.resolve_rounds(resolver, fold_manifest, fold_steps, scale)
    schedule_settings.resolve_ema_decay(resolver, fold_steps)
    schedule_settings.resolve_refit(resolver, fold_manifest)
    schedule_settings.resolve_ground_truth_weight(resolver, fold_manifest)
    stages = expand_stages(resolver.config, manifest)

    # Costs are in training steps. Per pixel, a validation forward pass costs about half as much as training.
    validation_areas = [sample.height * sample.width for sample in fold_manifest.get_validation_samples()]
    pixels_per_step = crop_size**2 * resolver.get_value("train.batch")
    cumulative_costs = np.cumsum(validation_areas) * scale**2 / (2 * pixels_per_step)
    if config.train.minutes and fold_count == 1:
        max_cost = VALIDATION_BUDGET_FRACTION * total_steps / len(stages)
        max_validation_count = max(MIN_VALIDATION_IMAGE_COUNT, int(np.searchsorted(cumulative_costs, max_cost)))
    else:  # no limit: a fold is scored on all its images, and may have more of them than the first fold
        max_validation_count = len(manifest.samples)
    ensemble_inference_count = fold_count * len(manifest.filter_by_split("val")) if fold_count > 1 else 0

    metadata = ModelMetadata(
        network=spec,
        preparation=PreprocessingConfig(
            channels=spec.channels,
            scale=scale,
            crop_bottom=config.data.crop_bottom,
            pixel_size=dataset.pixel_size,
            normalisation=resolver.get_value("data.normalisation"),
            clahe=resolver.get_value("data.clahe"),
        ),
        labels=manifest.scheme,
        tile=compute_tile_size(crop_size),
        separation=_fit_postprocessing(manifest, dataset, scale) if spec.cues else None,
    )
    plan = Plan(
        config=resolver.config,
        choices=tuple(resolver.resolved_settings),
        card=metadata,
        stages=stages,
        scored_images=max_validation_count,
        scoring_steps=cumulative_costs[:max_validation_count].max(initial=0),
        final_scorings=ensemble_inference_count * stages[-1].scale ** 2 / max(1, len(validation_areas)),
    )
    return plan, network


def validate_thresholds(config: Config, dataset: DatasetScan) -> None:
    """Raise `InputError` if per-class confidence thresholds do not match the dataset's class count."""
    thresholds = config.pseudo_labels.threshold
    class_count = len(dataset.schema.classes)
    if isinstance(thresholds, tuple) and len(thresholds) != class_count:
        raise InputError(f"pseudo_labels.threshold takes one value, or one for each of the {class_count} classes.")


def create_initial_network(spec: NetworkSpec, config: Config) -> Network:
    """Build the network deterministically from `train.seed`, so that a resumed run has the same initial weights."""
    if spec.encoder and config.model.pretrained:
        spec = spec.model_copy(update={"encoder_weights": fetch_pretrained_weights(spec.encoder, config.model.weights)})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.train.seed)
        return build_network(spec)


def _estimate_total_steps(config: Config, manifest: Manifest, step_seconds: float) -> float:
    """Convert a budget of steps, minutes or epochs to supervised steps."""
    if config.train.steps:
        return config.train.steps
    if config.train.minutes:
        return 60 * config.train.minutes / step_seconds
    return sum(stage.epochs or 0 for stage in config.stages) * len(manifest.filter_by_split("train"))


def _fit_postprocessing(manifest: Manifest, dataset: DatasetScan, scale: float) -> InstancePostprocessingConfig:
    """Fit the instance post-processing to a subsample of the training masks, resized to `scale`."""
    schema = manifest.scheme
    training_uris = {sample.uri for sample in manifest.filter_by_split("train")}
    samples = [
        sample for sample in dataset.labeled if sample.pair.image.uri in training_uris and not sample.is_blank(schema)
    ]
    stride = 1 + len(samples) // MAX_FITTED_MASK_COUNT
    label_maps = []
    for sample in samples[::stride]:
        scaled_shape = compute_scaled_shape(sample.shape, scale * sample.get_scale_factor(dataset.pixel_size))
        row_indices, column_indices = compute_nearest_indices(sample.shape, scaled_shape)
        pixel_indices = np.ix_(row_indices[:MAX_FITTED_MASK_SIZE], column_indices[:MAX_FITTED_MASK_SIZE])
        mask = read_mask(sample.mask_source).select_pixels(pixel_indices)
        label_maps.append((schema.to_class_indices(mask), schema.to_instance_ids(mask)))
    return fit_instance_postprocessing(label_maps, len(schema.classes))
