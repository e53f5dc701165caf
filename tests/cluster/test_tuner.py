"""Sweeps on Ray Tune, all on one local cluster."""

import json
import time

import pytest
import torch
import yaml
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import OutOfMemoryError
from support import TINY_SETTINGS, read_table
from support.sweeps import ONE_CORE, THRESHOLD_KEY, plan_dataset, read_hparams_table

import raypipe
from raypipe import Failure, InputError
from raypipe.distributed import trainable, tuner
from raypipe.distributed.cluster import connect_to_cluster
from raypipe.distributed.tuner import run_trials
from raypipe.training.plan import WorkerResources
from raypipe.tuning.record import SweepDirectory
from raypipe.tuning.scheduler import SweepScheduler


@pytest.fixture(scope="module")
def dataset(grain_dataset):
    return plan_dataset(grain_dataset)


@pytest.fixture(scope="module")
def local_cluster():
    with connect_to_cluster():
        yield


def test_a_sweep_continues_after_a_failed_trial_and_writes_a_recipe(
    grain_dataset, local_cluster, tmp_path, open_report
):
    space_path = tmp_path / "space.yaml"
    space_path.write_text("search: {pseudo_labels.weight: [0.5, 1.0e+300]}")
    sweep_directory = tmp_path / "sweep"
    options = {"space": space_path, "steps": 12, "set": TINY_SETTINGS}
    summary = raypipe.tune(grain_dataset, sweep_directory, trials=3, **options)

    rows = read_table(sweep_directory / "trials.csv")
    rows_by_weight = {float(row["pseudo_labels.weight"]): row for row in rows}
    assert [row["trial"] for row in rows] == ["1", "2", "3"] and rows[0] is rows_by_weight[1]
    assert (rows_by_weight[0.5]["status"], rows_by_weight[1e300]["status"]) == ("finished", "failed")
    assert "not finite" in rows_by_weight[1e300]["error"]
    assert summary["seed_noise"] is not None and not (sweep_directory / "checkpoints").exists()

    page = open_report(sweep_directory)
    assert page.inner_text("#verdict") == summary["verdict"] and "pseudo_labels.weight" in page.inner_text("#effects")
    assert page.locator("#trials tr").count() == 4
    assert "not significant" in page.inner_text("#effects")  # two scores cannot show an effect

    raypipe.train(grain_dataset, tmp_path / "run", recipe=sweep_directory / "best.yaml", steps=10, local=True)
    run_config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert run_config["pseudo_labels"]["weight"] == summary["best"]["values"]["pseudo_labels.weight"]
    assert run_config["train"]["refit"] and run_config["model"]["encoder"] == TINY_SETTINGS["model.encoder"]
    assert raypipe.tune(grain_dataset, sweep_directory, trials=3, **options) == summary
    with pytest.raises(InputError, match="--trials was 3, and is now 4"):
        raypipe.tune(grain_dataset, sweep_directory, trials=4, **options)


def run_on_tune(dataset, record, output_directory, worker_resources=ONE_CORE):
    directory = SweepDirectory(str(output_directory))
    directory.initialize(record, dataset.manifest)
    scheduler = SweepScheduler(record, directory, 1, time.time())
    return run_trials(scheduler, dataset.create_spec_builder(record, directory), worker_resources)


def test_each_configuration_is_one_tune_trial_with_its_parameters_and_metrics(dataset, local_cluster, tmp_path):
    record = dataset.build_record(trial_count=4)
    tune_results = list(run_on_tune(dataset, record, tmp_path))

    assert len(tune_results) == len(record.trials) == 1 + 4 + 2  # the shared stages, the trials and the repeats
    for tune_result, trial in zip(tune_results[1:], record.trials[1:], strict=True):
        assert tune_result.error is None
        assert tune_result.config[THRESHOLD_KEY] == trial.values.get(THRESHOLD_KEY, 0.8)
        assert (tune_result.config["trial"], tune_result.config["train.seed"]) == (trial.number, trial.repeat)
        assert tune_result.metrics["miou"] == trial.outcomes[trial.rung].scores["miou"]
        assert tune_result.metrics["training_iteration"] == trial.rung + 1
    assert len({tune_result.metrics["pid"] for tune_result in tune_results}) == 1

    sampled_trials = record.get_search_trials()[1:]
    promoted_trial = max(sampled_trials, key=lambda trial: trial.outcomes[0].scores["miou"])
    assert [trial for trial in sampled_trials if trial.status != "stopped"] == [promoted_trial]
    assert promoted_trial.outcomes[0].steps == round(promoted_trial.outcomes[1].steps / 4)
    table = read_hparams_table(tmp_path / "tensorboard")
    for trial in sampled_trials:
        row = table[f"trial-{trial.number}"]
        assert row.parameters == trial.values
        assert row.metrics["first_score"] == pytest.approx(trial.outcomes[0].scores["miou"])


def test_a_sweep_continues_after_the_memory_monitor_kills_a_trial(dataset, local_cluster, tmp_path, monkeypatch):
    def fail_first_task(actor_manager, tracked_actor_task, result):
        monkeypatch.undo()
        actor_manager._actor_task_failed(tracked_actor_task, OutOfMemoryError("1 worker(s) were killed"))

    monkeypatch.setattr(RayActorManager, "_actor_task_resolved", fail_first_task)
    record = dataset.build_record(trial_count=1, rungs=(1,))
    run_on_tune(dataset, record, tmp_path)
    assert RayActorManager._actor_task_resolved is not fail_first_task
    assert [trial.status for trial in record.trials] == ["finished"] * 4  # the shared stages and three seeds


def test_a_sweep_whose_trials_all_fail_reports_the_cause(grain_dataset, local_cluster, tmp_path):
    settings = {**TINY_SETTINGS, "pseudo_labels.weight": 1e300}
    with pytest.raises(Failure, match=r"Every trial failed:\s+The loss was not finite"):
        raypipe.tune(grain_dataset, tmp_path, space="pseudo_labels", trials=2, steps=12, set=settings)
    assert json.loads((tmp_path / "sweep.json").read_text())["trials"] == []
    assert not list(tmp_path.rglob("*tfevents*"))


def test_a_gpu_that_torch_cannot_use_stops_the_sweep(dataset, local_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(trainable, "get_resource_request", lambda _: {"CPU": 1})
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    record = dataset.build_record()
    with pytest.raises(InputError, match="cannot use the GPU"):
        run_on_tune(dataset, record, tmp_path, WorkerResources(device="gpu", workers=1, cores=1))
    assert [trial.status for trial in record.trials] == ["running"]  # so it runs when the sweep is resumed


def test_the_wait_for_a_node_is_bounded(dataset, local_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "AUTOSCALING_TIMEOUT_SECONDS", 1)
    with pytest.raises(Failure, match="no resources for any trial for 1 s"):
        run_on_tune(dataset, dataset.build_record(), tmp_path, WorkerResources(device="cpu", workers=1, cores=10_000))
