"""Extract training crops and pseudo-labelling tiles from images. Each `extract_*` call is one load task."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from threading import Lock

import cv2
import numpy as np

from raypipe.config import AugmentConfig
from raypipe.data.images.io import read_image
from raypipe.data.images.multiframe import list_frames, parse_frame_uri
from raypipe.data.images.near_duplicates import compute_fingerprint, find_duplicates
from raypipe.data.images.preprocessing import PreprocessedImage, PreprocessingConfig
from raypipe.data.labels.masks import MaskSource, read_mask
from raypipe.data.labels.schema import IGNORE_INDEX, LabelSchema, compute_nearest_indices
from raypipe.errors import ImageDecodeError, InputError
from raypipe.utils.prefetch import map_with_prefetch

# Columns of equal length, with one row for each crop:
#   "image": normalised pixels (H, W, C), in float16
#   "target_channels": (H, W, T), as in `DecodedSample`; absent for unlabelled crops
#   "uri": the source image
#   "error_message": set if the row is a placeholder for a skipped unlabelled image, otherwise ""
#   "tile_bounds": for tiles only
ColumnBatch = dict[str, np.ndarray]
TileBounds = tuple[int, int, int, int]  # top, left, height and width in the preprocessed image

MAX_CACHE_BYTES = 512 * 2**20
MAX_LOCATIONS_PER_CLASS = 1024
CENTER_JITTER_FRACTION = 0.3  # of the crop size: the maximum offset of a crop's centre from its class location
CENTER_MARGIN_FRACTION = 0.3  # of the crop size: the minimum distance of a uniformly random centre from the border
PSEUDO_LABEL_CHANNEL_COUNT = 3  # class index, confidence and weight
VALIDATION_DUPLICATE_MESSAGE = "is a duplicate of a validation image"


@dataclass(frozen=True)
class CropSource:
    """An unlabelled image, an image with its mask, or a tile with pseudo-labels. Checkpoints store the field names."""

    image: str  # URI
    etag: str
    mask: MaskSource | None = None
    pseudo_labels: str | None = None  # URI of an image of the target channels, stacked vertically
    window: TileBounds | None = None  # bounds of the pseudo-labelled tile
    class_pixels: tuple[int, ...] = ()  # pixel count by class index
    scale: float = 1  # preprocessing scale at which the tile was pseudo-labelled


@dataclass(frozen=True)
class DecodedSample:
    """A decoded `CropSource`.

    Attributes:
        image: The preprocessed image or tile.
        target_channels: An array (H, W, T), or None for an unlabelled image. The first channel is the class index.
            A pseudo-label's confidence and weight follow, then any instance targets, all scaled to 0-255.
        class_locations: A subsample of the (row, column) coordinates of each class, by class index.
    """

    image: PreprocessedImage
    target_channels: np.ndarray | None
    class_locations: dict[int, np.ndarray]

    @property
    def nbytes(self) -> int:
        target_bytes = 0 if self.target_channels is None else self.target_channels.nbytes
        return self.image.pixels.nbytes + target_bytes


@dataclass(frozen=True)
class CropExtractor:
    """Decodes sources and extracts square crops. It is picklable, so its methods can run in any process."""

    preprocessing: PreprocessingConfig
    label_schema: LabelSchema
    augment_config: AugmentConfig
    crop_size: int
    instance_target_count: int
    excluded_fingerprints: np.ndarray  # of the images whose near-duplicates must not be trained on
    reader_count: int = 1  # threads that read sources

    def extract_crops(self, target_classes_by_source: dict[CropSource, list[int | None]], seed: int) -> ColumnBatch:
        """Return geometrically augmented crops, shuffled.

        Args:
            target_classes_by_source: For each crop of a source, the class to centre on, or None for a random centre.
            seed: The seed of all random choices.

        Raises:
            InputError: A labelled image or its mask can no longer be decoded.
        """
        rng = np.random.default_rng(seed)
        read_results = self._read_sources(self._load_sample, target_classes_by_source, rng)
        rows = []
        for (source, target_classes), read_result in zip(target_classes_by_source.items(), read_results, strict=True):
            if isinstance(read_result, str):
                if source.mask:
                    raise InputError(f"{read_result}. It changed after training began; restore it and repeat.")
                rows.append(self._build_error_row(source, read_result))
                continue
            for target_class in target_classes:
                pixels, target_channels = self._extract_crop(read_result, target_class, rng)
                rows.append(_build_row(source.image, pixels, target_channels))
        return _stack_rows([rows[index] for index in rng.permutation(len(rows))])

    def extract_tiles(self, sources: list[CropSource], seed: int) -> ColumnBatch:
        """Return one random, unaugmented tile of each source. A small image is zero-padded at the bottom and right."""
        rng = np.random.default_rng(seed)
        read_results = self._read_sources(self._read_unlabeled_image, sources, rng)
        rows = []
        for source, read_result in zip(sources, read_results, strict=True):
            if isinstance(read_result, str):
                rows.append({**self._build_error_row(source, read_result), "tile_bounds": np.zeros(4, int)})
                continue
            uri, image = read_result
            image_height, image_width = image.pixels.shape[:2]
            height = min(self.crop_size, image_height)
            width = min(self.crop_size, image_width)
            top, left = rng.integers(np.array([image_height - height, image_width - width]), endpoint=True)
            pixels = image.normalize(image.pixels[top : top + height, left : left + width])
            pixels = np.pad(pixels, ((0, self.crop_size - height), (0, self.crop_size - width), (0, 0)))
            rows.append({**_build_row(uri, pixels), "tile_bounds": np.array([top, left, height, width])})
        return _stack_rows(rows)

    def _read_sources[Item](
        self,
        read_source: Callable[[CropSource, np.random.Generator], Item],
        sources: Iterable[CropSource],
        rng: np.random.Generator,
    ) -> Iterator[Item | str]:
        """Yield the result of `read_source` for each source, or an error message.

        Each source gets its own child generator of `rng`, so the results do not depend on `reader_count`.
        """

        def try_read_source(source: CropSource, source_rng: np.random.Generator) -> Item | str:
            try:
                return read_source(source, source_rng)
            except ImageDecodeError as error:
                return str(error)

        tasks = (partial(try_read_source, source, rng.spawn(1)[0]) for source in sources)
        return map_with_prefetch(tasks, self.reader_count)

    def _build_error_row(self, source: CropSource, error_message: str) -> dict[str, object]:
        """Build a row of zeros with the same columns and shapes as a crop of `source`."""
        pixels = np.zeros((self.crop_size, self.crop_size, self.preprocessing.channels))
        target_channels = None
        if source.pseudo_labels:
            channel_count = PSEUDO_LABEL_CHANNEL_COUNT + self.instance_target_count
            target_channels = np.zeros((self.crop_size, self.crop_size, channel_count), np.uint8)
        return _build_row(source.image, pixels, target_channels, error_message)

    def _extract_crop(
        self, sample: DecodedSample, target_class: int | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the normalised pixels and the target channels of one randomly rotated, flipped and scaled crop."""
        center = self._sample_center(sample, target_class, rng)
        linear_transform = self._sample_linear_transform(rng)

        # Warping only a region of interest (ROI) stays within OpenCV's size limit for images of any size.
        roi_radius = self.crop_size * self.augment_config.zoom
        top, left = np.maximum(center - roi_radius, 0).astype(int)
        bottom, right = (center + roi_radius).astype(int)
        roi_center_xy = (center - (top, left))[::-1]
        crop_center_xy = np.full(2, (self.crop_size - 1) / 2)
        translation = roi_center_xy - linear_transform @ crop_center_xy
        crop_to_roi_matrix = np.column_stack([linear_transform, translation])

        def warp_array(array: np.ndarray, interpolation: int) -> np.ndarray:
            warped_array = cv2.warpAffine(
                array[top:bottom, left:right],
                crop_to_roi_matrix,
                (self.crop_size, self.crop_size),
                flags=interpolation | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REFLECT,
            )
            return np.atleast_3d(warped_array)

        pixels = sample.image.normalize(warp_array(sample.image.pixels, cv2.INTER_LINEAR))
        if sample.target_channels is None:
            return pixels, None
        return pixels, warp_array(sample.target_channels, cv2.INTER_NEAREST)

    def _sample_center(self, sample: DecodedSample, target_class: int | None, rng: np.random.Generator) -> np.ndarray:
        """Sample a crop's centre (row, column): near a pixel of `target_class` if there is one, otherwise uniformly."""
        image_shape = np.array(sample.image.pixels.shape[:2])
        if target_class is not None and target_class in sample.class_locations:
            class_location = rng.choice(sample.class_locations[target_class])
            center = class_location + rng.uniform(-CENTER_JITTER_FRACTION, CENTER_JITTER_FRACTION, 2) * self.crop_size
        else:
            margin = np.minimum(CENTER_MARGIN_FRACTION * self.crop_size, image_shape / 2)
            center = rng.uniform(margin, image_shape - margin)
        # With a half-integer centre, a crop that is unscaled and rotated by a multiple of 90° needs no interpolation.
        return np.floor(center.clip(0, image_shape - 1)) + 0.5

    def _sample_linear_transform(self, rng: np.random.Generator) -> np.ndarray:
        """Sample a 2x2 matrix of rotation, horizontal flip and scale jitter, from crop to image coordinates (x, y)."""
        angle = math.radians(90 * rng.integers(4) + rng.uniform(-1, 1) * self.augment_config.tilt)
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        flip_sign = rng.choice([-1, 1])
        scale = self.augment_config.zoom ** rng.uniform(-1, 1)
        return rotation * np.array([flip_sign, 1]) * scale

    def _load_sample(self, source: CropSource, rng: np.random.Generator) -> DecodedSample:
        """Decode `source`. A labelled or pseudo-labelled source is cached."""
        if source.mask is None and source.pseudo_labels is None:
            _, image = self._read_unlabeled_image(source, rng)
            return DecodedSample(image, target_channels=None, class_locations={})
        cache_key = (source, self.preprocessing, self.label_schema, self.instance_target_count)
        sample = _sample_cache.get(cache_key)
        if sample is None:
            sample = self._read_labeled_sample(source)
            _sample_cache.put(cache_key, sample)
        return sample

    def _read_unlabeled_image(self, source: CropSource, rng: np.random.Generator) -> tuple[str, PreprocessedImage]:
        """Return the URI and the image. For a stack or video that the manifest did not expand, sample one frame."""
        _, frame_index = parse_frame_uri(source.image)
        candidate_uris = list_frames(source.image) if frame_index is None else [source.image]
        uri = candidate_uris[rng.integers(len(candidate_uris))]
        decoded_image = read_image(uri, self.preprocessing.crop_bottom)
        if find_duplicates(compute_fingerprint(decoded_image.pixels), self.excluded_fingerprints).any():
            raise ImageDecodeError(f"{uri} {VALIDATION_DUPLICATE_MESSAGE}")
        return uri, self.preprocessing.preprocess(decoded_image, uri)

    def _read_labeled_sample(self, source: CropSource) -> DecodedSample:
        image = self.preprocessing.read_and_preprocess(source.image)
        if source.mask is None:
            tile_bounds = [round(value * self.preprocessing.scale / source.scale) for value in source.window or ()]
            top, left, height, width = tile_bounds
            image = image.crop(top, left, max(1, height), max(1, width))
            target_channels = self._read_pseudo_labels(str(source.pseudo_labels), image.pixels.shape[:2])
        else:
            mask = read_mask(source.mask).crop_to_height(image.original_shape[0])
            target_channels = self.label_schema.build_target(
                mask, image.pixels.shape[:2], with_instance_targets=self.instance_target_count > 0
            )
        return DecodedSample(image, target_channels, _find_class_locations(target_channels))

    def _read_pseudo_labels(self, uri: str, shape: tuple[int, int]) -> np.ndarray:
        """Read vertically stacked target channels, and resize them to `shape` by nearest-neighbour interpolation."""
        channel_count = PSEUDO_LABEL_CHANNEL_COUNT + self.instance_target_count
        target_channels = np.dstack(np.split(read_image(uri).pixels, channel_count))
        if target_channels.shape[:2] == shape:
            return target_channels
        row_indices, column_indices = compute_nearest_indices(target_channels.shape[:2], shape)
        return target_channels[np.ix_(row_indices, column_indices)]


def _find_class_locations(target_channels: np.ndarray) -> dict[int, np.ndarray]:
    """Return at most `MAX_LOCATIONS_PER_CLASS` (row, column) coordinates of each class, from a subsampled grid."""
    grid_stride = 2 + max(target_channels.shape) // 2048
    class_indices = target_channels[::grid_stride, ::grid_stride, 0]
    pixel_counts = np.bincount(class_indices.ravel())[:IGNORE_INDEX]
    class_locations = {}
    for class_index in np.flatnonzero(pixel_counts):
        coordinates = np.argwhere(class_indices == class_index)
        step = 1 + len(coordinates) // MAX_LOCATIONS_PER_CLASS
        class_locations[int(class_index)] = coordinates[::step] * grid_stride
    return class_locations


def _build_row(
    uri: str, pixels: np.ndarray, target_channels: np.ndarray | None = None, error_message: str = ""
) -> dict[str, object]:
    row: dict[str, object] = {"image": pixels.astype(np.float16), "uri": uri, "error_message": error_message}
    if target_channels is not None:
        row["target_channels"] = target_channels
    return row


def _stack_rows(rows: list[dict[str, object]]) -> ColumnBatch:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


class _LruCache:
    """A thread-safe LRU cache of up to `MAX_CACHE_BYTES`, so that a process decodes a small labelled set only once."""

    def __init__(self) -> None:
        self._samples: OrderedDict[object, DecodedSample] = OrderedDict()
        self._total_bytes = 0
        self._lock = Lock()

    def get(self, key: object) -> DecodedSample | None:
        with self._lock:
            if key in self._samples:
                self._samples.move_to_end(key)
            return self._samples.get(key)

    def put(self, key: object, sample: DecodedSample) -> None:
        with self._lock:
            if key not in self._samples:
                self._samples[key] = sample
                self._total_bytes += sample.nbytes
            while self._total_bytes > MAX_CACHE_BYTES and len(self._samples) > 1:
                _, evicted_sample = self._samples.popitem(last=False)
                self._total_bytes -= evicted_sample.nbytes


_sample_cache = _LruCache()
