"""Load a stage's batches of crops, and move them to the training device."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import repeat

import numpy as np
import torch

from raypipe.data.datasets.manifest import Sample
from raypipe.data.labels.schema import IGNORE_INDEX
from raypipe.data.loading.crops import ColumnBatch, CropSource
from raypipe.data.loading.sampler import PIXELS_PER_TASK
from raypipe.methods.base import Batch
from raypipe.training.batch_sizes import BatchSizes
from raypipe.training.context import TrainingContext
from raypipe.utils.prefetch import PrefetchIterator

MAX_OVERSAMPLING_FACTOR = 4  # for new images
FALLBACK_IMAGE_COUNT = 32  # unlabelled images that each rank sends to the ranks whose shard is empty
MIN_PREFETCH_BATCHES = 4


@contextmanager
def open_batches(context: TrainingContext, batch_sizes: BatchSizes) -> Iterator[Iterator[tuple[Batch, Batch]]]:
    """Yield an infinite iterator of (labelled, unlabelled) batches. A batch that the method does not use is empty."""
    network_spec = context.plan.card.network
    device = context.distributed.device
    crop_size = context.stage.scale_crop_size(int(context.plan.config.train.crop))
    labeled_sources = _list_labeled_sources(context)
    unlabeled_sources = _list_unlabeled_sources(context)
    fallback_sources = [replace(source, class_pixels=()) for source in labeled_sources]
    class_thresholds = context.state.pseudo_labels.thresholds
    threshold_table = np.zeros(IGNORE_INDEX + 1, np.uint8)
    threshold_table[: len(class_thresholds)] = class_thresholds

    with ExitStack() as exit_stack:

        def open_iterator(sources: list[CropSource], batch_size: int, stream_index: int) -> Iterator[Batch]:
            if not batch_size:
                images = torch.empty(0, network_spec.channels, crop_size, crop_size, device=device)
                return repeat(Batch(images, images[:, 0].byte()))
            crop_extractor = context.create_crop_extractor(crop_size)
            column_batches = context.sampler.iter_batches(
                crop_extractor, sources, fallback_sources, batch_size, context.derive_seed(stream_index)
            )
            host_batches = (
                _convert_to_batch(columns, network_spec.cues, threshold_table, pin_memory=device.type == "cuda")
                for columns in column_batches
            )
            buffer_size = max(MIN_PREFETCH_BATCHES, PIXELS_PER_TASK // (batch_size * crop_size**2))
            prefetcher = exit_stack.enter_context(closing(PrefetchIterator(host_batches, buffer_size=buffer_size)))
            return (_move_to_device(batch, device) for batch in prefetcher)

        labeled_batches = open_iterator(labeled_sources, batch_sizes.labeled, stream_index=0)
        unlabeled_batches = open_iterator(unlabeled_sources, batch_sizes.unlabeled, stream_index=1)
        yield zip(labeled_batches, unlabeled_batches, strict=True)


def _list_labeled_sources(context: TrainingContext) -> list[CropSource]:
    """List each labelled image as many times as its sampling weight."""
    ground_truth_weight = int(context.plan.config.train.true_weight)
    sources: list[CropSource] = []
    for sample in _oversample_new_images(_list_labeled_samples(context)):
        class_pixels = tuple(sample.class_pixels or ())
        source = CropSource(
            sample.uri, f"{sample.etag} {sample.mask_etag}", sample.mask_source, class_pixels=class_pixels
        )
        sources.extend(repeat(source, 1 if sample.weak else ground_truth_weight))
    return sources


def _list_labeled_samples(context: TrainingContext) -> list[Sample]:
    manifest = context.manifest
    if not context.stage.all_labels:
        return manifest.filter_by_split("train")
    if manifest.shards_labeled:
        # Every rank has all validation images. Unless they are sharded too, each would count once per rank.
        distributed = context.distributed
        validation_shard = manifest.filter_by_split("held-out")[distributed.rank :: distributed.world_size]
        return manifest.filter_by_split("train") + validation_shard
    return manifest.filter_by_split("train", "held-out")


def _list_unlabeled_sources(context: TrainingContext) -> list[CropSource]:
    """List the unlabelled images or pseudo-labelled tiles that the method uses. This is a collective operation."""
    match context.trainer.method.pool:
        case "unlabeled":
            shard = context.manifest.filter_by_split("unlabeled")
            fallback_samples = context.distributed.all_gather_objects(shard[:FALLBACK_IMAGE_COUNT])
            return [CropSource(sample.uri, sample.etag) for sample in _oversample_new_images(shard or fallback_samples)]
        case "pseudo-labeled":
            tiles = [tile for _, tile in context.list_local_tiles()]
            fallback_tiles = context.distributed.all_gather_objects(tiles[:FALLBACK_IMAGE_COUNT])
            return tiles or fallback_tiles
        case _:
            return []


def _oversample_new_images(samples: list[Sample]) -> list[Sample]:
    """Repeat the new images so that they get half of the crops. The factor is limited, to avoid overfitting a few."""
    new_samples = [sample for sample in samples if sample.new]
    if not new_samples:
        return samples
    old_count = len(samples) - len(new_samples)
    oversampling_factor = min(MAX_OVERSAMPLING_FACTOR, math.ceil(old_count / len(new_samples)))
    return samples + new_samples * (oversampling_factor - 1)


def _convert_to_batch(
    columns: ColumnBatch, instance_target_count: int, threshold_table: np.ndarray, pin_memory: bool
) -> Batch:
    """Convert a loader's arrays to host tensors. Pseudo-labels below their class's threshold become ignored pixels."""

    def copy_to_tensor(array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array.copy())  # the loader's buffer may be read-only
        return tensor.pin_memory() if pin_memory else tensor

    images = copy_to_tensor(columns["image"])
    target_channels = columns.get("target_channels")
    if target_channels is None:
        return Batch(images, copy_to_tensor(np.full(images.shape[:3], IGNORE_INDEX, np.uint8)))
    instance_targets = None
    if instance_target_count:
        instance_targets = copy_to_tensor(np.moveaxis(target_channels[..., -instance_target_count:], 3, 1))
    has_confidence_channels = target_channels.shape[3] != 1 + instance_target_count
    if not has_confidence_channels:
        return Batch(images, copy_to_tensor(target_channels[..., 0]), instance_targets=instance_targets)
    class_indices, confidence, pixel_weight = np.moveaxis(target_channels[..., :3], 3, 0)
    target = np.where(confidence >= threshold_table[class_indices], class_indices, np.uint8(IGNORE_INDEX))
    return Batch(images, copy_to_tensor(target), copy_to_tensor(pixel_weight), instance_targets)


def _move_to_device(batch: Batch, device: torch.device) -> Batch:
    """Transfer the tensors in their compact dtypes, and convert them to float32 on the device."""
    non_blocking = device.type == "cuda"

    def move_and_dequantize(tensor: torch.Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else tensor.to(device, non_blocking=non_blocking) / 255

    return Batch(
        images=batch.images.to(device, non_blocking=non_blocking).permute(0, 3, 1, 2).float(),
        target=batch.target.to(device, non_blocking=non_blocking),
        weight=move_and_dequantize(batch.weight),
        instance_targets=move_and_dequantize(batch.instance_targets),
    )
