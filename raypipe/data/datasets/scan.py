"""Scan a dataset: decode each labelled image once, infer the label schema, and collect errors and warnings."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from raypipe.config import DataConfig
from raypipe.data.annotations import assign_class_ids
from raypipe.data.datasets import validation
from raypipe.data.datasets.inspection import InvalidSample, SampleInfo, inspect_pair
from raypipe.data.datasets.layout import (
    LABEL_DIRECTORY_NAMES,
    DatasetLayout,
    DatasetUris,
    SplitFiles,
    discover_dataset_files,
)
from raypipe.data.datasets.pairing import MatchResult, match_images_and_labels
from raypipe.data.datasets.remapping import remap_annotation_values
from raypipe.data.images.calibration import parse_pixel_size
from raypipe.data.images.io import IMAGE_SUFFIXES
from raypipe.data.images.multiframe import parse_frame_uri
from raypipe.data.images.near_duplicates import find_duplicates, group_duplicates, stack_fingerprints
from raypipe.data.issues import DatasetIssue
from raypipe.data.labels.metadata import DatasetMetadata, read_dataset_json, read_dataset_metadata
from raypipe.data.labels.naming import get_source_group, strip_extension, strip_split_directory
from raypipe.data.labels.schema import IGNORE_INDEX, LabelSchema
from raypipe.data.labels.schema_inference import build_schema_from_class_ids, infer_label_schema, is_schema_compatible
from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo


@dataclass
class DatasetScan:
    """The result of scanning a dataset. If an issue has the level "error", the other fields may be incomplete."""

    labeled: list[SampleInfo] = field(default_factory=list)
    unlabeled: list[FileInfo] = field(default_factory=list)
    labeled_count: int = 0  # includes the images that could not be decoded
    schema: LabelSchema = field(default_factory=lambda: LabelSchema(kind="classes", classes=()))
    metadata: DatasetMetadata = field(default_factory=DatasetMetadata)
    formats: set[str] = field(default_factory=set)
    pixel_size: float | None = None  # in micrometres, if all images are resampled to a common pixel size
    issues: list[DatasetIssue] = field(default_factory=list)

    @property
    def channel_count(self) -> int:
        return max(sample.channel_count for sample in self.labeled)

    @cached_property
    def _multiframe_names(self) -> set[str]:
        """The names of the stacks and videos: their frames' names without the `_000012` suffix."""
        files = [*(sample.pair.image for sample in self.labeled), *self.unlabeled]
        return {
            strip_split_directory(strip_extension(file.path))[:-7]
            for file in files
            if parse_frame_uri(file.uri)[1] is not None
        }

    def get_group_key(self, name: str) -> str | None:
        """Return the group that an image's name implies: a declared group, or its video, stack or source image."""
        name_in_split = strip_split_directory(name)
        is_frame = name_in_split[-6:].isdigit() and name_in_split[:-7] in self._multiframe_names
        multiframe_name = name_in_split[:-7] if is_frame else None
        declared_group = self.metadata.find_group(name_in_split) or self.metadata.find_group(name)
        return declared_group or multiframe_name or get_source_group(name_in_split)

    @cached_property
    def group_ids(self) -> list[int]:
        """The group id of each labelled image. A group is never divided between training and validation."""
        fingerprints = [sample.fingerprint for sample in self.labeled]
        digests: list[str | None] = [sample.image_digest for sample in self.labeled]
        group_keys = [self.get_group_key(sample.pair.name) for sample in self.labeled]
        return group_duplicates(fingerprints, digests, group_keys)

    def find_duplicate_groups(self, fingerprints: Iterable[bytes]) -> set[int]:
        """Return the ids of the groups that contain a near-duplicate of any of `fingerprints`."""
        reference_vectors = stack_fingerprints(fingerprints)
        return {
            group_id
            for sample, group_id in zip(self.labeled, self.group_ids, strict=True)
            if find_duplicates(sample.fingerprint, reference_vectors).any()
        }

    def count_class_pixels(self) -> np.ndarray:
        """Return the pixel count of each class, summed over the labelled images."""
        pixel_counts = (sample.count_class_pixels(self.schema) for sample in self.labeled)
        return sum(pixel_counts, np.zeros(len(self.schema.classes), np.int64))

    def estimate_class_widths(self) -> np.ndarray:
        """Return each class's region width in resampled pixels, as the 25th percentile over the images.

        The width is 2 * area / perimeter, which is exact for a long rectangle. It is infinite for an absent class.
        """
        scaled_areas = np.array(
            [
                sample.count_class_pixels(self.schema) * sample.get_scale_factor(self.pixel_size)
                for sample in self.labeled
            ]
        )
        perimeters = np.array([sample.compute_class_perimeters(self.schema) for sample in self.labeled])
        percentiles = []
        for class_areas, class_perimeters in zip(scaled_areas.T, perimeters.T, strict=True):
            has_boundary = class_perimeters > 0
            widths = 2 * class_areas[has_boundary] / class_perimeters[has_boundary]
            percentiles.append(np.percentile(widths, 25) if len(widths) else np.inf)
        return np.array(percentiles)

    def compute_median_image_size(self) -> float:
        """Return the median over the labelled images of max(height, width), in resampled pixels."""
        return float(
            np.median([max(sample.shape) * sample.get_scale_factor(self.pixel_size) for sample in self.labeled])
        )


def scan_and_validate_dataset(
    sources: DatasetUris, data_config: DataConfig, expected_schema: LabelSchema | None = None
) -> DatasetScan:
    """Scan a dataset for a command that needs valid labels, and raise all its errors as one `InputError`."""
    dataset = scan_dataset(sources, data_config, expected_schema)
    errors = [issue for issue in dataset.issues if issue.level == "error" or issue.kind == "no-labels"]
    if errors:
        raise InputError("\n\n".join(map(str, errors)))
    return dataset


def scan_dataset(
    sources: DatasetUris, data_config: DataConfig, expected_schema: LabelSchema | None = None
) -> DatasetScan:
    """Scan a dataset, and record its issues in the result instead of raising them.

    Args:
        sources: The dataset locations.
        data_config: The `data` section of the configuration.
        expected_schema: The label schema of a trained model. It is reused if it is compatible with these masks.
    """
    layout = discover_dataset_files(sources)
    label_groups: dict[str, list[str]] = {}
    metadata_issue = None
    try:
        label_groups = _apply_label_metadata(layout, sources)
    except DatasetIssue as issue:
        metadata_issue = issue

    match_result = match_images_and_labels(layout)
    pairs = match_result.pairs
    dataset = DatasetScan(
        unlabeled=match_result.unlabeled,
        labeled_count=len(pairs),
        formats=match_result.formats,
        issues=match_result.issues,
    )
    paired_files = [file for pair in pairs for file in (pair.image, pair.label)]
    if file_name_issues := list(validation.check_file_names([*match_result.unlabeled, *paired_files])):
        dataset.issues += file_name_issues
        return dataset
    if not pairs:
        dataset.issues += _diagnose_missing_labels(sources, match_result)
        return dataset
    if metadata_issue:
        dataset.issues.append(metadata_issue)
        return dataset

    annotation_labels = [shape.label for pair in pairs if pair.annotation for shape in pair.annotation.shapes]
    try:
        dataset.metadata = read_dataset_metadata(sources.data, layout.metadata_directories, dataset.formats)
        dataset.metadata.groups = label_groups | dataset.metadata.groups
        class_ids = assign_class_ids(annotation_labels, dataset.metadata.get_class_names(), match_result.class_ids)
    except DatasetIssue as issue:
        dataset.issues.append(issue)
        return dataset

    with ThreadPoolExecutor(filesystem.get_reader_count(pair.image for pair in pairs)) as executor:
        samples = list(executor.map(lambda pair: inspect_pair(pair, data_config.crop_bottom, class_ids), pairs))
    dataset.labeled = [sample for sample in samples if isinstance(sample, SampleInfo)]
    invalid_samples = [sample for sample in samples if isinstance(sample, InvalidSample)]
    dataset.issues += validation.check_decoding_errors(invalid_samples)
    dataset.issues += validation.check_mask_shapes(dataset.labeled, data_config)
    dataset.issues += validation.check_channel_counts(dataset.labeled)
    if not dataset.labeled:
        return dataset

    try:
        dataset.schema = _resolve_label_schema(
            dataset, data_config, class_ids, expected_schema, layout.training.masks_are_instance_ids
        )
        has_mask_files = any(sample.mask_source.rasterized_mask is None for sample in dataset.labeled)
        has_annotations = any(sample.mask_source.rasterized_mask is not None for sample in dataset.labeled)
        if has_mask_files and has_annotations:
            dataset.labeled, dataset.schema = remap_annotation_values(dataset.labeled, dataset.schema, class_ids)
        _apply_blank_mask_policy(dataset, data_config)
    except DatasetIssue as issue:
        dataset.issues.append(issue)
    dataset.pixel_size = _resolve_target_pixel_size(dataset.labeled, data_config)
    dataset.issues += validation.check_pixel_sizes(dataset.labeled, data_config)
    dataset.issues += validation.check_mask_encoding(dataset.schema, dataset.count_class_pixels(), data_config)
    dataset.issues += validation.check_annotation_shapes(dataset.labeled)
    dataset.issues += validation.check_split(dataset.labeled, dataset.group_ids)
    return dataset


def _apply_label_metadata(layout: DatasetLayout, sources: DatasetUris) -> dict[str, list[str]]:
    """Mark the weak labels of both splits, and return the groups that are declared next to their labels."""
    label_groups = _mark_weak_labels(layout.training, None if sources.masks else sources.data, name_prefix="")
    if layout.validation:
        label_groups |= _mark_weak_labels(layout.validation, sources.data, name_prefix="val/")
    return label_groups


def _mark_weak_labels(split: SplitFiles, dataset_root: str | None, name_prefix: str) -> dict[str, list[str]]:
    """Set `split.is_weak` from the `dataset.json` in `dataset_root` and the one next to the label directory.

    The second file keeps the output of `weak-label` marked as weak when it is used as `val/` or passed to `--masks`.
    Its groups are returned.
    """
    parent_directory, _, directory_name = (split.label_uri or "").rpartition("/")
    root_metadata = read_dataset_json(dataset_root)
    label_metadata = read_dataset_json(parent_directory if directory_name.lower() in LABEL_DIRECTORY_NAMES else None)
    split.is_weak = lambda name: label_metadata.has_weak_label(name) or root_metadata.has_weak_label(name_prefix + name)
    return label_metadata.groups


def _diagnose_missing_labels(sources: DatasetUris, match_result: MatchResult) -> list[DatasetIssue]:
    if not match_result.unlabeled:
        fix = f"Put them in images/ ({', '.join(IMAGE_SUFFIXES)}), or specify their directory with --images."
        return [DatasetIssue("no-images", f"No images in {sources.images or sources.data}", (), fix)]
    if match_result.issues:
        return []
    title = f"No masks in {sources.masks or sources.data or sources.images}, nor annotations"
    fix = "Label a few images, and put the masks or annotation files in masks/, or specify them with --masks."
    return [DatasetIssue("no-labels", title, (), fix, "warning")]


def _resolve_label_schema(
    dataset: DatasetScan,
    data_config: DataConfig,
    class_ids: dict[str | int, int],
    expected_schema: LabelSchema | None,
    masks_are_instance_ids: bool,
) -> LabelSchema:
    # If a dataset has both, the mask files define the schema and the annotations are remapped to it.
    samples = [sample for sample in dataset.labeled if not sample.mask_source.rasterized_mask] or dataset.labeled
    statistics = [sample.mask_statistics for sample in samples]
    metadata = dataset.metadata
    label_kind = "objects" if masks_are_instance_ids else data_config.label_kind
    if samples[0].mask_source.rasterized_mask:
        names_by_id = {
            class_id: label
            for label, class_id in class_ids.items()
            if isinstance(label, str) and class_id not in (0, IGNORE_INDEX)
        }
        schema = build_schema_from_class_ids(statistics, dict(enumerate(metadata.get_class_names())) | names_by_id)
    else:
        has_user_override = (
            label_kind == "objects"
            or metadata.has_value_mapping()
            or metadata.ignore is not None
            or data_config.background
        )
        if expected_schema and not has_user_override and is_schema_compatible(expected_schema, statistics):
            schema = expected_schema
        else:
            if any(sample.pair.instance_mask for sample in dataset.labeled):
                label_kind = "classes"
            expects_instances = expected_schema is not None and expected_schema.kind == "objects"
            schema = infer_label_schema(statistics, metadata, label_kind, expects_instances, data_config.background)
    has_instance_ids = any(
        sample.mask_source.rasterized_mask or sample.mask_source.instance_mask_uri for sample in samples
    )
    return schema.model_copy(update={"separate_objects": has_instance_ids and data_config.label_kind != "classes"})


def _apply_blank_mask_policy(dataset: DatasetScan, data_config: DataConfig) -> None:
    """Apply `data.blank_masks`.

    A blank mask means either "no objects" or "not labelled yet". A blank weak label always means "no objects".
    """

    def is_ambiguous(sample: SampleInfo) -> bool:
        return sample.is_blank(dataset.schema) and not sample.pair.is_weak

    blank_pairs = [sample.pair for sample in dataset.labeled if is_ambiguous(sample)]
    if data_config.blank_masks == "auto" and len(blank_pairs) > max(1, len(dataset.labeled) / 4):
        raise DatasetIssue(
            "blank-masks",
            f"{len(blank_pairs):,} of {len(dataset.labeled):,} masks are blank",
            [pair.image.uri if pair.annotation else pair.label.uri for pair in blank_pairs],
            "If they are placeholders for images not labelled yet, add --set data.blank_masks=unlabeled\n"
            "If these images have no objects, add --set data.blank_masks=background",
        )
    if data_config.blank_masks == "unlabeled":
        dataset.labeled = [sample for sample in dataset.labeled if not is_ambiguous(sample)]
        dataset.labeled_count -= len(blank_pairs)
        dataset.unlabeled += [pair.image for pair in blank_pairs if not pair.is_validation]


def _resolve_target_pixel_size(samples: list[SampleInfo], data_config: DataConfig) -> float | None:
    if data_config.pixel_size == "median":
        pixel_sizes = [sample.pixel_size.micrometres for sample in samples if sample.pixel_size]
        return float(np.median(pixel_sizes)) if pixel_sizes else None
    return parse_pixel_size(data_config.pixel_size) if data_config.pixel_size else None
