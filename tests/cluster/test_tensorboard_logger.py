"""A sweep's TensorBoard logs, in a local directory and on S3."""

import pytest
from support.sweeps import (
    THRESHOLD_SEARCH,
    UnsavedDirectory,
    plan_dataset,
    read_hparams_table,
    simulate_sweep,
)

from raypipe.tuning.tensorboard_logger import TensorBoardLogger


@pytest.fixture(scope="module")
def dataset(grain_dataset):
    return plan_dataset(grain_dataset)


@pytest.fixture
def directory(tmp_path):
    return UnsavedDirectory(str(tmp_path))


@pytest.mark.parametrize("is_s3", [False, True])
def test_tensorboard_shows_each_trial_of_a_resumed_sweep(dataset, tmp_path, request, is_s3):
    def get_score(_, trial):
        return None if trial.number == 3 else trial.number / 10 + trial.rung / 100 + trial.repeat / 1000

    if is_s3:
        request.getfixturevalue("s3_server")
    directory = UnsavedDirectory("s3://lab/sweep" if is_s3 else str(tmp_path))
    search = {**THRESHOLD_SEARCH, "train.optimizer": ["adamw", "sgd"], "model.pretrained": [False, True]}
    record = dataset.build_record(search | {"train.batch": ["auto", 2]}, trial_count=5)
    for max_run_count in (4, 100):
        simulate_sweep(record, directory, get_score, max_run_count=max_run_count)
        TensorBoardLogger(record, directory).write_new_runs()

    table = read_hparams_table(f"{directory.uri}/tensorboard")
    assert list(table) == [f"trial-{number}" for number in range(1, 6)]
    for trial in record.get_search_trials():
        parameters = record.get_parameters(trial)
        assert table[f"trial-{trial.number}"].parameters == parameters | {"train.batch": str(parameters["train.batch"])}
    assert table["trial-2"].metrics == pytest.approx({"miou": 0.2, "first_score": 0.2, "length": 0.25})
    assert (table["trial-3"].metrics, table["trial-3"].session_statuses) == ({}, ["STATUS_FAILURE"])
    assert table["trial-5"].metrics == pytest.approx({"miou": (0.51 + 0.511) / 2, "first_score": 0.5, "length": 1})
    assert table["trial-5"].session_statuses == ["STATUS_SUCCESS"] * 2
