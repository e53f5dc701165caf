"""The rungs of successive halving: their run lengths and capacities.

The run at each rung is complete, with its own learning rate schedule, and four times as long as at the rung below.
Truncating one long run instead would favour settings that learn early, such as many short rounds.
"""

import math

REDUCTION_FACTOR = 4  # one trial in this many is promoted, to a run this many times as long
MAX_RUNG_COUNT = 3
# A shorter run is uninformative.
MIN_RUN_SECONDS = 10
MIN_RUN_STEPS = 20
# Full-length runs with other seeds.
MIN_REPEAT_COUNT = 2
MAX_REPEAT_COUNT = 6

Rungs = tuple[float, ...]  # run lengths, as fractions of a full-length run


def get_rung_capacity(trial_count: int, rung: int) -> int:
    """Return how many sampled trials run at `rung`. The default trial, one of `trial_count`, is not among them."""
    return math.ceil((trial_count - 1) / REDUCTION_FACTOR**rung)


def estimate_run_lengths(rungs: Rungs, trial_count: int, slot_count: int) -> list[float]:
    """Return the lengths of the consecutive runs in the busiest of `slot_count` slots, repeats included."""
    run_lengths = []
    for rung, length in enumerate(rungs):
        has_default_trial = rung in (0, len(rungs) - 1)
        run_count = get_rung_capacity(trial_count, rung) + has_default_trial
        run_lengths += [length] * math.ceil(run_count / slot_count)
    return run_lengths + [1.0] * math.ceil(MIN_REPEAT_COUNT / slot_count)


def select_rungs(trial_count: int, full_length: float, min_length: float) -> Rungs:
    """Return the cheapest rungs whose shortest run has `min_length`. Both lengths are in steps, or in seconds."""
    candidates = [rungs for rungs in _list_rung_options() if len(rungs) == 1 or full_length * rungs[0] >= min_length]
    return min(candidates, key=lambda rungs: sum(estimate_run_lengths(rungs, trial_count, 1)))


def fit_rungs_to_budget(
    budget_seconds: float, shared_fraction: float, trial_count: int, slot_count: int, startup_seconds: float
) -> tuple[float, Rungs]:
    """Return the longest full-length trial, in seconds, that fits the budget, and its rungs.

    Args:
        budget_seconds: Wall time for all runs.
        shared_fraction: The fraction of a full-length trial that the shared stages take.
        trial_count: The number of trials, including the default trial.
        slot_count: The number of concurrent runs.
        startup_seconds: The overhead of each run.
    """
    candidates = []
    for rungs in _list_rung_options():
        run_lengths = estimate_run_lengths(rungs, trial_count, slot_count)
        training_seconds = budget_seconds - startup_seconds * (len(run_lengths) + bool(shared_fraction))
        full_seconds = training_seconds / (shared_fraction + (1 - shared_fraction) * sum(run_lengths))
        if len(rungs) == 1 or full_seconds * (1 - shared_fraction) * rungs[0] >= MIN_RUN_SECONDS:
            candidates.append((full_seconds, rungs))
    return max(candidates)


def _list_rung_options() -> list[Rungs]:
    longest_rungs = tuple(1 / REDUCTION_FACTOR**exponent for exponent in reversed(range(MAX_RUNG_COUNT)))
    return [longest_rungs[-rung_count:] for rung_count in range(1, MAX_RUNG_COUNT + 1)]
