"""Annotation readers, tested on one set of rectangles that is exported in each labelling tool's format."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from support import make_texture, save_image, write_video
from support.annotation_files import (
    CLASS_NAMES,
    FILES_BY_EXPORT,
    HEIGHT,
    INSTANCES,
    WIDTH,
    encode_coco_box,
    encode_coco_polygon,
    encode_cvat_box,
    make_coco_document,
    make_rectangle_mask,
    make_vertices,
    make_voc_document,
    write_annotated_dataset,
    write_text_or_json,
)

from raypipe import InputError
from raypipe.config import DataConfig
from raypipe.data import annotations
from raypipe.data.annotations.coco import read_coco
from raypipe.data.annotations.drawing import rasterize_shapes
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import DatasetScan, scan_and_validate_dataset
from raypipe.data.labels.masks import RawMask, read_mask
from raypipe.data.labels.schema import IGNORE_INDEX

EXPECTED_MASK = np.maximum.reduce([class_id * make_rectangle_mask(*bounds) for class_id, *bounds in INSTANCES])


def make_coco_with_segmentation(segmentation):
    return make_coco_document(lambda *_: {"segmentation": segmentation})


def scan_and_read_first_mask(directory, labels_path=None) -> tuple[DatasetScan, RawMask]:
    dataset_scan = scan_and_validate_dataset(DatasetUris.from_paths(directory, None, labels_path), DataConfig())
    return dataset_scan, read_mask(dataset_scan.labeled[0].mask_source)


@pytest.mark.parametrize("export_name", FILES_BY_EXPORT)
def test_every_annotation_format_gives_the_same_mask(tmp_path, export_name):
    dataset_scan, mask = scan_and_read_first_mask(write_annotated_dataset(tmp_path, FILES_BY_EXPORT[export_name]))
    schema = dataset_scan.schema
    assert len(dataset_scan.labeled) == 1
    assert len(dataset_scan.unlabeled) == 1
    assert dataset_scan.formats == {export_name.split()[0]}
    assert [(label_class.id, label_class.name) for label_class in schema.classes] == list(enumerate(CLASS_NAMES))
    assert np.array_equal(schema.to_class_indices(mask), EXPECTED_MASK)
    assert len(np.unique(schema.to_instance_ids(mask)[EXPECTED_MASK == 1])) == 2


def test_voc_masks_separate_touching_instances(tmp_path):
    colors = np.array([(0, 0, 0), (250, 50, 83), (9, 9, 200)], np.uint8)
    save_image(tmp_path / "JPEGImages/a.jpg", make_texture(0))
    save_image(tmp_path / "SegmentationClass/a.png", colors[EXPECTED_MASK])
    save_image(tmp_path / "SegmentationObject/a.png", EXPECTED_MASK + 2 * make_rectangle_mask(*INSTANCES[2][1:]))
    write_text_or_json(
        tmp_path / "labelmap.txt",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nore:250,50,83::\npore:9,9,200::",
    )
    dataset_scan, mask = scan_and_read_first_mask(tmp_path)
    schema = dataset_scan.schema
    assert [label_class.name for label_class in schema.classes] == CLASS_NAMES
    assert np.array_equal(schema.to_class_indices(mask), EXPECTED_MASK)
    assert len(np.unique(schema.to_instance_ids(mask)[EXPECTED_MASK == 1])) == 2


def test_labelme_groups_circles_lines_and_ignored_regions_are_rasterized(tmp_path):
    shapes = [
        {"label": "ore", "group_id": 0, "points": make_vertices(0, 0, 5, 5)},
        {"label": "ore", "group_id": 0, "points": make_vertices(5, 0, 10, 5)},
        {"label": "disc", "shape_type": "circle", "points": [[40, 24], [40, 36]]},
        {"label": "crack", "shape_type": "linestrip", "points": [[0, 40], [20, 40]]},
        {"label": "__ignore__", "points": make_vertices(55, -5, 70, 10)},
    ]
    write_annotated_dataset(tmp_path, {"images/a b.json": {"shapes": shapes}})
    dataset_scan, mask = scan_and_read_first_mask(tmp_path)
    class_indices = dataset_scan.schema.to_class_indices(mask)
    assert [label_class.name for label_class in dataset_scan.schema.classes] == ["background", "crack", "disc", "ore"]
    assert (class_indices[:5, :10] == 3).all()
    assert (class_indices[36:45, :20] == 1).all()
    assert (class_indices[:10, 55:] == IGNORE_INDEX).all()
    assert (class_indices == 2).sum() == pytest.approx(np.pi * 12**2, rel=0.02)


def test_cvat_tracks_label_the_frames_of_a_video(tmp_path):
    write_video(tmp_path / "cell.avi", [make_texture(seed) for seed in range(5)])
    boxes = "".join(
        encode_cvat_box(f'frame="{frame_index}" outside="{outside}"', 4 * frame_index, 0, 4 * frame_index + 8, 8)
        for frame_index, outside in [(1, 0), (2, 0), (3, 1)]
    )
    document = f'<annotations><track id="0" label="bubble">{boxes}</track></annotations>'
    write_text_or_json(tmp_path / "annotations.xml", document)
    dataset_scan, mask = scan_and_read_first_mask(tmp_path)
    assert [sample.pair.name for sample in dataset_scan.labeled] == ["cell_000001", "cell_000002"]
    assert np.array_equal(mask.values, make_rectangle_mask(4, 0, 12, 8))
    assert len(dataset_scan.unlabeled) == 3
    assert dataset_scan.group_ids == [0, 0]


@given(st.integers(0, 10_000), st.floats(0, 1))
def test_compressed_rle_decoding_inverts_pycocotools_encoding(seed, density):
    mask = (np.random.default_rng(seed).random((12, 16)) < density).repeat(4, 0).repeat(4, 1).astype(np.uint8)
    counts = coco_mask.encode(np.asfortranarray(mask))["counts"].decode()
    document = make_coco_with_segmentation({"size": [HEIGHT, WIDTH], "counts": counts})
    shape = read_coco(document, "").drawings[0].shapes[0]
    class_mask, _ = rasterize_shapes([shape], mask.shape, {shape.label: 1})
    assert np.array_equal(class_mask, mask)


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"labels/all.json": '{"images": ['}, "all.json cannot be read"),
        ({"labels/all.json": {"images": [{"id": 1}], "annotations": []}}, "lacks the field 'file_name'"),
        ({"labels/all.json": make_coco_document(encode_coco_polygon, width=128)}, "drawn on 128x48 pixels"),
        ({"labels/all.json": make_coco_with_segmentation([[0, 0, 1e9, 0, 5, 5]])}, "far outside"),
        ({"labels/all.json": make_coco_with_segmentation({"size": [48, 64], "counts": [5, 10**12]})}, "add up"),
        ({"labels/all.json": make_coco_with_segmentation({"size": [2, 2], "counts": [0, 4]})}, "mask is 2x2"),
        ({"labels/a b.xml": make_voc_document().replace(">pore<", ">Ore<")}, "spellings of one class"),
        ({"labels/a b.json": {"shapes": [{"label": None, "points": [[0, 0]]}]}}, "a class has no name"),
        ({"labels/a b.txt": "0 0,5 0,5 0,1 0,1"}, "line 1 .* points for decimals"),
        ({"labels/a b.txt": "0 0.5 0.5 0.1 0.1\n0 32 24 10 10"}, "line 2 .* fractions"),
        ({"labels/a b.txt": "class;x;y"}, "none of the formats"),
        ({**FILES_BY_EXPORT["LabelMe masks"], "labels.txt": "ore"}, r"\['pore'\] are not among"),
        ({**FILES_BY_EXPORT["LabelMe masks"], "labels/all.json": make_coco_document(encode_coco_box)}, "both match"),
    ],
)
def test_invalid_annotation_error_states_the_cause(tmp_path, files, expected_message):
    with pytest.raises(InputError, match=expected_message):
        scan_and_read_first_mask(write_annotated_dataset(tmp_path, files))


def test_annotation_cannot_reference_files_outside_the_dataset(tmp_path):
    save_image(tmp_path / "private/secret.png", make_texture(5))
    write_text_or_json(tmp_path / "private/secret.txt", "ore")
    coco_document = make_coco_document(encode_coco_polygon, "../private/secret.png")
    with pytest.raises(InputError, match="without an image"):
        scan_and_read_first_mask(write_annotated_dataset(tmp_path / "a", {"all.json": coco_document}))
    doctype = f'<!DOCTYPE a [<!ENTITY x SYSTEM "file://{tmp_path}/private/secret.txt">]>'
    voc_document = doctype + make_voc_document().replace("pore", "&x;")
    with pytest.raises(InputError, match="cannot be read"):
        scan_and_read_first_mask(write_annotated_dataset(tmp_path / "b", {"labels/a b.xml": voc_document}))


def test_oversized_annotation_file_is_rejected_before_reading(tmp_path):
    path = write_annotated_dataset(tmp_path, {}) / "huge.json"
    with path.open("wb") as file:
        file.truncate(annotations.MAX_FILE_BYTES + 2**20)
    with pytest.raises(InputError, match="the limit is 512"):
        scan_and_read_first_mask(tmp_path, path)


def test_coco_splits_may_reuse_file_names(tmp_path):
    document = make_coco_document(encode_coco_polygon, "0.png")
    for seed, split_name in enumerate(["train", "val"]):
        save_image(tmp_path / f"images/{split_name}/0.png", make_texture(seed))
        write_text_or_json(tmp_path / f"annotations/instances_{split_name}.json", document)
    dataset_scan, _ = scan_and_read_first_mask(tmp_path)
    pairs = [sample.pair for sample in dataset_scan.labeled]
    assert [(pair.name, pair.label.path, pair.is_validation) for pair in pairs] == [
        ("train/0", "instances_train.json", False),
        ("val/0", "instances_val.json", True),
    ]
