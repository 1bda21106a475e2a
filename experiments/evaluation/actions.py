"""Actions that an evaluation makes up itself: placeholders, and random ones."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs.spaces import space_bounds, space_structs


def placeholders(space: Space, count: int) -> np.ndarray:
    """`count` valid actions, as near to zero as the space allows."""
    struct = space_structs(space)
    return np.zeros((count, *struct.shape)).clip(*space_bounds(space)).astype(struct.dtype)


def randomize(actions: np.ndarray, rows: np.ndarray, space: Space, obs: Any, generator: np.random.Generator) -> None:
    """Replaces the actions where `rows` is true by uniformly random ones that any action mask allows."""
    low, high = space_bounds(space)
    random: np.ndarray
    if isinstance(space, spaces.Box):
        if not space.is_bounded():
            raise InputError(f"Random actions need a bounded action space, not {space}.")
        random = generator.uniform(low, high, actions.shape)
    elif isinstance(space, spaces.Discrete) and isinstance(obs, dict) and "action_mask" in obs:
        allowed = obs["action_mask"].numpy(force=True).astype(bool)
        random = low + np.where(allowed, generator.random(allowed.shape), -1).argmax(axis=1)
    else:
        random = generator.integers(low, high, actions.shape, endpoint=True)
    actions[rows] = random[rows]
