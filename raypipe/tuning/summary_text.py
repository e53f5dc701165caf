"""The `verdict` of a sweep: its summary as a paragraph."""

from collections.abc import Iterator

from raypipe.report.text import METRIC_NAMES, format_trial_length
from raypipe.tuning.analysis import SweepSummary
from raypipe.tuning.record import SweepRecord, Trial
from raypipe.tuning.space import EMA_KEYS
from raypipe.tuning.successive_halving import MIN_RUN_SECONDS
from raypipe.utils.formatting import format_count


def format_summary_text(record: SweepRecord, best_trial: Trial, summary: SweepSummary) -> str:
    """Name the winner, compare it with the default trial, and list what limits the result."""
    winner = record.get_search_trials()[summary.best.trial - 1]
    length = record.rungs[max(winner.outcomes)]
    subject = "The defaults" if winner.is_default else f"Trial {winner.number}"
    suffix = f" {format_trial_length(length)}" if length < 1 else ""
    sentences = [f"{subject} won, with {METRIC_NAMES[summary.metric]} {summary.best.score:.4f}{suffix}."]
    if winner is not best_trial:
        sentences.append(f"Trial {best_trial.number} was best with the first seed, but not over all seeds.")
    return " ".join([*sentences, *_describe_noise(winner, summary), *_describe_limitations(record, winner, summary)])


def _describe_noise(winner: Trial, summary: SweepSummary) -> Iterator[str]:
    if summary.seed_noise is None:
        yield "No run was repeated with another seed, so the noise between seeds is unknown."
        return
    yield f"The noise between seeds is {summary.seed_noise:.4f}."
    if winner.is_default:
        return
    if summary.within_noise is None:
        yield "The winner could not be compared with the defaults on another seed."
        return
    significance = "is within that noise: the defaults may do as well" if summary.within_noise else "is significant"
    yield f"The mean gain over the defaults, {summary.gain:.4f}, {significance}."


def _describe_limitations(record: SweepRecord, winner: Trial, summary: SweepSummary) -> Iterator[str]:
    if record.trial_seconds and record.trial_seconds < MIN_RUN_SECONDS:
        yield f"A trial had only {record.trial_seconds:.0f} s, which is too short to compare settings: raise --minutes."
    if summary.shared_score is not None and record.metric_sign * (summary.best.score - summary.shared_score) <= 0:
        yield f"No trial improved on the shared stages ({summary.shared_score:.4f})."
    rows = summary.trials
    evaluated_count = sum(row.score is not None or row.status == "failed" for row in rows)
    if evaluated_count < record.count:
        yield f"Only {evaluated_count} of {record.count} trials ran: the budget or the search space was exhausted."
    if failed_count := sum(row.error is not None for row in rows):
        yield f"{format_count(failed_count, 'trial')} failed; trials.csv has the cause."
    if unpromoted_count := sum(row.status == "out of time" and row.score is not None for row in rows):
        yield f"The budget had no time left to promote {format_count(unpromoted_count, 'trial')}."
    steps = winner.outcomes[max(winner.outcomes)].steps
    for key in EMA_KEYS:
        if key in winner.values and winner.values[key] > (max_ema := 1 - 1 / steps):
            yield f"In {steps} steps, all values of {key} above {max_ema:.3g} are equivalent, unlike in a longer run."
