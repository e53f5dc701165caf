"""Label schema inference, and the conversion of masks to class indices and training targets."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image
from skimage.measure import label
from support import make_texture, write_image_mask_pairs

from raypipe import InputError
from raypipe.config import DataConfig
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.labels import schema as schema_module
from raypipe.data.labels.mask_statistics import compute_mask_statistics
from raypipe.data.labels.masks import MaskSource, read_mask
from raypipe.data.labels.schema import IGNORE_INDEX, LabelSchema

CLASS_COLORS = np.array([(0, 0, 0), (0, 200, 0), (50, 132, 255), (214, 255, 50)], np.uint8)


def make_class_mask(seed, class_count):
    """Return a mask of 8x8 blocks with random class ids."""
    return np.random.default_rng(seed).integers(class_count, size=(6, 8), dtype=np.uint8).repeat(8, 0).repeat(8, 1)


def make_unaligned_class_mask(seed, class_count):
    """Shift the blocks off JPEG's 8x8 grid, so that compression leaves artefacts at their edges."""
    return np.roll(make_class_mask(seed, class_count), 3, (0, 1))


def make_instance_mask(instance_count):
    """Return the instance ids of squares in rows, each touching its neighbours."""
    instance_ids = np.zeros((48, 64), np.uint16)
    for index in range(instance_count):
        row, column = divmod(index, 6)
        instance_ids[4 + 12 * row : 12 + 12 * row, 4 + 8 * column : 12 + 8 * column] = index + 1
    return instance_ids


def make_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.asarray(colors, np.uint8).tobytes())
    return image


def write_and_decode_masks(directory, masks, suffix="png", **settings) -> tuple[LabelSchema, list[np.ndarray]]:
    """Write a dataset with `masks`, and return its inferred schema and the class indices of each mask."""
    dataset_scan = scan_and_validate_dataset(
        DatasetUris.from_paths(write_image_mask_pairs(directory, masks, suffix)), DataConfig(**settings)
    )
    schema = dataset_scan.schema
    return schema, [schema.to_class_indices(read_mask(sample.mask_source)) for sample in dataset_scan.labeled]


@pytest.mark.parametrize(
    ("class_count", "encode_mask"),
    [
        pytest.param(2, lambda ids: ids, id="0/1"),
        pytest.param(2, lambda ids: ids * 255, id="0/255"),
        pytest.param(2, lambda ids: ids.astype(bool), id="1-bit"),
        pytest.param(2, lambda ids: ids.astype(np.uint16) * 65535, id="0/65535"),
        pytest.param(2, lambda ids: np.dstack([ids * 255] * 3), id="white in RGB"),
        pytest.param(2, lambda ids: make_palette_image(1 - ids, [(255, 255, 255), (0, 0, 0)]), id="inverted palette"),
        pytest.param(4, lambda ids: ids, id="ids"),
        pytest.param(4, lambda ids: ids.astype(np.uint16), id="16-bit ids"),
        pytest.param(4, lambda ids: ids * 85, id="spaced grey levels"),
        pytest.param(4, lambda ids: CLASS_COLORS[ids], id="colours"),
        pytest.param(4, lambda ids: np.dstack([CLASS_COLORS[ids], np.full_like(ids, 255)]), id="RGBA"),
        pytest.param(4, lambda ids: make_palette_image(ids, CLASS_COLORS[[0, 3, 1, 2]]), id="palette"),
    ],
)
def test_every_mask_encoding_gives_the_same_class_indices(tmp_path, class_count, encode_mask):
    expected = [make_class_mask(seed, class_count) for seed in range(3)]
    expected.append(np.full((48, 64), class_count - 1, np.uint8))
    schema, decoded = write_and_decode_masks(tmp_path, [encode_mask(mask) for mask in expected])
    assert schema.kind == "classes"
    assert [label_class.id for label_class in schema.classes] == list(range(class_count))
    assert np.array_equal(decoded, expected)


def test_palettes_that_differ_between_files_are_decoded_by_color(tmp_path):
    expected = [make_class_mask(0, 4), make_class_mask(1, 4)]
    permutation = np.array([0, 3, 1, 2])
    masks = [
        make_palette_image(expected[0], CLASS_COLORS),
        make_palette_image(np.argsort(permutation)[expected[1]], CLASS_COLORS[permutation]),
    ]
    _, decoded = write_and_decode_masks(tmp_path, masks)
    assert np.array_equal(decoded, expected)


@pytest.mark.parametrize(("dtype", "ignored_value", "suffix"), [(np.uint8, 255, "png"), (np.int32, -1, "tif")])
def test_255_and_minus_one_are_ignored_among_small_class_ids(tmp_path, dtype, ignored_value, suffix):
    expected = make_class_mask(0, 3)
    mask = expected.astype(dtype)
    mask[:5] = ignored_value
    expected[:5] = IGNORE_INDEX
    schema, decoded = write_and_decode_masks(tmp_path, [mask], suffix)
    assert len(schema.classes) == 3
    assert np.array_equal(decoded[0], expected)


def test_non_contiguous_class_ids_are_preserved(tmp_path):
    schema, _ = write_and_decode_masks(tmp_path, [np.array([1, 2, 7], np.uint8)[make_class_mask(0, 3)]])
    assert [label_class.id for label_class in schema.classes] == [1, 2, 7]


def test_binary_masks_with_different_foreground_values_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"(?s)different foreground values.*1\.png contains 0 and 255.*ignore"):
        write_and_decode_masks(tmp_path, [make_class_mask(0, 2), make_class_mask(1, 2) * 255])


@pytest.mark.parametrize(
    "encode_mask",
    [
        pytest.param(lambda ids: ids, id="16-bit"),
        pytest.param(lambda ids: ids.astype(np.uint8), id="8-bit"),
        pytest.param(lambda ids: np.dstack([ids * 13, ids * 7, ids * 3]).astype(np.uint8), id="colours"),
    ],
)
def test_instance_masks_have_one_class_and_separate_touching_instances(tmp_path, encode_mask):
    masks = [encode_mask(make_instance_mask(instance_count)) for instance_count in (12, 15, 7)]
    schema, decoded = write_and_decode_masks(tmp_path, masks)
    assert schema.kind == "objects"
    assert len(schema.classes) == 2
    assert np.array_equal(decoded[1], make_instance_mask(15) > 0)
    for shape in [(48, 64), (24, 32)]:
        target = schema.build_target(
            read_mask(MaskSource(str(tmp_path / "masks/1.png"))), shape, with_instance_targets=True
        )
        assert label(target[..., 1] == 255).max() == 15


def test_varying_value_count_distinguishes_instances_from_classes(tmp_path):
    varying_masks = [make_instance_mask(instance_count).astype(np.uint8) for instance_count in (2, 3, 5)]
    identical_masks = [make_instance_mask(3).astype(np.uint8)] * 3
    assert write_and_decode_masks(tmp_path / "a", varying_masks)[0].kind == "objects"
    assert write_and_decode_masks(tmp_path / "b", identical_masks)[0].kind == "classes"
    assert write_and_decode_masks(tmp_path / "c", identical_masks, label_kind="objects")[0].kind == "objects"


def test_binary_jpeg_masks_are_thresholded(tmp_path):
    expected = [make_unaligned_class_mask(seed, 2) for seed in range(2)]
    schema, decoded = write_and_decode_masks(tmp_path, [mask * 255 for mask in expected], "jpg")
    assert schema.threshold is not None
    assert np.array_equal(decoded, expected)


@pytest.mark.parametrize(
    "encode_mask", [lambda ids: CLASS_COLORS[ids], lambda ids: ids * 85], ids=["colours", "grey levels"]
)
def test_multiclass_jpeg_masks_are_rejected(tmp_path, encode_mask):
    masks = [encode_mask(make_unaligned_class_mask(seed, 4)) for seed in range(2)]
    with pytest.raises(InputError, match="blended values"):
        write_and_decode_masks(tmp_path, masks, "jpg")


def test_smoothed_masks_are_thresholded(tmp_path):
    disk_mask = cv2.circle(np.zeros((96, 128), np.uint8), (60, 50), 30, 255, -1)
    smoothed_mask = cv2.GaussianBlur(disk_mask, (0, 0), 1)
    _, decoded = write_and_decode_masks(tmp_path, [smoothed_mask])
    assert np.array_equal(decoded[0], smoothed_mask > 127)


def test_dataset_json_names_and_orders_the_classes(tmp_path):
    metadata = {"classes": {"0": "ink", "255": "background"}, "ignore": 128}
    (tmp_path / "dataset.json").write_text(json.dumps(metadata), encoding="utf-8-sig")
    class_mask = make_class_mask(0, 3)
    schema, decoded = write_and_decode_masks(tmp_path, [np.array([255, 0, 128], np.uint8)[class_mask]])
    assert [label_class.name for label_class in schema.classes] == ["background", "ink"]
    assert np.array_equal(decoded[0], np.where(class_mask == 2, IGNORE_INDEX, class_mask))


def test_16bit_masks_with_three_single_component_values_are_ambiguous(tmp_path):
    with pytest.raises(InputError, match=r"data\.label_kind"):
        write_and_decode_masks(tmp_path, [make_instance_mask(3)] * 2)


@pytest.mark.parametrize(("outlier_value", "class_id"), [(1, 0), (254, 1)])
def test_outlier_pixel_is_not_a_class(tmp_path, outlier_value, class_id):
    expected = make_class_mask(0, 2)
    mask = expected * 255
    mask[tuple(np.argwhere(expected == class_id)[9])] = outlier_value
    _, decoded = write_and_decode_masks(tmp_path, [mask])
    assert np.array_equal(decoded[0], expected)


def test_interpolated_edges_are_thresholded_but_a_thin_class_is_preserved(tmp_path):
    disk_mask = cv2.circle(np.zeros((96, 128), np.uint8), (61, 50), 30, 255, -1)
    downsampled_mask = cv2.resize(disk_mask, (64, 48))
    _, decoded = write_and_decode_masks(tmp_path / "a", [downsampled_mask])
    assert np.array_equal(decoded[0], downsampled_mask > 127)
    mask_with_boundary_class = cv2.circle(disk_mask, (61, 50), 30, 128, 1)
    schema, _ = write_and_decode_masks(tmp_path / "b", [mask_with_boundary_class])
    assert len(schema.classes) == 3


def test_small_class_ids_saved_as_jpeg_are_rejected(tmp_path):
    with pytest.raises(InputError, match="blended values"):
        write_and_decode_masks(tmp_path, [make_unaligned_class_mask(0, 3)], "jpg")


def test_colors_painted_over_a_grayscale_image_are_the_classes(tmp_path):
    expected = [make_class_mask(seed, 3) for seed in range(3)]
    expected.append(np.zeros((48, 64), np.uint8))
    overlays = [
        np.where(mask[..., None] > 0, CLASS_COLORS[mask], make_texture(seed)[..., None])
        for seed, mask in enumerate(expected)
    ]
    _, decoded = write_and_decode_masks(tmp_path, overlays)
    assert np.array_equal(decoded, expected)


@pytest.mark.parametrize(
    "encode_mask", [lambda ids: CLASS_COLORS[[0, 3, 2, 1]][ids], lambda ids: ids], ids=["colours", "indices"]
)
def test_label_map_defines_class_names_and_ids(tmp_path, encode_mask):
    colors = CLASS_COLORS[[0, 3, 2, 1]]
    lines = [f"{name}:{','.join(map(str, color))}::" for name, color in zip("abcd", colors, strict=True)]
    (tmp_path / "labelmap.txt").write_text(
        "\r\n".join(["# label:color_rgb:parts:actions", *lines]), encoding="utf-8-sig"
    )
    schema, _ = write_and_decode_masks(tmp_path, [encode_mask(np.array([0, 1, 3], np.uint8)[make_class_mask(0, 3)])])
    assert [(label_class.id, label_class.name) for label_class in schema.classes] == [(0, "a"), (1, "b"), (3, "d")]


def test_white_is_the_background_of_color_masks_without_black(tmp_path):
    expected = np.array([0, 0, 0, 1, 2], np.uint8)[make_class_mask(0, 5)]
    colors = np.array([(255, 255, 255), (0, 0, 255), (255, 0, 0)], np.uint8)
    _, decoded = write_and_decode_masks(tmp_path, [colors[expected]])
    assert np.array_equal(decoded[0], expected)


def test_32bit_masks_with_identical_layers_are_ambiguous(tmp_path):
    layered_mask = np.arange(5, dtype=np.int32).repeat(10)[:48, None].repeat(64, 1)
    with pytest.raises(InputError, match=r"data\.label_kind"):
        write_and_decode_masks(tmp_path, [layered_mask] * 3, "tif")


def test_processing_in_strips_preserves_the_target_and_pixel_counts(tmp_path, monkeypatch):
    instance_ids = np.arange(1, 49, dtype=np.uint16).reshape(6, 8).repeat(8, 0).repeat(8, 1)
    instance_ids[:, :8] = 0
    schema, _ = write_and_decode_masks(tmp_path, [instance_ids])
    mask = read_mask(MaskSource(str(tmp_path / "masks/0.png")))
    expected_target = schema.build_target(mask, (48, 64), with_instance_targets=True)
    _, expected_pixel_counts = np.unique(instance_ids, return_counts=True)
    monkeypatch.setattr(schema_module, "MAX_STRIP_PIXELS", 4 * 64)
    assert np.array_equal(schema.build_target(mask, (48, 64), with_instance_targets=True), expected_target)
    assert np.array_equal(compute_mask_statistics("", mask).pixel_counts, expected_pixel_counts)
