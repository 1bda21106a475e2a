"""Checks on an agent's options and on its env's action space. An option's error names its flag."""

import math
from collections.abc import Iterable
from typing import Literal, Protocol, get_args, get_origin, get_type_hints

import gymnasium
from gymnasium import spaces

from tandemrl._errors import ActionSpaceError, InputError, unknown
from tandemrl.agents.action_ranges import is_bounded

_RANGES = {
    "positive": (lambda value: value > 0, "above 0"),
    "non_negative": (lambda value: value >= 0, "0 or more"),
    "fraction": (lambda value: 0 <= value <= 1, "between 0 and 1"),
    "two_or_more": (lambda value: value >= 2, "2 or more"),
    "finite": (math.isfinite, "a finite number"),
}


class _MinibatchOptions(Protocol):
    """The options of a `Config` that say how a rollout is cut into minibatches."""

    @property
    def num_envs(self) -> int: ...
    @property
    def num_steps(self) -> int: ...
    @property
    def num_minibatches(self) -> int: ...


def check_options(config: object, **ranges: str) -> None:
    """Raises `InputError` if an option lies outside its range, or is none of its `Literal`'s choices.

    Args:
        config: An agent's `Config`.
        **ranges: For `positive`, `non_negative`, `fraction`, `two_or_more` or `finite`, the names of the options in
            that range, separated by spaces. Each number of a tuple is checked, and `None` always passes.
    """
    for kind, names in ranges.items():
        in_range, wording = _RANGES[kind]
        for name in names.split():
            given = getattr(config, name)
            if given is None:
                continue
            values = given if isinstance(given, Iterable) else [given]
            if not all(math.isfinite(value) and in_range(value) for value in values):
                raise InputError(f"{_flag(name)} must be {wording}, not {given}.")
    for name, hint in get_type_hints(type(config)).items():
        if get_origin(hint) is Literal and getattr(config, name) not in get_args(hint):
            raise unknown(_flag(name), getattr(config, name), get_args(hint))


def check_order(config: object, lower: str, upper: str, *, may_be_equal: bool) -> None:
    """Raises `InputError` unless the option named `lower` is less than the one named `upper`."""
    low, high = getattr(config, lower), getattr(config, upper)
    if low > high or (low == high and not may_be_equal):
        relation = "at most" if may_be_equal else "below"
        raise InputError(f"{_flag(lower)} must be {relation} {_flag(upper)}, but they are {low} and {high}.")


def check_minibatches(config: _MinibatchOptions, smallest: int = 1) -> None:
    """Raises `InputError` unless a rollout divides into equal minibatches of `smallest` transitions or more."""
    rollout = config.num_envs * config.num_steps
    if rollout % config.num_minibatches or rollout < smallest * config.num_minibatches:
        parts = f" into parts of {smallest} or more" if smallest > 1 else ""
        raise InputError(
            f"--num-minibatches must divide the {rollout} transitions of a rollout (--num-envs × --num-steps){parts}, "
            f"which {config.num_minibatches} does not."
        )


def check_sequences(config: _MinibatchOptions, smallest: int = 1) -> None:
    """`check_minibatches` for an agent with memory, whose minibatches hold whole envs."""
    if config.num_envs % config.num_minibatches:
        raise InputError(
            f"--num-minibatches must divide --num-envs, since a minibatch holds whole sequences, but "
            f"{config.num_minibatches} does not divide {config.num_envs}."
        )
    check_minibatches(config, smallest)


def discrete_actions(agent: str, space: gymnasium.Space) -> spaces.Discrete:
    """`space` itself, if it is `Discrete`. Any other raises an error that names `agent`."""
    if not isinstance(space, spaces.Discrete):
        raise ActionSpaceError(f"{agent} needs a Discrete action space, but the env's is {space}.")
    return space


def bounded_actions(agent: str, space: gymnasium.Space) -> spaces.Box:
    """`space` itself, if it is a `Box` of floats with finite bounds. Any other raises an error that names `agent`."""
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f" or not space.is_bounded():
        raise ActionSpaceError(
            f"{agent} needs a continuous (Box) action space with finite bounds, but the env's is {space}."
        )
    if not is_bounded(space):
        raise ActionSpaceError(
            f"{agent} needs real bounds on its actions, but those of {space} are so large that they stand for none. "
            "Give the env the range that is of use, in units that keep it under a million."
        )
    return space


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
