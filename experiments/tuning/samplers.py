"""Optuna's samplers, adapted to short studies in which most trials are pruned.

Optuna's own Gaussian process and NSGA-II learn from complete trials alone. Under Hyperband fewer than half are, so the
two would spend a default study on their random start. These learn from every trial that has ended.
"""

from typing import Any

import optuna
from optuna import samplers
from optuna.distributions import BaseDistribution
from optuna.search_space import intersection_search_space
from optuna.trial import FrozenTrial, TrialState

from tandemrl.experiments.tuning.standings import as_complete

SearchSpace = dict[str, BaseDistribution]


class GPSampler(samplers.GPSampler):
    """Bayesian optimisation: a Gaussian process over the ranks of all ended trials."""

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> SearchSpace:
        """The parameters that the process models."""
        return _shared_parameters(study)

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: SearchSpace) -> dict[str, Any]:
        """The parameters with the highest expected improvement, given those that are running."""
        trials = _all_trials(study)
        running = [other for other in trials if other.state == TrialState.RUNNING and other.number != trial.number]
        ranked = optuna.create_study(direction="maximize", sampler=samplers.RandomSampler())
        ranked.add_trials([*as_complete(trials), *running])
        ranked.ask()
        return super().sample_relative(ranked, ranked.get_trials(deepcopy=False)[-1], search_space)


class NSGAIISampler(samplers.NSGAIISampler):
    """A steady-state genetic search: each child is bred from the best trials so far, and waits for no generation."""

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> SearchSpace:
        """The parameters that are inherited."""
        return _shared_parameters(study)

    def get_parent_population(self, study: optuna.Study, generation: int) -> list[FrozenTrial]:
        """The best `population_size` trials, or none while fewer have ended."""
        size = self.population_size or 0
        ranked = sorted(as_complete(_all_trials(study)), key=lambda trial: -(trial.value or 0))
        return ranked[:size] if len(ranked) >= size else []


class GridSampler(samplers.GridSampler):
    """A grid sampler that works with `Study.ask` and `Study.tell`."""

    def after_trial(self, *args: object, **kwargs: object) -> None:
        """Optuna's own stops the study at the last point, which raises outside `Study.optimize`."""


def _all_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Hyperband hands a sampler a study whose own `get_trials` gives only one bracket."""
    return optuna.Study.get_trials(study, deepcopy=False)


def _shared_parameters(study: optuna.Study) -> SearchSpace:
    """The parameters that every ended trial has, and that can take more than one value."""
    shared = intersection_search_space(as_complete(_all_trials(study)))
    return {name: distribution for name, distribution in shared.items() if not distribution.single()}
