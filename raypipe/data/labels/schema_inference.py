"""Infer a dataset's label schema from the statistics of all its masks, or report why the masks are ambiguous."""

from itertools import pairwise

import numpy as np

from raypipe.data.issues import DatasetIssue
from raypipe.data.labels.mask_statistics import MaskStatistics, merge_statistics
from raypipe.data.labels.metadata import DatasetMetadata, parse_mask_value
from raypipe.data.labels.naming import is_background
from raypipe.data.labels.schema import (
    GRAY_TO_PACKED_RGB,
    IGNORE_INDEX,
    MAX_CLASSES,
    LabelClass,
    LabelSchema,
    MaskEncoding,
    format_encoded_value,
)

# Mask values below this are the user's class ids, rather than grey levels that were chosen to be visible.
SMALL_ID_LIMIT = 32
MIN_COMPONENT_AREA = 4  # pixels; a value whose components are smaller on average is noise
MAX_EDGE_ARTIFACT_WIDTH = 1.5  # pixels; interpolation leaves thinner regions along the edges of a mask
MAX_PAINT_COLORS = 16
WHITE_RGB = 0xFFFFFF
VOC_VOID_RGB = 0xE0E0C0  # the colour of the unlabelled border round each Pascal VOC instance


def infer_label_schema(
    statistics: list[MaskStatistics],
    metadata: DatasetMetadata,
    label_kind: str = "auto",
    prefer_instances: bool = False,
    background: int | str | None = None,
) -> LabelSchema:
    """Infer how mask values map to classes or instances.

    Args:
        statistics: The statistics of each mask in the dataset.
        metadata: The declared classes and ignored value, if any.
        label_kind: "classes", "objects", or "auto" to infer it from the masks.
        prefer_instances: Whether "auto" resolves an ambiguous case to "objects".
        background: The mask value of the background, from `data.background`, or None to infer it.

    Raises:
        DatasetIssue: If the masks are ambiguous, inconsistent or contradict `metadata`.
    """
    if metadata.has_color_mapping() and _are_values_colormap_indices(statistics, metadata):
        metadata = metadata.model_copy(update={"classes": metadata.get_class_names()})
    encoding = _infer_encoding(statistics, metadata)
    statistics = [stats.apply_encoding(encoding) for stats in statistics]
    merged_stats = merge_statistics(statistics)
    # Greyscale masks that are decoded by colour, because of their palettes, still hold grey levels.
    is_packed_gray = encoding != "value" and not (merged_stats.values % GRAY_TO_PACKED_RGB).any()
    is_gray = encoding == "value" or is_packed_gray
    gray_step = GRAY_TO_PACKED_RGB if is_packed_gray else 1

    ignored_values = metadata.get_ignored_values(encoding) + [int(value) for value in merged_stats.values if value < 0]
    if metadata.has_color_mapping() and VOC_VOID_RGB not in metadata.get_class_values(encoding):
        ignored_values.append(VOC_VOID_RGB)
    values = [int(value) for value in merged_stats.values if value not in ignored_values]

    background_value = None if background is None else parse_mask_value(str(background), encoding)
    if background_value is not None and background_value not in values:
        message = f"data.background is {background}, and no mask contains that value"
        raise DatasetIssue("background", message, (), "Change or remove the setting.")
    modal_value = int(merged_stats.values[merged_stats.pixel_counts.argmax()])
    is_color_on_white = not is_gray and 0 not in values and modal_value == WHITE_RGB
    if background_value is None and not metadata.classes and is_color_on_white:
        background_value = WHITE_RGB

    def build_class_schema(
        class_values: list[int], class_ids: list[int] | None = None, threshold: int | None = None
    ) -> LabelSchema:
        if background_value is not None and background_value != class_values[0]:
            class_values = sorted(class_values, key=lambda value: value != background_value)
            class_ids = None
        classes = _build_classes(class_values, class_ids or list(range(len(class_values))), metadata.get_class_names())
        return LabelSchema(
            kind="classes", classes=classes, reading=encoding, ignored=tuple(ignored_values), threshold=threshold
        )

    should_infer_kind = label_kind == "auto" and not metadata.has_value_mapping() and len(metadata.classes) <= 2
    if label_kind == "objects" or (should_infer_kind and _are_values_instance_ids(statistics, prefer_instances)):
        if background_value is None:
            background_value = 0 if 0 in values else modal_value
        class_names = metadata.get_class_names() or ["background", "object"]
        classes = _build_classes([background_value, background_value + 1], [0, 1], class_names)
        return LabelSchema(kind="objects", classes=classes, reading=encoding, ignored=tuple(ignored_values))
    if metadata.has_value_mapping():
        declared_values = metadata.get_class_values(encoding)
        _validate_declared_values(statistics, declared_values + ignored_values, encoding)
        used_ids = [class_id for class_id, value in enumerate(declared_values) if class_id == 0 or value in values]
        if len(used_ids) > 1:
            return build_class_schema([declared_values[class_id] for class_id in used_ids], used_ids)
    if len(values) < 2:
        raise _make_single_value_error()
    if is_gray:
        _validate_binary_convention(statistics, gray_step, ignored_values)
        if not ignored_values and _is_binary_with_artifacts(merged_stats, gray_step, any(map(_is_jpeg, statistics))):
            return build_class_schema([values[0], values[-1]], threshold=(values[0] + values[-1]) // 2)
    _validate_discrete_values(statistics, len(values))

    candidate_ids = [value // gray_step for value in values if value != 255 * gray_step]
    id_limit = min(max(SMALL_ID_LIMIT, 2 * len(candidate_ids)), MAX_CLASSES)
    if is_gray and len(candidate_ids) > 1 and max(candidate_ids) < id_limit:
        ignored_values.append(255 * gray_step)
        return build_class_schema([class_id * gray_step for class_id in candidate_ids], candidate_ids)
    return build_class_schema(values)


def build_schema_from_class_ids(statistics: list[MaskStatistics], names_by_id: dict[int, str]) -> LabelSchema:
    """Build the schema of masks that were rasterised from annotations. They hold class ids, so nothing is inferred."""
    class_ids = sorted({0, *merge_statistics(statistics).values.tolist()} - {IGNORE_INDEX})
    if len(class_ids) < 2:
        raise _make_single_value_error()
    names_by_id = names_by_id | {0: "background"}
    classes = tuple(
        LabelClass(id=class_id, name=names_by_id.get(class_id, f"class {class_id}"), value=class_id)
        for class_id in class_ids
    )
    return LabelSchema(kind="classes", classes=classes, ignored=(IGNORE_INDEX,))


def is_schema_compatible(schema: LabelSchema, statistics: list[MaskStatistics]) -> bool:
    """Return whether a trained model's `schema` also applies to the masks that `statistics` describes."""
    if schema.kind == "objects" or (schema.reading == "value" and any(stats.is_color for stats in statistics)):
        return False
    values_per_mask = [stats.decode_values(schema.reading) for stats in statistics]
    if schema.threshold is not None:
        low_value, high_value = sorted(label_class.value for label_class in schema.classes)
        merged_stats = merge_statistics([stats.apply_encoding(schema.reading) for stats in statistics])
        gray_step = 1 if schema.reading == "value" else GRAY_TO_PACKED_RGB
        # Thresholding would erase the foreground of a mask of 0 and 1, and hide a third class.
        erases_foreground = any(
            len(values) == 2 and values.min() == low_value and values.max() <= schema.threshold
            for values in values_per_mask
        )
        if erases_foreground or not schema.threshold < merged_stats.values.max() <= high_value:
            return False
        has_jpeg = any(map(_is_jpeg, statistics))
        return len(merged_stats.values) < 3 or _is_binary_with_artifacts(merged_stats, gray_step, has_jpeg)
    class_values = {label_class.value for label_class in schema.classes}
    value_groups = values_per_mask if len(class_values) == 2 else [np.concatenate(values_per_mask)]
    for values in value_groups:
        foreground_values = set(values.tolist()) - {schema.classes[0].value}
        if not foreground_values <= class_values | set(schema.ignored):
            return False
        # A mask of only 0 and 255 is a binary mask, not an empty mask with ignored pixels.
        if foreground_values and foreground_values.isdisjoint(class_values):
            return False
    return True


def _make_single_value_error() -> DatasetIssue:
    message = "All masks together contain a single value, and at least two classes are required"
    hint = "Give the objects a different value from the background; the alpha channel is ignored."
    return DatasetIssue("single-value", message, (), hint)


def _build_classes(values: list[int], class_ids: list[int], names: list[str]) -> tuple[LabelClass, ...]:
    """`names` is indexed by class id, and may omit the background. If it is empty, default names are used."""
    if names and max(class_ids) == len(names) and not any(map(is_background, names)):
        names = ["background", *names]
    if names and max(class_ids) >= len(names):
        message = f"The class list has {len(names)} names, but the masks need {max(class_ids) + 1}"
        raise DatasetIssue("bad-class-list", message, (), "List every class, with the background first.")
    default_names = {0: "background", 1: "foreground"} if class_ids == [0, 1] else {0: "background"}
    names_by_id = dict(enumerate(names)) or default_names
    return tuple(
        LabelClass(id=class_id, name=names_by_id.get(class_id, f"class {class_id}"), value=value)
        for value, class_id in zip(values, class_ids, strict=True)
    )


def _has_color_or_palette(stats: MaskStatistics) -> bool:
    return stats.is_color or stats.palette is not None


def _are_values_colormap_indices(statistics: list[MaskStatistics], metadata: DatasetMetadata) -> bool:
    """Return whether the masks hold indices into the declared colour map instead of colours, as CVAT can export."""
    if any(map(_has_color_or_palette, statistics)):
        return False
    colors = merge_statistics(statistics).decode_values("colour")
    return not np.isin(colors, metadata.get_class_values("colour")).all()


def _is_painted_overlay(stats: MaskStatistics) -> bool:
    """Return whether a mask is a greyscale image with a few label colours painted over it."""
    gray_count = int(np.count_nonzero(stats.decode_values("colour") % GRAY_TO_PACKED_RGB == 0))
    color_count = len(stats.values) - gray_count
    return 0 < color_count <= MAX_PAINT_COLORS < gray_count


def _infer_encoding(statistics: list[MaskStatistics], metadata: DatasetMetadata) -> MaskEncoding:
    """Palette indices are class ids only if every file maps an index to the same colour; optimisers reorder them."""
    if any(_is_painted_overlay(stats) for stats in statistics if _has_color_or_palette(stats)):
        return "paint"
    if metadata.has_color_mapping() or any(stats.is_color for stats in statistics):
        return "colour"
    palette_entries = {
        entry
        for stats in statistics
        if stats.palette is not None
        for entry in zip(stats.values.tolist(), stats.decode_values("colour").tolist(), strict=True)
    }
    color_by_index = dict(palette_entries)
    do_palettes_conflict = len(color_by_index) < len(palette_entries)
    has_black_at_nonzero_index = any(color == 0 and 0 < index < 255 for index, color in palette_entries)
    if do_palettes_conflict or (has_black_at_nonzero_index and color_by_index.get(0)):
        return "colour"
    gray_levels = {value for stats in statistics if stats.palette is None for value in stats.values.tolist()}
    matches_gray_masks_by_color = any(
        index not in gray_levels and color / GRAY_TO_PACKED_RGB in gray_levels for index, color in palette_entries
    )
    return "colour" if matches_gray_masks_by_color else "value"


def _are_values_instance_ids(statistics: list[MaskStatistics], prefer_instances: bool) -> bool:
    """Return whether each value marks one component of a mask, and the values are too many or too rare for classes."""
    value_sets = sorted((set(stats.values[stats.values > 0].tolist()) for stats in statistics), key=len)
    component_counts = np.concatenate([stats.component_counts[stats.values > 0] for stats in statistics])
    pixel_counts = np.concatenate([stats.pixel_counts[stats.values > 0] for stats in statistics])
    distinct_values = set().union(*value_sets)
    distinct_count = len(distinct_values)
    max_values_per_mask = len(value_sets[-1])
    if (
        distinct_count < 2
        or np.mean(component_counts == 1) < 0.7
        or np.median(pixel_counts / component_counts) < MIN_COMPONENT_AREA
    ):
        return False
    are_values_rarely_reused = (
        distinct_count > 8 and len(component_counts) < 1.2 * distinct_count and max(distinct_values) > SMALL_ID_LIMIT
    )
    has_many_values = max_values_per_mask > SMALL_ID_LIMIT or distinct_count > 2 * SMALL_ID_LIMIT
    if prefer_instances or are_values_rarely_reused or has_many_values:
        return True
    # Instance ids are assigned in a fixed order, as many as each image needs, and are often stored in 16 bits.
    are_sets_nested = all(subset <= superset for subset, superset in pairwise(value_sets))
    has_varying_counts = len({len(values) for values in value_sets}) >= 3
    is_enumerated = all(stats.is_high_bit_depth for stats in statistics) or (are_sets_nested and has_varying_counts)
    # The same few values, covering most of every image, are as likely to be layers or phases.
    is_mostly_foreground = 2 * pixel_counts.sum() > sum(stats.pixel_counts.sum() for stats in statistics)
    is_layered = len(value_sets[0]) == max_values_per_mask <= 8 and is_mostly_foreground
    if is_enumerated and max_values_per_mask > 3 and not is_layered:
        return True
    if (is_enumerated and max_values_per_mask > 2) or max_values_per_mask > 8:
        message = f"Each of the {distinct_count} mask values marks one connected region, so it may be a class or object"
        raise DatasetIssue(
            "label-kind", message, (), "Add --set data.label_kind=classes or --set data.label_kind=objects"
        )
    return False


def _is_binary_with_artifacts(merged_stats: MaskStatistics, gray_step: int, has_jpeg: bool) -> bool:
    """Return whether there are two distant levels, and otherwise only artefacts of resizing, smoothing or JPEG."""
    low_value, high_value = merged_stats.values[[0, -1]]
    intermediate_values = merged_stats.values[1:-1]
    pixel_counts = merged_stats.pixel_counts[1:-1]
    component_counts = merged_stats.component_counts[1:-1]
    perimeters = merged_stats.perimeters[1:-1]
    if not len(intermediate_values) or high_value - low_value < 2 * SMALL_ID_LIMIT * gray_step:
        return False
    if len(intermediate_values) < 3:  # one or two values in thin regions may be classes, such as cracks or boundaries
        is_noise = pixel_counts < MIN_COMPONENT_AREA * component_counts
        return bool(is_noise.all() and pixel_counts.sum() < 0.01 * merged_stats.pixel_counts[-1])
    if has_jpeg:  # JPEG scatters a third class over many values in thin regions, which still cluster round one level
        central_range = (0.75 * low_value + 0.25 * high_value, 0.25 * low_value + 0.75 * high_value)
        histogram, _ = np.histogram(intermediate_values, 8, central_range, weights=pixel_counts)
        if (histogram[1:] + histogram[:-1]).max() > max(50, 0.38 * histogram.sum()):
            return False
    is_thin = _is_edge_artifact(pixel_counts, perimeters)
    distance_to_extreme = np.minimum(intermediate_values - low_value, high_value - intermediate_values)
    is_midtone = distance_to_extreme > (high_value - low_value) / 8
    return bool(
        is_thin[is_midtone].all() and is_thin.mean() > 0.8 and intermediate_values.max() > SMALL_ID_LIMIT * gray_step
    )


def _is_edge_artifact(pixel_counts: np.ndarray, perimeters: np.ndarray) -> np.ndarray:
    """Mark the values whose regions are thin. The mean width of a thin region is twice its area over its perimeter."""
    return 2 * pixel_counts < MAX_EDGE_ARTIFACT_WIDTH * perimeters


def _is_jpeg(stats: MaskStatistics) -> bool:
    return stats.uri.lower().endswith((".jpg", ".jpeg"))


def _validate_declared_values(
    statistics: list[MaskStatistics], allowed_values: list[int], encoding: MaskEncoding
) -> None:
    details_by_uri = {}
    for stats in statistics:
        undeclared_values = np.setdiff1d(stats.values, allowed_values)
        if len(undeclared_values):
            examples = ", ".join(format_encoded_value(value, encoding) for value in undeclared_values[:5])
            details_by_uri[stats.uri] = f"{stats.uri} has {examples}"
    if details_by_uri:
        hint = 'Add them to the label map, or to "classes" in dataset.json.'
        raise DatasetIssue("undeclared-value", "Masks contain undeclared values", details_by_uri, hint)


def _validate_binary_convention(statistics: list[MaskStatistics], gray_step: int, ignored_values: list[int]) -> None:
    """Reject binary masks whose foreground value varies between files, among 1, 255 and 65535."""
    uris_by_level: dict[int, list[str]] = {}
    for stats in statistics:
        is_foreground = (stats.values > 0) & ~np.isin(stats.values, ignored_values)
        levels = stats.values[is_foreground] // gray_step
        if not len(levels):
            continue
        has_min_area = (stats.pixel_counts >= MIN_COMPONENT_AREA * stats.component_counts)[is_foreground]
        has_other_classes = len(levels) <= 8 and has_min_area[:-1].any()
        if levels[-1] not in (1, 255, 65535) or has_other_classes:
            return
        uris_by_level.setdefault(int(levels[-1]), []).append(stats.uri)
    if len(uris_by_level) > 1:
        levels_by_frequency = sorted(uris_by_level, key=lambda level: len(uris_by_level[level]))
        raise DatasetIssue(
            "two-conventions",
            "The masks are binary, but use different foreground values",
            {uri: f"{uri} contains 0 and {level}" for level in levels_by_frequency for uri in uris_by_level[level]},
            'Save them all with the same values. If 255 marks pixels to ignore, put {"ignore": 255} in dataset.json.',
        )


def _validate_discrete_values(statistics: list[MaskStatistics], value_count: int) -> None:
    """Reject masks with interpolated values, or with more values than there can be classes."""
    details_by_uri = {
        stats.uri: f"{stats.uri} has {len(stats.values):,} values"
        for stats in statistics
        if (len(stats.values) > 2 and _is_jpeg(stats))
        or (len(stats.values) > 4 and np.mean(_is_edge_artifact(stats.pixel_counts, stats.perimeters)) > 0.5)
    }
    if details_by_uri:
        message = "Masks have blended values, caused by JPEG compression, smoothing or resizing"
        hint = "Export them again as PNG, with one exact value for each class."
        raise DatasetIssue("blended", message, details_by_uri, hint)
    if value_count > MAX_CLASSES:
        message = f"The masks contain {value_count:,} values, and the limit is {MAX_CLASSES} classes"
        raise DatasetIssue(
            "too-many-classes", message, (), "If each value is one object, add --set data.label_kind=objects"
        )
