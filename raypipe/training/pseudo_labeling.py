"""Generate pseudo-labels with the teacher, for as many tiles as the budget allows. Each rank labels its own shard."""

import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from raypipe.data.images.io import encode_png
from raypipe.data.loading.crops import ColumnBatch, CropSource
from raypipe.data.loading.sampler import TILES_PER_TASK
from raypipe.inference.tiles import TILE_SIZE_MULTIPLE
from raypipe.methods.rucs import compute_rotation_confidence, predict_rotated_views
from raypipe.methods.thresholds import (
    CONFIDENCE_BIN_COUNT,
    compute_class_thresholds,
    compute_confidence_histogram,
    count_retained_pixels,
)
from raypipe.storage import filesystem
from raypipe.training.checkpoints import PseudoLabelSet, StageResult
from raypipe.training.context import TrainingContext
from raypipe.training.loop import LOG_INTERVAL_SECONDS
from raypipe.training.stages import MAX_PSEUDO_LABEL_TILES
from raypipe.utils.prefetch import PrefetchIterator

WRITER_THREAD_COUNT = 4
MAX_PENDING_WRITES = 32


@dataclass(frozen=True)
class _PartialResult:
    """What one rank has labelled since the last checkpoint."""

    tiles: list[CropSource]
    confidence_histogram: np.ndarray  # pixel counts by class and confidence
    is_finished: bool


def generate_pseudo_labels(context: TrainingContext) -> StageResult:
    """Run or resume a pseudo-labelling stage, which fills `context.state.pseudo_labels`."""
    state = context.state
    stage = context.stage
    time_budget = context.time_budget
    classes = context.plan.card.labels.classes
    if state.current is None:
        state.current = StageResult(
            name=stage.name, method=stage.method, fold=stage.fold, started=time_budget.get_elapsed_seconds()
        )
        state.pseudo_labels = PseudoLabelSet(confidence=[[0] * CONFIDENCE_BIN_COUNT for _ in classes])
    result = state.current
    pseudo_labels = state.pseudo_labels
    start_seconds = time_budget.get_elapsed_seconds()
    start_progress = state.progress
    deadline = math.inf if stage.steps else time_budget.get_stage_deadline(start_seconds, start_progress)
    sources = _list_pending_sources(context)
    tile_extractor = context.create_crop_extractor(context.model_metadata.tile)
    tile_rows = context.sampler.iter_tiles(tile_extractor, sources, context.derive_seed(stream_index=0))

    with closing(PrefetchIterator(tile_rows, TILES_PER_TASK)) as prefetched_rows:
        while True:
            local_result = _label_until_checkpoint(context, prefetched_rows, deadline)
            rank_results = context.distributed.all_gather_objects([local_result])
            for rank_result in rank_results:
                pseudo_labels.windows += rank_result.tiles
            rank_histograms = (rank_result.confidence_histogram for rank_result in rank_results)
            pseudo_labels.confidence = sum(rank_histograms, np.array(pseudo_labels.confidence)).tolist()
            result.steps = len(pseudo_labels.windows)
            result.ended = time_budget.get_elapsed_seconds()
            if all(rank_result.is_finished for rank_result in rank_results):
                break
            duration = max(deadline - start_seconds, 1e-9)
            elapsed_fraction = min(0.99, (time_budget.get_elapsed_seconds() - start_seconds) / duration)
            state.progress = 1 - (1 - start_progress) * (1 - elapsed_fraction)
            context.save_checkpoint({})

    histogram = torch.tensor(pseudo_labels.confidence)
    thresholds = compute_class_thresholds(histogram, context.plan.config.pseudo_labels)
    pseudo_labels.thresholds = thresholds.tolist()
    result.record_retention(count_retained_pixels(histogram, thresholds), classes)
    return result


def _list_pending_sources(context: TrainingContext) -> list[CropSource]:
    """Return one source for each tile that this rank still has to label. This is a collective operation.

    The images are shuffled with priority for new ones, and repeated until their tiles would approximately cover them.
    Tiles that were labelled before a resume are excluded.
    """
    metadata = context.model_metadata
    unlabeled_samples = context.manifest.filter_by_split("unlabeled")
    median_area = np.median([sample.height * sample.width for sample in context.manifest.filter_by_split("train")])
    tiles_per_image = math.ceil(median_area * metadata.preparation.scale**2 / metadata.tile**2)
    rng = np.random.default_rng([context.plan.config.train.seed, context.state.position])
    sample_indices = rng.permutation(len(unlabeled_samples))
    is_new = np.array([sample.new for sample in unlabeled_samples], bool)[sample_indices]
    if is_new.any():
        # Interleave two new images with each old one, so that many new images cannot displace all the old ones.
        sort_keys = np.where(is_new, is_new.cumsum(), 2.001 * (~is_new).cumsum())
        sample_indices = sample_indices[np.argsort(sort_keys, kind="stable")]
    max_tile_count = min(context.stage.steps or MAX_PSEUDO_LABEL_TILES, MAX_PSEUDO_LABEL_TILES)
    existing_tile_counts = Counter(uri for uri, _ in context.list_local_tiles())
    sources = []
    for index in np.resize(sample_indices, min(tiles_per_image * len(unlabeled_samples), max_tile_count)):
        sample = unlabeled_samples[index]
        if existing_tile_counts[sample.uri]:
            existing_tile_counts[sample.uri] -= 1
        else:
            sources.append(CropSource(sample.uri, sample.etag))
    remaining_tile_count = max_tile_count - len(context.state.pseudo_labels.windows)
    return sources[: context.distributed.split_count(remaining_tile_count, len(sources))]


def _label_until_checkpoint(
    context: TrainingContext, tile_rows: Iterator[ColumnBatch], deadline: float
) -> _PartialResult:
    """Label tiles until a checkpoint is due, `deadline` has passed or `tile_rows` is exhausted."""
    time_budget = context.time_budget
    class_count = len(context.plan.card.labels.classes)
    scale = context.model_metadata.preparation.scale
    tiles: list[CropSource] = []
    pending_writes: list[Future[None]] = []
    histogram = np.zeros((class_count, CONFIDENCE_BIN_COUNT), np.int64)
    is_finished = True
    last_log_seconds = time_budget.get_elapsed_seconds()
    with ThreadPoolExecutor(WRITER_THREAD_COUNT) as write_executor:
        for row in tile_rows:
            top, left, height, width = row["tile_bounds"].tolist()
            channels = _predict_target_channels(context, row["image"][:height, :width])
            tile_histogram = compute_confidence_histogram(channels[..., 0], channels[..., 1], class_count).numpy()
            histogram += tile_histogram
            uri = f"{context.checkpoints.directory}/{context.stage.name}/{uuid4().hex}.png"
            pending_writes.append(write_executor.submit(_write_target_channels, uri, channels.numpy()))
            tiles.append(
                CropSource(
                    image=str(row["uri"]),
                    etag="",
                    pseudo_labels=uri,
                    window=(top, left, height, width),
                    class_pixels=tuple(tile_histogram.sum(1).tolist()),
                    scale=scale,
                )
            )
            if len(pending_writes) > MAX_PENDING_WRITES:
                pending_writes.pop(0).result()
            if time_budget.get_elapsed_seconds() - last_log_seconds > LOG_INTERVAL_SECONDS:
                context.log_metrics({})
                last_log_seconds = time_budget.get_elapsed_seconds()
            if time_budget.get_elapsed_seconds() > deadline or time_budget.is_checkpoint_due():
                is_finished = time_budget.get_elapsed_seconds() > deadline
                break
    for pending_write in pending_writes:
        pending_write.result()
    return _PartialResult(tiles, histogram, is_finished)


@torch.inference_mode()
def _predict_target_channels(context: TrainingContext, image: np.ndarray) -> Tensor:
    """Return a tile's uint8 targets (H, W, C): class index, confidence, RUCS weight and any instance targets.

    All channels but the first are quantised to 0 to 255.
    """
    height, width = image.shape[:2]
    padded_size = TILE_SIZE_MULTIPLE * math.ceil(max(height, width) / TILE_SIZE_MULTIPLE)
    padded_image = np.pad(image, ((0, padded_size - height), (0, padded_size - width), (0, 0)), mode="symmetric")
    images = torch.from_numpy(padded_image).to(context.distributed.device).permute(2, 0, 1)[None].float()
    view_probabilities, class_count = predict_rotated_views(context.trainer.run_teacher, images)
    confidence_decay = context.plan.config.teacher.confidence_decay
    mean_probabilities, pixel_weight = compute_rotation_confidence(view_probabilities, class_count, confidence_decay)
    confidence, class_indices = mean_probabilities[0, :class_count].max(0)
    instance_targets = mean_probabilities[0, class_count:]
    quantized_channels = [(255 * channel).round() for channel in (confidence, pixel_weight[0], *instance_targets)]
    channels = torch.stack([class_indices, *quantized_channels], 2)
    return channels[:height, :width].nan_to_num().byte().cpu()


def _write_target_channels(uri: str, channels: np.ndarray) -> None:
    """Write one greyscale PNG, with the channels stacked vertically."""
    filesystem.write_bytes(uri, encode_png(np.concatenate(np.moveaxis(channels, 2, 0))))
