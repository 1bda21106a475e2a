"""Checks on an agent's options and env, with messages that name the flag."""

import math
from typing import Any, Literal, get_args, get_origin, get_type_hints

import gymnasium
from gymnasium import spaces

from tandemrl._errors import ActionSpaceError, InputError, unknown

_RANGES = {
    "positive": (lambda value: value > 0, "above 0"),
    "non_negative": (lambda value: value >= 0, "0 or more"),
    "fraction": (lambda value: 0 <= value <= 1, "between 0 and 1"),
}


def check_options(config: Any, **ranges: str) -> None:
    """Each keyword is a range ("positive", "non_negative" or "fraction"), and lists the options that lie in it."""
    for kind, names in ranges.items():
        allowed, wording = _RANGES[kind]
        for name in names.split():
            given = getattr(config, name)
            if given is not None and not all(
                math.isfinite(value) and allowed(value)
                for value in (given if isinstance(given, tuple | list) else [given])
            ):
                raise InputError(f"--{name.replace('_', '-')} must be {wording}, not {given}.")
    for name, hint in get_type_hints(type(config)).items():
        if get_origin(hint) is Literal and getattr(config, name) not in get_args(hint):
            raise unknown(f"--{name.replace('_', '-')}", getattr(config, name), get_args(hint))


def check_minibatches(config: Any, smallest: int = 1) -> None:
    rollout = config.num_envs * config.num_steps
    if rollout % config.num_minibatches or rollout < smallest * config.num_minibatches:
        parts = f" into parts of {smallest} or more" if smallest > 1 else ""
        raise InputError(
            f"--num-minibatches must divide the {rollout} transitions of a rollout (--num-envs × --num-steps){parts}, "
            f"which {config.num_minibatches} does not."
        )


def discrete_actions(agent: str, space: gymnasium.Space) -> spaces.Discrete:
    if not isinstance(space, spaces.Discrete):
        raise ActionSpaceError(f"{agent} needs a Discrete action space, but the env's is {space}.")
    return space


def bounded_actions(agent: str, space: gymnasium.Space) -> spaces.Box:
    if not isinstance(space, spaces.Box) or not space.is_bounded() or space.dtype is None or space.dtype.kind != "f":
        raise ActionSpaceError(
            f"{agent} needs a continuous (Box) action space with finite bounds, but the env's is {space}."
        )
    return space
