"""The time limit, episode statistics and auto-reset as pure wrappers of one env, and `Batched`, which stacks them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from tandemrl.jaxenvs.core import Env, Step
from tandemrl.jaxenvs.keys import take_keys
from tandemrl.jaxenvs.parameters import integer, limit_for
from tandemrl.jaxenvs.wrappers.strict import Strict

__all__ = ["AutoReset", "Batched", "BatchedState", "EpisodeStatistics", "TimeLimit", "Transition"]


class Steppable(Protocol):
    def reset(self, key: jax.Array) -> tuple[Any, Any]: ...
    def step(self, key: jax.Array, state: Any, action: Any) -> Step: ...


class Episode(NamedTuple):
    """An env's own state, and the totals of its episode so far."""

    env_state: Any
    episode_return: jax.Array
    episode_length: jax.Array


class Transition(NamedTuple):
    """One step. The episode's totals include this step, so they are complete where it ended."""

    obs: Any  # after any reset
    final_obs: Any  # before any reset
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    episode_return: jax.Array
    episode_length: jax.Array
    info: dict[str, jax.Array]


class BatchedState(NamedTuple):
    """All that a batch of envs needs to carry on, as plain arrays."""

    episodes: Episode  # one row for each env
    stream: jax.Array  # uint32[2]


class EpisodeStatistics:
    """Keeps the episode's return and length beside the env's state."""

    def __init__(self, env: Steppable) -> None:
        self.env = env

    def reset(self, key: jax.Array) -> tuple[Episode, Any]:
        state, obs = self.env.reset(key)
        return Episode(state, jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32)), obs

    def step(self, key: jax.Array, state: Episode, action: Any) -> Step:
        step = self.env.step(key, state.env_state, action)
        return replace(step, state=Episode(step.state, state.episode_return + step.reward, state.episode_length + 1))


class TimeLimit:
    """Sets `truncated` once an episode is `limit` steps long. As in Gymnasium, that step may also be `terminated`."""

    def __init__(self, env: EpisodeStatistics, limit: int) -> None:
        self.env = env
        self.limit = limit

    def reset(self, key: jax.Array) -> tuple[Episode, Any]:
        return self.env.reset(key)

    def step(self, key: jax.Array, state: Episode, action: Any) -> Step:
        step = self.env.step(key, state, action)
        return replace(step, truncated=step.truncated | (step.state.episode_length >= self.limit))


def episodic(env: Env, limit: int | None) -> EpisodeStatistics | TimeLimit:
    """`env` with fixed types, its episode's totals, and any time limit."""
    counted = EpisodeStatistics(Strict(env))
    return counted if limit is None else TimeLimit(counted, limit)


def restart_if(condition: jax.Array, env: Steppable, key: jax.Array, running: tuple[Any, Any]) -> tuple[Any, Any]:
    """A fresh state and observation if `condition` holds, and otherwise the running ones."""
    return jax.tree.map(lambda fresh, old: jax.lax.select(condition, fresh, old), env.reset(key), running)


class AutoReset:
    """Starts the next episode in the step that ends one, and reports the observations on both sides of the reset.

    Given the name of its `vmap` axis, it skips the reset on steps where no env along that axis ends. Given
    `observe`, it chooses between the two states alone, and observes the one that it keeps.
    """

    def __init__(
        self,
        env: EpisodeStatistics | TimeLimit,
        axis_name: str | None = None,
        observe: Callable[[Any], Any] | None = None,
    ) -> None:
        self.env, self.axis_name, self.observe = env, axis_name, observe

    def reset(self, key: jax.Array) -> tuple[Episode, Any]:
        return self.env.reset(key)

    def step(self, key: jax.Array, reset_key: jax.Array, state: Episode, action: Any) -> tuple[Episode, Transition]:
        step = self.env.step(key, state, action)
        terminated, truncated = jnp.asarray(step.terminated), jnp.asarray(step.truncated)
        done = terminated | truncated

        def restarted() -> Any:
            state, obs = restart_if(done, self.env, reset_key, (step.state, step.obs))
            return state, self.observe(state.env_state) if self.observe else obs

        if self.axis_name is None:
            state, obs = restarted()
        else:
            anyone = jax.lax.psum(done.astype(jnp.int32), self.axis_name) > 0
            state, obs = jax.lax.cond(anyone, restarted, lambda: (step.state, step.obs))
        return state, Transition(
            obs=obs,
            final_obs=step.obs,
            reward=jnp.asarray(step.reward),
            terminated=terminated,
            truncated=truncated,
            episode_return=step.state.episode_return,
            episode_length=step.state.episode_length,
            info=step.info,
        )


class Batched:
    """`num_envs` copies of `env` that reset themselves. `reset` and `step` are pure, and ready for `jit` and `scan`.

    `max_episode_steps=None` takes the env's own limit.
    """

    def __init__(self, env: Env, num_envs: int, max_episode_steps: int | None = None) -> None:
        self.env = env
        self.num_envs = integer("num_envs", num_envs, minimum=1)
        self.max_episode_steps = limit_for(env, max_episode_steps)
        axis_name = "envs" if env._costly_reset else None
        self._one = AutoReset(episodic(env, self.max_episode_steps), axis_name, env._observer())

    def reset(self, seed_data: Any) -> tuple[BatchedState, Any]:
        """Starts every env, from the two uint32 words that `seed_data(seed)` gives."""
        stream, keys = self._keys(jnp.asarray(seed_data, jnp.uint32))
        episodes, obs = jax.vmap(self._one.reset)(keys)
        return BatchedState(episodes, stream), obs

    def step(self, state: BatchedState, actions: Any) -> tuple[BatchedState, Transition]:
        """Steps every env by its row of `actions`."""
        stream, keys = self._keys(state.stream)
        stream, reset_keys = self._keys(stream)
        episodes, transition = jax.vmap(self._one.step, axis_name="envs")(keys, reset_keys, state.episodes, actions)
        return BatchedState(episodes, stream), transition

    def _keys(self, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
        return take_keys(stream, self.num_envs, self.env._key_impl)
