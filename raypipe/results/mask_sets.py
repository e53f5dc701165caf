"""Load the three kinds of mask input of `measure` and `stability`: predictions, a labelled dataset, or only masks."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from raypipe.config import DataConfig
from raypipe.data.datasets import validation
from raypipe.data.datasets.layout import LABEL_DIRECTORY_NAMES, DatasetUris, discover_dataset_files
from raypipe.data.datasets.listing import assign_output_names, list_images, remove_non_utf8_names
from raypipe.data.datasets.pairing import match_images_and_labels
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.images.io import read_image
from raypipe.data.issues import DatasetIssue
from raypipe.data.labels.mask_statistics import MaskStatistics, compute_mask_statistics
from raypipe.data.labels.masks import MaskSource, read_mask
from raypipe.data.labels.metadata import read_dataset_metadata
from raypipe.data.labels.schema import IGNORE_INDEX, LabelClass, LabelSchema
from raypipe.data.labels.schema_inference import infer_label_schema
from raypipe.errors import ImageDecodeError, InputError
from raypipe.results.output_directory import OutputDirectory
from raypipe.results.records import ImageRecord
from raypipe.storage import filesystem
from raypipe.utils.formatting import format_item_list
from raypipe.visualization.overlay import LabelMaps, crop_for_display

logger = logging.getLogger(__name__)

MAX_CONCURRENT_PIXELS = 2**26
# Mask values count as instance ids if at least this fraction of them form a single connected component.
MIN_SINGLE_COMPONENT_FRACTION = 0.75


@dataclass(frozen=True)
class MaskItem:
    """One mask, which is decoded on demand by `load_labels`."""

    source_uri: str  # the image if `has_image`, otherwise the mask itself
    pixel_count: int
    load_labels: Callable[[], LabelMaps]
    pixel_size: float | None = None  # in micrometres
    timestamp_seconds: float | None = None
    has_image: bool = True

    def read_display_pixels(self, row_count: int) -> np.ndarray | None:
        """Return the displayed region of the image's first `row_count` rows, or None if no image can be read."""
        if not self.has_image:
            return None
        try:
            return crop_for_display(read_image(self.source_uri).pixels[:row_count])
        except ImageDecodeError:
            return None


@dataclass(frozen=True)
class MaskSet:
    classes: tuple[LabelClass, ...]
    items: dict[str, MaskItem]  # by image name
    skip_reasons: list[str] = field(default_factory=list)


def load_mask_set(uri: str, data_config: DataConfig) -> MaskSet:
    """Index the masks at `uri`: the output of `predict`, a labelled dataset, a directory of masks, or one mask."""
    if predictions := _load_predictions(uri):
        return predictions
    if (
        not filesystem.is_file(uri)
        and match_images_and_labels(discover_dataset_files(DatasetUris.from_paths(uri))).pairs
    ):
        return _load_labeled_dataset(uri, data_config)
    _, subdirectory_names = filesystem.list_directory(uri)
    subdirectories = {name.lower(): f"{uri}/{name}" for name in subdirectory_names}
    masks_uri = next((subdirectories[name] for name in LABEL_DIRECTORY_NAMES if name in subdirectories), uri)
    return _load_standalone_masks(masks_uri, data_config)


def get_mask_reader_count(pixel_counts: Iterable[int]) -> int:
    """Return the number of threads that keeps the decoded masks within `MAX_CONCURRENT_PIXELS`."""
    return max(1, min(filesystem.MAX_READER_THREADS, MAX_CONCURRENT_PIXELS // max(pixel_counts)))


def _load_predictions(uri: str) -> MaskSet | None:
    # The parent directory is used, because masks/ alone would merge touching instances and lose the pixel size.
    parent_uri, _, basename = uri.rpartition("/")
    directory = OutputDirectory(parent_uri if basename in ("masks", "objects") else uri)
    if filesystem.is_file(uri):
        return None
    metadata = directory.read_metadata()
    if metadata is None:
        return None
    classes = tuple(LabelClass(id=entry["id"], name=entry["name"], value=entry["id"]) for entry in metadata["classes"])

    def build_item(record: ImageRecord) -> MaskItem:
        shape = (record.height, record.width)
        load_labels = partial(directory.read_prediction, record.name, shape, classes, metadata["objects"])
        return MaskItem(record.source, record.height * record.width, load_labels, record.pixel_size, record.seconds)

    records = directory.record_store.read_records(sorted(directory.record_store.read_index()))
    items = {record.name: build_item(record) for record in records if record.model == metadata["model"]}
    return MaskSet(classes, items) if items else None


def _load_labeled_dataset(uri: str, data_config: DataConfig) -> MaskSet:
    dataset = scan_and_validate_dataset(DatasetUris.from_paths(uri), data_config)
    for issue in dataset.issues:
        if issue.kind != "one-group":  # relevant only to training
            logger.warning("Warning: %s", issue)
    samples_by_uri = {sample.pair.image.uri: sample for sample in dataset.labeled}
    image_files = []
    for sample in dataset.labeled:
        extension = sample.pair.image.path.rpartition(".")[2]
        image_files.append(replace(sample.pair.image, path=f"{sample.pair.name}.{extension}"))
    items = {}
    for name, image_file in assign_output_names(image_files).items():
        sample = samples_by_uri[image_file.uri]
        load_labels = partial(
            _load_label_maps, dataset.schema, sample.mask_source, sample.mask_statistics, sample.shape[0]
        )
        pixel_size = sample.pixel_size.micrometres if sample.pixel_size else None
        items[name] = MaskItem(image_file.uri, sample.shape[0] * sample.shape[1], load_labels, pixel_size)
    return MaskSet(dataset.schema.classes, items)


def _load_standalone_masks(uri: str, data_config: DataConfig) -> MaskSet:
    files = list_images(uri, include_masks=True)
    row_stop = -data_config.crop_bottom if data_config.crop_bottom else None
    skip_reasons = remove_non_utf8_names(files)
    statistics_by_name: dict[str, MaskStatistics] = {}
    pixel_sizes: dict[str, float | None] = {}

    def inspect_mask(name: str) -> None:
        mask_uri = files[name].uri
        try:
            mask = read_mask(MaskSource(mask_uri)).select_pixels(np.s_[:row_stop])
            if not mask.values.size:
                raise ImageDecodeError(f"{mask_uri} has no more rows than data.crop_bottom removes")
            statistics_by_name[name] = compute_mask_statistics(mask_uri, mask)
            pixel_sizes[name] = mask.pixel_size
        except ImageDecodeError as error:
            skip_reasons.append(str(error))

    # File size is a poor estimate of decoded size, so the largest file is decoded alone to choose the thread count.
    pending_names = sorted(files, key=lambda name: -files[name].size)
    while pending_names and not statistics_by_name:
        inspect_mask(pending_names.pop(0))
    if not statistics_by_name:
        raise InputError(format_item_list("No mask could be read", skip_reasons))
    reader_count = get_mask_reader_count(
        int(statistics.pixel_counts.sum()) for statistics in statistics_by_name.values()
    )
    with ThreadPoolExecutor(reader_count) as executor:
        list(executor.map(inspect_mask, pending_names))

    readable_names = [name for name in files if name in statistics_by_name]
    schema = _resolve_label_schema([statistics_by_name[name] for name in readable_names], uri, data_config)
    items = {}
    for name in readable_names:
        statistics = statistics_by_name[name]
        load_labels = partial(_load_label_maps, schema, MaskSource(statistics.uri), statistics, row_stop)
        pixel_count = int(statistics.pixel_counts.sum())
        items[name] = MaskItem(statistics.uri, pixel_count, load_labels, pixel_sizes[name], has_image=False)
    return MaskSet(schema.classes, items, skip_reasons)


def _resolve_label_schema(statistics_per_mask: list[MaskStatistics], uri: str, data_config: DataConfig) -> LabelSchema:
    parent_uri, _, basename = uri.rpartition("/")
    metadata_directories: list[str] = []
    if not filesystem.is_file(uri):
        metadata_directories = [uri, parent_uri] if basename.lower() in LABEL_DIRECTORY_NAMES else [uri]
    dataset_root = metadata_directories[-1] if metadata_directories else None
    metadata = read_dataset_metadata(dataset_root, metadata_directories, {"masks"})
    label_kind = "objects" if basename.lower() == "objects" else data_config.label_kind
    try:
        schema = infer_label_schema(statistics_per_mask, metadata, label_kind, background=data_config.background)
    except DatasetIssue as issue:
        if issue.kind == "single-value":
            classes = (LabelClass(id=0, name="background", value=0), LabelClass(id=1, name="object", value=1))
            return LabelSchema(kind="objects", classes=classes)
        if issue.kind != "label-kind":
            raise
        # Both label kinds give each region the same measurements; only its class is ambiguous.
        logger.info(
            "Each value marks one region of a mask. If the values are classes, add --set data.label_kind=classes"
        )
        schema = infer_label_schema(statistics_per_mask, metadata, "objects", background=data_config.background)
    logger.info("The masks are read as %s.", schema.kind)
    class_pixels = np.sum(
        [statistics.sum_by_class(schema, statistics.pixel_counts) for statistics in statistics_per_mask], axis=0
    )
    for warning in validation.check_mask_encoding(schema, class_pixels, data_config):
        logger.warning("Warning: %s", warning)
    return schema


def _load_label_maps(
    schema: LabelSchema, source: MaskSource, statistics: MaskStatistics, row_stop: int | None
) -> LabelMaps:
    """Decode a mask. An instance keeps its id, and may be disconnected, unless the mask reuses its values."""
    mask = read_mask(source).select_pixels(np.s_[:row_stop])
    class_indices = schema.to_class_indices(mask)
    if schema.label_kind != "objects" or (mask.instance_ids is None and len(statistics.values) <= 2):
        return class_indices, None
    component_counts = statistics.component_counts[statistics.values > 0]
    values_are_instance_ids = (
        schema.reading == "value"
        and not schema.classes[0].value
        and np.mean(component_counts == 1) >= MIN_SINGLE_COMPONENT_FRACTION
    )
    if mask.instance_ids is None and not values_are_instance_ids:
        return class_indices, schema.to_instance_ids(mask)
    is_foreground = (class_indices > 0) & (class_indices != IGNORE_INDEX)
    return class_indices, np.where(is_foreground, mask.region_ids, 0)
