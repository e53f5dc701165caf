"""The `--minutes` budget of a sweep: the elapsed time, and whether a run still fits."""

import math
import time
from statistics import fmean

from raypipe.tuning.record import SweepRecord, Trial
from raypipe.tuning.successive_halving import estimate_run_lengths

OVERRUN_FRACTION = 0.07  # of --minutes; exceeding the budget by this much is preferred to skipping a planned run
START_GRACE_SECONDS = 20  # covers process startup, and clock skew between nodes


class SweepBudget:
    """Continues from the time that earlier attempts stored in `record`. Without `--minutes`, every run fits."""

    def __init__(self, record: SweepRecord, slot_count: int, start_time: float) -> None:
        self._record = record
        self._slot_count = slot_count
        self._start_time = start_time - record.seconds

    def get_elapsed_seconds(self) -> float:
        return time.time() - self._start_time

    def get_remaining_seconds(self) -> float | None:
        minutes = self._record.minutes
        return max(0, 60 * minutes - self.get_elapsed_seconds()) if minutes else None

    def get_progress(self) -> float:
        """Estimate the completed fraction of the sweep."""
        record = self._record
        if record.minutes:
            return min(1, self.get_elapsed_seconds() / 60 / record.minutes)
        run_lengths = [record.rungs[rung] for trial in record.trials if not trial.is_shared for rung in trial.outcomes]
        return min(0.99, sum(run_lengths) / sum(estimate_run_lengths(record.rungs, record.count, 1)))

    def exclude_wait_time(self, seconds: float) -> None:
        self._start_time += seconds

    def has_time_for(self, rung: int, reserved_run_count: int = 0, allow_overrun: bool = True) -> bool:
        """Return whether a run at `rung` that starts now leaves time for `reserved_run_count` full-length runs."""
        record = self._record
        if not record.minutes:
            return True
        reserved_seconds = math.ceil(reserved_run_count / self._slot_count) * self._estimate_seconds(record.top_rung)
        limit_seconds = 60 * record.minutes * (1 + OVERRUN_FRACTION * allow_overrun)
        return self.get_elapsed_seconds() + self._estimate_seconds(rung) + reserved_seconds <= limit_seconds

    def get_start_deadline(self, trial: Trial) -> float | None:
        """Return the Unix time after which a queued run must not start.

        The shared stages and the default trial have no deadline, because every sweep needs them.
        """
        minutes = self._record.minutes
        if not minutes or trial.is_shared or (trial.is_default and not trial.repeat):
            return None
        latest_start = self._start_time + 60 * minutes * (1 + OVERRUN_FRACTION) - self._estimate_seconds(trial.rung)
        return max(latest_start, time.time()) + START_GRACE_SECONDS

    def _estimate_seconds(self, rung: int) -> float:
        """Return the mean measured duration of a run at `rung`, or else the planned duration."""
        record = self._record
        results = [trial.outcomes[rung] for trial in record.trials if not trial.is_shared and rung in trial.outcomes]
        if results:
            return fmean(result.seconds for result in results)
        return (record.trial_seconds or 0) * record.rungs[rung]
