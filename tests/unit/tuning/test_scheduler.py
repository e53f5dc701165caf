"""The scheduling and analysis of sweeps, with simulated scores."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.sweeps import (
    FULL_RUN_SECONDS,
    THRESHOLD_KEY,
    FakeClock,
    UnsavedDirectory,
    plan_dataset,
    score_threshold,
    simulate_sweep,
)

from raypipe.tuning.analysis import summarize_sweep
from raypipe.tuning.record import SweepDirectory, SweepRecord, Trial, TrialResult
from raypipe.tuning.sampler import TrialSampler
from raypipe.tuning.scheduler import SweepScheduler
from raypipe.tuning.successive_halving import estimate_run_lengths, fit_rungs_to_budget
from raypipe.tuning.summary_text import format_summary_text


@pytest.fixture(scope="module")
def dataset(grain_dataset):
    return plan_dataset(grain_dataset)


@pytest.fixture
def directory(tmp_path):
    return UnsavedDirectory(str(tmp_path))


@pytest.fixture
def clock(monkeypatch):
    fake_clock = FakeClock()
    monkeypatch.setattr("raypipe.tuning.budget.time", fake_clock)
    return fake_clock


def summarize(record):
    best_trial = record.get_best_trial()
    summary = summarize_sweep(record, best_trial)
    return summary, format_summary_text(record, best_trial, summary)


def get_sampled_numbers(record, rung):
    return {trial.number for trial in record.get_search_trials()[1:] if rung in trial.outcomes}


@pytest.mark.parametrize("slot_count", [1, 2, 3, 4, 16])
def test_the_best_trials_are_promoted_in_any_finishing_order(dataset, directory, slot_count, monkeypatch):
    """Each slot count runs 200 sweeps. Every third has three rungs, and every second is interrupted and resumed."""
    monkeypatch.setattr(TrialSampler, "suggest_parameters", lambda _: {THRESHOLD_KEY: 0.7})
    templates = [
        (dataset.build_record(trial_count=12), [3]),
        (dataset.build_record(trial_count=12, metric="vi"), [3]),
        (dataset.build_record(trial_count=20, rungs=(1 / 16, 0.25, 1)), [5, 2]),
    ]
    for seed in range(200):
        rng = random.Random(seed)
        template, promotion_counts = templates[seed % 3]
        record = template.model_copy(update={"trials": []})
        scores = [[rng.random() for _ in range(21)] for _ in record.rungs]

        def get_score(_, trial, scores=scores):
            return scores[trial.rung][trial.number]

        runs = simulate_sweep(record, directory, get_score, slot_count, seed % 2 * rng.randrange(25), seed=seed)
        runs += simulate_sweep(record, directory, get_score, slot_count, seed=seed)

        expected_numbers = range(2, record.count + 1)
        for rung, count in enumerate(promotion_counts):
            ranking = sorted(expected_numbers, key=scores[rung].__getitem__, reverse=record.space.metric != "vi")
            expected_numbers = ranking[:count]
            assert get_sampled_numbers(record, rung + 1) == set(expected_numbers), seed
        assert {trial.status for trial in record.trials} == {"finished", "stopped"}
        assert len(runs) == len(set(runs))


def test_a_trial_is_promoted_before_its_rung_is_complete_once_its_rank_is_safe(dataset, directory):
    record = dataset.build_record()
    simulate_sweep(record, directory, lambda _, trial: trial.number, max_run_count=11)
    scheduler = SweepScheduler(record, directory, 8, 0)
    started = [(trial.number, trial.rung) for trial in iter(scheduler.start_next_run, None)]
    # Trials 11 and 12 could take two of the three promotions, so only the best so far is safe.
    assert started == [(11, 0), (12, 0), (1, 1), (10, 1)]


def test_the_next_best_trial_replaces_a_promoted_trial_that_fails(dataset, directory):
    record = dataset.build_record()
    simulate_sweep(record, directory, lambda _, trial: None if (trial.number, trial.rung) == (12, 1) else trial.number)
    assert get_sampled_numbers(record, 1) == {9, 10, 11}
    assert record.get_best_trial().number == 11


def test_a_run_whose_process_dies_restarts_three_times(dataset, directory):
    scheduler = SweepScheduler(dataset.build_record(), directory, 1, 0)
    statuses = []
    while trial := scheduler.start_next_run():
        scheduler.on_process_death(trial)
        statuses.append(trial.status)
    assert statuses == ["running"] * 3 + ["failed"]


def test_a_resumed_record_promotes_a_stopped_trial_that_ranks_among_the_best(dataset, directory):
    record = dataset.build_record(trial_count=5)
    record.trials = [Trial(number=number, status="stopped") for number in range(6)]
    for trial, score in zip(record.trials, [0.1, 0.9, 0.2, 0.5, 0.3, 0.4], strict=True):
        trial.outcomes[0] = TrialResult(scores={"miou": score}, steps=1, seconds=1, busy_seconds=1)
    record.trials[0].status = "finished"
    record.trials[1].status = "waiting"
    runs = simulate_sweep(record, directory, lambda *_: 0.5)
    assert runs[:2] == [("trial-1-0", 1), ("trial-3-0", 1)]


def test_a_sweep_resumes_from_its_saved_record_without_repeating_a_run(dataset, tmp_path):
    directory = SweepDirectory(str(tmp_path))
    runs = simulate_sweep(dataset.build_record(trial_count=5), directory, lambda _, trial: -trial.number, 2, 3)
    record = SweepRecord.model_validate_json((tmp_path / "sweep.json").read_text())
    runs += simulate_sweep(record, directory, lambda _, trial: -trial.number)
    assert len(runs) == len(set(runs)) == 1 + 5 + 2 + 2
    assert [trial.status for trial in record.get_search_trials()] == ["finished"] * 2 + ["stopped"] * 3


def test_weak_trials_stop_early_and_the_defaults_and_the_winner_are_repeated(dataset, directory):
    record = dataset.build_record()
    simulate_sweep(record, directory, score_threshold)
    summary, summary_text = summarize(record)
    assert [row.trial for row in summary.trials] == list(range(1, 13))
    assert (summary.trials[0].parameters, summary.trials[0].status) == ({THRESHOLD_KEY: 0.8}, "finished")
    assert [row.status for row in summary.trials].count("stopped") == 8
    assert summary.best.values[THRESHOLD_KEY] == pytest.approx(0.6, abs=0.1)
    assert [(trial.number, trial.repeat) for trial in record.trials[-2:]] == [(summary.best.trial, 1), (1, 1)]
    assert summary.seed_noise == pytest.approx(0.001 / 2**0.5)
    assert summary.within_noise is False and "is significant" in summary_text
    assert summary.effects[0].better.startswith("up to")


def test_a_winner_within_the_noise_is_reported_as_such(dataset, directory):
    record = dataset.build_record()
    simulate_sweep(record, directory, lambda values, trial: score_threshold(values, trial) / 100 + 0.05 * trial.repeat)
    summary, summary_text = summarize(record)
    assert summary.within_noise and "within that noise" in summary_text


@pytest.mark.parametrize(("repeat_score", "expected_error"), [(0, None), (None, "With another seed: diverged")])
def test_the_defaults_win_if_the_best_trial_is_worse_or_fails_with_another_seed(
    dataset, directory, repeat_score, expected_error
):
    def get_score(parameters, trial):
        return repeat_score if trial.repeat and trial.values else score_threshold(parameters, trial)

    record = dataset.build_record()
    simulate_sweep(record, directory, get_score)
    summary, summary_text = summarize(record)
    best_number = record.get_best_trial().number
    assert best_number > 1 and summary.best.trial == 1
    assert summary.trials[best_number - 1].error == expected_error
    assert ("1 trial failed" in summary_text) == bool(expected_error)


def test_a_run_that_was_queued_past_the_budget_is_skipped(dataset, directory, clock):
    record = dataset.build_record(minutes=5)
    simulate_sweep(record, directory, score_threshold, max_run_count=2, clock=clock)
    scheduler = SweepScheduler(record, directory, 2, clock.now)
    trial = scheduler.start_next_run()
    clock.now = scheduler.budget.get_start_deadline(trial) + 1
    scheduler.on_missed_deadline(trial)
    assert trial.status == "out of time" and not scheduler.active_trial_names
    assert "Only 1 of 12" in summarize(record)[1]


def test_every_trial_runs_within_the_budget_even_if_each_improves_on_the_last(dataset, directory, clock):
    budget_seconds = 10 + FULL_RUN_SECONDS * (8 * 0.25 + 3 + 2)  # the shared stages, two rungs and the repeats
    record = dataset.build_record(trial_count=8, minutes=budget_seconds / 60)
    simulate_sweep(record, directory, lambda _, trial: trial.number / 10, clock=clock)
    assert get_sampled_numbers(record, 1) == {7, 8}
    assert [trial.repeat for trial in record.trials[-3:]] == [0, 1, 1]
    assert clock.now == budget_seconds


def test_a_budget_for_one_promotion_goes_to_the_best_trial(dataset, directory, clock):
    record = dataset.build_record(trial_count=8, minutes=(10 + FULL_RUN_SECONDS * (8 * 0.25 + 2)) / 60)
    simulate_sweep(record, directory, lambda _, trial: trial.number / 10, clock=clock)
    assert [trial.status for trial in record.trials[-3:]] == ["stopped", "out of time", "finished"]
    assert "no time left to promote 1 trial" in summarize(record)[1]


@given(st.floats(60, 1e5), st.floats(0, 0.9), st.integers(1, 200), st.integers(1, 16))
def test_the_rungs_fill_the_budget_and_none_is_too_short(budget_seconds, shared_fraction, trial_count, slot_count):
    full_seconds, rungs = fit_rungs_to_budget(budget_seconds, shared_fraction, trial_count, slot_count, 0)
    trial_seconds = full_seconds * (1 - shared_fraction)
    total_length = sum(estimate_run_lengths(rungs, trial_count, slot_count))
    assert full_seconds * shared_fraction + trial_seconds * total_length == pytest.approx(budget_seconds)
    assert rungs[-1] == 1 and (len(rungs) == 1 or trial_seconds * rungs[0] >= 10)


def test_each_value_of_a_small_space_is_tried_once(dataset, directory):
    record = dataset.build_record({THRESHOLD_KEY: [0.5, 0.6, 0.7, 0.8]})
    simulate_sweep(record, directory, score_threshold)
    thresholds = [record.get_parameters(trial)[THRESHOLD_KEY] for trial in record.get_search_trials()]
    assert sorted(thresholds) == [0.5, 0.6, 0.7, 0.8]


def test_the_ema_is_sampled_uniformly_in_the_logarithm_of_its_complement(dataset):
    record = dataset.build_record({"teacher.ema": {"low": 0.9, "high": 0.999}})
    sampler = TrialSampler(record)
    values = [record.space.decode_parameters(sampler.suggest_parameters())["teacher.ema"] for _ in range(300)]
    assert 0.4 < sum(value > 0.99 for value in values) / 300 < 0.6
