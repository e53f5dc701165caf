"""Infinite iterators over crop batches. The sampler creates load tasks; an executor runs them, locally or on Ray."""

import math
from collections.abc import Callable, Generator, Iterator
from functools import partial

import numpy as np

from raypipe.data.loading.crops import ColumnBatch, CropExtractor, CropSource

LoadTask = Callable[[], ColumnBatch]
TaskExecutor = Callable[[Iterator[LoadTask]], Iterator[ColumnBatch]]

PIXELS_PER_TASK = 4 * 2**20  # about 24 MB of colour crops
IMAGES_PER_TASK = 24
TILES_PER_TASK = 8
MAX_LOADERS = 8
MAX_READERS_PER_TASK = 4
MAX_PIXELS_IN_FLIGHT = 2**24  # that one task decodes concurrently


def get_loader_count(core_count: int, on_gpu: bool) -> int:
    """Return the number of load tasks that a worker runs concurrently. A CPU worker needs its cores for training."""
    cores_per_loader = 2 if on_gpu else 8
    return min(MAX_LOADERS, max(1, core_count // cores_per_loader))


def get_readers_per_task(image_pixels: int, on_gpu: bool) -> int:
    """Return the number of images that a task reads concurrently. With serial reads, S3 latency would stall a GPU."""
    if not on_gpu:
        return 1
    return min(MAX_READERS_PER_TASK, max(1, MAX_PIXELS_IN_FLIGHT // image_pixels))


class CropBatchSampler:
    """Samples the crop batches and tiles of one training worker.

    Attributes:
        executor: Runs load tasks and yields their results.
        skipped_images: The error message of each unlabelled image that could not be used, by URI.
    """

    def __init__(self, executor: TaskExecutor) -> None:
        self.executor = executor
        self.skipped_images: dict[str, str] = {}

    def iter_batches(
        self,
        extractor: CropExtractor,
        sources: list[CropSource],
        fallback_sources: list[CropSource],
        batch_size: int,
        seed: list[int],
    ) -> Generator[ColumnBatch, None, None]:
        """Yield batches of random crops indefinitely. If all `sources` are skipped, `fallback_sources` replace them."""
        rng = np.random.default_rng(seed)
        tasks = self._generate_crop_tasks(extractor, sources, fallback_sources, batch_size, rng)
        remainder: ColumnBatch = {}  # the rows of the previous task that did not fill a batch
        for task_result in self.executor(tasks):
            columns = self._filter_failed_rows(task_result)
            if remainder and remainder.keys() == columns.keys() and len(remainder["image"]):
                columns = {name: np.concatenate([remainder[name], column]) for name, column in columns.items()}
            batched_row_count = len(columns["image"]) // batch_size * batch_size
            for start in range(0, batched_row_count, batch_size):
                yield {name: column[start : start + batch_size] for name, column in columns.items()}
            remainder = {name: column[batched_row_count:] for name, column in columns.items()}

    def iter_tiles(
        self, extractor: CropExtractor, sources: list[CropSource], seed: list[int]
    ) -> Generator[ColumnBatch, None, None]:
        """Yield one random tile of each usable source, as a single row without a batch dimension."""
        rng = np.random.default_rng(seed)
        tasks = (
            partial(extractor.extract_tiles, sources[start : start + TILES_PER_TASK], _sample_task_seed(rng))
            for start in range(0, len(sources), TILES_PER_TASK)
        )
        for task_result in self.executor(tasks):
            columns = self._filter_failed_rows(task_result)
            for row_index in range(len(columns["image"])):
                yield {name: column[row_index] for name, column in columns.items()}

    def _filter_failed_rows(self, columns: ColumnBatch) -> ColumnBatch:
        """Remove the rows that have an error message, and record them in `skipped_images`."""
        has_error = columns["error_message"] != ""
        if not has_error.any():
            return columns
        failed_uris = columns["uri"][has_error].tolist()
        error_messages = columns["error_message"][has_error].tolist()
        self.skipped_images.update(zip(failed_uris, error_messages, strict=True))
        return {name: column[~has_error] for name, column in columns.items()}

    def _generate_crop_tasks(
        self,
        extractor: CropExtractor,
        sources: list[CropSource],
        fallback_sources: list[CropSource],
        batch_size: int,
        rng: np.random.Generator,
    ) -> Iterator[LoadTask]:
        crops_per_task = batch_size * math.ceil(PIXELS_PER_TASK / extractor.crop_size**2 / batch_size)
        rare_class_probability = extractor.augment_config.rare_classes
        skipped_count_at_last_filter = -math.inf  # makes the first iteration filter
        while True:
            # Filtering a very large list takes a second, and an unusable image in it is rarely sampled twice.
            if len(self.skipped_images) - skipped_count_at_last_filter > len(sources) // 1000:
                skipped_count_at_last_filter = len(self.skipped_images)
                sources = [source for source in sources if source.image not in self.skipped_images] or fallback_sources
                class_pixels = np.array([source.class_pixels for source in sources], float)
            target_classes_by_index = _sample_indices(class_pixels, crops_per_task, rare_class_probability, rng)
            target_classes_by_source: dict[CropSource, list[int | None]] = {}
            for source_index, target_classes in target_classes_by_index.items():
                # An oversampled source occurs at several indices.
                target_classes_by_source.setdefault(sources[source_index], []).extend(target_classes)
            yield partial(extractor.extract_crops, target_classes_by_source, _sample_task_seed(rng))


def _sample_task_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))


def _sample_indices(
    class_pixels: np.ndarray, crop_count: int, rare_class_probability: float, rng: np.random.Generator
) -> dict[int, list[int | None]]:
    """Sample a source and a target class for each of `crop_count` crops.

    Args:
        class_pixels: Pixel counts of shape (source count, class count).
        crop_count: The number of crops.
        rare_class_probability: The probability that a crop is centred on a class, which is then sampled in inverse
            proportion to its pixel count.
        rng: The random generator.

    Returns:
        By source index, the target class of each of its crops, or None for a uniformly random centre.
    """
    source_count = len(class_pixels)
    class_totals = class_pixels.sum(axis=0)
    targeted_count = rng.binomial(crop_count, rare_class_probability) if class_totals.any() else 0
    target_classes_by_index: dict[int, list[int | None]] = {}

    def assign_crops(count: int, target_class: int | None, source_weights: np.ndarray | None) -> None:
        # Each image supplies several crops, because decoding costs more than cropping.
        image_count = math.ceil(IMAGES_PER_TASK * count / crop_count)
        if source_weights is None:
            candidate_count = source_count
            probabilities = None
        else:
            candidate_count = int(np.count_nonzero(source_weights))
            probabilities = source_weights / source_weights.sum()
        source_indices = rng.choice(source_count, min(image_count, candidate_count), replace=False, p=probabilities)
        for source_index in np.resize(source_indices, count):  # repeats the indices cyclically
            target_classes_by_index.setdefault(int(source_index), []).append(target_class)

    assign_crops(crop_count - targeted_count, target_class=None, source_weights=None)
    if targeted_count:
        class_weights = np.divide(1, class_totals, out=np.zeros_like(class_totals), where=class_totals > 0)
        crop_counts_by_class = rng.multinomial(targeted_count, class_weights / class_weights.sum())
        for class_index in np.flatnonzero(crop_counts_by_class).tolist():
            assign_crops(int(crop_counts_by_class[class_index]), class_index, np.sqrt(class_pixels[:, class_index]))
    return target_classes_by_index
