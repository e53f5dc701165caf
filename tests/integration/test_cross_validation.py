"""Cross-validation, ensembles, and the stages of the wheat recipe."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY_SETTINGS, save_image, train_tiny_model

import raypipe
from raypipe.config import DataConfig
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.datasets.splits import build_manifest
from raypipe.training.events import LogMessage
from raypipe.training.metrics_logger import MetricsLogger
from raypipe.training.trainer import TeacherStudentTrainer


def train_for_few_steps(data_directory, output_directory, steps=24, **options):
    return train_tiny_model(data_directory, output_directory, steps, **options)


def build_fold_manifest(data_directory, fold_count):
    return build_manifest(
        scan_and_validate_dataset(DatasetUris.from_paths(data_directory), DataConfig()), "auto", fold_count=fold_count
    )


def load_member_state_dict(run_path, member_index):
    return raypipe.load(run_path).network.members[member_index].state_dict()


@pytest.mark.parametrize("is_teacher_shared", [False, True])
def test_validation_labels_leak_only_through_a_shared_teacher_and_the_leak_is_reported(
    grain_dataset, tmp_path, is_teacher_shared
):
    data_directory = shutil.copytree(grain_dataset, tmp_path / "data")
    settings = {"train.shared_teacher": is_teacher_shared, "train.keep_stages": True}
    metrics = train_for_few_steps(data_directory, tmp_path / "a", folds=2, set=settings)
    assert metrics["folds"]["teacher_saw_validation"] is is_teacher_shared
    assert ("too high" in (tmp_path / "a/report.html").read_text()) is is_teacher_shared
    assert [fold["scores"]["images"] for fold in metrics["folds"]["each"]] == [4, 4]
    assert (metrics["held_out"]["images"], metrics["steps"]) == (8, 24)

    for sample in build_fold_manifest(data_directory, 2).select_fold(1).filter_by_split("held-out"):
        save_image(data_directory / f"masks/{sample.name}.png", np.asarray(Image.open(sample.mask_uri))[::-1])
    train_for_few_steps(data_directory, tmp_path / "b", folds=2, set=settings)
    for fold, is_unchanged in ((0, not is_teacher_shared), (1, False)):
        before, after = (load_member_state_dict(tmp_path / run_path / "stages/student-1", fold) for run_path in "ab")
        assert all(map(torch.equal, before.values(), after.values())) is is_unchanged


def test_an_ensemble_is_one_model_that_averages_logits_and_is_scored_on_the_users_validation(
    grain_dataset, grain_test_dataset, tmp_path
):
    data_directory = shutil.copytree(grain_dataset, tmp_path / "data")
    shutil.copytree(grain_test_dataset, data_directory / "val")
    metrics = train_for_few_steps(data_directory, tmp_path / "run", folds=3, recipe="supervised")
    assert raypipe.evaluate(tmp_path / "run", data_directory) == {
        **metrics["folds"]["ensemble_on_validation"],
        "held_out": True,
    }
    assert metrics["held_out"]["images"] == 8 and not raypipe.evaluate(tmp_path / "run", grain_dataset)["held_out"]
    network = raypipe.load(tmp_path / "run").network
    images = torch.randn(1, 1, 64, 64)
    member_logits = torch.stack([member(images)["classes"] for member in network.members])
    torch.testing.assert_close(network(images)["classes"], member_logits.mean(0))
    assert (
        len(member_logits) == 3
        and train_for_few_steps(data_directory, tmp_path / "next", steps=1, init=tmp_path / "run")["steps"] == 1
    )


def test_an_interrupted_cross_validation_resumes_with_the_scores_of_its_finished_folds(
    grain_dataset, tmp_path, monkeypatch
):
    def interrupt_second_fold(metrics_logger, event):
        if isinstance(event, LogMessage) and event.text.startswith("teacher.fold-2"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetricsLogger, "__call__", interrupt_second_fold)
        train_for_few_steps(grain_dataset, tmp_path / "a", folds=2)
    resumed_metrics, uninterrupted_metrics = (
        train_for_few_steps(grain_dataset, tmp_path / run_path, folds=2) for run_path in "ab"
    )
    assert [stage["name"] for stage in resumed_metrics["stages"]] == [
        stage["name"] for stage in uninterrupted_metrics["stages"]
    ]
    assert (
        resumed_metrics["held_out"]["images"] == 8
        and resumed_metrics["stages"][0]["scores"] == uninterrupted_metrics["stages"][0]["scores"]
    )


def test_the_wheat_recipe_gives_each_stage_its_own_size_batch_and_rate(grain_dataset, tmp_path, monkeypatch):
    step_records = []
    original_train_step = TeacherStudentTrainer.train_step

    def record_train_step(trainer, labeled, unlabeled, *arguments):
        losses = original_train_step(trainer, labeled, unlabeled, *arguments)
        images = (labeled if "labeled" in losses else unlabeled).images
        step_records.append(
            (next(iter(losses)), len(images), images.shape[2], round(trainer.optimizer.param_groups[0]["base_lr"], 7))
        )
        return losses

    monkeypatch.setattr(TeacherStudentTrainer, "train_step", record_train_step)
    settings = {**TINY_SETTINGS, "train.keep_stages": True}
    metrics = raypipe.train(
        grain_dataset, tmp_path, recipe="wheat", steps=40, local=True, set={**settings, "pseudo_labels.rounds": 2}
    )
    assert list(dict.fromkeys(step_records)) == [
        ("labeled", 4, 64, 2e-3),
        ("pseudo_labeled", 4, 64, 2e-3),
        ("labeled", 1, 128, 3.334e-4),
    ]
    parents = {stage["name"]: stage.get("parent") for stage in metrics["stages"]}
    assert (parents["student-2"], parents["fine-tune-2"]) == (None, "student-2")
    scales = [
        raypipe.load(tmp_path / "stages" / name).metadata.preparation.scale for name in ("student-2", "fine-tune-2")
    ]
    assert scales == [1, 2]
    before, after = (raypipe.load(tmp_path / "stages" / name).network.head for name in ("student-2", "fine-tune-2"))
    torch.testing.assert_close(before.norm.running_var, after.norm.running_var)  # one crop gives no statistics
    assert not torch.equal(before.fuse.weight, after.fuse.weight)
    assert (
        raypipe.evaluate(tmp_path / "stages/fine-tune-2", grain_dataset)["miou"]
        == metrics["stages"][-1]["scores"]["miou"]
    )
