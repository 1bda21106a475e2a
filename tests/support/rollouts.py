"""Plays a JAX env on given actions, for the tests of wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl import Env, Step
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched


def play(env, steps, action=1, num_envs=1, limit=None):
    """The transitions of `steps` steps, each with the same action, as NumPy arrays of shape [steps, num_envs]."""
    envs = Batched(env, num_envs, limit)
    actions = np.broadcast_to(action, (steps, num_envs, *env.action_space.shape))
    return jax.device_get(jax.jit(lambda seed: jax.lax.scan(envs.step, envs.reset(seed)[0], actions)[1])(seed_data(0)))


class Gate(Env):
    """Counts its steps. Every third one forbids the last choice of the last part, which then costs 100."""

    max_episode_steps = 7

    def __init__(self, action_space=None, mask_shape=(2,)):
        self.action_space = action_space or spaces.Discrete(2)
        self.observation_space = spaces.Dict(time=spaces.Discrete(8), action_mask=spaces.MultiBinary(mask_shape))

    def reset(self, key):
        return 0, self._observe(0)

    def step(self, key, state, action):
        illegal = (state % 3 == 2) & (jnp.ravel(action)[-1] == 1)
        return Step(state + 1, self._observe(state + 1), jnp.where(illegal, -100.0, 1.0), False)

    def _observe(self, time):
        shape = self.observation_space["action_mask"].shape
        last = np.prod(shape) - 1 if len(shape) == 1 else np.ravel_multi_index((shape[0] - 1, 1), shape)
        return {"time": time, "action_mask": jnp.ones(shape, bool).ravel().at[last].set(time % 3 != 2).reshape(shape)}
