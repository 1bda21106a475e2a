"""Optuna's samplers and pruners by name, and its storage."""

import inspect
import math
import pkgutil
import re
import weakref
import zlib
from importlib.util import find_spec
from pathlib import Path

import sqlalchemy
from optuna import pruners, samplers, storages

from tandemrl._errors import InputError
from tandemrl.experiments.storage.atomic import replacing
from tandemrl.experiments.tuning.options import TuneOptions
from tandemrl.experiments.tuning.space import Param, Space
from tandemrl.jaxenvs.adapters.extras import install_command

_REDUCTION = 3
"""Hyperband and successive halving keep one trial in this many at each rung."""
_LARGEST_GRID = 1_000_000


def make_sampler(options: TuneOptions, space: Space, study_seed: int, trials_so_far: int) -> samplers.BaseSampler:
    """The sampler that `--sampler` names. A resumed study's gets another seed, or it would repeat its first draws."""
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
    return _users_sampler(options.sampler, seed)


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


def open_storage(url: str) -> storages.RDBStorage:
    """Optuna's storage in the database at `url`. No error shows the URL's password."""
    try:
        parsed = sqlalchemy.make_url(re.sub("^postgres://", "postgresql://", url))
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise InputError("--storage takes a URL, such as postgresql://user@host/name.") from None
    if parsed.drivername == "postgresql":
        driver = next(filter(find_spec, ("psycopg", "psycopg2")), None)
        if driver is None:
            raise InputError(f"PostgreSQL needs a driver. Run: {install_command('postgres')}")
        parsed = parsed.set(drivername=f"postgresql+{driver}")
    try:
        # A trial may last longer than a server keeps an idle connection.
        storage = storages.RDBStorage(
            parsed.render_as_string(hide_password=False), engine_kwargs={"pool_pre_ping": True}
        )
    except (sqlalchemy.exc.SQLAlchemyError, ImportError) as error:
        reason = " ".join(str(getattr(error, "orig", error)).split())
        raise InputError(f"Cannot open the storage {parsed.render_as_string()}: {reason}") from None
    # Optuna never closes its connections, and the study that `tune` returns needs them for as long as it lives.
    weakref.finalize(storage, storage.engine.dispose)
    return storage


def open_file(path: Path) -> storages.RDBStorage:
    """Optuna's storage in an SQLite file. A new file appears whole or not at all."""
    if not path.exists():
        with replacing(path) as scratch:
            open_storage(_file_url(scratch)).engine.dispose()
    return open_storage(_file_url(path))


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


def _file_url(path: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()


def _grid(space: Space) -> dict[str, list[Param]]:
    if space.function is not None:
        raise InputError("The grid sampler needs its points in advance, so give a space file, not a function.")
    grid = {name: dimension.grid() for name, dimension in space.dimensions.items()}
    size = math.prod(map(len, grid.values()))
    if size > _LARGEST_GRID:
        raise InputError(f"The grid has {size:,} points, and may have {_LARGEST_GRID:,}. Use longer steps.")
    return grid


class _Grid(samplers.GridSampler):
    """A grid sampler that works with `Study.ask` and `Study.tell`."""

    def after_trial(self, *args: object, **kwargs: object) -> None:
        """Optuna's own stops the study at the last point, which raises outside `Study.optimize`."""
