"""The `retrain` and `registry` commands, with small models that are trained in this process."""

import json
import os
import shutil
import sys
from uuid import uuid4

import cv2
import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from support import TINY_OPTIONS, TINY_SETTINGS, make_texture, run_command, save_image

import raypipe
from raypipe import InputError
from raypipe.cli import main
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.synthetic import write_dataset
from raypipe.data.loading.sampler import CropBatchSampler
from raypipe.model_store.registry import Registry
from raypipe.storage import filesystem

TRAINING_OPTIONS = {"local": True, "set": TINY_SETTINGS}


class SimulatedCrashError(Exception):
    pass


@pytest.fixture(scope="module")
def template_registry(grain_dataset, tmp_path_factory):
    """A registry with one undertrained version, which further training improves on. Tests modify copies of it."""
    directory = tmp_path_factory.mktemp("template") / "registry"
    assert raypipe.retrain(grain_dataset, directory, steps=40, **TRAINING_OPTIONS)["status"] == "promoted"
    return directory


@pytest.fixture
def registry_uri(template_registry, tmp_path, request):
    """A copy of the template registry: local, or on S3 if parametrised with "s3"."""
    uri = str(tmp_path / "registry")
    if getattr(request, "param", "local") == "s3":
        request.getfixturevalue("s3_server")
        uri = f"s3://lab/{uuid4().hex}"
    for file in filesystem.list_files(str(template_registry)):
        filesystem.write_bytes(f"{uri}/{file.path}", filesystem.read_bytes(file.uri))
    return uri


@pytest.fixture
def dataset_directory(grain_dataset, tmp_path):
    """A copy of the template registry's dataset, with new modification times."""
    return shutil.copytree(grain_dataset, tmp_path / "data", copy_function=shutil.copy)


def add_new_images(dataset_directory, labeled_count=0, unlabeled_count=2):
    staging_directory = dataset_directory.parent / "day-2"
    write_dataset(str(staging_directory), labeled_count, unlabeled_count, image_size=96, seed=5 + labeled_count)
    for path in staging_directory.rglob("*.png"):
        path.rename(dataset_directory / path.parent.name / f"day-2-{path.name}")


def flip_mask_vertically(path):
    save_image(path, np.ascontiguousarray(np.asarray(Image.open(path))[::-1]))


def read_version_manifest(version) -> Manifest:
    return Manifest.read(version["uri"])


def read_first_manifest(registry_uri) -> Manifest:
    return read_version_manifest(raypipe.registry("list", registry_uri)[0])


def get_training_mask_path(registry_uri, dataset_directory):
    sample = read_first_manifest(registry_uri).filter_by_split("train")[0]
    return dataset_directory / f"masks/{sample.name}.png"


def run_registry_command(capsys, *arguments):
    """Return the exit status and the captured output."""
    with pytest.raises(SystemExit) as exit_info:
        main(["registry", *map(str, arguments)])
    return exit_info.value.code, capsys.readouterr()


@pytest.mark.parametrize("registry_uri", ["local", "s3"], indirect=True)
def test_promotion_rejection_and_rollback_select_the_model_that_predicts(
    registry_uri, dataset_directory, grain_test_dataset, tmp_path
):
    def predict_masks():
        raypipe.predict(registry_uri, grain_test_dataset / "images", tmp_path / "predicted")
        return [path.read_bytes() for path in sorted((tmp_path / "predicted/masks").iterdir())]

    first_version_masks = predict_masks()
    add_new_images(dataset_directory, labeled_count=1, unlabeled_count=3)
    improved_result = raypipe.retrain(dataset_directory, registry_uri, steps=50, **TRAINING_OPTIONS)
    assert improved_result["status"] == "promoted"
    assert improved_result["current"] == 2
    assert improved_result["new"] == {"labeled": 1, "unlabeled": 3}
    assert improved_result["drift"]["images"] == 4
    second_version_masks = predict_masks()
    assert second_version_masks != first_version_masks

    for path in (dataset_directory / "masks").iterdir():  # includes the mask of the evaluation image
        flip_mask_vertically(path)
    degraded_result = raypipe.retrain(dataset_directory, registry_uri, steps=16, **TRAINING_OPTIONS)
    assert degraded_result["status"] == "rejected"
    assert degraded_result["current"] == 2
    assert "mIoU is" in degraded_result["reason"]
    assert predict_masks() == second_version_masks
    os.utime(dataset_directory / "images/000.png")
    assert raypipe.retrain(dataset_directory, registry_uri, steps=16, **TRAINING_OPTIONS)["status"] == "unchanged"

    assert raypipe.registry("rollback", registry_uri)["version"] == 1
    assert predict_masks() == first_version_masks
    versions = raypipe.registry("list", registry_uri)
    assert [version["status"] for version in versions] == ["current", "earlier", "rejected"]
    validation_digests = {
        tuple(sample.digest for sample in read_version_manifest(version).get_validation_samples())
        for version in versions
    }
    assert len(validation_digests) == 1
    assert raypipe.load(versions[2]["uri"]).metadata.provenance["steps"] == 16
    assert filesystem.list_files(f"{registry_uri}/unfinished") == []


def test_an_unchanged_dataset_is_detected_without_importing_torch_or_ray(registry_uri, dataset_directory):
    program = "import sys, raypipe.cli\ntry: raypipe.cli.main()\nfinally: assert not {'ray', 'torch'} & {*sys.modules}"
    arguments = ["retrain", dataset_directory, "--registry", registry_uri, "--json", *TINY_OPTIONS]
    process = run_command(sys.executable, "-c", program, *arguments)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {
        "version": None,
        "status": "unchanged",
        "current": 1,
        "reason": "Nothing is new since version 1",
    }


def test_a_mask_with_one_changed_pixel_counts_as_one_new_image(registry_uri, dataset_directory):
    mask_path = get_training_mask_path(registry_uri, dataset_directory)
    mask = np.array(Image.open(mask_path))
    mask[0, 0] = 0 if mask[0, 0] else 1
    save_image(mask_path, mask)
    skipped_result = raypipe.retrain(dataset_directory, registry_uri, min_new=2, **TRAINING_OPTIONS)
    assert "Only 1 of the 2" in skipped_result["reason"]
    result = raypipe.retrain(dataset_directory, registry_uri, steps=1, **TRAINING_OPTIONS)
    assert result["new"] == {"labeled": 1, "unlabeled": 0}


def test_out_of_distribution_images_are_pseudo_labeled_first_and_reported_as_drift(
    registry_uri, dataset_directory, monkeypatch
):
    for index in range(3):
        save_image(dataset_directory / f"images/other-{index}.png", make_texture(index, (96, 96)))
    pseudo_labeled_sources = []
    original_load_tiles = CropBatchSampler.iter_tiles

    def record_tile_sources(sampler, crop_extractor, sources, seed):
        pseudo_labeled_sources.extend(sources)
        return original_load_tiles(sampler, crop_extractor, sources, seed)

    def raise_simulated_crash(*_):
        raise SimulatedCrashError

    monkeypatch.setattr(Registry, "add_version", raise_simulated_crash)
    monkeypatch.setattr("raypipe.training.pseudo_labeling.MAX_PSEUDO_LABEL_TILES", 2)
    monkeypatch.setattr(CropBatchSampler, "iter_tiles", record_tile_sources)
    with pytest.raises(SimulatedCrashError):
        raypipe.retrain(dataset_directory, registry_uri, steps=6, **TRAINING_OPTIONS)
    assert len(pseudo_labeled_sources) == 2
    assert all("other-" in source.image for source in pseudo_labeled_sources)
    assert len(raypipe.registry("list", registry_uri)) == 1

    monkeypatch.undo()
    monkeypatch.setattr(
        "raypipe.commands.training_run.run_training", None
    )  # the finished run must be reused, not repeated
    drift = raypipe.retrain(dataset_directory, registry_uri, steps=6, **TRAINING_OPTIONS)["drift"]
    assert drift["unfamiliar"] == 1
    assert drift["distance"] > 1.2


def test_an_evaluation_image_is_excluded_from_training_when_renamed_or_unlabeled(registry_uri, dataset_directory):
    (evaluation_sample,) = read_first_manifest(registry_uri).get_validation_samples()
    shutil.copy(dataset_directory / f"images/{evaluation_sample.name}.png", dataset_directory / "images/renamed.png")
    (dataset_directory / f"masks/{evaluation_sample.name}.png").rename(dataset_directory / "masks/renamed.png")
    result = raypipe.retrain(dataset_directory, registry_uri, steps=6, force=True, **TRAINING_OPTIONS)
    assert [sample.name for sample in read_version_manifest(result).filter_by_split("val")] == ["renamed"]
    (skip_message,) = json.loads(filesystem.read_bytes(f"{result['uri']}/metrics.json"))["skipped"]
    assert f"{evaluation_sample.name}.png is a duplicate of a validation image" in skip_message


def test_changed_classes_raise_an_error(registry_uri, dataset_directory):
    for path in (dataset_directory / "masks").iterdir():
        instance_ids = np.asarray(Image.open(path))
        class_ids = np.where(np.indices(instance_ids.shape)[0] > 48, 2, 1)
        save_image(path, np.where(instance_ids, class_ids, 0).astype(np.uint8))
    with pytest.raises(InputError, match="classes have changed"):
        raypipe.retrain(dataset_directory, registry_uri, steps=1, **TRAINING_OPTIONS)


def test_a_refitted_run_is_scored_and_warm_started_from_its_pre_refit_weights(trained_run, dataset_directory, tmp_path):
    registry_directory = tmp_path / "registry"
    first_version = raypipe.registry("add", registry_directory, trained_run)
    recorded_miou = json.loads((trained_run / "metrics.json").read_text())["held_out"]["miou"]
    assert first_version["current"]
    assert first_version["scores"]["miou"] == pytest.approx(recorded_miou, abs=1e-3)
    assert raypipe.retrain(dataset_directory, registry_directory, **TRAINING_OPTIONS)["status"] == "unchanged"
    add_new_images(dataset_directory)
    result = raypipe.retrain(dataset_directory, registry_directory, steps=2, **TRAINING_OPTIONS)
    assert result["scores"]["miou"] > recorded_miou - 0.1

    degraded_run = shutil.copytree(trained_run, tmp_path / "degraded")
    weights_path = degraded_run / "model/weights.safetensors"
    weights = load_file(weights_path)
    save_file(weights | {"head.weight": -weights["head.weight"]}, weights_path)
    assert "worse" in raypipe.registry("add", registry_directory, degraded_run)["reason"]

    refitted_model = shutil.copytree(trained_run / "model", tmp_path / "refitted")
    assert "no fair score" in raypipe.registry("add", registry_directory, refitted_model)["reason"]
    assert raypipe.registry("rollback", registry_directory, to=4)["current"]
    result = raypipe.retrain(dataset_directory, registry_directory, steps=2, force=True, **TRAINING_OPTIONS)
    assert "worse" in result["reason"]


def test_the_evaluation_set_is_renewed_from_a_new_validation_directory(
    registry_uri, dataset_directory, grain_test_dataset
):
    shutil.copytree(grain_test_dataset, dataset_directory / "val")
    skipped_result = raypipe.retrain(dataset_directory, registry_uri, **TRAINING_OPTIONS)
    assert skipped_result["reason"].endswith("but for 4 held-out images")
    result = raypipe.retrain(dataset_directory, registry_uri, steps=2, renew_held_out=True, **TRAINING_OPTIONS)
    baseline_scores = raypipe.evaluate(raypipe.registry("list", registry_uri)[0]["uri"], dataset_directory)
    assert result["scores"]["images"] == 4
    assert result["status"] == "rejected" or f"{baseline_scores['miou']:.3f}" in result["reason"]


def test_periodic_retraining_continues_after_a_failed_attempt(registry_uri, dataset_directory):
    orphan_mask_path = dataset_directory / "masks/orphan.png"
    save_image(orphan_mask_path, np.eye(96, dtype=np.uint8))
    results = []

    def handle_result(result):
        results.append(result)
        orphan_mask_path.unlink(missing_ok=True)
        if len(results) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        raypipe.retrain(dataset_directory, registry_uri, every="1s", on_result=handle_result, **TRAINING_OPTIONS)
    assert [result["status"] for result in results] == ["failed", "unchanged"]
    assert "orphan.png" in results[0]["reason"]


def test_registry_commands_print_json_text_or_an_error(registry_uri, tmp_path, capsys):
    _, output = run_registry_command(capsys, "list", registry_uri, "--json")
    (version,) = json.loads(output.out)
    assert version["version"] == 1
    assert version["current"] is True

    _, output = run_registry_command(capsys, "list", registry_uri)
    assert "current" in output.out

    exit_status, output = run_registry_command(capsys, "rollback", registry_uri)
    assert exit_status == 2
    assert "has no parent version" in output.err

    exit_status, output = run_registry_command(capsys, "list", tmp_path)
    assert exit_status == 2
    assert "no registry" in output.err


@pytest.mark.parametrize(
    ("is_smoothed", "expected_messages_by_values"),
    [
        (False, {(0, 255, 255): "different foreground values"}),
        (True, {(0, 1, 1): "different foreground", (0, 128, 255): "."}),
    ],
)
def test_a_new_mask_with_another_encoding_raises_an_error(
    dataset_directory, tmp_path, is_smoothed, expected_messages_by_values
):
    for path in (dataset_directory / "masks").iterdir():
        mask = (np.asarray(Image.open(path)) > 0).astype(np.uint8)
        save_image(path, cv2.GaussianBlur(255 * mask, (3, 3), 0) if is_smoothed else mask)
    raypipe.retrain(dataset_directory, tmp_path / "registry", steps=1, **TRAINING_OPTIONS)
    save_image(dataset_directory / "images/new.png", make_texture(0, (96, 96)))
    for mask_values, expected_message in expected_messages_by_values.items():
        save_image(dataset_directory / "masks/new.png", np.tile(np.repeat(np.uint8(mask_values), 32), (96, 1)))
        with pytest.raises(InputError, match=expected_message):
            raypipe.retrain(dataset_directory, tmp_path / "registry", steps=1, **TRAINING_OPTIONS)


def test_a_restored_mask_is_new_and_new_validation_images_do_not_undo_a_rollback(
    registry_uri, dataset_directory, grain_test_dataset
):
    mask_path = get_training_mask_path(registry_uri, dataset_directory)
    original_content = mask_path.read_bytes()
    flip_mask_vertically(mask_path)
    raypipe.retrain(dataset_directory, registry_uri, steps=1, **TRAINING_OPTIONS)

    raypipe.registry("rollback", registry_uri, to=1)
    shutil.copytree(grain_test_dataset, dataset_directory / "val")
    skipped_result = raypipe.retrain(dataset_directory, registry_uri, steps=1, **TRAINING_OPTIONS)
    assert "on this data already" in skipped_result["reason"]

    raypipe.registry("rollback", registry_uri, to=2)
    mask_path.write_bytes(original_content)
    result = raypipe.retrain(dataset_directory, registry_uri, steps=1, **TRAINING_OPTIONS)
    assert result["new"] == {"labeled": 1, "unlabeled": 0}
