"""Optuna's samplers, adapted to short studies whose trials are pruned, diverge, or are asked for in batches.

Optuna's own skip failed trials, and most of them pruned ones too. These learn from every trial that has ended, by its
rank. They keep nothing from one trial to the next, so a resumed study draws what an unbroken one would.
"""

import copy
import math
import zlib
from typing import Any

import cmaes
import numpy as np
import optuna
from optuna import samplers
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tandemrl.experiments.tuning import history
from tandemrl.experiments.tuning.standings import as_complete

SearchSpace = dict[str, BaseDistribution]

_UNIFORM_DEVIATION = 12**-0.5


class _OnRanks(samplers.BaseSampler):
    """Makes the sampler that it is mixed with start anew for each trial, on a study of the others' ranks.

    Args:
        seed: With a trial's place, it decides that trial's draws.
        **options: The sampler's own.
    """

    def __init__(self, seed: int, **options: Any) -> None:
        self._study_seed, self._options = seed, options
        self._serving: tuple[int, optuna.Study, FrozenTrial] | None = None
        self._start(seed)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> SearchSpace:
        """The parameters that are drawn together."""
        return super().infer_relative_search_space(*self._ranked(study, trial))  # type: ignore[safe-super]

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: SearchSpace) -> dict[str, Any]:
        """Their values."""
        return super().sample_relative(*self._ranked(study, trial), search_space)  # type: ignore[safe-super]

    def sample_independent(self, study: optuna.Study, trial: FrozenTrial, *parameter: Any) -> Any:
        """The value of any other parameter."""
        return super().sample_independent(*self._ranked(study, trial), *parameter)  # type: ignore[safe-super]

    def _start(self, seed: int) -> None:
        super().__init__(seed=seed, **self._options)  # type: ignore[call-arg]

    def _ranked(self, study: optuna.Study, trial: FrozenTrial) -> tuple[optuna.Study, FrozenTrial]:
        """A study of the ended trials' ranks and of the running trials, and the trial's counterpart in it."""
        if self._serving is None or self._serving[0] != trial.number:
            trials = _all_trials(study)
            place = history.places(trials)[trial.number]
            others = [other for other in history.by_place(trials) if other.number != place]
            running = [other for other in others if other.state == TrialState.RUNNING]
            ranked = history.study_of([*as_complete(others), *running], study.study_name)
            ranked.ask()
            self._serving = trial.number, ranked, ranked.get_trials(deepcopy=False)[-1]
            self._start(zlib.crc32(f"{self._study_seed} {place}".encode()))
        return self._serving[1:]


class RandomSampler(_OnRanks, samplers.RandomSampler):
    """Random search."""


class TPESampler(_OnRanks, samplers.TPESampler):
    """The tree-structured Parzen estimator."""


class GPSampler(_OnRanks, samplers.GPSampler):
    """Bayesian optimisation with a Gaussian process."""


class NSGAIISampler(_OnRanks, samplers.NSGAIISampler):
    """A steady-state genetic search: each child is bred from the best trials so far, and waits for no generation."""

    def get_parent_population(self, study: optuna.Study, generation: int) -> list[FrozenTrial]:
        """The best `population_size` trials, or none while fewer have ended."""
        size = self.population_size or 0
        ranked = sorted(_ended(study), key=lambda trial: -(trial.value or 0))
        return ranked[:size] if len(ranked) >= size else []


class CmaEsSampler(_OnRanks, samplers.CmaEsSampler):
    """CMA-ES over the ranges, whose generations are the ended trials in their order. TPE draws the choices.

    Args:
        batch: How many trials are asked for at once. A generation has a multiple of that.
        largest: The most trials that a generation may have.
    """

    def __init__(self, seed: int, batch: int, largest: int) -> None:
        self._batch, self._largest = batch, largest
        super().__init__(seed, warn_independent_sampling=False)

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: SearchSpace) -> dict[str, Any]:
        """A draw from the distribution that all whole generations so far lead to."""
        if not search_space:
            return {}
        ended = _ended(self._ranked(study, trial)[0])
        usual = 4 + int(3 * math.log(len(search_space)))
        size = max(min(math.ceil(usual / self._batch) * self._batch, self._largest), 4)
        cube = np.array([[0.0, 1.0]] * len(search_space))
        strategy = cmaes.CMA(cube.mean(1), _UNIFORM_DEVIATION, cube, seed=self._seed, population_size=size)

        def point(other: FrozenTrial) -> np.ndarray:
            return np.array([_share(values, other.params[name]) for name, values in search_space.items()])

        for stop in range(size, len(ended) + 1, size):
            strategy.tell([(point(other), -(other.value or 0)) for other in ended[stop - size : stop]])
        return dict(zip(search_space, map(_value, search_space.values(), strategy.ask()), strict=True))

    def _start(self, seed: int) -> None:
        self._seed = seed
        self._options["independent_sampler"] = samplers.TPESampler(seed=seed, n_startup_trials=min(self._largest, 10))
        super()._start(seed)


class GridSampler(samplers.GridSampler):
    """A grid sampler that works with `Study.ask` and `Study.tell`."""

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        """Gives the trial the point of its place."""
        placed = copy.copy(trial)
        placed.number = history.places(_all_trials(study))[trial.number]
        placed.system_attrs = {} if "options" not in trial.user_attrs else trial.system_attrs
        super().before_trial(study, placed)

    def after_trial(self, *args: object, **kwargs: object) -> None:
        """Optuna's own stops the study at the last point, which raises outside `Study.optimize`."""


def _all_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Hyperband hands a sampler a study whose own `get_trials` gives only one bracket."""
    return optuna.Study.get_trials(study, deepcopy=False)


def _ended(ranked: optuna.Study) -> list[FrozenTrial]:
    return ranked.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def _ends(values: Any) -> np.ndarray:
    """A range's ends, on its own scale. Each point of a range with steps gets as much room."""
    ends = np.array([values.low, values.high]) + np.array([-0.5, 0.5]) * (values.step or 0)
    return np.log(ends) if values.log else ends


def _share(values: Any, value: float) -> float:
    """How far along its range a value lies, from 0 to 1."""
    return float(np.interp(math.log(value) if values.log else value, _ends(values), [0, 1]))


def _value(values: Any, share: float) -> float:
    """The inverse of `_share`."""
    value = float(np.interp(share, [0, 1], _ends(values)))
    value = math.exp(value) if values.log else value
    if values.step:
        value = values.low + round((value - values.low) / values.step) * values.step
    value = min(max(value, values.low), values.high)
    return int(value) if isinstance(values, IntDistribution) else value
