"""The `measure` command and its tables."""

import json
import math

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import draw_discs, make_texture, read_table, save_image

import raypipe
from raypipe import InputError
from raypipe.results import tables

# Discs 1 and 2 touch, and the image border truncates disc 4.
INSTANCE_IDS = draw_discs((100, 200), (50, 30, 20), (50, 68, 20), (50, 130, 12), (5, 180, 15))


def test_objects_keep_their_ids_and_border_objects_are_counted_but_not_sized(tmp_path):
    save_image(tmp_path / "masks/a.tif", INSTANCE_IDS * 100)
    save_image(tmp_path / "masks/empty.tif", np.zeros_like(INSTANCE_IDS))
    raypipe.measure(tmp_path / "masks", tmp_path / "out", pixel_size="250nm")
    object_rows = read_table(tmp_path / "out/objects.csv")
    image_row, empty_image_row = read_table(tmp_path / "out/images.csv")
    assert [row["object"] for row in object_rows] == ["100", "200", "300", "400"]
    assert [row["border"] for row in object_rows] == ["false", "false", "false", "true"]
    assert float(object_rows[2]["area"]) == pytest.approx(math.pi * 3**2, rel=0.02)
    assert (image_row["count"], image_row["count_at_border"], image_row["unit"]) == ("4", "1", "um")
    assert float(image_row["d50"]) == pytest.approx(10, rel=0.02)
    assert (empty_image_row["count"], empty_image_row["d50"], empty_image_row["fraction_background"]) == ("0", "", "1")


@pytest.mark.parametrize(
    "mask",
    [INSTANCE_IDS.astype(np.uint8), np.dstack([INSTANCE_IDS * 50, INSTANCE_IDS, INSTANCE_IDS]).astype(np.uint8)],
    ids=["grayscale", "rgb"],
)
def test_touching_objects_remain_separate_in_any_mask_encoding(tmp_path, mask):
    raypipe.measure(save_image(tmp_path / "a.png", mask), tmp_path / "out")
    areas = sorted(float(row["area"]) for row in read_table(tmp_path / "out/objects.csv"))
    assert areas == sorted(np.bincount(INSTANCE_IDS.ravel())[1:])


def test_per_class_fractions_and_sizes_exclude_ignored_pixels(tmp_path):
    mask = np.zeros((20, 50), np.uint8)
    mask[2:6, 2:6] = 1
    mask[2:6, 10:14] = 1
    mask[6:16, 2:12] = 2
    mask[:, 40:] = 255
    save_image(tmp_path / "data/masks/a.png", mask)
    (tmp_path / "data/dataset.json").write_text(json.dumps({"classes": ["matrix", "=1+1", "pore"]}))
    raypipe.measure(tmp_path / "data", tmp_path / "out")
    (image_row,) = read_table(tmp_path / "out/images.csv")
    assert (image_row["count"], image_row["count_=1+1"]) == ("3", "2")
    assert (image_row["fraction_=1+1"], image_row["fraction_pore"]) == ("0.04", "0.125")
    assert float(image_row["d50_pore"]) == pytest.approx(20 / math.sqrt(math.pi))
    assert [row["class"] for row in read_table(tmp_path / "out/objects.csv")] == ["'=1+1", "'=1+1", "pore"]


def test_annotation_files_are_measured_with_their_images(tmp_path):
    save_image(tmp_path / "data/a.png", make_texture(0))
    shapes = [{"label": "ore", "shape_type": "rectangle", "points": [[x, 5], [x + 10, 25]]} for x in (5, 15)]
    (tmp_path / "data/a.json").write_text(json.dumps({"shapes": shapes}))
    raypipe.measure(tmp_path / "data", tmp_path / "out")
    assert [(row["class"], row["area"]) for row in read_table(tmp_path / "out/objects.csv")] == [("ore", "200")] * 2


def test_csv_escapes_formulas_and_a_large_table_is_also_written_as_parquet(tmp_path, monkeypatch):
    names = ['-5, "cold"', "=1+1", "@\N{GREEK SMALL LETTER ALPHA}"]
    for name in names:
        save_image(tmp_path / f"masks/{name}.png", INSTANCE_IDS)
    (tmp_path / "masks/truncated.png").write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setattr(tables, "MIN_PARQUET_ROWS", 6)
        patch.setattr(tables, "MAX_BUFFERED_ROWS", 1)
        assert len(raypipe.measure(tmp_path / "masks", tmp_path / "out")["skipped"]) == 1
    streamed_rows = read_table(tmp_path / "out/objects.csv")
    assert [row["image"] for row in streamed_rows[::4]] == [f"'{name}" for name in names]
    assert pq.read_table(tmp_path / "out/objects.parquet")["image"].to_pylist()[::4] == names
    raypipe.measure(tmp_path / "masks", tmp_path / "out")
    assert read_table(tmp_path / "out/objects.csv") == streamed_rows
    assert not (tmp_path / "out/objects.parquet").exists()


def test_the_users_tables_are_never_overwritten(tmp_path):
    (tmp_path / "objects.csv").write_text("user data")
    with pytest.raises(InputError, match="could be lost"):
        raypipe.measure(save_image(tmp_path / "masks/a.png", INSTANCE_IDS), tmp_path)
    assert (tmp_path / "objects.csv").read_text() == "user data"


def test_disconnected_components_with_the_same_value_are_separate_objects(tmp_path):
    foreground = np.isin(INSTANCE_IDS, (1, 3, 4)).astype(np.uint8)
    masks = {"binary": 255 * foreground, "reused": foreground * np.uint8(1 + INSTANCE_IDS % 2)}
    for name, mask in masks.items():
        save_image(tmp_path / f"{name}/objects/a.png", mask)
        assert raypipe.measure(tmp_path / name, tmp_path / f"{name}-out")["objects"] == 3


def test_inverted_mask_gives_a_warning_that_names_the_background_setting(tmp_path, capsys):
    mask_path = save_image(tmp_path / "a.png", np.where(INSTANCE_IDS == 3, 0, 255).astype(np.uint8))
    raypipe.measure(mask_path, tmp_path / "out")
    assert "data.background=255" in capsys.readouterr().err
    summary = raypipe.measure(mask_path, tmp_path / "out", set={"data.background": 255})
    assert summary["sizes"][0]["d50"] == pytest.approx(24, abs=0.3)
