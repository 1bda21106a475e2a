"""Sticky actions. Machado et al., "Revisiting the Arcade Learning Environment", 2018."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl._errors import InputError
from tandemrl.jaxenvs import parameters
from tandemrl.jaxenvs.core import Env, Step
from tandemrl.jaxenvs.spaces import space_bounds, space_structs


class StickyState(NamedTuple):
    inner: Any
    last_action: Any


class StickyActions(Env):
    """`env`, in which each step ignores its action with chance `probability`, and repeats the last one played.

    Before an episode's first step, the last action is 0, or the nearest to it in the action space.
    """

    def __init__(self, env: Env, probability: float) -> None:
        if not isinstance(env, Env):
            raise InputError(f"StickyActions wraps an instance of tandemrl.Env, not {env!r}.")
        self.env, self.probability = env, parameters.probability("probability", probability)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.max_episode_steps, self._key_impl = env.max_episode_steps, env._key_impl
        self._film_every_step, self._costly_reset = env._film_every_step, env._costly_reset
        self.render = self._render if type(env).render is not Env.render else self.render  # type: ignore[method-assign]
        self._idle = np.clip(0, *space_bounds(env.action_space)).astype(space_structs(env.action_space).dtype)

    def reset(self, key: jax.Array) -> tuple[StickyState, Any]:
        state, obs = self.env.reset(key)
        return StickyState(state, jnp.asarray(self._idle)), obs

    def step(self, key: jax.Array, state: StickyState, action: Any) -> Step:
        key, coin = jax.random.split(key)
        played = jnp.where(jax.random.bernoulli(coin, self.probability), state.last_action, action)
        step = self.env.step(key, state.inner, played)
        return replace(step, state=StickyState(step.state, played))

    def _observer(self) -> Callable[[StickyState], Any] | None:
        observe = self.env._observer() if type(self) is StickyActions else None  # A subclass may change what is seen.
        return observe and (lambda state: observe(state.inner))

    def _render(self, state: StickyState) -> np.ndarray:
        return self.env.render(state.inner)
