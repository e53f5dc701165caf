"""The scheduling policy of a sweep: successive halving within a time budget.

The order is: the shared stages, every trial at the lowest rung, the promoted trials, and the repeats with other seeds.
A trial is promoted only once no outstanding result can push it out of the next rung's capacity, so the promotions do
not depend on the order in which runs finish. All decisions derive from the `SweepRecord`, so they survive a resume.
"""

import logging
from collections import Counter

from raypipe.report.text import METRIC_NAMES, format_parameter_values, format_trial_length
from raypipe.storage import filesystem
from raypipe.tuning.budget import SweepBudget
from raypipe.tuning.record import SweepDirectory, SweepRecord, Trial, TrialResult
from raypipe.tuning.sampler import TrialSampler
from raypipe.tuning.successive_halving import MAX_REPEAT_COUNT, MIN_REPEAT_COUNT, get_rung_capacity

logger = logging.getLogger(__name__)

MAX_RESTARTS = 3  # of a run whose process dies, as on a spot node


class SweepScheduler:
    """Decides which run starts next, and saves `record` after every change.

    Args:
        record: The state of the sweep, which is updated in place.
        directory: Where the record is saved.
        slot_count: The maximum number of concurrent runs.
        start_time: The Unix time at which this attempt started to use the budget.
    """

    def __init__(self, record: SweepRecord, directory: SweepDirectory, slot_count: int, start_time: float) -> None:
        self.record = record
        self.directory = directory
        self.slot_count = slot_count
        self.budget = SweepBudget(record, slot_count, start_time)
        self.active_trial_names: set[str] = set()  # trials whose run is queued or running
        self._sampler = TrialSampler(record)
        self._is_sampling_finished = self._has_repeats()
        self._death_counts: Counter[tuple[str, int]] = Counter()  # by trial name and rung

    def start_next_run(self) -> Trial | None:
        """Assign a free slot to the trial that runs next, at its `rung`. Return None if no run can start now."""
        if len(self.active_trial_names) >= self.slot_count:
            return None
        trial = self._select_trial()
        if trial:
            self.active_trial_names.add(trial.name)
            self.save_record()
        return trial

    def on_trial_result(self, trial: Trial, result: TrialResult) -> None:
        """Record the result of a run. The trial's status becomes finished, stopped, or waiting for promotion."""
        record = self.record
        trial.outcomes[trial.rung] = result
        trial.status = "finished" if trial.is_shared or trial.rung == record.top_rung else "waiting"
        if trial.rung == 0:
            self._sampler.report_result(trial)
        self._stop_eliminated_trials()
        length = "" if trial.is_shared else f" {format_trial_length(record.rungs[trial.rung])}"
        logger.info(
            "%s: %s %.4f%s", _format_title(trial), METRIC_NAMES[record.space.metric], record.get_score(result), length
        )
        self._finish_run(trial)

    def on_trial_failure(self, trial: Trial, message: str) -> None:
        trial.status = "failed"
        trial.error = message
        if trial.rung == 0:
            self._sampler.report_failure(trial)
        logger.warning("%s failed: %s", _format_title(trial), message)
        self._finish_run(trial)

    def on_process_death(self, trial: Trial) -> None:
        """Requeue the run, up to `MAX_RESTARTS` times."""
        self._death_counts[trial.name, trial.rung] += 1
        if self._death_counts[trial.name, trial.rung] <= MAX_RESTARTS:
            self.requeue_trial(trial)
        else:
            self.on_trial_failure(trial, f"its process died {MAX_RESTARTS + 1} times. It may have run out of memory.")

    def on_missed_deadline(self, trial: Trial) -> None:
        """Requeue a run that was queued past its start deadline, if the budget still allows it."""
        if not self.budget.has_time_for(trial.rung):
            trial.status = "out of time"
        self.requeue_trial(trial)

    def requeue_trial(self, trial: Trial) -> None:
        """Release the slot of a run without a result, so that `start_next_run` returns the trial again."""
        self.active_trial_names.remove(trial.name)
        self.save_record()

    def save_record(self) -> None:
        self.record.seconds = self.budget.get_elapsed_seconds()
        self.directory.save_record(self.record)

    def _finish_run(self, trial: Trial) -> None:
        self.active_trial_names.remove(trial.name)
        self.save_record()
        if not trial.is_shared:
            filesystem.remove_directory(f"{self.directory.checkpoint_directory}/{trial.name}")

    def _select_trial(self) -> Trial | None:
        trials = self.record.trials
        for trial in trials:
            if trial.status == "running" and trial.name not in self.active_trial_names:
                return trial
        if self.record.shared and not trials:
            return self._add_trial(Trial(number=0))
        if self.record.shared and trials[0].status != "finished":
            return None
        return self._sample_trial() or self._promote_trial() or self._repeat_trial()

    def _add_trial(self, trial: Trial) -> Trial:
        self.record.trials.append(trial)
        return trial

    def _sample_trial(self) -> Trial | None:
        record = self.record
        number = len(record.get_search_trials()) + 1
        if number == 1:
            return self._add_trial(Trial(number=1))
        reserved_run_count = 2 if record.top_rung else 0  # the default trial and the best trial, at full length
        if (
            not self._is_sampling_finished
            and number <= record.count
            and self.budget.has_time_for(0, reserved_run_count)
            and (sampled_parameters := self._sampler.suggest_parameters())
        ):
            values = record.space.decode_parameters(sampled_parameters)
            return self._add_trial(Trial(number=number, values=values, point=sampled_parameters))
        self._is_sampling_finished = True
        return None

    def _promote_trial(self) -> Trial | None:
        default_trial = self.record.get_search_trials()[0]
        if default_trial.status == "waiting":
            return _move_to_rung(default_trial, self.record.top_rung)
        if self._has_repeats():  # they compare the best trial with the default trial, so the best trial is final
            return None
        self._stop_eliminated_trials()
        for rung in range(self.record.top_rung):
            outstanding_count = self._count_outstanding_results(rung)
            guaranteed_count = max(0, self._get_promotion_count(rung) - outstanding_count)
            for rank, trial in enumerate(self._rank_trials(rung)[:guaranteed_count]):
                # A stopped trial is this high in the ranking if a promoted trial above it failed.
                if trial.rung != rung or trial.status not in ("waiting", "stopped"):
                    continue
                # The repeats take priority over every promotion but that of the rung's best trial.
                if self.budget.has_time_for(rung + 1, MIN_REPEAT_COUNT if rank else 0):
                    return _move_to_rung(trial, rung + 1)
                if not outstanding_count:
                    trial.status = "out of time"
        return None

    def _stop_eliminated_trials(self) -> None:
        for rung in range(self.record.top_rung):
            for trial in self._rank_trials(rung)[self._get_promotion_count(rung) :]:
                if trial.status == "waiting" and trial.rung == rung:
                    trial.status = "stopped"

    def _get_promotion_count(self, rung: int) -> int:
        """Return how many trials are promoted from `rung`. While trials are being sampled, this is an upper bound."""
        trial_count = len(self.record.get_search_trials()) if self._is_sampling_finished else self.record.count
        return get_rung_capacity(trial_count, rung + 1)

    def _rank_trials(self, rung: int) -> list[Trial]:
        """Return the sampled trials with a result at `rung`, best first, except those that failed at the next rung."""
        trials = [
            trial
            for trial in self.record.get_search_trials()[1:]
            if rung in trial.outcomes and not (trial.status == "failed" and trial.rung == rung + 1)
        ]
        return sorted(trials, key=lambda trial: self.record.get_objective(trial, rung), reverse=True)

    def _count_outstanding_results(self, rung: int) -> int:
        """Count the sampled trials that may still report a result at `rung`."""
        return sum(
            trial.status in ("running", "waiting") and trial.rung <= rung and rung not in trial.outcomes
            for trial in self.record.get_search_trials()[1:]
        )

    def _has_repeats(self) -> bool:
        return any(trial.repeat for trial in self.record.trials)

    def _repeat_trial(self) -> Trial | None:
        """Run the best trial and the default trial alternately with further seeds."""
        record = self.record
        search_trials = record.get_search_trials()
        if any(trial.status in ("running", "waiting") for trial in search_trials):
            return None
        best_trial = record.get_best_trial()
        repeat_count = sum(bool(trial.repeat) for trial in record.trials)
        if best_trial is None or repeat_count >= (MAX_REPEAT_COUNT if record.minutes else MIN_REPEAT_COUNT):
            return None
        candidate_trials = [
            trial
            for trial in reversed(search_trials)
            if (trial is best_trial or trial.is_default) and record.top_rung in trial.outcomes
        ]
        if not candidate_trials or not self.budget.has_time_for(record.top_rung, 0, repeat_count < MIN_REPEAT_COUNT):
            return None
        trial_to_repeat = candidate_trials[repeat_count % len(candidate_trials)]
        seed_offset = repeat_count // len(candidate_trials) + 1
        return self._add_trial(
            Trial(
                number=trial_to_repeat.number, values=trial_to_repeat.values, repeat=seed_offset, rung=record.top_rung
            )
        )


def _move_to_rung(trial: Trial, rung: int) -> Trial:
    trial.status = "running"
    trial.rung = rung
    return trial


def _format_title(trial: Trial) -> str:
    if trial.is_shared:
        return "The shared stages"
    if trial.repeat:
        return f"Trial {trial.number} with another seed"
    if trial.rung:
        return f"Trial {trial.number}"
    return f"Trial {trial.number} ({format_parameter_values(trial.values) or 'the defaults'})"
