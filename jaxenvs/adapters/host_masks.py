"""The action mask of a Gymnasium env that gives it in `info["action_mask"]` or by a method `action_masks()`.

It is moved into the observation, where agents, evaluations and exported policies all look for it.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs.wrappers.legal import AS_ONES_AND_ZEROS, CHOICE_SPACES, MASK, LegalActions

OBSERVATION = "observation"
"""The key of the env's own observation, if that is no dict."""
_METHOD = "action_masks"


def may_have_mask(env: gymnasium.Env) -> bool:
    """Whether the env's actions are choices, and its observations have no mask."""
    return isinstance(env.action_space, CHOICE_SPACES) and MASK not in getattr(env.observation_space, "spaces", ())


def find_mask(env: gymnasium.Env) -> spaces.MultiBinary | None:
    """Resets the env, and returns the space of the mask that it then has, if any."""
    mask = _mask_of(env, env.reset(seed=0)[1])
    if mask is None:
        return None
    space = spaces.MultiBinary(mask.shape or 1)
    LegalActions(space, env.action_space)  # raises unless it fits
    return space


class MaskObserved(gymnasium.Wrapper):
    """Adds the env's mask to its observations. `space` is what `find_mask` gave."""

    def __init__(self, env: gymnasium.Env, space: spaces.MultiBinary | None) -> None:
        super().__init__(env)
        self._space = space
        self._is_dict = isinstance(env.observation_space, spaces.Dict)
        if space is not None:
            own: Any = env.observation_space if self._is_dict else {OBSERVATION: env.observation_space}
            self.observation_space = spaces.Dict({**own, MASK: space})

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        return self._with_mask(obs, info), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._with_mask(obs, info, terminated, truncated), reward, terminated, truncated, info

    def _with_mask(self, obs: Any, info: dict[str, Any], terminated: bool = False, truncated: bool = False) -> Any:
        if self._space is None and MASK not in info:
            return obs
        mask = None if terminated else _mask_of(self.env, info)
        if self._space is None or (mask is None and not (terminated or truncated)):
            raise InputError(f'The env has info["{MASK}"] only at times. Give it at every reset and step.')
        if mask is None:
            mask = np.ones(self._space.shape)
        if mask.shape != self._space.shape:
            raise InputError(f"The env's action mask has the shape {mask.shape}, but it had {self._space.shape}.")
        if (mask < 0).any():
            raise InputError(f"The env's action mask holds {mask.min():g}. {AS_ONES_AND_ZEROS}")
        return {**(obs if self._is_dict else {OBSERVATION: obs}), MASK: (mask != 0).astype(np.int8)}


def _mask_of(env: gymnasium.Env, info: dict[str, Any]) -> np.ndarray | None:
    """A tuple with a mask for each part of the action, as Gymnasium's `sample` takes it, is laid end to end."""
    mask = info.get(MASK)
    if mask is None and env.has_wrapper_attr(_METHOD) and callable(method := env.get_wrapper_attr(_METHOD)):
        mask = method()
    if isinstance(mask, tuple | list):
        return np.concatenate([np.ravel(part) for part in mask])
    return None if mask is None else np.asarray(mask)
