"""Sweep outputs and trials, without Ray."""

from functools import partial

import pytest
from support import TINY_SETTINGS
from support.sweeps import THRESHOLD_KEY, THRESHOLD_SEARCH, plan_dataset

import raypipe
from raypipe import InputError
from raypipe.training.checkpoints import read_checkpoint
from raypipe.training.runner import run_locally
from raypipe.tuning.record import SweepDirectory, Trial
from raypipe.tuning.trial_spec import run_trial


@pytest.fixture(scope="module")
def dataset(grain_dataset):
    return plan_dataset(grain_dataset)


def test_a_sweep_does_not_overwrite_event_files_that_it_did_not_write(grain_dataset, tmp_path):
    event_file = tmp_path / "tensorboard/trial-1-0/events.out.tfevents.0"
    event_file.parent.mkdir(parents=True)
    event_file.write_text("other data")
    with pytest.raises(InputError, match=r"would overwrite.*\s.*tfevents\.0"):
        raypipe.tune(grain_dataset, tmp_path)


def test_a_trial_on_shared_stages_scores_like_a_training_run_with_its_settings(dataset, grain_dataset, tmp_path):
    values = {THRESHOLD_KEY: 0.6, "teacher.ema": 0.1}
    record = dataset.build_record({**THRESHOLD_SEARCH, "teacher.ema": [0.1, 0.9]})
    spec_builder = dataset.create_spec_builder(record, SweepDirectory(str(tmp_path)))
    run_job = partial(run_locally, core_count=1, event_callback=lambda _: None)
    trials = [Trial(number=0), Trial(number=2, values=values), Trial(number=2, values=values, rung=1)]
    teacher, short, full = (run_trial(spec_builder.build_spec(trial), dataset.manifest, run_job) for trial in trials)

    settings = {**TINY_SETTINGS, **values, "train.refit": False}
    stages = raypipe.train(grain_dataset, tmp_path / "run", steps=40, local=True, set=settings)["stages"]
    assert (teacher.steps, full.steps, short.steps) == (stages[0]["steps"], stages[2]["steps"], round(full.steps / 4))
    assert full.scores["miou"] == pytest.approx(stages[2]["scores"]["miou"], abs=0.02)
    shared_state = read_checkpoint(f"{tmp_path}/checkpoints/shared/0/checkpoints")[0]
    trial_state = read_checkpoint(f"{tmp_path}/checkpoints/trial-2-0/1/checkpoints")[0]
    assert trial_state.finished[0] == shared_state.finished[0]
