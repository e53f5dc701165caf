"""Resolve the `auto` settings of the network and its inputs: scale, crop size, batch size and encoder."""

import math

import numpy as np

from raypipe.data.datasets.scan import DatasetScan
from raypipe.data.labels.instance_targets import INSTANCE_TARGET_NAMES
from raypipe.errors import InputError
from raypipe.models import get_architecture_class, get_min_batch_size
from raypipe.models.mit import MIT_STAGE_DEPTHS, PRETRAINED_LICENSE_NOTICE
from raypipe.models.serialization import ModelMetadata
from raypipe.models.spec import NetworkSpec
from raypipe.training.config_resolver import ConfigResolver
from raypipe.training.plan import WorkerResources
from raypipe.utils.formatting import format_count

# The image scale by the width of the thinnest class in pixels, interpolated linearly. Upsampling helps thin classes.
# Downsampling does not harm wide ones, and a crop then covers more of them.
SCALE_BY_CLASS_WIDTH = {5: 1.5, 10: 0.5, 20: 0.25}


def inherit_init_settings(resolver: ConfigResolver, metadata: ModelMetadata, dataset: DatasetScan) -> None:
    """Check that the `--init` model is compatible with `dataset`, and copy its architecture and preprocessing."""
    if dataset.schema.map_class_indices(metadata.labels) != list(range(len(metadata.labels.classes))):
        raise InputError("The masks lack some classes of the --init model. Add masks that show them, or drop --init.")
    model_channel_count = metadata.network.channels
    if dataset.channel_count != model_channel_count and {dataset.channel_count, model_channel_count} != {1, 3}:
        raise InputError(
            f"The --init model takes {model_channel_count} channels, and the images have {dataset.channel_count}."
        )
    if metadata.preparation.pixel_size and not dataset.pixel_size:
        pixel_size = f"{metadata.preparation.pixel_size:g}um"
        raise InputError(f"The --init model requires a fixed pixel size. Add --set data.pixel_size={pixel_size}")
    reason = "as in the --init model"
    for name in ("architecture", "encoder", "boundary_enhancement"):
        if (value := getattr(metadata.network, name)) is not None:
            resolver.override_value(f"model.{name}", value, reason)
    for name in ("normalisation", "clahe"):
        if (value := getattr(metadata.preparation, name)) != resolver.get_value(f"data.{name}"):
            resolver.override_value(f"data.{name}", value, reason)
    resolver.resolve_auto("data.scale", metadata.preparation.scale, reason)


def resolve_scale(resolver: ConfigResolver, dataset: DatasetScan) -> float:
    class_widths = dataset.estimate_class_widths()
    thinnest_index = int(class_widths.argmin())
    min_width = class_widths[thinnest_index]
    min_scale = min(1, max(0.25, 256 / dataset.compute_median_image_size()))
    width_scale = float(np.interp(min_width, list(SCALE_BY_CLASS_WIDTH), list(SCALE_BY_CLASS_WIDTH.values())))
    scale = round(8 * max(min_scale, width_scale)) / 8
    reason = f"the thinnest class, {dataset.schema.classes[thinnest_index].name}, is about {min_width:.0f} px wide"
    return resolver.resolve_auto("data.scale", scale, reason)


def resolve_crop_size(resolver: ConfigResolver, dataset: DatasetScan, resources: WorkerResources, scale: float) -> int:
    on_gpu = resources.device == "gpu"
    default_crop_size = 384 if on_gpu else 192
    scaled_image_size = scale * dataset.compute_median_image_size()
    max_crop_size = max(64, 32 * math.ceil(scaled_image_size / 32))
    if max_crop_size < default_crop_size:
        reason = "limited by the image size"
    elif on_gpu:
        reason = "large crops give more spatial context"
    else:
        reason = "small crops make CPU steps faster"
    return resolver.resolve_auto("train.crop", min(default_crop_size, max_crop_size), reason)


def resolve_batch_sizes(resolver: ConfigResolver, resources: WorkerResources, crop_size: int) -> None:
    worker_count = resources.workers
    default_local_size = 8 if resources.device == "gpu" else max(2, 4 // worker_count)
    min_local_size = get_min_batch_size(resolver.get_value("model.architecture"), crop_size)
    for key in ("train.batch", "train.unlabeled_batch"):
        reason = f"{default_local_size} crops per worker"
        batch_size = resolver.resolve_auto(key, default_local_size * worker_count, reason)
        required_size = worker_count * max(math.ceil(batch_size / worker_count), min_local_size)
        if required_size > batch_size:
            reason = f"rounded up from {batch_size} for {format_count(worker_count, 'worker')}"
            resolver.override_value(key, required_size, reason)


def resolve_network_spec(resolver: ConfigResolver, dataset: DatasetScan, resources: WorkerResources) -> NetworkSpec:
    model_config = resolver.config.model
    architecture = model_config.architecture
    encoder = _resolve_encoder(resolver, resources)
    if encoder is None:
        resolver.override_value("model.pretrained", False, "random initialisation: no weights are published")
    elif not model_config.pretrained:
        resolver.override_value("model.pretrained", False, "random initialisation")
    elif encoder in MIT_STAGE_DEPTHS:
        resolver.override_value("model.encoder", encoder, PRETRAINED_LICENSE_NOTICE)

    default_enhancement = get_architecture_class(architecture).boundary_enhancement
    if default_enhancement is None:
        if model_config.boundary_enhancement is True:
            raise InputError(
                f"{architecture} does not support boundary enhancement. Remove model.boundary_enhancement, or use unet."
            )
        resolver.set_default("model.boundary_enhancement", False)
    boundary_enhancement = resolver.resolve_auto(
        "model.boundary_enhancement", default_enhancement, f"the default for {architecture}"
    )
    return NetworkSpec(
        architecture=architecture,
        channels=dataset.channel_count,
        classes=len(dataset.schema.classes),
        cues=len(INSTANCE_TARGET_NAMES) if dataset.schema.label_kind == "objects" else 0,
        encoder=encoder,
        boundary_enhancement=boundary_enhancement,
    )


def resolve_encoder_learning_rate(resolver: ConfigResolver, spec: NetworkSpec) -> None:
    key = "train.encoder_rate"
    learning_rate = resolver.get_value("train.learning_rate")
    if spec.encoder is None or not resolver.config.model.pretrained:
        resolver.resolve_auto(key, learning_rate, "no weights are pretrained")
    elif "dino" not in spec.encoder:
        resolver.resolve_auto(key, learning_rate / 10, "a lower learning rate preserves pretrained features")
    else:
        resolver.resolve_auto(key, 1e-5, "a higher learning rate degrades a foundation model's features")


def _resolve_encoder(resolver: ConfigResolver, resources: WorkerResources) -> str | None:
    """Return the encoder's name, or None if the architecture has no separate encoder."""
    key = "model.encoder"
    model_config = resolver.config.model
    default_encoder = get_architecture_class(model_config.architecture).default_encoder
    if default_encoder is None:
        if model_config.encoder != "auto":
            raise InputError(f"{model_config.architecture} has no separate encoder. Add --set model.encoder=auto")
        return None
    if default_encoder != "dinov2-small":
        return resolver.resolve_auto(key, default_encoder, f"the default for {model_config.architecture}")
    if not model_config.pretrained:
        return resolver.resolve_auto(key, "resnet18", "converges quickly without pretraining")
    if resources.device == "gpu" and (resolver.config.train.minutes or 0) * resources.workers >= 30:
        return resolver.resolve_auto(key, "dinov2-base", "a budget of 30 GPU-minutes or more allows the larger encoder")
    return resolver.resolve_auto(key, "dinov2-small", "the most accurate encoder for this budget")
