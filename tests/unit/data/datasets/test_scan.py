"""Dataset discovery, image-label matching, validation and splitting."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image
from support import make_texture, save_image, write_image_mask_pairs, write_video

from raypipe import InputError
from raypipe.config import DataConfig
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.scan import DatasetScan, scan_and_validate_dataset
from raypipe.data.datasets.splits import build_manifest

MASK = (make_texture(99) > 128).astype(np.uint8)
BLANK_MASK = np.zeros_like(MASK)


def scan_directory(directory, **data_options) -> DatasetScan:
    return scan_and_validate_dataset(DatasetUris.from_paths(directory), DataConfig(**data_options))


def get_splits_by_name(directory, validation_fraction="auto"):
    manifest = build_manifest(scan_directory(directory), validation_fraction)
    return {sample.name: sample.role for sample in manifest.samples}


def test_names_with_special_characters_match_and_system_files_are_ignored(tmp_path):
    for index, name in enumerate(["a b.c#1", "sub/пена", "sub/a b.c#1"]):
        save_image(tmp_path / f"images/{name}.JPG", make_texture(index), format="JPEG")
        save_image(tmp_path / f"masks/{name}.png", MASK)
    save_image(tmp_path / "images/extra.png", make_texture(7))
    save_image(tmp_path / "unlabeled/extra.png", make_texture(8))
    for system_file in ["images/._x.png", "images/Thumbs.db", "masks/.DS_Store"]:
        (tmp_path / system_file).write_bytes(b"invalid")
    dataset = scan_directory(tmp_path)
    assert [sample.pair.name for sample in dataset.labeled] == ["a b.c#1", "sub/a b.c#1", "sub/пена"]
    assert len(dataset.unlabeled) == 2


def test_missing_directory_images_and_masks_raise_distinct_errors(tmp_path):
    with pytest.raises(InputError, match="There is no directory"):
        scan_directory(tmp_path / "missing")
    with pytest.raises(InputError, match="No images in"):
        scan_directory(tmp_path)
    save_image(tmp_path / "images/a.png", make_texture(0))
    with pytest.raises(InputError, match="No masks in"):
        scan_directory(tmp_path)


def test_all_errors_are_reported_in_one_exception(tmp_path):
    write_image_mask_pairs(tmp_path, [MASK] * 4)
    save_image(tmp_path / "masks/0.png", MASK[:, :60])
    save_image(tmp_path / "masks/orphan.png", MASK)
    save_image(tmp_path / "images/1.jpg", make_texture(5))
    (tmp_path / "images/2.png").write_bytes(b"")
    with pytest.raises(InputError) as error:
        scan_directory(tmp_path)
    for expected_text in ["0.png is 60x48", "0.png is 64x48", "orphan.png", "1.jpg and", "2.png is empty"]:
        assert expected_text in str(error.value)


def test_error_for_shorter_masks_suggests_a_valid_crop_bottom(tmp_path):
    write_image_mask_pairs(tmp_path, [MASK] * 2)
    save_image(tmp_path / "masks/0.png", MASK[:-5])
    with pytest.raises(InputError, match=r"data\.crop_bottom=5"):
        scan_directory(tmp_path)
    assert [sample.mask_shape for sample in scan_directory(tmp_path, crop_bottom=5).labeled] == [(43, 64)] * 2


def test_a_high_fraction_of_blank_masks_requires_an_explicit_policy(tmp_path):
    write_image_mask_pairs(tmp_path, [MASK] * 3 + [BLANK_MASK])
    assert len(scan_directory(tmp_path).labeled) == 4
    write_image_mask_pairs(tmp_path, [MASK] * 3 + [BLANK_MASK] * 3)
    with pytest.raises(InputError, match=r"(?s)3 of 6 masks are blank.*data\.blank_masks"):
        scan_directory(tmp_path)
    assert len(scan_directory(tmp_path, blank_masks="background").labeled) == 6
    assert len(scan_directory(tmp_path, blank_masks="unlabeled").unlabeled) == 3


def test_near_duplicates_are_in_the_same_split(tmp_path):
    for seed in range(6):
        original = make_texture(seed, (96, 128))
        downscaled = np.asarray(Image.fromarray(original).resize((64, 48)))
        for name, image in {"a.png": original, "b.jpg": downscaled // 2 + 60, "c.png": np.rot90(original)}.items():
            save_image(tmp_path / f"images/{seed}{name}", image)
            save_image(tmp_path / f"masks/{seed}{name[0]}.png", (image > 128).astype(np.uint8))
    splits = get_splits_by_name(tmp_path, validation_fraction=0.5)
    assert sorted(splits.values()) == ["held-out"] * 9 + ["train"] * 9
    assert all(splits[f"{seed}a"] == splits[f"{seed}b"] == splits[f"{seed}c"] for seed in range(6))


def test_a_declared_group_is_in_one_split(tmp_path):
    write_image_mask_pairs(tmp_path, [MASK] * 8)
    (tmp_path / "dataset.json").write_text(json.dumps({"groups": {"even": ["[0246]"], "odd": ["[1357]"]}}))
    splits = get_splits_by_name(tmp_path)
    partition = {frozenset(name for name in splits if splits[name] == split) for split in ("train", "held-out")}
    assert partition == {frozenset("0246"), frozenset("1357")}


def test_the_only_image_of_a_class_is_in_the_training_split(tmp_path):
    write_image_mask_pairs(tmp_path, [MASK * (2 if index == 3 else 1) for index in range(6)])
    assert get_splits_by_name(tmp_path, validation_fraction=0.9)["3"] == "train"


def test_duplicates_of_training_images_are_excluded_from_a_user_validation_set(tmp_path):
    write_image_mask_pairs(tmp_path, [MASK] * 8)
    for name, seed in [("copy", 0), ("new", 50)]:
        save_image(tmp_path / f"val/images/{name}.jpg", make_texture(seed))
        save_image(tmp_path / f"val/masks/{name}.png", MASK)
    expected_splits = {**dict.fromkeys("01234567", "train"), "val/copy": "excluded", "val/new": "val"}
    assert get_splits_by_name(tmp_path) == expected_splits


def test_manifest_round_trips_through_parquet(grain_dataset):
    manifest = build_manifest(scan_directory(grain_dataset), "auto")
    assert Manifest.from_parquet(manifest.to_parquet()) == manifest


def test_images_with_only_a_common_background_are_not_duplicates(tmp_path):
    for seed in range(8):
        image = cv2.circle(np.zeros((200, 200), np.uint8), (100, 100), 90, 220, -1)
        for center in np.random.default_rng(seed).integers(45, 155, (10, 2)).tolist():
            cv2.circle(image, center, 4, 150, -1)
        save_image(tmp_path / f"images/{seed}.png", image)
        save_image(tmp_path / f"masks/{seed}.png", image == 150)
    assert len(set(scan_directory(tmp_path).group_ids)) == 8


def test_declared_groups_apply_to_the_validation_directory(tmp_path):
    write_image_mask_pairs(tmp_path, [MASK] * 2)
    save_image(tmp_path / "val/images/0b.png", make_texture(50))
    save_image(tmp_path / "val/masks/0b.png", MASK)
    (tmp_path / "dataset.json").write_text(json.dumps({"groups": {"video": ["0*"]}}))
    assert get_splits_by_name(tmp_path)["val/0b"] == "excluded"


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("images/x{}.jpg", "masks/x{}_mask.png"),
        ("Images/x{}.jpg", "Labels/X{}-label.tif"),
        ("images/image_0{}.png", "annotations/mask_0{}.png"),
        ("x{}.jpg", "x{}_mask.png"),
        ("x{}.jpg", "masks/x{}.png"),
        ("images/day 1/x{}.jpg", "masks/x{}.png"),
        ("train/x{}.jpg", "masks/x{}.png"),
        ("images/x{}.ome.tif", "masks/x{}.png"),
        ("images/x{}.tif", "masks/x{}.tif_mask.png"),
        ("images/x{}.tif", "masks/x{}mask.png"),
        ("x{}.tif", "x{}_cp_masks.png"),
        ("x{}.tif", "x{}_Simple Segmentation.tif"),
        ("train/images/x{}.jpg", "train/labels/x{}.png"),
    ],
)
def test_masks_match_their_images_in_common_layouts(tmp_path, image_template, mask_template):
    image_uris = [save_image(tmp_path / image_template.format(index), make_texture(index)) for index in range(3)]
    mask_uris = [save_image(tmp_path / mask_template.format(index), MASK) for index in range(2)]
    dataset = scan_directory(tmp_path)
    assert [sample.pair.image.uri for sample in dataset.labeled] == image_uris[:2]
    assert [sample.mask_source.uri for sample in dataset.labeled] == mask_uris
    assert [file.uri for file in dataset.unlabeled] == image_uris[2:]


def test_a_mask_does_not_match_an_image_of_the_same_name_in_another_subdirectory(tmp_path):
    save_image(tmp_path / "images/day 1/x.png", make_texture(0))
    save_image(tmp_path / "masks/day 2/x.png", MASK)
    with pytest.raises(InputError, match="without an image"):
        scan_directory(tmp_path)


@pytest.mark.parametrize("directory_template", ["{kind}/{split}", "{split}/{kind}", "{kind}/{split}2017"])
def test_train_val_and_test_directories_define_the_split(tmp_path, directory_template):
    for seed, split in enumerate(["train", "valid", "test"]):
        save_image(tmp_path / directory_template.format(kind="images", split=split) / "a.png", make_texture(seed))
        save_image(tmp_path / directory_template.format(kind="labels", split=split) / "a.png", MASK)
    save_image(tmp_path / directory_template.format(kind="images", split="test") / "b.png", make_texture(9))
    assert list(get_splits_by_name(tmp_path).values()) == ["train", "val"]


def test_frames_extracted_from_one_video_have_the_same_group(tmp_path):
    for seed, name in enumerate(["video1_000000", "video1_000010", "video2_000000", "IMG_000001", "IMG_000002"]):
        save_image(tmp_path / f"images/{name}.png", make_texture(seed))
        save_image(tmp_path / f"masks/{name}.png", MASK)
    assert scan_directory(tmp_path).group_ids == [0, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("training_name", "validation_name", "expected_split"),
    [
        ("video1_000006", "video1_000007", "excluded"),
        (f"p_jpg.rf.{'a' * 32}", f"p_jpg.rf.{'b' * 32}", "excluded"),
        ("wireframe_001", "wireframe_002", "val"),
    ],
)
def test_a_validation_image_with_the_source_of_a_training_image_is_excluded(
    tmp_path, training_name, validation_name, expected_split
):
    for seed, name in enumerate([f"train/{training_name}", f"val/{validation_name}"]):
        save_image(tmp_path / f"images/{name}.png", make_texture(seed))
        save_image(tmp_path / f"masks/{name}.png", MASK)
    assert get_splits_by_name(tmp_path)[f"val/{validation_name}"] == expected_split


def test_the_video_of_a_validation_frame_is_excluded_from_training(tmp_path):
    write_image_mask_pairs(tmp_path, [MASK])
    save_image(tmp_path / "val/images/run_000001.png", make_texture(5))
    save_image(tmp_path / "val/masks/run_000001.png", MASK)
    write_video(tmp_path / "unlabeled/run.avi", [make_texture(6), make_texture(7)])
    assert list(get_splits_by_name(tmp_path).values()) == ["train", "val", "excluded", "excluded"]


def test_unused_label_files_are_reported(tmp_path):
    write_image_mask_pairs(tmp_path, [MASK])
    save_image(tmp_path / "images/other.png", make_texture(5))
    (tmp_path / "images/other.json").write_text('{"shapes": []}')
    (issue,) = scan_directory(tmp_path).issues
    assert issue.kind == "unused-label"
    assert issue.files == [f"{tmp_path}/images/other.json"]
