"""Two layers around a MuJoCo Playground env, each with its `reset(key)` and `step(state, action)`."""

import copy
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_DRAWN = "randomized_model"


class Randomized:
    """A Playground env whose model is drawn anew for each episode. The state's `info` keeps the fields that vary.

    Args:
        env: The env.
        randomizer: As Playground's are: it maps a model and a batch of keys to a batch of models and their `in_axes`.
    """

    def __init__(self, env: Any, randomizer: Callable[[Any, jax.Array], tuple[Any, Any]]) -> None:
        self.env = env
        self.action_size = env.action_size
        self._randomizer = randomizer

    def reset(self, key: jax.Array) -> Any:
        """Draws a model, and starts an episode with it."""
        model_key, key = jax.random.split(key)
        models, axes = self._randomizer(self.env.mjx_model, model_key[None])
        structure: Any = jax.tree.structure(models)
        drawn = [
            None if axis is None else jnp.take(leaf, 0, axis)
            for leaf, axis in zip(jax.tree.leaves(models), structure.flatten_up_to(axes), strict=True)
        ]
        state = self._env_with(drawn).reset(key)
        return state.replace(info=state.info | {_DRAWN: drawn})

    def step(self, state: Any, action: jax.Array) -> Any:
        """Steps with this episode's model."""
        info = dict(state.info)
        drawn = info.pop(_DRAWN)
        state = self._env_with(drawn).step(state.replace(info=info), action)
        return state.replace(info=state.info | {_DRAWN: drawn})

    def _env_with(self, drawn: list[jax.Array | None]) -> Any:
        usual, structure = jax.tree.flatten(self.env.mjx_model)
        leaves = [old if new is None else new for old, new in zip(usual, drawn, strict=True)]
        env = copy.copy(self.env)
        env._mjx_model = jax.tree.unflatten(structure, leaves)  # noqa: SLF001  # as Playground's own wrapper sets it
        return env


class Warp:
    """A Playground env on Warp's physics, with a state that has one row for each env.

    Warp keeps the contacts of a whole batch in shared arrays, which auto-reset could not choose between by env. Each
    step finds its contacts anew, so those arrays are left out of the state, and blank ones are put back for a step.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.action_size = env.action_size
        self._shared = importlib.import_module("mujoco.mjx.warp.types").DATA_NON_VMAP
        self._blank = jax.eval_shape(env.reset, jax.random.key(0)).data._impl  # noqa: SLF001

    def reset(self, key: jax.Array) -> Any:
        """Starts an episode."""
        return self._without_shared(self.env.reset(key))

    def step(self, state: Any, action: jax.Array) -> Any:
        """Advances `state` by one action."""
        blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self._blank)
        data = state.data.replace(_impl=blank.replace(**state.data._impl))  # noqa: SLF001
        return self._without_shared(self.env.step(state.replace(data=data), action))

    def _without_shared(self, state: Any) -> Any:
        arrays = state.data._impl  # noqa: SLF001
        names = [field.name for field in dataclasses.fields(arrays) if field.name not in self._shared]
        return state.replace(data=state.data.replace(_impl={name: getattr(arrays, name) for name in names}))
