"""Pre-labels, written and read back as annotations."""

import json

import numpy as np
import pytest
from support import draw_discs, make_texture, save_image, write_image_mask_pairs

from raypipe import InputError
from raypipe.config import DataConfig
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.labels.masks import read_mask
from raypipe.data.labels.schema import IGNORE_INDEX, LabelClass
from raypipe.results.prelabels import PRELABEL_EXPORTERS, Prelabel, extract_polygons


def read_label_maps(directory):
    """Return the class indices and the instance ids of each labelled image, by name."""
    dataset = scan_and_validate_dataset(DatasetUris.from_paths(directory), DataConfig())
    masks = {sample.pair.name: read_mask(sample.mask_source) for sample in dataset.labeled}
    return {
        name: (dataset.schema.to_class_indices(mask), dataset.schema.to_instance_ids(mask))
        for name, mask in masks.items()
    }


@pytest.mark.parametrize("format_name", PRELABEL_EXPORTERS)
def test_round_trip_preserves_holes_nested_objects_and_special_characters(tmp_path, format_name):
    shape = (80, 120)
    instance_ids = draw_discs(shape, (40, 35, 30), (40, 92, 28))
    instance_ids[draw_discs(shape, (40, 35, 15)) > 0] = 0
    instance_ids[draw_discs(shape, (40, 35, 6)) > 0] = 3
    instance_ids[draw_discs(shape, (40, 92, 10)) > 0] = 4
    class_names = ["background", "<a&b>", "pore"]
    classes = tuple(LabelClass(id=class_id, name=name, value=class_id) for class_id, name in enumerate(class_names))
    class_indices = np.array([0, 1, 1, 2, 2], np.uint8)[instance_ids]
    save_image(tmp_path / "images/a.png", make_texture(0, shape))
    prelabel = Prelabel("a.png", shape, extract_polygons(class_indices, instance_ids, classes))
    for path, content in PRELABEL_EXPORTERS[format_name]([prelabel], classes):
        (tmp_path / path).write_bytes(content)
    parsed_class_indices, parsed_instance_ids = read_label_maps(tmp_path)["a"]
    assert (parsed_class_indices == class_indices).mean() > 0.98
    assert parsed_instance_ids.max() == 4


def test_annotations_mixed_with_class_masks_must_use_the_masks_classes(tmp_path):
    write_image_mask_pairs(tmp_path, [make_texture(0) // 86 * 100])
    save_image(tmp_path / "images/new.png", make_texture(1))

    def write_annotation(class_name):
        shapes = [
            {"label": class_name, "points": [[0, 0], [9, 0], [9, 9], [0, 9]]},
            {"label": "__ignore__", "points": [[20, 0], [30, 0], [30, 2], [20, 2]]},
        ]
        (tmp_path / "images/new.json").write_text(json.dumps({"shapes": shapes}))

    write_annotation("class 2")
    class_indices, _ = read_label_maps(tmp_path)["new"]
    values, pixel_counts = np.unique(class_indices, return_counts=True)
    assert values.tolist() == [0, 2, IGNORE_INDEX]
    assert pixel_counts[1:].tolist() == [81, 20]
    write_annotation("pore")
    with pytest.raises(InputError, match="the masks' classes are"):
        read_label_maps(tmp_path)
