"""A search space: what a trial may change, read from a file or given as a function of the Optuna trial."""

import json
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tandemrl._errors import InputError, unknown
from tandemrl.experiments.config.agent_files import AgentFile, find_agent
from tandemrl.experiments.config.options import Option, as_builtin
from tandemrl.experiments.config.settings import RUN_OPTIONS, Settings, as_saved, convert, plain
from tandemrl.experiments.config.toml_files import read_toml

if TYPE_CHECKING:
    from optuna import Trial

_ENV_TABLE = "env_kwargs"
_ENV_PREFIX = f"{_ENV_TABLE}."
_TUNABLE_RUN_OPTIONS = "frame_stack", "action_repeat"
_RANGE_KEYS = "low", "high", "log", "step"

Values = dict[str, Any]
"""Options by name, in forms that JSON and TOML can hold. An env's parameter is `env_kwargs.NAME`."""
Param = bool | int | float | str | None
"""A value as Optuna holds it. Its storages keep only numbers and text, so a list is its JSON."""


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included. They are integers if `low` is one."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def suggest(self, trial: "Trial", name: str) -> float:
        """The value that the trial's sampler chooses."""
        if isinstance(self.low, int):
            return trial.suggest_int(name, self.low, int(self.high), step=int(self.step or 1), log=self.log)
        return trial.suggest_float(name, self.low, self.high, step=self.step, log=self.log)

    def extremes(self) -> list[object]:
        """The values to try before a study starts: both ends."""
        return [self.low, self.high]

    def param_of(self, value: Any) -> Param:
        """`value` as Optuna holds it."""
        return value

    def grid(self) -> list[Param]:
        """The points for the grid sampler: every step, or else the ends and the middle."""
        if self.step:
            steps = int((self.high - self.low) / self.step + 1e-9)
            points = [self.low + count * self.step for count in range(steps + 1)]
        else:
            middle = math.sqrt(self.low * self.high) if self.log else (self.low + self.high) / 2
            points = [self.low, middle, self.high]
        rounded = (round(point) if isinstance(self.low, int) else round(point, 12) for point in points)
        return [*sorted({self.clamp(point) for point in rounded})]

    def clamp(self, value: float) -> float:
        """The nearest value between the ends."""
        return min(max(value, self.low), self.high)

    def record(self) -> object:
        """The range as a space file has it."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}


@dataclass(frozen=True)
class Choice:
    """A list of values, of which a trial takes one."""

    values: tuple[object, ...]

    def suggest(self, trial: "Trial", name: str) -> object:
        """The value that the trial's sampler chooses."""
        params = self.grid()
        return self.values[params.index(trial.suggest_categorical(name, params))]

    def extremes(self) -> list[object]:
        """The values to try before a study starts: all of them."""
        return list(self.values)

    def param_of(self, value: object) -> Param:
        """`value` as Optuna holds it."""
        return json.dumps(value) if isinstance(value, list | tuple) else cast(Param, value)

    def grid(self) -> list[Param]:
        """The points for the grid sampler: every value."""
        return [self.param_of(value) for value in self.values]

    def record(self) -> object:
        """The choices as a space file has them."""
        return [_storable(value) for value in self.values]


@dataclass(frozen=True)
class Space:
    """The options to tune: either a range or choices for each, or the user's function of the Optuna trial."""

    agent: AgentFile
    dimensions: dict[str, Range | Choice]
    function: Callable[["Trial"], object] | None = None

    def suggest(self, trial: "Trial") -> Values:
        """The options that the trial's sampler chooses."""
        if self.function is None:
            return {name: _storable(dimension.suggest(trial, name)) for name, dimension in self.dimensions.items()}
        returned = as_builtin(self.function(trial))
        if not isinstance(returned, dict | None):
            raise InputError(f"The space function must return a dict of options, not {type(returned).__name__}.")
        # What it suggests under an option's name is applied, whether it returns that or not.
        named = {
            name: value
            for name, value in trial.params.items()
            if returned is None or name in (*self.agent.options, *_TUNABLE_RUN_OPTIONS) or _ENV_PREFIX in name
        }
        try:
            flat = _flat(named) | _flat(returned or {})
            return {name: _storable(_converted(_option(self.agent, name), value)) for name, value in flat.items()}
        except InputError as error:
            raise InputError(f"The space function: {error}") from None

    def params_of(self, values: Values) -> dict[str, Param]:
        """The Optuna parameters from which `suggest` gives `values`. It is not for a space with a function."""
        return {name: dimension.param_of(values[name]) for name, dimension in self.dimensions.items()}

    def record(self) -> dict[str, object]:
        """The space as a space file has it."""
        return {name: dimension.record() for name, dimension in self.dimensions.items()}


def read_space(agent: AgentFile, table: Mapping[str, Any], source: str) -> Space:
    """The space in a space file's `table`. Errors begin with `source`."""
    dimensions = {}
    try:
        # Draws follow this order, and a resumed study's file has another than the user's.
        for name, entry in sorted(_flat(as_builtin(table)).items()):
            option = _option(agent, name)
            try:
                dimensions[name] = _dimension(option, entry)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        if not dimensions:
            raise InputError("It has no ranges.")
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return Space(agent, dimensions)


def default_space(agent: AgentFile, fixed: Collection[str], only_floats: bool = False) -> Space:
    """The agent's space in spaces.toml, less the `fixed` options.

    An agent file gets that of the built-in agent whose options are most like its own.

    Args:
        only_floats: Leaves out the options that set a shape or a count, so that all trials can share a program.
    """
    spaces = read_toml(Path(__file__).with_name("spaces.toml"))
    nearest = min(spaces, key=lambda name: len(find_agent(name).options.keys() ^ agent.options.keys()))
    table = {name: entry for name, entry in spaces[nearest].items() if name in agent.options and name not in fixed}
    if only_floats:
        table = {name: x for name, x in table.items() if isinstance(x["low"] if isinstance(x, dict) else x[0], float)}
    if not table:
        raise InputError(
            f"The default search space has nothing to tune in {agent.name} with these flags. Give --space."
        )
    return read_space(agent, table, "The default search space")


def with_values(base: Settings, values: Values, seed: int) -> Settings:
    """The settings of a trial's run. However its env is tuned, it is scored on the untuned one."""
    of_env = {name.removeprefix(_ENV_PREFIX): value for name, value in values.items() if name.startswith(_ENV_PREFIX)}
    of_agent = {name: value for name, value in values.items() if not name.startswith(_ENV_PREFIX)}
    wrappers = [name for name in _TUNABLE_RUN_OPTIONS if name in values]
    run = replace(base.run, **{name: of_agent.pop(name) for name in wrappers})
    if of_env:
        run = replace(run, env_kwargs=run.env_kwargs | as_saved(of_env), eval_env_kwargs=run.evaluation_env.kwargs)
    return Settings(base.agent, run, base.values | convert(of_agent, base.agent.options) | {"seed": seed})


def _flat(table: dict[str, Any]) -> dict[str, Any]:
    """`table` with underscores for hyphens, and with each entry of its env_kwargs table as `env_kwargs.NAME`."""
    flat: dict[str, Any] = {}
    for key, entry in table.items():
        name = str(key).replace("-", "_")
        entries = {name: entry}
        if name == _ENV_TABLE and isinstance(entry, dict):
            entries = {_ENV_PREFIX + parameter: value for parameter, value in _flat(entry).items()}
        for full_name, value in entries.items():
            if full_name in flat:
                raise InputError(f"{full_name} is given twice.")
            flat[full_name] = value
    return flat


def _option(agent: AgentFile, name: str) -> Option | None:
    """The option of this name, or None for an env's parameter, which only the env can judge."""
    if name.startswith(_ENV_PREFIX):
        return None
    tunable = {name: RUN_OPTIONS[name] for name in _TUNABLE_RUN_OPTIONS} | agent.options
    if name == "seed" or name in RUN_OPTIONS.keys() - tunable.keys():
        raise InputError(
            f"{name} cannot be tuned. The agent's options can, as can frame_stack, action_repeat and the env's "
            "parameters under [env_kwargs]."
        )
    if name not in tunable:
        raise InputError(f"{unknown('option', name, tunable)} An env's parameters go under [env_kwargs].")
    return tunable[name]


def _converted(option: Option | None, value: object) -> object:
    """`value` in the option's type or, for an env's parameter, as it would come back from config.toml."""
    return as_saved({"value": _storable(value)})["value"] if option is None else option.convert(value)


def _storable(value: Any) -> object:
    """`value` in a form that JSON and TOML can hold. A NumPy scalar becomes Python's."""
    value = as_builtin(value)
    return [_storable(item) for item in value] if isinstance(value, list | tuple) else plain(value)


def _dimension(option: Option | None, entry: object) -> Range | Choice:
    if isinstance(entry, dict) and entry.keys() == {"choices"}:
        entry = entry["choices"]
    if isinstance(entry, list | tuple):
        if not entry:
            raise InputError("The list of choices is empty.")
        choice = Choice(tuple(_storable(_converted(option, value)) for value in entry))
        if len(set(map(repr, choice.values))) < len(entry):
            raise InputError("A choice is given twice.")
        return choice
    if not isinstance(entry, dict):
        raise InputError(f"Give a list of choices, or a range such as {{ low = 1, high = 9 }}, not {entry!r}.")
    for key in entry:
        if key not in _RANGE_KEYS:
            raise unknown("key", key, _RANGE_KEYS)
    if not entry.keys() >= {"low", "high"}:
        raise InputError("A range needs low and high.")
    return _range(option, entry)


def _range(option: Option | None, entry: dict[str, Any]) -> Range:
    given = {key: entry[key] for key in ("low", "high", "step") if key in entry}
    if option is not None and (option.many or option.choices or option.kind not in ("int", "float")):
        raise InputError("It is not a number, so give a list of choices.")
    if option is not None:
        kind = option.kind
    else:
        kind = "int" if all(isinstance(value, numbers.Integral) for value in given.values()) else "float"
    bounds = {key: Option(name=key, kind=kind).convert(value) for key, value in given.items()}
    found = Range(**bounds, log=Option(name="log", kind="bool").convert(entry.get("log", False)))
    if not all(map(math.isfinite, bounds.values())):
        raise InputError("A range must be finite.")
    if found.low >= found.high:
        raise InputError(f"The range from {found.low} to {found.high} is empty: low must be below high.")
    if found.log and found.low <= 0:
        raise InputError(f"A log range cannot reach zero, and this one starts at {found.low}.")
    if found.step is not None and (found.log or not 0 < found.step <= found.high - found.low):
        raise InputError("A step must be above 0 and fit in the range, and does not go with log.")
    return found
