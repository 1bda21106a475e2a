"""Wrappers that pass an env's observations or rewards through a function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium
import jax
import numpy as np

from tandemrl._errors import InputError
from tandemrl.jaxenvs.core import Env, Hints, Step, overrides
from tandemrl.jaxenvs.spaces import conform, space_structs
from tandemrl.jaxenvs.wrappers.base import Wrapper
from tandemrl.jaxenvs.wrappers.players import agent_axes, env_structs, for_each_agent

_REWARD = jax.ShapeDtypeStruct((), np.float32)


class TransformObservation(Wrapper):
    """An env that observes a function of the wrapped env's observation.

    Args:
        env: The env to wrap.
        function: Takes one agent's observation, and returns the new one. It runs under `jax.jit`.
        space: The space of the new observations. By default, the wrapped env's.
    """

    def __init__(self, env: Env, function: Callable[[Any], Any], space: gymnasium.Space | None = None) -> None:
        super().__init__(env)
        self.function = function
        self.space = space
        self.observation_space = env.observation_space if space is None else space
        _check_function(self, function, space_structs(env.observation_space), space_structs(self.observation_space))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Starts an episode of the wrapped env, and transforms its first observation."""
        state, obs = self.env.reset(key)
        return state, self._transformed(obs)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        """Steps the wrapped env, and transforms its observation."""
        step = super().step(key, state, action)
        return replace(step, obs=self._transformed(step.obs))

    def __tandemrl_hints__(self) -> Hints:
        hints = self.env.__tandemrl_hints__()
        observe = hints.observe
        if observe is None or overrides(self, TransformObservation, "reset", "step"):
            return replace(hints, observe=None)
        return replace(hints, observe=lambda state: self._transformed(observe(state)))

    def _transformed(self, obs: Any) -> Any:
        name = f"The observation of {type(self.env).__name__}"
        return for_each_agent(self, self.function)(conform(obs, env_structs(self, self.env.observation_space), name))


class TransformReward(Wrapper):
    """An env that pays a function of the wrapped env's reward. Episodes' returns are sums of the new rewards.

    Args:
        env: The env to wrap.
        function: Takes one agent's reward, a float32 scalar, and returns the new one. It runs under `jax.jit`.
    """

    def __init__(self, env: Env, function: Callable[[jax.Array], Any]) -> None:
        super().__init__(env)
        self.function = function
        _check_function(self, function, _REWARD, _REWARD)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        """Steps the wrapped env, and transforms its reward."""
        step = super().step(key, state, action)
        like = jax.ShapeDtypeStruct(agent_axes(self), np.float32)
        reward = conform(step.reward, like, f"`reward` from {type(self.env).__name__}.step")
        return replace(step, reward=for_each_agent(self, self.function)(reward))

    def _keeps_observations(self) -> bool:
        return not overrides(self, TransformReward, "reset", "step")


def _check_function(wrapper: Wrapper, function: Any, given: Any, wanted: Any) -> None:
    """Raises unless `function` can be compiled, and turns values shaped as `given` into ones shaped as `wanted`."""
    name = type(wrapper).__name__
    if not callable(function):
        raise InputError(f"{name} takes a function, not {function!r}.")
    try:
        jax.eval_shape(lambda value: conform(function(value), wanted, f"The result of {name}'s function"), given)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            f"{name}'s function has to run under jax.jit. Use jax.numpy in place of NumPy, and jnp.where, jnp.minimum "
            "and jnp.maximum in place of `if`, `min` and `max`."
        ) from error
