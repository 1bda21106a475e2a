"""Sticky actions. Machado et al., "Revisiting the Arcade Learning Environment", 2018."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.jaxenvs import parameters
from tandemrl.jaxenvs.core import Env, Step, overrides
from tandemrl.jaxenvs.spaces import space_bounds, space_structs
from tandemrl.jaxenvs.wrappers.base import Wrapper
from tandemrl.jaxenvs.wrappers.legal import legal_actions
from tandemrl.jaxenvs.wrappers.players import agent_axes, for_each_agent, refuse_turns


class StickyState(NamedTuple):
    """The wrapped env's state, and the action that was last played in it."""

    inner: Any
    last_action: jax.Array
    still_legal: jax.Array | None = None  # `None` for an env without a mask


class StickyActions(Wrapper):
    """An env whose steps sometimes ignore their action, and repeat the last one played.

    Before an episode's first step, the last action is 0, or the nearest to it in the action space. An action
    that the env's `action_mask` now forbids is never repeated. Each agent of a team has its own chance.

    Args:
        env: The env to wrap.
        probability: The chance that a step repeats the last action.
    """

    def __init__(self, env: Env, probability: float) -> None:
        super().__init__(env)
        refuse_turns(env, "StickyActions")
        self.probability = parameters.probability("probability", probability)
        self._idle = np.clip(0, *space_bounds(env.action_space)).astype(space_structs(env.action_space).dtype)

    def reset(self, key: jax.Array) -> tuple[StickyState, Any]:
        """Starts an episode of the wrapped env."""
        state, obs = self.env.reset(key)
        return self._state(state, obs, jnp.broadcast_to(self._idle, agent_axes(self) + self._idle.shape)), obs

    def step(self, key: jax.Array, state: StickyState, action: Any) -> Step:
        """Steps the wrapped env by `action`, or by the last one played."""
        key, coin = jax.random.split(key)
        sticks = jax.random.bernoulli(coin, self.probability, agent_axes(self))
        if state.still_legal is not None:
            sticks &= state.still_legal
        played = for_each_agent(self, jnp.where)(sticks, state.last_action, action)
        step = self.env.step(key, state.inner, played)
        return replace(step, state=self._state(step.state, step.obs, played))

    def inner_state(self, state: StickyState) -> Any:
        """The wrapped env's state."""
        return state.inner

    def _state(self, inner: Any, obs: Any, last_action: jax.Array) -> StickyState:
        legal = legal_actions(self.env)
        still_legal = None if legal is None else for_each_agent(self, legal.allows)(obs, last_action)
        return StickyState(inner, last_action, still_legal)

    def _keeps_observations(self) -> bool:
        return not overrides(self, StickyActions, "reset", "step")

    _render = Wrapper.render  # Pickles made by tandemrl 0.1.0 name this method.
