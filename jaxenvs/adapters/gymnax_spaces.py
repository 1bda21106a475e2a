"""The spaces of gymnax, and of the packages that have copied them, as Gymnasium's."""

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs.spaces import unbounded


def converted(space: Any) -> gymnasium.Space:
    """The Gymnasium space for a `Discrete` or a `Box` of gymnax's. One that is already Gymnasium's is kept."""
    if isinstance(space, gymnasium.Space):
        return space
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if not hasattr(space, "low"):
        raise InputError(f"gymnax's {type(space).__name__} space is not supported here. Use Discrete or Box.")
    low, high = (np.broadcast_to(bound, space.shape).astype(np.float32) for bound in (space.low, space.high))
    return spaces.Box(low, high)


def observation_space(declared: Any, obs: Any) -> gymnasium.Space:
    """The `declared` space where `obs`, an observation's shapes and dtypes, fits it, and elsewhere an unbounded one.

    Some envs declare integers and return floats, or declare another shape. A cast would lose data.
    """
    if isinstance(obs, Mapping):
        parts = getattr(declared, "spaces", {})
        entries = {name: observation_space(parts.get(name), part) for name, part in obs.items()}
        if "action_mask" in obs:
            entries["action_mask"] = spaces.MultiBinary(obs["action_mask"].shape)
        return spaces.Dict(entries)
    if not hasattr(obs, "shape"):
        raise InputError(f"An observation must be an array or a dict of arrays, not a {type(obs).__name__}.")
    with contextlib.suppress(ValueError):
        space = converted(declared)
        if space.shape == obs.shape:
            if isinstance(space, spaces.Box) and obs.dtype == np.uint8:  # pixels
                return spaces.Box(space.low.clip(0, 255), space.high.clip(0, 255), dtype=np.uint8)
            if obs.dtype.kind != "f" or np.dtype(space.dtype).kind == "f":
                return space
    return unbounded(obs)
