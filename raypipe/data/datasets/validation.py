"""Dataset-level validation. Each check yields the issues that it finds, so that all can be reported together."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from raypipe.config import DataConfig
from raypipe.data.datasets.inspection import InvalidSample, SampleInfo
from raypipe.data.issues import DatasetIssue
from raypipe.data.labels.schema import LabelSchema
from raypipe.storage.filesystem import FileInfo
from raypipe.utils.formatting import format_count

MAX_PIXEL_SIZE_RATIO = 1.5  # scale augmentation covers pixel sizes within this ratio


def check_decoding_errors(invalid_samples: list[InvalidSample]) -> Iterator[DatasetIssue]:
    """Report each file that cannot be decoded, with its first error."""
    reasons_by_uri: dict[str, list[str]] = defaultdict(list)
    for sample in invalid_samples:
        reasons_by_uri[sample.uri].append(sample.reason)
    details = {
        uri: reasons[0] if len(reasons) == 1 else f"{reasons[0]} (and {len(reasons) - 1} more)"
        for uri, reasons in reasons_by_uri.items()
    }
    if details:
        title = f"{format_count(len(details), 'labelled file')} cannot be used"
        yield DatasetIssue("unreadable", title, details, "Repair or remove them.")


def check_mask_shapes(samples: list[SampleInfo], data_config: DataConfig) -> Iterator[DatasetIssue]:
    """Report masks that differ in size from their images, and suggest `data.crop_bottom` if it would fix all."""
    mismatched_samples = [sample for sample in samples if sample.shape != sample.mask_shape]
    if not mismatched_samples:
        return
    details = {}
    shape_differences = set()
    for sample in mismatched_samples:
        height, width = sample.shape
        mask_height, mask_width = sample.mask_shape
        details[sample.mask_source.uri] = (
            f"{sample.mask_source.uri} is {mask_width}x{mask_height}, {sample.pair.image.uri} is {width}x{height}"
        )
        shape_differences.add((height - mask_height, width - mask_width))
    fix = "Save each mask at the size of its image."
    if len(shape_differences) == 1:
        height_difference, width_difference = shape_differences.pop()
        if height_difference > 0 and width_difference == 0:
            fix = (
                f"All are {height_difference} rows shorter. If those rows are an information bar, "
                f"add --set data.crop_bottom={height_difference + data_config.crop_bottom}"
            )
    title = f"The size of {format_count(len(mismatched_samples), 'mask')} differs from the image's"
    yield DatasetIssue("size-mismatch", title, details, fix)


def check_channel_counts(samples: list[SampleInfo]) -> Iterator[DatasetIssue]:
    """Report differing channel counts. Greyscale and RGB images may be mixed."""
    uris_by_channel_count = {sample.channel_count: sample.pair.image.uri for sample in samples}
    if len(uris_by_channel_count) > 1 and set(uris_by_channel_count) != {1, 3}:
        details = {uri: f"{uri} has {channel_count}" for channel_count, uri in uris_by_channel_count.items()}
        fix = "Save all images with the same channels."
        yield DatasetIssue("channels", "The images have different numbers of channels", details, fix)


def check_pixel_sizes(samples: list[SampleInfo], data_config: DataConfig) -> Iterator[DatasetIssue]:
    """Report missing pixel sizes if `data.pixel_size` is set, and widely differing ones if it is not."""
    pixel_sizes = {sample.pair.image.uri: sample.pixel_size.micrometres for sample in samples if sample.pixel_size}
    if data_config.pixel_size and len(pixel_sizes) < len(samples):
        uncalibrated_uris = [sample.pair.image.uri for sample in samples if not sample.pixel_size]
        title = "data.pixel_size is set, but these images have no pixel size in their metadata"
        fix = "Set their scale in ImageJ and save them as TIFF, or unset data.pixel_size."
        yield DatasetIssue("no-pixel-size", title, uncalibrated_uris, fix)
    elif not data_config.pixel_size and pixel_sizes:
        finest_uri = min(pixel_sizes, key=lambda uri: pixel_sizes[uri])
        coarsest_uri = max(pixel_sizes, key=lambda uri: pixel_sizes[uri])
        if pixel_sizes[coarsest_uri] > MAX_PIXEL_SIZE_RATIO * pixel_sizes[finest_uri]:
            details = {uri: f"{uri} has {pixel_sizes[uri]:.4g} um" for uri in (finest_uri, coarsest_uri)}
            fix = "To resample them to one physical scale, add --set data.pixel_size=median"
            yield DatasetIssue("magnifications", "The images differ in pixel size", details, fix, "warning")


def check_mask_encoding(
    schema: LabelSchema, class_pixel_counts: np.ndarray, data_config: DataConfig
) -> Iterator[DatasetIssue]:
    """Warn if the masks are thresholded, or if foreground and background appear to be swapped."""
    if schema.threshold is not None:
        title = "The masks are binary but smoothed or compressed, and are thresholded at their middle value"
        yield DatasetIssue("thresholded", title, level="warning")
    if len(class_pixel_counts) and schema.label_kind == "classes" and data_config.background is None:
        total_pixel_count = class_pixel_counts.sum()
        if 3 * class_pixel_counts[-1] > 2 * total_pixel_count:
            background_value = schema.format_mask_value(schema.classes[0])
            last_class_value = schema.format_mask_value(schema.classes[-1])
            background_fraction = class_pixel_counts[0] / total_pixel_count
            title = f"The background, {background_value}, covers only {background_fraction:.0%} of the masks"
            fix = f"If the objects are drawn on {last_class_value}, add --set 'data.background={last_class_value}'"
            yield DatasetIssue("small-background", title, (), fix, "warning")


def check_annotation_shapes(samples: list[SampleInfo]) -> Iterator[DatasetIssue]:
    """Warn if every annotated shape is a bounding box."""
    shapes = [shape for sample in samples if sample.pair.annotation for shape in sample.pair.annotation.shapes]
    if shapes and all(shape.is_box for shape in shapes):
        annotation_uris = list(dict.fromkeys(sample.mask_source.uri for sample in samples if sample.pair.annotation))
        fix = "They are filled as rectangles, so the model learns rectangles. Draw polygons for true shapes and sizes."
        yield DatasetIssue("boxes-only", "The labels are boxes", annotation_uris[:3], fix, "warning")


def check_split(samples: list[SampleInfo], group_ids: list[int]) -> Iterator[DatasetIssue]:
    """Warn if no training or validation split is possible, or if a group occurs in both."""
    training_uris_by_group = {
        group_id: sample.pair.image.uri
        for sample, group_id in zip(samples, group_ids, strict=True)
        if not sample.pair.is_validation
    }
    has_validation_samples = any(sample.pair.is_validation for sample in samples)
    if not training_uris_by_group:
        fix = "Put the training images in images/ and masks/, or remove them from the validation list."
        yield DatasetIssue("no-training-images", "All labelled images are for validation", (), fix, "warning")
    elif len(samples) > 1 and len(set(group_ids)) == 1 and not has_validation_samples:
        title = "All labelled images are duplicates or from one video, stack or group, so there is no validation split"
        yield DatasetIssue("one-group", title, (), "Label an independent image to get a score.", "warning")
    leaks = {
        sample.pair.image.uri: f"{sample.pair.image.uri} is in the same group as {training_uris_by_group[group_id]}"
        for sample, group_id in zip(samples, group_ids, strict=True)
        if sample.pair.is_validation and group_id in training_uris_by_group
    }
    if leaks:
        title = (
            f"{format_count(len(leaks), 'validation image')} with a duplicate, video or group among the training images"
        )
        yield DatasetIssue("validation-leak", title, leaks, "They are not scored.", "warning")


def check_file_names(files: list[FileInfo]) -> Iterator[DatasetIssue]:
    """Report names that are not valid UTF-8. Python decodes them to lone surrogates, which tables cannot store."""
    if invalid_uris := [ascii(file.uri) for file in files if re.search("[\ud800-\udfff]", file.uri)]:
        yield DatasetIssue("file-name", "These file names are not valid UTF-8", invalid_uris, "Rename them.")
