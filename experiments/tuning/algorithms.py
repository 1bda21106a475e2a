"""The samplers and pruners, by the names that `--sampler` and `--pruner` take."""

import inspect
import math
import pkgutil
import zlib

from optuna import pruners, samplers

from tandemrl._errors import InputError
from tandemrl.experiments.tuning.options import TuneOptions
from tandemrl.experiments.tuning.samplers import (
    CmaEsSampler,
    GPSampler,
    GridSampler,
    NSGAIISampler,
    RandomSampler,
    TPESampler,
)
from tandemrl.experiments.tuning.space import Param, Space

_REDUCTION = 3
"""Hyperband and successive halving keep one trial in this many at each rung."""
_LARGEST_GRID = 1_000_000
_FEWEST_TO_LEARN = 8


def make_sampler(options: TuneOptions, space: Space, study_seed: int, first_trial: int) -> samplers.BaseSampler:
    """The sampler that `--sampler` names.

    Args:
        first_trial: The number of the first trial that it will serve. A storage gives each number out once, so in a
            resumed study and in a second driver a sampler of the user's gets a seed of its own, and repeats no draws.
    """
    seed = study_seed % 2**32
    half = options.trials // 2
    match options.sampler:
        case "tpe":
            return TPESampler(seed, n_startup_trials=min(max(half, 2), 10))
        case "random":
            return RandomSampler(seed)
        case "grid":
            return GridSampler(_grid(space), seed=seed)
        case "gp":
            return GPSampler(seed, n_startup_trials=min(max(options.trials // 4, 3), 10))
        case "cmaes":
            return CmaEsSampler(seed, batch=options.batch * (options.jobs or 1), largest=half)
        case "nsga2":  # The default population of 50 would never breed in a short study.
            return NSGAIISampler(seed, population_size=min(max(options.trials // 5, 2), 50))
    sampler = _users_sampler(options.sampler, zlib.crc32(f"{study_seed} {first_trial}".encode()))
    if options.batch > 1 and isinstance(sampler, samplers.CmaEsSampler):
        raise InputError(f"{options.sampler} does not learn from a first batch of trials. With --vmap, use cmaes.")
    return sampler


def most_at_once(options: TuneOptions) -> int:
    """How many trials may run side by side. A sampler learns only from those that have ended."""
    learns = options.sampler not in ("random", "grid") and options.trials >= _FEWEST_TO_LEARN
    return math.ceil(options.trials / 2) if learns else options.trials


def trial_budget(options: TuneOptions, space: Space) -> int:
    """How many trials the study is to have: `--trials`, or a grid's points if those are fewer."""
    if options.sampler != "grid":
        return options.trials
    return min(options.trials, math.prod(map(len, _grid(space).values())))


def make_pruner(options: TuneOptions) -> pruners.BasePruner:
    """The pruner that `--pruner` names. It counts evaluations, so trials meet at the same fraction of their steps."""
    match options.pruner:
        case "hyperband":
            return pruners.HyperbandPruner(
                min_resource=1, max_resource=options.evaluations, reduction_factor=_REDUCTION
            )
        case "halving":
            return pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=_REDUCTION)
        case "median":
            return pruners.MedianPruner()
    return pruners.NopPruner()


def _users_sampler(name: str, seed: int) -> samplers.BaseSampler:
    """An instance of module:Class, which gets `seed` if it takes one."""
    try:
        factory = pkgutil.resolve_name(name)
        sampler = factory(seed=seed) if "seed" in inspect.signature(factory).parameters else factory()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot make the sampler {name}: {error}.") from None
    if not isinstance(sampler, samplers.BaseSampler):
        raise InputError(f"{name} is not an Optuna sampler.")
    return sampler


def _grid(space: Space) -> dict[str, list[Param]]:
    if space.function is not None:
        raise InputError("The grid sampler needs its points in advance, so give a space file, not a function.")
    grid = {name: dimension.grid() for name, dimension in space.dimensions.items()}
    size = math.prod(map(len, grid.values()))
    if size > _LARGEST_GRID:
        raise InputError(f"The grid has {size:,} points, and may have {_LARGEST_GRID:,}. Use longer steps.")
    return grid
