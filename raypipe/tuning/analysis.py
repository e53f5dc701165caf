"""Analyze a complete sweep: the winner, the noise between seeds, and the effect of each setting.

The field names of the dataclasses with a `to_dict`, and of those nested in them, are the keys of `summary.json`.
"""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from raypipe.tuning.record import SweepRecord, Trial, TrialStatus
from raypipe.tuning.space import Metric, ParameterValues

CONFIDENCE_LEVEL = 0.95  # of the one-sided t-tests
MAX_UNBINNED_VALUE_COUNT = 3  # a range with more distinct values is split at their median


@dataclass(frozen=True)
class TrialRow:
    """A row of `trials.csv`."""

    trial: int
    parameters: ParameterValues  # stored as a column for each key
    status: TrialStatus
    length: float | None
    score: float | None
    first_score: float | None
    steps: int
    seconds: float
    overhead: float
    error: str | None
    best: bool

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"trial": fields.pop("trial"), **fields.pop("parameters"), **fields}


@dataclass(frozen=True)
class Winner:
    trial: int
    values: ParameterValues
    score: float


@dataclass(frozen=True)
class ParameterEffect:
    key: str
    better: str  # the label of the group with the best mean
    difference: float  # between the best and the worst mean
    clear: bool  # statistically significant
    means: dict[str, float]  # by group label


@dataclass(frozen=True)
class SweepSummary:
    metric: Metric
    best: Winner
    scores_by_seed: dict[str, list[float]]  # by trial number
    gain: float | None  # of the winner over the default trial
    seed_noise: float | None
    within_noise: bool | None
    shared_stages: list[str]
    shared_score: float | None
    held_out_images: int
    trial_minutes: float | None
    trial_steps: int | None
    rungs: list[float]
    seconds: float
    effects: list[ParameterEffect]
    trials: list[TrialRow]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"trials": [row.to_dict() for row in self.trials]}


@dataclass(frozen=True)
class _SeedComparison:
    gain: float | None
    noise: float | None
    is_within_noise: bool | None


def summarize_sweep(record: SweepRecord, best_trial: Trial) -> SweepSummary:
    """Select `best_trial`, unless the default trial has the better mean over all seeds, or it fails with one."""
    default_trial = record.get_search_trials()[0]
    default_scores = _get_scores_by_seed(record, default_trial)
    best_scores = _get_scores_by_seed(record, best_trial)
    comparison = _compare_seeds(record, default_scores, best_scores, best_trial.is_default)
    has_failed_repeat = bool(default_scores and _get_repeat_error(record, best_trial))
    winner = default_trial if has_failed_repeat or (comparison.gain or 0) < 0 else best_trial
    winner_result = winner.outcomes[max(winner.outcomes)]
    return SweepSummary(
        metric=record.space.metric,
        best=Winner(winner.number, record.get_parameters(winner), record.get_score(winner_result)),
        scores_by_seed={"1": list(default_scores.values()), str(best_trial.number): list(best_scores.values())},
        gain=comparison.gain and (comparison.gain if winner is best_trial else 0),
        seed_noise=comparison.noise,
        within_noise=None if has_failed_repeat else comparison.is_within_noise,
        shared_stages=[stage.name for stage in record.plan.stages[: record.shared]],
        shared_score=record.get_score(record.trials[0].outcomes[0]) if record.shared else None,
        held_out_images=(winner_result.scores or {})["images"],
        trial_minutes=record.plan.config.train.minutes,
        trial_steps=record.plan.steps,
        rungs=list(record.rungs),
        seconds=record.seconds,
        effects=[_estimate_effect(record, key) for key in record.space.search],
        trials=[_build_row(record, trial, trial is winner) for trial in record.get_search_trials()],
    )


def _get_scores_by_seed(record: SweepRecord, trial: Trial) -> dict[int, float]:
    """Return the full-length scores of `trial` and its repeats, by seed offset."""
    return {
        other.repeat: record.get_score(other.outcomes[record.top_rung])
        for other in record.trials
        if other.number == trial.number and record.top_rung in other.outcomes
    }


def _get_repeat_error(record: SweepRecord, trial: Trial) -> str | None:
    for other_trial in record.trials:
        if other_trial.number == trial.number and other_trial.repeat and other_trial.error:
            return f"With another seed: {other_trial.error}"
    return None


def _compute_pooled_std(groups: Collection[list[float]]) -> tuple[float | None, int]:
    """Return the pooled standard deviation of non-empty groups, if it is defined, and its degrees of freedom."""
    degrees_of_freedom = sum(len(group) - 1 for group in groups)
    if not degrees_of_freedom:
        return None, 0
    sum_of_squares = sum(np.var(group) * len(group) for group in groups)
    return math.sqrt(sum_of_squares / degrees_of_freedom), degrees_of_freedom


def _compare_seeds(
    record: SweepRecord, default_scores: dict[int, float], best_scores: dict[int, float], is_same_trial: bool
) -> _SeedComparison:
    groups = [best_scores] if is_same_trial else [default_scores, best_scores]
    noise, degrees_of_freedom = _compute_pooled_std([list(scores.values()) for scores in groups if scores])
    if not default_scores or not best_scores:
        return _SeedComparison(None, noise, None)
    default_mean = fmean(default_scores.values())
    gain = record.metric_sign * (fmean(best_scores.values()) - default_mean)
    # The first seed selected the best trial, so that score is biased. The trial must also lead on the other seeds.
    unbiased_gains = [record.metric_sign * (score - default_mean) for offset, score in best_scores.items() if offset]
    if noise is None or not unbiased_gains:
        return _SeedComparison(gain, noise, None)
    standard_error = noise * math.sqrt(1 / len(best_scores) + 1 / len(default_scores))
    margin = stats.t.ppf(CONFIDENCE_LEVEL, degrees_of_freedom) * standard_error
    return _SeedComparison(gain, noise, bool(gain <= margin or fmean(unbiased_gains) <= 0))


def _build_row(record: SweepRecord, trial: Trial, is_winner: bool) -> TrialRow:
    last_rung = max(trial.outcomes, default=None)
    results = trial.outcomes.values()
    return TrialRow(
        trial=trial.number,
        parameters=record.get_parameters(trial),
        status=trial.status,
        length=None if last_rung is None else record.rungs[last_rung],
        score=None if last_rung is None else record.get_score(trial.outcomes[last_rung]),
        first_score=record.get_score(trial.outcomes[0]) if trial.outcomes else None,
        steps=sum(result.steps for result in results),
        seconds=round(sum(result.seconds for result in results), 1),
        overhead=round(sum(result.seconds - result.busy_seconds for result in results), 1),
        error=trial.error or _get_repeat_error(record, trial),
        best=is_winner,
    )


def _group_scores(record: SweepRecord, key: str) -> dict[str, list[float]]:
    """Group the scores at rung 0, which every trial ran, by the value of `key` or by its side of the median."""
    observations = [
        (record.get_parameters(trial)[key], record.get_score(trial.outcomes[0]))
        for trial in record.get_search_trials()
        if trial.outcomes
    ]
    numeric_values = sorted({value for value, _ in observations if isinstance(value, int | float)})
    is_binned = not record.space.search[key].choices and len(numeric_values) > MAX_UNBINNED_VALUE_COUNT
    groups: dict[str, list[float]] = {}
    for value, score in observations:
        label = str(value)
        if is_binned and value in numeric_values:
            median = numeric_values[(len(numeric_values) - 1) // 2]
            label = f"up to {median:g}" if value <= median else f"above {median:g}"
        groups.setdefault(label, []).append(score)
    return groups


def _estimate_effect(record: SweepRecord, key: str) -> ParameterEffect:
    groups = _group_scores(record, key)
    means = {label: fmean(scores) for label, scores in groups.items()}
    best_label = max(means, key=lambda label: record.metric_sign * means[label])
    worst_label = min(means, key=lambda label: record.metric_sign * means[label])
    difference = abs(means[best_label] - means[worst_label])
    # The variance within the groups includes the effects of the other settings, as well as the noise between seeds.
    pooled_std, degrees_of_freedom = _compute_pooled_std(groups.values())
    is_significant = False
    if pooled_std is not None and len(groups) > 1:
        standard_error = pooled_std * math.sqrt(1 / len(groups[best_label]) + 1 / len(groups[worst_label]))
        quantile = 1 - (1 - CONFIDENCE_LEVEL) / (len(groups) * (len(groups) - 1))  # Bonferroni correction
        is_significant = bool(difference > stats.t.ppf(quantile, degrees_of_freedom) * standard_error)
    return ParameterEffect(key, best_label, difference, is_significant, means)
