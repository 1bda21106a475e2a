"""Optuna's samplers and pruners by name, and its storage."""

import inspect
import math
import pkgutil
import re
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import sqlalchemy
from optuna import pruners, samplers, storages

from tandemrl._errors import InputError
from tandemrl.experiments.storage.atomic import replacing
from tandemrl.experiments.tuning.options import TuneOptions
from tandemrl.experiments.tuning.space import Space
from tandemrl.jaxenvs.adapters.extras import install_command

_REDUCTION = 3
_LARGEST_GRID = 1_000_000


def make_sampler(options: TuneOptions, space: Space, study_seed: int, trials_so_far: int) -> samplers.BaseSampler:
    """A resumed study gets another seed, or it would draw its first parameters again."""
    seed = zlib.crc32(f"{study_seed} {trials_so_far}".encode())
    match options.sampler:
        case "tpe":
            return samplers.TPESampler(seed=seed)
        case "random":
            return samplers.RandomSampler(seed=seed)
        case "grid":  # It knows which points are done by their order, so its seed must stay.
            return _Grid(_grid(space), seed=study_seed % 2**32)
        case "gp":
            return samplers.GPSampler(seed=seed)
        case "cmaes":
            return samplers.CmaEsSampler(seed=seed, warn_independent_sampling=False, consider_pruned_trials=True)
        case "nsga2":  # The default population of 50 would never breed in a short study.
            return samplers.NSGAIISampler(seed=seed, population_size=min(max(options.trials // 5, 2), 50))
    try:
        factory = pkgutil.resolve_name(options.sampler)
        sampler = factory(**({"seed": seed} if "seed" in inspect.signature(factory).parameters else {}))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot make the sampler {options.sampler}: {error}.") from None
    if not isinstance(sampler, samplers.BaseSampler):
        raise InputError(f"{options.sampler} is not an Optuna sampler.")
    return sampler


def trial_budget(options: TuneOptions, space: Space) -> int:
    """A grid may run out first."""
    if options.sampler != "grid":
        return options.trials
    return min(options.trials, math.prod(map(len, _grid(space).values())))


def make_pruner(options: TuneOptions) -> pruners.BasePruner:
    """Its resource is the evaluation's number, so trials compare at the same share of their steps."""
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


def open_storage(url: str) -> storages.RDBStorage:
    try:
        parsed = sqlalchemy.make_url(re.sub("^postgres://", "postgresql://", url))
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise InputError("--storage takes a URL, such as postgresql://user@host/name.") from None
    if parsed.drivername == "postgresql":
        if not (driver := next(filter(find_spec, ("psycopg", "psycopg2")), None)):
            raise InputError(f"PostgreSQL needs a driver. Run: {install_command('postgres')}")
        parsed = parsed.set(drivername=f"postgresql+{driver}")
    try:
        # A trial may last longer than a server keeps an idle connection.
        return storages.RDBStorage(parsed.render_as_string(hide_password=False), engine_kwargs={"pool_pre_ping": True})
    except (sqlalchemy.exc.SQLAlchemyError, ImportError) as error:
        reason = " ".join(str(getattr(error, "orig", error)).split())
        raise InputError(f"Cannot open the storage {parsed.render_as_string()}: {reason}") from None


def open_file(path: Path) -> storages.RDBStorage:
    """A new SQLite file appears whole or not at all."""
    if not path.exists():
        with replacing(path) as scratch:
            open_storage(_file_url(scratch)).engine.dispose()
    return open_storage(_file_url(path))


def _file_url(path: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()


def _grid(space: Space) -> dict[str, list[Any]]:
    if space.function is not None:
        raise InputError("The grid sampler needs its points in advance, so give a space file, not a function.")
    grid = {name: dimension.grid() for name, dimension in space.dimensions.items()}
    if (size := math.prod(map(len, grid.values()))) > _LARGEST_GRID:
        raise InputError(f"The grid has {size:,} points, and may have {_LARGEST_GRID:,}. Use longer steps.")
    return grid


class _Grid(samplers.GridSampler):
    def after_trial(self, *args: Any, **kwargs: Any) -> None:
        """Optuna's own stops the study at the last point, which raises outside `Study.optimize`."""
