"""Convert rasterised annotations to the mask encoding, in datasets that have both (e.g. corrected pre-labels)."""

from dataclasses import replace

import numpy as np

from raypipe.data.datasets.inspection import SampleInfo
from raypipe.data.issues import DatasetIssue
from raypipe.data.labels.mask_statistics import compute_mask_statistics
from raypipe.data.labels.masks import read_mask, serialize_mask
from raypipe.data.labels.schema import IGNORE_INDEX, LabelSchema

IGNORED_MASK_VALUE = -1


def remap_annotation_values(
    samples: list[SampleInfo], schema: LabelSchema, class_ids: dict[str | int, int]
) -> tuple[list[SampleInfo], LabelSchema]:
    """Re-encode the rasterised annotations with the mask values of `schema`.

    Args:
        samples: All labelled samples. Those with a mask file are returned unchanged.
        schema: The label schema that was inferred from the mask files.
        class_ids: The value that each annotation label was rasterised with.

    Returns:
        The samples, and the schema, extended to ignore `IGNORED_MASK_VALUE` if a sample contains it.
    """
    mask_values_by_name = {label_class.name: label_class.value for label_class in schema.classes}
    foreground_labels = [label for label, class_id in class_ids.items() if class_id not in (0, IGNORE_INDEX)]
    if len(foreground_labels) == 1 and len(schema.classes) == 2:
        mask_values_by_name.setdefault(str(foreground_labels[0]), schema.classes[1].value)
    if unknown_labels := sorted(str(label) for label in foreground_labels if label not in mask_values_by_name):
        class_names = [label_class.name for label_class in schema.classes]
        raise DatasetIssue(
            "mixed-formats",
            f"Annotations have the labels {unknown_labels}, and the masks' classes are {class_names}",
            list(dict.fromkeys(sample.pair.label.uri for sample in samples if sample.mask_source.rasterized_mask)),
            'Use those names, or name the masks\' classes under "classes" in dataset.json.',
        )

    lookup_table = np.full(IGNORE_INDEX + 1, IGNORED_MASK_VALUE, np.int32)
    if schema.classes[0].id == 0:
        lookup_table[0] = schema.classes[0].value
    for label in foreground_labels:
        lookup_table[class_ids[label]] = mask_values_by_name[str(label)]

    samples = [
        _remap_sample(sample, schema, lookup_table) if sample.mask_source.rasterized_mask else sample
        for sample in samples
    ]
    has_ignored_pixels = any(IGNORED_MASK_VALUE in sample.mask_statistics.values for sample in samples)
    if has_ignored_pixels and IGNORED_MASK_VALUE not in schema.ignored:
        schema = schema.model_copy(update={"ignored": (*schema.ignored, IGNORED_MASK_VALUE)})
    return samples, schema


def _remap_sample(sample: SampleInfo, schema: LabelSchema, lookup_table: np.ndarray) -> SampleInfo:
    rasterized_mask = read_mask(sample.mask_source)
    assert rasterized_mask.instance_ids is not None
    remapped_values = lookup_table[rasterized_mask.values]
    if schema.kind == "objects":
        remapped_values += np.where(remapped_values == schema.classes[1].value, rasterized_mask.instance_ids, 0)
    encoded_mask = serialize_mask(remapped_values, rasterized_mask.instance_ids, is_color=schema.reading != "value")
    mask_source = replace(sample.mask_source, rasterized_mask=encoded_mask)
    statistics = compute_mask_statistics(mask_source.uri, read_mask(mask_source).crop_to_height(sample.shape[0]))
    return replace(sample, mask_source=mask_source, mask_statistics=statistics)
