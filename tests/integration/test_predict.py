"""Prediction and evaluation with a trained model."""

import json
import shutil
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import (
    TINY_SETTINGS,
    make_texture,
    read_table,
    run_command,
    save_image,
    write_image_mask_pairs,
    write_video,
)

import raypipe
from raypipe import InputError
from raypipe.results.records import RecordStore


def read_pixels(path):
    return np.asarray(Image.open(path))


def test_masks_are_full_size_palette_images_with_unique_names(trained_run, tmp_path):
    shapes = {"a.png": (48, 64), "a.jpg": (333, 701), "sub/b c.1.TIF": (9, 5)}
    for name, shape in shapes.items():
        save_image(tmp_path / "in" / name, make_texture(0, shape))
    (tmp_path / "in/broken.png").write_bytes(b"")
    summary = raypipe.predict(trained_run, tmp_path / "in", tmp_path / "out")
    assert summary["images"] == 3
    assert len(summary["skipped"]) == 1
    for name, shape in zip(["a.png.png", "a.jpg.png", "sub/b c.1.png"], shapes.values(), strict=True):
        mask = Image.open(tmp_path / "out/masks" / name)
        assert mask.mode == "P"
        assert (mask.height, mask.width) == shape


def test_copied_model_predicts_arrays_like_the_command(trained_run, grain_test_dataset, tmp_path):
    image_path = grain_test_dataset / "images/000.png"
    raypipe.predict(trained_run, image_path, tmp_path / "out")
    expected = read_pixels(tmp_path / "out/masks/000.png")
    grayscale = read_pixels(image_path)
    model = raypipe.load(shutil.copytree(trained_run / "model", tmp_path / "copy"))
    assert set(np.unique(expected)) == {0, 1}
    rgb = np.dstack([grayscale] * 3)
    rgba = np.dstack([grayscale] * 4)
    for image in (grayscale, rgb, rgba, grayscale.astype(np.uint16) * 257, grayscale / 255):
        assert (model.predict(image) == expected).mean() > 0.999
    with pytest.raises(InputError, match="has 128 channels"):
        model.predict(np.stack([grayscale] * 3))


def test_predictions_never_overwrite_the_users_masks(trained_run, grain_dataset):
    with pytest.raises(InputError, match="could be lost"):
        raypipe.predict(trained_run, grain_dataset / "images", grain_dataset)


def test_corrupt_or_newer_model_raises_input_error(trained_run, tmp_path):
    model_directory = shutil.copytree(trained_run / "model", tmp_path / "model")
    (model_directory / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="damaged"):
        raypipe.load(model_directory)
    (model_directory / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade raypipe"):
        raypipe.load(model_directory)


def test_scores_on_training_images_are_flagged(trained_run, grain_dataset):
    assert raypipe.evaluate(trained_run, grain_dataset)["held_out"] is False


def test_binary_masks_give_the_same_pixel_scores_as_instance_masks(trained_run, grain_test_dataset, tmp_path):
    for path in (grain_test_dataset / "masks").iterdir():
        save_image(tmp_path / path.name, (read_pixels(path) > 0).astype(np.uint8) * 255)
    binary_scores = raypipe.evaluate(trained_run, images=grain_test_dataset / "images", masks=tmp_path)
    instance_scores = raypipe.evaluate(trained_run, grain_test_dataset)
    assert "object_f1" not in binary_scores
    assert {**instance_scores, **binary_scores} == instance_scores


def test_predictions_use_the_users_class_ids_and_exclude_the_information_bar(tmp_path):
    for seed in range(2):
        image = make_texture(seed, (64, 64))
        save_image(tmp_path / f"data/images/{seed}.png", np.pad(image, ((0, 10), (0, 0)), constant_values=255))
        save_image(tmp_path / f"data/masks/{seed}.png", np.where(image > 128, 7, 0).astype(np.uint8))
    raypipe.train(
        tmp_path / "data", tmp_path / "run", steps=40, local=True, set={**TINY_SETTINGS, "data.crop_bottom": 10}
    )
    raypipe.predict(tmp_path / "run", tmp_path / "data/images", tmp_path / "out")
    mask = read_pixels(tmp_path / "out/masks/1.png")
    assert mask.shape == (74, 64)
    assert not mask[64:].any()
    assert (mask[:64] == np.where(image > 128, 7, 0)).mean() > 0.8


def test_reencoded_training_image_is_excluded_from_evaluation(trained_run, grain_dataset, grain_test_dataset, tmp_path):
    data_directory = shutil.copytree(grain_test_dataset, tmp_path / "data")
    save_image(data_directory / "images/old.jpg", read_pixels(grain_dataset / "images/003.png")[::-1], quality=90)
    save_image(data_directory / "masks/old.png", read_pixels(grain_dataset / "masks/003.png")[::-1])
    assert raypipe.evaluate(trained_run, data_directory) == raypipe.evaluate(trained_run, grain_test_dataset)


def test_evaluation_rejects_masks_with_other_classes(trained_run, tmp_path):
    with pytest.raises(InputError, match="the model was trained on"):
        raypipe.evaluate(trained_run, write_image_mask_pairs(tmp_path, [make_texture(0) // 86]))


def test_masks_instance_ids_and_tables_are_consistent(trained_run, grain_test_dataset, tmp_path):
    summary = raypipe.predict(trained_run, grain_test_dataset / "images", tmp_path, pixel_size="0.5 \N{MICRO SIGN}m")
    object_rows = read_table(tmp_path / "objects.csv")
    image_rows = read_table(tmp_path / "images.csv")
    assert summary["objects"] == len(object_rows) == sum(int(row["count"]) for row in image_rows) > 10
    for image_row in image_rows:
        name = image_row["image"]
        instance_ids = read_pixels(tmp_path / f"objects/{name}.tif")
        assert np.array_equal(instance_ids > 0, read_pixels(tmp_path / f"masks/{name}.png"))
        areas = {int(row["object"]): float(row["area"]) for row in object_rows if row["image"] == name}
        expected_ids = range(1, instance_ids.max() + 1)
        assert areas == {instance_id: (instance_ids == instance_id).sum() / 4 for instance_id in expected_ids}
        assert float(image_row["fraction_object"]) == pytest.approx((instance_ids > 0).mean())
    assert {row["unit"] for row in object_rows} == {"um"}
    assert np.array_equal(
        raypipe.load(trained_run).objects(Image.open(grain_test_dataset / "images/003.png")), instance_ids
    )

    for masks_directory in (tmp_path, tmp_path / "masks"):
        raypipe.measure(masks_directory, tmp_path / "measured")
        assert read_table(tmp_path / "measured/objects.csv") == object_rows
    raypipe.measure(tmp_path / "objects/003.tif", tmp_path / "single", set={"data.label_kind": "objects"})
    assert read_table(tmp_path / "single/objects.csv") == [row for row in object_rows if row["image"] == "003"]


def test_rerun_predicts_only_changed_images(trained_run, grain_dataset, grain_test_dataset, tmp_path):
    images_directory = shutil.copytree(grain_test_dataset / "images", tmp_path / "in")
    output_directory = tmp_path / "out"

    def predict_and_count(model_directory=trained_run):
        return raypipe.predict(model_directory, images_directory, output_directory)["predicted"]

    assert predict_and_count() == 4
    original_table = (output_directory / "objects.csv").read_bytes()
    assert predict_and_count(shutil.copytree(trained_run / "model", tmp_path / "copy")) == 0
    (output_directory / "masks/001.png").unlink()
    assert predict_and_count() == 1
    assert (output_directory / "objects.csv").read_bytes() == original_table

    shutil.copy(images_directory / "000.png", images_directory / "002.png")
    (images_directory / "003.png").write_bytes(b"cut")
    assert predict_and_count() == 1
    rows = read_table(output_directory / "images.csv")
    assert [row["image"] for row in rows] == ["000", "001", "002"]
    assert rows[0]["d50"] == rows[2]["d50"]
    assert not (output_directory / "masks/003.png").exists()

    raypipe.train(grain_dataset, tmp_path / "other", steps=1, local=True, set=TINY_SETTINGS)
    assert predict_and_count(tmp_path / "other") == 3


def test_interrupted_prediction_resumes_after_its_finished_batches(trained_run, grain_dataset, tmp_path, monkeypatch):
    original_add_records = RecordStore.add_records

    def add_records_and_interrupt(record_store, records):
        original_add_records(record_store, records)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RecordStore, "add_records", add_records_and_interrupt)
        raypipe.predict(trained_run, grain_dataset / "images", tmp_path)
    assert not (tmp_path / "objects.csv").exists()
    summary = raypipe.predict(trained_run, grain_dataset / "images", tmp_path)
    assert summary["images"] == 14
    assert summary["predicted"] == 10


def test_calibrated_and_uncalibrated_images_are_summarized_separately(
    trained_run, grain_test_dataset, tmp_path, capsys
):
    pixels = read_pixels(grain_test_dataset / "images/000.png")
    save_image(tmp_path / "in/plain.png", pixels)
    tifffile.imwrite(tmp_path / "in/scaled.tif", pixels, imagej=True, resolution=(0.5, 0.5), metadata={"unit": "um"})
    tifffile.imwrite(tmp_path / "in/five.tif", np.dstack([pixels] * 5), photometric="minisblack", planarconfig="contig")
    summary = raypipe.predict(trained_run, tmp_path / "in", tmp_path / "out")
    uncalibrated_sizes, calibrated_sizes = summary["sizes"]
    assert uncalibrated_sizes["unit"] == "px"
    assert calibrated_sizes["unit"] == "um"
    assert calibrated_sizes["d50"] == pytest.approx(2 * uncalibrated_sizes["d50"])
    assert "The units differ" in capsys.readouterr().err
    assert "has 5 channels, and the model takes 1" in summary["skipped"][0]


def test_each_sampled_video_frame_has_a_row_and_a_timestamp(trained_run, grain_test_dataset, tmp_path):
    frames = [read_pixels(path) for path in sorted((grain_test_dataset / "images").iterdir())] * 3
    raypipe.predict(trained_run, write_video(tmp_path / "cell.avi", frames), tmp_path / "out", every=5)
    rows = [(row["image"], row["frame"], float(row["seconds"])) for row in read_table(tmp_path / "out/images.csv")]
    assert rows == [("cell_000000", "0", 0), ("cell_000005", "5", 0.5), ("cell_000010", "10", 1)]


def test_malformed_pixel_size_is_rejected_before_any_output_is_written(trained_run, grain_dataset, tmp_path):
    with pytest.raises(InputError, match="a point for decimals"):
        raypipe.predict(trained_run, grain_dataset / "images", tmp_path / "out", pixel_size="0,5um")
    assert not (tmp_path / "out").exists()


def test_small_input_is_predicted_without_importing_ray(trained_run, grain_test_dataset, tmp_path):
    arguments = ["predict", trained_run, grain_test_dataset / "images", "--out", tmp_path, "--json"]
    result = run_command(sys.executable, "-X", "importtime", "-m", "raypipe", *arguments)
    assert json.loads(result.stdout)["predicted"] == 4
    assert " ray\n" not in result.stderr


def test_masks_and_earlier_predictions_are_not_treated_as_input_images(trained_run, grain_test_dataset, tmp_path):
    data_directory = shutil.copytree(grain_test_dataset, tmp_path / "data")
    shutil.copy(data_directory / "masks/000.png", data_directory / "images/000_mask.png")
    for output_name in ("first", "second", "second"):
        assert raypipe.predict(trained_run, data_directory, data_directory / output_name)["images"] == 4


def test_name_collision_does_not_overwrite_earlier_results(trained_run, grain_dataset, grain_test_dataset, tmp_path):
    raypipe.predict(trained_run, grain_test_dataset / "images", tmp_path)
    with pytest.raises(InputError, match="would replace"):
        raypipe.predict(trained_run, grain_dataset / "images", tmp_path)
    assert len(read_table(tmp_path / "images.csv")) == 4


def test_tta_invalidates_earlier_predictions_and_csv_masks_equal_png_masks(trained_run, grain_test_dataset, tmp_path):
    images_directory = grain_test_dataset / "images"
    raypipe.predict(trained_run, images_directory, tmp_path)
    baseline_mask = read_pixels(tmp_path / "masks/000.png")
    assert raypipe.predict(trained_run, images_directory, tmp_path, tta=True, csv=True)["predicted"] == 4
    tta_mask = read_pixels(tmp_path / "masks/000.png")
    assert 0.9 < (tta_mask == baseline_mask).mean() < 1
    assert np.array_equal(np.loadtxt(tmp_path / "grids/000.csv", int, delimiter=","), tta_mask)
    raypipe.predict(trained_run, images_directory, tmp_path)
    assert not (tmp_path / "grids/000.csv").exists()


@pytest.mark.parametrize(("key", "value"), [("clahe", True), ("normalisation", "imagenet")])
def test_model_stores_its_preprocessing_config(grain_dataset, grain_test_dataset, tmp_path, key, value):
    raypipe.train(
        grain_dataset, tmp_path, recipe="supervised", steps=100, local=True, set={**TINY_SETTINGS, f"data.{key}": value}
    )
    model = raypipe.load(tmp_path)
    image = read_pixels(grain_test_dataset / "images/000.png")
    assert getattr(model.metadata.preparation, key) == value
    assert raypipe.evaluate(tmp_path, grain_test_dataset)["jaccard"] > 0.5
    for converted_image in (image.astype(np.uint16) * 257, image / 255):
        assert (model.predict(converted_image) == model.predict(image)).mean() > 0.995
