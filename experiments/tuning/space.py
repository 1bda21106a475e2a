"""A search space: what a trial may change, read from a file or given as a function of the Optuna trial."""

import json
import math
import numbers
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError, unknown
from tandemrl.experiments.config.agent_files import AgentFile, find_agent
from tandemrl.experiments.config.options import Option
from tandemrl.experiments.config.settings import RUN_OPTIONS, Settings, as_saved, convert, plain
from tandemrl.experiments.config.toml_files import read_toml

ENV = "env_kwargs."

Values = dict[str, Any]
"""Options by name, in forms that JSON and TOML can hold. An env's parameter is `env_kwargs.NAME`."""


@dataclass(frozen=True)
class Range:
    """Of integers if `low` is one."""

    low: Any
    high: Any
    log: bool = False
    step: Any = None

    def suggest(self, trial: Any, name: str) -> Any:
        if isinstance(self.low, int):
            return trial.suggest_int(name, self.low, self.high, step=self.step or 1, log=self.log)
        return trial.suggest_float(name, self.low, self.high, step=self.step, log=self.log)

    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    def grid(self) -> list[Any]:
        """Every step, or else the ends and the middle."""
        if self.step:
            points = [self.low + n * self.step for n in range(int((self.high - self.low) / self.step + 1e-9) + 1)]
        else:
            points = [self.low, math.sqrt(self.low * self.high) if self.log else (self.low + self.high) / 2, self.high]
        return sorted({self.clamp(round(x) if isinstance(self.low, int) else round(x, 12)) for x in points})

    def clamp(self, value: Any) -> Any:
        return min(max(value, self.low), self.high)

    def record(self) -> Any:
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}


@dataclass(frozen=True)
class Choice:
    values: tuple[Any, ...]

    def suggest(self, trial: Any, name: str) -> Any:
        labels = self.grid()
        return self.values[labels.index(trial.suggest_categorical(name, labels))]

    def extremes(self) -> list[Any]:
        return list(self.values)

    def grid(self) -> list[Any]:
        """What Optuna sees. Its storages keep only numbers and text."""
        return [json.dumps(value) if isinstance(value, list | tuple) else value for value in self.values]

    def record(self) -> Any:
        return [_storable(value) for value in self.values]


@dataclass(frozen=True)
class Space:
    agent: AgentFile
    dimensions: dict[str, Range | Choice]
    function: Callable[[Any], Any] | None = None

    def suggest(self, trial: Any) -> Values:
        if self.function is None:
            return {name: _storable(dimension.suggest(trial, name)) for name, dimension in self.dimensions.items()}
        returned = self.function(trial)
        if not isinstance(returned, dict | None):
            raise InputError(f"The space function must return a dict of options, not {type(returned).__name__}.")
        # What it suggests under an option's name is applied, whether it returns that or not.
        named = {k: v for k, v in trial.params.items() if returned is None or k in self.agent.options or ENV in k}
        try:
            flat = _flat(named) | _flat(returned or {})
            return {name: _storable(_value(_option(self.agent, name), value)) for name, value in flat.items()}
        except InputError as error:
            raise InputError(f"The space function: {error}") from None

    def record(self) -> dict[str, Any]:
        return {name: dimension.record() for name, dimension in self.dimensions.items()}


def read_space(agent: AgentFile, table: dict[str, Any], source: str) -> Space:
    dimensions = {}
    try:
        for name, entry in _flat(table).items():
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


def default_space(agent: AgentFile, fixed: Collection[str]) -> Space:
    """An agent file gets that of the built-in agent whose options are most like its own. `fixed` ones are left out."""
    spaces = read_toml(Path(__file__).with_name("spaces.toml"))
    nearest = min(spaces, key=lambda name: len(find_agent(name).options.keys() ^ agent.options.keys()))
    table = {name: entry for name, entry in spaces[nearest].items() if name in agent.options and name not in fixed}
    if not table:
        raise InputError(
            f"The default search space has nothing to tune in {agent.name} with these flags. Give --space."
        )
    return read_space(agent, table, "The default search space")


def applied(base: Settings, values: Values, seed: int) -> Settings:
    """A run's settings. However its env is tuned, it is scored on the untuned one."""
    env = as_saved({name.removeprefix(ENV): value for name, value in values.items() if name.startswith(ENV)})
    own = convert({name: value for name, value in values.items() if not name.startswith(ENV)}, base.agent.options)
    run = (
        replace(base.run, env_kwargs=base.run.env_kwargs | env, eval_env_kwargs=base.run.scored_on) if env else base.run
    )
    return Settings(base.agent, run, base.values | own | {"seed": seed})


def _flat(table: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, entry in table.items():
        name = str(key).replace("-", "_")
        nested = name == ENV[:-1] and isinstance(entry, dict)
        for full, value in ({ENV + k: v for k, v in _flat(entry).items()} if nested else {name: entry}).items():
            if full in flat:
                raise InputError(f"{full} is given twice.")
            flat[full] = value
    return flat


def _option(agent: AgentFile, name: str) -> Option | None:
    """None for an env's parameter, which only the env can judge."""
    if name.startswith(ENV):
        return None
    if name == "seed" or name in RUN_OPTIONS:
        raise InputError(f"{name} cannot be tuned. The agent's options can, and the env's under [env_kwargs].")
    if name not in agent.options:
        raise InputError(f"{unknown('option', name, agent.options)} An env's parameters go under [env_kwargs].")
    return agent.options[name]


def _value(option: Option | None, value: Any) -> Any:
    return as_saved({"value": _storable(value)})["value"] if option is None else option.convert(value)


def _storable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    return value.item() if hasattr(value, "dtype") and not value.shape else plain(value)


def _dimension(option: Option | None, entry: Any) -> Range | Choice:
    if isinstance(entry, dict) and entry.keys() == {"choices"}:
        entry = entry["choices"]
    if isinstance(entry, list | tuple):
        if not entry:
            raise InputError("The list of choices is empty.")
        choice = Choice(tuple(_storable(_value(option, value)) for value in entry))
        if len(set(map(repr, choice.values))) < len(entry):
            raise InputError("A choice is given twice.")
        return choice
    if not isinstance(entry, dict):
        raise InputError(f"Give a list of choices, or a range such as {{ low = 1, high = 9 }}, not {entry!r}.")
    for key in entry.keys() - {"low", "high", "log", "step"}:
        raise unknown("key", key, ("low", "high", "log", "step"))
    if not entry.keys() >= {"low", "high"}:
        raise InputError("A range needs low and high.")
    return _range(option, entry)


def _range(option: Option | None, entry: dict[str, Any]) -> Range:
    given = {key: entry[key] for key in ("low", "high", "step") if key in entry}
    if option is not None and (option.many or option.choices or option.kind not in ("int", "float")):
        raise InputError("It is not a number, so give a list of choices.")
    whole = all(isinstance(value, numbers.Integral) for value in given.values())
    kind = option.kind if option else "int" if whole else "float"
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
