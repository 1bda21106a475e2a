"""Gymnasium's functional JAX environments."""

from typing import Any

import jax
import jax.numpy as jnp

from tandemrl.jaxenvs.core import Env, Step


class Functional(Env):
    """A Gymnasium `FuncEnv`, with its default parameters. It has no time limit unless it has `max_episode_steps`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.max_episode_steps = getattr(env, "max_episode_steps", None)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        start_key, obs_key = jax.random.split(key)
        state = self.env.initial(start_key)
        return state, self.env.observation(state, obs_key)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        move_key, obs_key, reward_key, end_key = jax.random.split(key, 4)
        after = self.env.transition(state, action, move_key)
        return Step(
            state=after,
            obs=self.env.observation(after, obs_key),
            reward=jnp.reshape(self.env.reward(state, action, after, reward_key), ()),
            terminated=jnp.reshape(self.env.terminal(after, end_key), ()),
            info=self.env.transition_info(state, action, after),
        )
