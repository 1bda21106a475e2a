"""Action repeat: each of the agent's actions is played for several steps of the env."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tandemrl.jaxenvs.core import Env, Step, overrides
from tandemrl.jaxenvs.parameters import integer, step_limit
from tandemrl.jaxenvs.wrappers.base import Wrapper
from tandemrl.jaxenvs.wrappers.legal import legal_actions
from tandemrl.jaxenvs.wrappers.players import for_each_agent, refuse_turns


class RepeatState(NamedTuple):
    """The wrapped env's state, and how many steps it has taken in this episode."""

    inner: Any
    steps: jax.Array


class _Played(NamedTuple):
    """The repeats of one action so far."""

    step: Step  # the last one, with the sum of all their rewards
    steps: jax.Array  # as in `RepeatState`
    goes_on: jax.Array


class ActionRepeat(Wrapper):
    """An env whose step plays its action several times, and earns the sum of the rewards.

    The repeats stop early at the episode's end, at the wrapped env's time limit, and where its `action_mask` forbids
    the action of any agent in play. The observation, the flags and the info are those of the last one played.

    Args:
        env: The env to wrap.
        repeats: How many of its steps make one.
    """

    def __init__(self, env: Env, repeats: int) -> None:
        super().__init__(env)
        refuse_turns(env, "ActionRepeat")
        self.repeats = integer("repeats", repeats, minimum=1, maximum=2**31 - 1)
        self.max_episode_steps = repeated_limit(env, self.repeats)

    def reset(self, key: jax.Array) -> tuple[RepeatState, Any]:
        """Starts an episode of the wrapped env."""
        state, obs = self.env.reset(key)
        return RepeatState(state, jnp.zeros((), jnp.int32)), obs

    def step(self, key: jax.Array, state: RepeatState, action: Any) -> Step:
        """Steps the wrapped env by `action`, up to `repeats` times."""
        limit = self.env.max_episode_steps
        legal = legal_actions(self.env)
        inner_step = jax.jit(lambda key, inner: self.env.step(key, inner, action), inline=True)  # shares its traces

        def play_again(played: _Played, key: jax.Array) -> _Played:
            step = inner_step(key, played.step.state)
            steps = played.steps + 1
            at_limit = limit is not None and steps == limit
            if jnp.ndim(step.terminated):  # An agent of a team may have ended in an earlier repeat.
                was_out = played.step.terminated
                step = replace(step, reward=jnp.where(was_out, 0, step.reward), terminated=was_out | step.terminated)
            stops = jnp.logical_or(jnp.all(jnp.asarray(step.terminated)), step.truncated) | at_limit
            if legal is not None:  # How many steps reach the limit is not known beforehand, so it is applied here.
                stops |= ~jnp.logical_or(for_each_agent(self, legal.allows)(step.obs, action), step.terminated).all()
                step = replace(step, truncated=jnp.logical_or(step.truncated, at_limit))
            again = _Played(replace(step, reward=played.step.reward + step.reward), steps, ~stops.any())
            return jax.tree.map(lambda new, old: jnp.where(played.goes_on, new, old), again, played)

        blank = jax.tree.map(jnp.zeros_like, inner_step.eval_shape(key, state.inner))
        blank = replace(blank, state=state.inner, reward=jnp.zeros_like(blank.reward, jnp.float32))
        start = _Played(blank, state.steps, jnp.bool_(True))
        played = _fold(play_again, start, jax.random.split(key, self.repeats))
        return replace(played.step, state=RepeatState(played.step.state, played.steps))

    def inner_state(self, state: RepeatState) -> Any:
        """The wrapped env's state."""
        return state.inner

    def _keeps_observations(self) -> bool:
        return not overrides(self, ActionRepeat, "reset", "step")


def repeated_limit(env: Env, repeats: int) -> int | None:
    """The most actions that an episode of `env` can take, if each is repeated. A mask may stop every repeat."""
    limit = step_limit(env.max_episode_steps)
    masked = legal_actions(env) is not None
    return limit if limit is None or masked else math.ceil(limit / repeats)


def _fold(function: Callable[[_Played, jax.Array], _Played], start: _Played, keys: jax.Array) -> _Played:
    """`function` applied once for each key, in a compiled loop.

    A loop's dtypes are fixed, while an env's `step` may widen its state. So `start` is widened first.
    """
    while True:
        after = jax.eval_shape(function, start, keys[0])
        if jax.tree.all(jax.tree.map(lambda old, new: jnp.asarray(old).dtype == new.dtype, start, after)):
            return jax.lax.scan(lambda played, key: (function(played, key), None), start, keys)[0]
        start = jax.tree.map(lambda old, new: jnp.asarray(old, new.dtype), start, after)
