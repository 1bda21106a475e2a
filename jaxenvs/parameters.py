"""Checks on the values that users give to environments."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from tandemrl._errors import InputError

_LARGEST_END = float(np.finfo(np.float32).max) / 2  # so that the width of a range is finite too


def integer(name: str, value: Any, *, minimum: int, maximum: int | None = None) -> int:
    """`value` as an int, if it is a whole number within the bounds."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < minimum or (maximum is not None and value > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be an integer {bounds}, not {value!r}.")
    return int(value)


def number(name: str, value: Any) -> float:
    """`value` as a float, if it is a finite number."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """`value` as a float, if it is a finite number above 0."""
    if number(name, value) <= 0:
        raise InputError(f"{name} must be above 0, not {value!r}.")
    return float(value)


def interval(name: str, value: Any) -> tuple[float, float]:
    """`value` as the pair (low, high), if it is two numbers in that order. Integers stay integers."""
    ends = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(ends, Sequence) or isinstance(ends, str) or len(ends) != 2:
        raise InputError(f"The range of {name} must be a pair (low, high), not {value!r}.")
    for end in ends:
        if abs(number(f"Each end of the range of {name}", end)) > _LARGEST_END:
            raise InputError(f"The range of {name} reaches {end:g}, which is too large for an env's 32 bits.")
    low, high = (int(end) if isinstance(end, Integral) else float(end) for end in ends)
    if low > high:
        raise InputError(f"The range of {name} is reversed: its low end, {low}, is above its high end, {high}.")
    return low, high


def probability(name: str, value: Any) -> float:
    """`value` as a float, if it is a number from 0 to 1."""
    if not 0 <= number(name, value) <= 1:
        raise InputError(f"{name} must be between 0 and 1, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """`value` as a bool, if it is true, false, 1 or 0."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise InputError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def limit_for(env: Any, given: int | None) -> int | None:
    """The time limit that was given, or else the env's own."""
    return step_limit(env.max_episode_steps if given is None else given)


def step_limit(value: Any) -> int | None:
    """A time limit that an int32 counter can reach, or None for no limit."""
    return None if value is None else integer("max_episode_steps", value, minimum=1, maximum=2**31 - 1)
