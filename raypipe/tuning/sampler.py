"""Sample the parameters of a sweep's trials with Optuna."""

import math

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from raypipe.tuning.record import SweepRecord, Trial
from raypipe.tuning.space import EMA_KEYS, ParameterDomain, SampledParameters, SearchSpace

STARTUP_TRIAL_COUNT = 6  # sampled at random, before TPE has enough results
# Attempts to sample untried values, after which the search space counts as exhausted.
MAX_TPE_ATTEMPTS = 5
MAX_RANDOM_ATTEMPTS = 200


class TrialSampler:
    """A TPE sampler that learns from the lowest rung, the only one that every trial runs.

    Its state is rebuilt from `record`, so a resumed sweep continues with the earlier results.
    """

    def __init__(self, record: SweepRecord) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._record = record
        self._distributions = build_distributions(record.space)
        seed = (record.plan.config.train.seed + len(record.get_search_trials())) % 2**32
        tpe_sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=STARTUP_TRIAL_COUNT)
        self._tpe_study = optuna.create_study(direction="maximize", sampler=tpe_sampler)
        self._random_study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        for trial in record.get_search_trials():
            if trial.outcomes:
                self.report_result(trial)
            elif trial.status == "failed":
                self.report_failure(trial)

    def suggest_parameters(self) -> SampledParameters | None:
        """Return untried parameters, or None if the search space is exhausted.

        In a small discrete space TPE keeps suggesting its optimum, hence the fallback to random sampling.
        """
        record = self._record
        tried_values = [record.get_parameters(trial) for trial in record.get_search_trials()]
        for study in [self._tpe_study] * MAX_TPE_ATTEMPTS + [self._random_study] * MAX_RANDOM_ATTEMPTS:
            suggestion = study.ask(self._distributions)
            # Optuna ignores a failed trial. `report_result` adds the result, in the same way as after a resume.
            study.tell(suggestion, state=optuna.trial.TrialState.FAIL)
            if record.space.decode_parameters(suggestion.params) not in tried_values:
                return suggestion.params
        return None

    def report_result(self, trial: Trial) -> None:
        """Learn from the result of `trial` at rung 0."""
        if trial.point:
            self._add_observation(trial.point, self._record.get_objective(trial, 0))

    def report_failure(self, trial: Trial) -> None:
        """Learn that `trial` failed at rung 0, which counts as the worst objective."""
        if trial.point:
            self._add_observation(trial.point, -math.inf)

    def _add_observation(self, sampled_parameters: SampledParameters, objective: float) -> None:
        self._tpe_study.add_trial(
            optuna.trial.create_trial(params=sampled_parameters, distributions=self._distributions, value=objective)
        )


def build_distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    """Return Optuna's distribution for each key. `SearchSpace.decode_parameters` converts its samples to values."""
    return {key: _build_distribution(key, domain) for key, domain in space.search.items()}


def _build_distribution(key: str, domain: ParameterDomain) -> BaseDistribution:
    if domain.choices:
        return CategoricalDistribution(range(len(domain.choices)))
    low, high = domain.boundary_values
    if key in EMA_KEYS:
        return FloatDistribution(1 - high, 1 - low, log=True)
    if domain.whole:
        return IntDistribution(int(low), int(high), log=domain.log, step=int(domain.step or 1))
    return FloatDistribution(low, high, log=domain.log, step=domain.step)
