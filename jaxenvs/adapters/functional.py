"""Gymnasium's functional JAX environments."""

from typing import Any

import jax
import jax.numpy as jnp

from tandemrl.jaxenvs.core import Env, Step


class Functional(Env):
    """A `FuncEnv` with its default parameters. It has no time limit, unless it has the attribute."""

    def __init__(self, env: Any) -> None:
        self.env, self.observation_space, self.action_space = env, env.observation_space, env.action_space
        self.max_episode_steps = getattr(env, "max_episode_steps", None)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        start, look = jax.random.split(key)
        state = self.env.initial(start)
        return state, self.env.observation(state, look)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        move, look, pay, end = jax.random.split(key, 4)
        after = self.env.transition(state, action, move)
        return Step(
            state=after,
            obs=self.env.observation(after, look),
            reward=jnp.reshape(self.env.reward(state, action, after, pay), ()),
            terminated=jnp.reshape(self.env.terminal(after, end), ()),
            info=self.env.transition_info(state, action, after),
        )
