"""Files that the released commit wrote still open and resume, and new files have the same keys and columns."""

import json
import lzma
import os
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from pyarrow.csv import read_csv
from support import format_1
from support.format_1 import describe_files, extract_fixtures, read_files, read_json

import raypipe
from raypipe import InputError

STATE_DICTS = json.loads(lzma.decompress((format_1.FIXTURE_DIRECTORY / "state_dicts.json.xz").read_bytes()))
FRAME_NAMES = ["000", "001"]
MAX_DIFFERING_PIXELS = 2  # of 9,216: another CPU's rounding can decide a tie between two logits differently


@pytest.fixture(autouse=True)
def use_cpu_float32():
    with format_1.force_cpu_float32():
        yield


def read_image(path):
    return tifffile.imread(path) if path.suffix == ".tif" else np.asarray(Image.open(path))


def assert_equal_labels(labels, expected_path):
    expected = read_image(expected_path)
    assert 0 < np.count_nonzero(expected) < expected.size
    assert labels.shape == expected.shape
    assert np.count_nonzero(labels != expected) <= MAX_DIFFERING_PIXELS


def assert_same_keys(directory, expected_directory):
    descriptions = describe_files(directory)
    expected_descriptions = describe_files(expected_directory)
    assert descriptions.keys() == expected_descriptions.keys()
    for name, expected_keys in expected_descriptions.items():
        assert descriptions[name] == expected_keys, name


@pytest.mark.parametrize("variant", STATE_DICTS, ids=lambda variant: "-".join(map(str, variant["spec"].values())))
def test_an_architecture_has_the_stored_state_dict_keys_and_shapes(variant):
    assert format_1.list_state_dict_shapes(variant["spec"]) == variant["shapes"]


def test_a_stored_model_predicts_the_stored_masks_and_objects(tmp_path):
    extract_fixtures(tmp_path, "frames", "model", "predictions")
    segmenter = raypipe.load(tmp_path / "model")
    for name in FRAME_NAMES:
        image = read_image(tmp_path / f"frames/{name}.png")
        assert_equal_labels(segmenter.predict(image), tmp_path / f"predictions/masks/{name}.png")
        assert_equal_labels(segmenter.objects(image), tmp_path / f"predictions/objects/{name}.tif")


def test_new_predictions_equal_the_stored_ones(tmp_path):
    extract_fixtures(tmp_path, "frames", "model", "predictions")
    assert format_1.run_predict(tmp_path, "new")["predicted"] == len(FRAME_NAMES)

    assert_same_keys(tmp_path / "new", tmp_path / "predictions")
    assert read_json(tmp_path / "new/predictions.json") == read_json(tmp_path / "predictions/predictions.json")
    for name in FRAME_NAMES:
        for path in (f"masks/{name}.png", f"objects/{name}.tif"):
            assert_equal_labels(read_image(tmp_path / "new" / path), tmp_path / "predictions" / path)


def test_stored_predictions_are_reused_until_the_pixel_size_changes(tmp_path):
    extract_fixtures(tmp_path, "frames", "model", "predictions")
    table_paths = [tmp_path / "predictions/objects.csv", tmp_path / "predictions/images.csv"]
    expected_rows = [read_csv(path).to_pylist() for path in table_paths]
    expected_summary = read_json(tmp_path / "predictions/summary.json")

    summary = format_1.run_predict(tmp_path, "predictions")

    assert summary["predicted"] == 0
    assert summary["objects"] == expected_summary["objects"] > 0
    for path, rows in zip(table_paths, expected_rows, strict=True):  # rewritten from the stored records
        assert read_csv(path).to_pylist() == [pytest.approx(row, nan_ok=True) for row in rows]
    assert format_1.run_predict(tmp_path, "predictions", pixel_size="1um")["predicted"] == len(FRAME_NAMES)


def test_an_unfinished_run_resumes_from_the_stored_step_and_finishes(tmp_path):
    extract_fixtures(tmp_path, "data", "unfinished-run", "finished-run")
    state = format_1.read_checkpoint_state(tmp_path / "unfinished-run/checkpoints/checkpoint.safetensors")
    assert (state["current"]["name"], state["steps"]) == ("student-1", format_1.INTERRUPTION_STEP)
    expected = read_json(format_1.FIXTURE_DIRECTORY / "loss_curves.json")["resumed"]

    with format_1.record_steps() as history:
        metrics = format_1.run_train(tmp_path, "unfinished-run")

    assert len(history.losses) == format_1.TRAINING_STEPS - format_1.INTERRUPTION_STEP
    # These losses depend on the stored student, optimizer state, pseudo-labels and stage weights.
    np.testing.assert_allclose(history.losses, expected["losses"], rtol=format_1.LOSS_TOLERANCE)
    np.testing.assert_allclose(history.learning_rates, expected["learning_rates"], rtol=1e-6)
    assert (metrics["steps"], metrics["skipped"]) == (format_1.TRAINING_STEPS, [])
    assert [stage["name"] for stage in metrics["stages"]] == ["teacher", "pseudo-labels-1", "student-1", "refit"]
    assert [stage["ended"] for stage in metrics["stages"][:2]] == [stage["ended"] for stage in state["finished"]]
    assert_same_keys(tmp_path / "unfinished-run", tmp_path / "finished-run")


def test_a_new_unfinished_run_has_the_stored_keys(tmp_path):
    extract_fixtures(tmp_path, "data", "unfinished-run")
    # One step before the student stage ends, so that it has a checkpoint even if the checkpoint interval changes.
    format_1.run_interrupted_train(tmp_path, "new", step_count=17)
    assert_same_keys(tmp_path / "new", tmp_path / "unfinished-run")
    # This includes the default learning rate, which the loss curves override.
    train_config = read_json(tmp_path / "new/run.json")["plan"]["config"]["train"]
    assert train_config.items() >= read_json(tmp_path / "unfinished-run/run.json")["plan"]["config"]["train"].items()


@pytest.mark.parametrize("option", ["data", "images", "masks", "unlabeled", "init", "seed", "steps", "set"])
def test_an_unfinished_run_rejects_a_changed_option(option, tmp_path):
    extract_fixtures(tmp_path, "data", "unfinished-run", *["model"] * (option == "init"))
    data_copy = shutil.copytree(tmp_path / "data", tmp_path / "copy")
    values = {
        "data": data_copy,
        "images": data_copy / "images",
        "masks": data_copy / "masks",
        "unlabeled": data_copy / "images",
        "init": tmp_path / "model",
        "seed": 54321,
        "steps": 54321,
        "set": format_1.SETTINGS | {"teacher.confidence_decay": 54321},
    }
    files_before = read_files(tmp_path / "unfinished-run")

    with pytest.raises(InputError) as error:
        format_1.run_train(tmp_path, "unfinished-run", **{option: values[option]})

    assert ("54321" if option == "set" else str(values[option])) in str(error.value)
    assert read_files(tmp_path / "unfinished-run") == files_before


def test_a_finished_run_is_not_trained_again_and_its_models_open(tmp_path):
    extract_fixtures(tmp_path, "data", "finished-run")
    run_directory = tmp_path / "finished-run"
    files_before = read_files(run_directory)

    assert format_1.run_train(tmp_path, "finished-run") == read_json(run_directory / "metrics.json")

    assert read_files(run_directory) == files_before
    image = read_image(tmp_path / "data/images/000.png")
    for path in (run_directory, run_directory / "before-refit"):
        assert raypipe.load(path).predict(image).shape == image.shape


def test_stored_fingerprints_identify_the_training_images_of_a_model(tmp_path):
    extract_fixtures(tmp_path, "data", "model")
    metrics = format_1.run_train(tmp_path, "new", init=tmp_path / "model", steps=1)
    assert metrics["images"]["held_out"] == 0  # the model was refitted on every labelled image


def test_the_config_of_a_finished_run_is_a_valid_recipe(tmp_path):
    extract_fixtures(tmp_path, "data", "finished-run")
    metrics = format_1.run_train(tmp_path, "new", recipe=tmp_path / "finished-run/config.yaml", steps=1, set={})
    assert metrics["steps"] == 1


def test_stored_weak_labels_are_reused_and_a_changed_setting_is_rejected(tmp_path):
    extract_fixtures(tmp_path, "frames", "weak-labels")
    expected_summary = read_json(tmp_path / "weak-labels/summary.json")

    summary = format_1.run_weak_label(tmp_path, "weak-labels")

    assert summary["labeled"] == 0
    assert summary["objects"] == expected_summary["objects"] > 0
    assert raypipe.check(tmp_path / "weak-labels")["weak"] == len(FRAME_NAMES)
    with pytest.raises(InputError):
        format_1.run_weak_label(tmp_path, "weak-labels", **{"weak.narrowing": 0.3})


def test_new_weak_labels_have_the_stored_keys(tmp_path):
    extract_fixtures(tmp_path, "frames", "weak-labels")
    assert format_1.run_weak_label(tmp_path, "new")["labeled"] == len(FRAME_NAMES)
    assert_same_keys(tmp_path / "new", tmp_path / "weak-labels")


def test_a_stored_detector_is_reused_and_finds_the_stored_objects(tmp_path):
    extract_fixtures(tmp_path, "frames", "boxes", "sam", "detector-labels")
    assert format_1.run_weak_label_with_detector(tmp_path, "detector-labels")["labeled"] == 0
    objects_path = tmp_path / "detector-labels/objects/001.tif"  # of the frame without boxes
    expected_path = objects_path.rename(tmp_path / "expected.tif")

    with format_1.record_steps() as history:
        assert format_1.run_weak_label_with_detector(tmp_path, "detector-labels")["labeled"] == 1

    assert history.losses == []
    assert_equal_labels(read_image(objects_path), expected_path)


def test_retrain_finds_nothing_new_for_a_stored_registry(tmp_path):
    extract_fixtures(tmp_path, "data", "registry")
    files_before = read_files(tmp_path / "registry")

    assert format_1.run_retrain(tmp_path, "registry")["status"] == "unchanged"
    # The listing digest matched. Otherwise the images would be compared, and the result cached in the registry.
    assert read_files(tmp_path / "registry") == files_before

    for path in (tmp_path / "data").rglob("*.png"):
        os.utime(path)
    assert format_1.run_retrain(tmp_path, "registry")["status"] == "unchanged"  # now by the content digests


def test_retrain_adds_a_version_to_a_stored_registry(tmp_path):
    extract_fixtures(tmp_path, "data", "frames", "registry")
    stored_index = read_json(tmp_path / "registry/registry.json")
    shutil.copy(tmp_path / "frames/000.png", tmp_path / "data/images/new.png")

    result = format_1.run_retrain(tmp_path, "registry")

    assert (result["version"], result["parent"], result["new"]) == (2, 1, {"labeled": 0, "unlabeled": 1})
    first_version, second_version = read_json(tmp_path / "registry/registry.json")["versions"]
    assert first_version == stored_index["versions"][0]
    assert second_version["held_out"] == stored_index["held_out"]
    assert second_version["scores"]["images"] == first_version["scores"]["images"]
    assert raypipe.registry("rollback", tmp_path / "registry", to=1)["current"]
    assert [version["current"] for version in raypipe.registry("list", tmp_path / "registry")] == [True, False]
    assert raypipe.load(tmp_path / "registry").predict(np.zeros((8, 8))).shape == (8, 8)


def test_a_new_registry_has_the_stored_keys(tmp_path):
    extract_fixtures(tmp_path, "data", "registry")
    assert format_1.run_retrain(tmp_path, "new")["status"] == "promoted"
    assert_same_keys(tmp_path / "new", tmp_path / "registry")


def test_a_finished_sweep_is_not_run_again_and_its_recipe_trains(tmp_path):
    extract_fixtures(tmp_path, "data", "space", "finished-sweep")
    sweep_directory = tmp_path / "finished-sweep"
    files_before = read_files(sweep_directory)

    assert format_1.run_tune(tmp_path, "finished-sweep") == read_json(sweep_directory / "summary.json")

    assert read_files(sweep_directory) == files_before
    assert format_1.run_train(tmp_path, "new", recipe=sweep_directory / "best.yaml", steps=1, set={})["steps"] == 1


def test_an_unfinished_sweep_rejects_a_changed_option(tmp_path):
    extract_fixtures(tmp_path, "data", "space", "unfinished-sweep")
    with pytest.raises(InputError, match="--trials"):
        format_1.run_tune(tmp_path, "unfinished-sweep", trials=4)
