"""The `train` command, in this process."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml
from support import REPOSITORY_ROOT, TINY_SETTINGS, save_image, train_tiny_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raypipe
from raypipe import InputError
from raypipe.config import list_recipe_names
from raypipe.data.datasets.synthetic import write_dataset
from raypipe.errors import TrainingDivergedError
from raypipe.methods import METHODS
from raypipe.models import ARCHITECTURES
from raypipe.training.events import ProgressUpdate
from raypipe.training.metrics_logger import MetricsLogger


def read_weights(run_directory):
    return (run_directory / "model/weights.safetensors").read_bytes()


def test_the_default_recipe_reaches_the_minimum_iou_and_writes_all_outputs(trained_run, grain_test_dataset):
    assert raypipe.evaluate(trained_run, grain_test_dataset)["jaccard"] > 0.6
    metrics = json.loads((trained_run / "metrics.json").read_text())
    assert metrics["images"] == {"train": 7, "held_out": 1, "unlabeled": 6, "excluded": 0}
    assert (metrics["delivered"]["stage"], metrics["delivered"]["scored"]) == ("refit", False)
    (labeling_stage,) = [stage for stage in metrics["stages"] if stage["method"] == "label-pool"]
    assert [row["kept"] >= 0.5 for row in labeling_stage["pseudo_labels"]] == [True, True]
    assert yaml.safe_load((trained_run / "config.yaml").read_text())["train"]["precision"] in ("bf16", "float32")
    assert not (trained_run / "checkpoints").exists()
    event_accumulator = EventAccumulator(str(trained_run / "tensorboard")).Reload()
    assert {"loss/labeled", "loss/pseudo_labeled", "held-out/miou"} <= set(event_accumulator.Tags()["scalars"])


@pytest.mark.parametrize("recipe", list_recipe_names())
def test_every_recipe_trains_on_one_labeled_image(tmp_path, recipe):
    write_dataset(str(tmp_path / "data"), labeled_count=1, unlabeled_count=0, image_size=48)
    settings = {"train.crop": 32} if recipe in ("rucs", "mean-teacher") else TINY_SETTINGS
    metrics = raypipe.train(tmp_path / "data", tmp_path / "run", recipe=recipe, steps=3, local=True, set=settings)
    assert (metrics["steps"], metrics["held_out"]) == (3, None)
    assert raypipe.load(tmp_path / "run").predict(np.zeros((5, 7))).shape == (5, 7)


def test_rounds_repeat_and_validation_scores_are_those_of_the_final_model(grain_dataset, tmp_path):
    metrics = train_tiny_model(
        grain_dataset, tmp_path, 40, {"pseudo_labels.rounds": 2, "train.refit": False}, recipe="self-training"
    )
    assert [stage["name"] for stage in metrics["stages"]][1:] == [
        f"{name}-{round_number}" for round_number in (1, 2) for name in ("pseudo-labels", "student", "fine-tune")
    ]
    assert metrics["delivered"]["scored"]
    assert raypipe.evaluate(tmp_path, grain_dataset) == {**metrics["held_out"], "held_out": True}


def test_a_saved_config_reproduces_the_weights_and_each_teacher_setting_changes_them(grain_dataset, tmp_path):
    def train_and_read_weights(name, overrides):
        train_tiny_model(grain_dataset, tmp_path / name, set={"data.held_out": 0, **overrides})
        return read_weights(tmp_path / name)

    baseline_weights = train_and_read_weights("baseline", {})
    raypipe.train(grain_dataset, tmp_path / "repeat", recipe=tmp_path / "baseline/config.yaml", local=True)
    assert read_weights(tmp_path / "repeat") == baseline_weights
    for key, value in {"teacher.ema": 0.1, "teacher.confidence_decay": 200, "pseudo_labels.threshold": 0.1}.items():
        assert train_and_read_weights(key, {key: value}) != baseline_weights, key


def test_unimatch_reports_the_retained_fraction_of_each_class(grain_dataset, tmp_path):
    metrics = train_tiny_model(grain_dataset, tmp_path, 20, recipe="unimatch")
    (stage,) = [stage for stage in metrics["stages"] if stage["name"] == "unimatch"]
    assert [0.5 <= row["kept"] <= 1 for row in stage["pseudo_labels"]] == [True, True]


def test_a_run_with_a_time_budget_executes_every_stage(grain_dataset, tmp_path):
    metrics = raypipe.train(grain_dataset, tmp_path, minutes=0.3, local=True, set=TINY_SETTINGS)
    assert {stage["method"] for stage in metrics["stages"]} == {"supervised", "label-pool", "pseudo-labels"}
    assert metrics["stages"][-1]["name"] == "refit"


def test_an_exhausted_time_budget_still_produces_a_model(grain_dataset, tmp_path, capsys):
    assert raypipe.train(grain_dataset, tmp_path, minutes=0.001, local=True, set=TINY_SETTINGS)["steps"] == 1
    assert "The time allowed only 1 step, too few" in capsys.readouterr().err


def test_an_interrupted_run_resumes_without_repeating_a_stage(grain_dataset, tmp_path, monkeypatch):
    data_directory = shutil.copytree(grain_dataset, tmp_path / "data")
    progress_updates = []

    def record_progress(self, event):
        if isinstance(event, ProgressUpdate):
            progress_updates.append(event)
            if should_interrupt and event.stage == "student-1" and event.step >= 40:
                raise KeyboardInterrupt

    monkeypatch.setattr(MetricsLogger, "__call__", record_progress)
    should_interrupt = True
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(data_directory, tmp_path / "run", 60)
    with pytest.raises(InputError, match="has not finished"):
        raypipe.load(tmp_path / "run")

    mask = (data_directory / "masks/000.png").read_bytes()
    shutil.copy(data_directory / "masks/001.png", data_directory / "masks/000.png")
    with pytest.raises(InputError, match=r"(?s)have changed.*000"):
        train_tiny_model(data_directory, tmp_path / "run", 60)
    (data_directory / "masks/000.png").write_bytes(mask)

    save_image(data_directory / "images/late.png", np.zeros((96, 96), np.uint8))
    should_interrupt = False
    interrupted_step = progress_updates[-1].step
    progress_updates.clear()
    metrics = train_tiny_model(data_directory, tmp_path / "run", 60)
    assert progress_updates[0].stage == "student-1"
    assert interrupted_step - 6 <= progress_updates[0].step <= interrupted_step + 1
    assert (metrics["steps"], metrics["images"]["unlabeled"]) == (60, 6)
    assert all("scores" in stage for stage in metrics["stages"] if stage["name"] == "teacher")
    start_times = [stage["started"] for stage in metrics["stages"]]
    assert start_times == sorted(start_times)


def test_a_finished_run_is_reused_and_different_settings_are_rejected(grain_dataset, trained_run):
    original_weights = read_weights(trained_run)
    assert train_tiny_model(grain_dataset, trained_run, 150)["steps"] == 150
    with pytest.raises(InputError, match=r"train\.seed was 0, and is now 1"):
        train_tiny_model(grain_dataset, trained_run, 150, seed=1)
    assert read_weights(trained_run) == original_weights


def test_a_run_never_writes_inside_the_dataset_or_overwrites_other_files(grain_dataset, tmp_path):
    with pytest.raises(InputError, match="among the data"):
        train_tiny_model(grain_dataset, grain_dataset / "images/run")
    (tmp_path / "config.yaml").write_text("user content")
    with pytest.raises(InputError, match="would overwrite"):
        train_tiny_model(grain_dataset, tmp_path)


@pytest.mark.parametrize("recipe", ["auto", "unimatch"])
@pytest.mark.parametrize("corrupt_count", [1, 6])
def test_corrupt_unlabeled_images_are_skipped_and_listed(grain_dataset, tmp_path, recipe, corrupt_count):
    data_directory = shutil.copytree(grain_dataset, tmp_path / "data")
    for path in sorted((data_directory / "images").iterdir())[-corrupt_count:]:
        path.write_bytes(path.read_bytes()[:100])
    metrics = train_tiny_model(data_directory, tmp_path / "run", 40, {"pseudo_labels.share": 0.7}, recipe=recipe)
    assert len(metrics["skipped"]) == corrupt_count


def test_a_loss_that_stays_non_finite_stops_the_run(grain_dataset, tmp_path):
    with pytest.raises(TrainingDivergedError, match="learning_rate"):
        train_tiny_model(grain_dataset, tmp_path, 60, {"train.learning_rate": 1e30})
    assert not (tmp_path / "model").exists()


def test_a_warm_start_retains_accuracy_and_is_not_validated_on_its_training_images(
    grain_dataset, trained_run, grain_test_dataset, tmp_path
):
    metrics = train_tiny_model(grain_dataset, tmp_path, 1, init=trained_run)
    assert metrics["held_out"] is None
    assert raypipe.evaluate(tmp_path, grain_test_dataset)["jaccard"] > 0.55


def test_the_example_method_and_network_of_the_architecture_document_train(grain_dataset, tmp_path, monkeypatch):
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/architecture.md").read_text(), re.S):
        exec(code, namespace)
    monkeypatch.setitem(METHODS, "entropy", namespace["LeastEntropy"])
    monkeypatch.setitem(ARCHITECTURES, "shallow", namespace["Shallow"])
    settings = {"model.architecture": "shallow", "train.crop": 64, "stages": [{"name": "own", "method": "entropy"}]}
    metrics = raypipe.train(grain_dataset, tmp_path, recipe="supervised", steps=3, local=True, set=settings)
    assert "loss/entropy" in metrics["curves"] and isinstance(raypipe.load(tmp_path).network, namespace["Shallow"])
