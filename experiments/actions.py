"""Actions on the host, for evaluation: checked against their space, and mixed with random ones."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs.spaces import space_bounds, space_structs


def checked(output: Any, space: Space, count: int) -> Any:
    """A copy of `count` actions in the env's dtype, once they are known to be valid."""
    if isinstance(space, spaces.Dict):
        return {name: checked(output[name], part, count) for name, part in space.spaces.items()}
    struct = space_structs(space)
    actions = output.numpy(force=True) if isinstance(output, torch.Tensor) else np.asarray(output)
    if actions.shape != (count, *struct.shape):
        raise InputError(f"The policy gave actions of shape {actions.shape}; {space} needs {(count, *struct.shape)}.")
    if isinstance(space, spaces.Box):
        wrong = np.isnan(actions)
    else:
        low, high = space_bounds(space)
        wrong = (actions < low) | (actions > high) | (actions % 1 != 0)
    if wrong.any():
        raise InputError(f"The policy gave the action {actions[wrong][0]}, which is not in {space}.")
    return actions.astype(struct.dtype)


def placeholders(space: Space, count: int) -> Any:
    """`count` valid actions, as near to zero as the space allows."""
    if isinstance(space, spaces.Dict):
        return {name: placeholders(part, count) for name, part in space.spaces.items()}
    struct = space_structs(space)
    return np.zeros((count, *struct.shape)).clip(*space_bounds(space)).astype(struct.dtype)


def randomize(actions: Any, rows: np.ndarray, space: Space, obs: Any, generator: np.random.Generator) -> None:
    """Replaces the actions where `rows` is true by uniformly random ones that any action mask allows."""
    if isinstance(space, spaces.Dict):
        for name, part in space.spaces.items():
            randomize(actions[name], rows, part, None, generator)
        return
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
