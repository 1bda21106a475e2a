"""Envs so small that their trajectories and true values are known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl import Env, Step

UNIT = spaces.Box(-1, 1, (1,), np.float32)
TWO = spaces.Discrete(2)


class Counter(Env):
    """Observes its step count, and pays the action. It ends at `length`, by termination or by the time limit."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)

    def __init__(self, length=3, terminates=False, action_space=None):
        self.length, self.terminates = length, terminates
        self.max_episode_steps = None if terminates else length
        self.action_space = spaces.Discrete(8) if action_space is None else action_space

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        count = state + 1
        terminated = self.terminates & (count[0] >= self.length)
        return Step(count, count, jnp.sum(action).astype(jnp.float32), terminated, info={"double": 2 * count[0]})


class Constant(Env):
    """One observation and a reward of 1. Q is 1 if every step terminates, and 1 / (1 - γ) if every step truncates."""

    observation_space = UNIT

    def __init__(self, action_space, terminates):
        self.action_space, self.terminates = action_space, terminates
        self.max_episode_steps = None if terminates else 1

    def reset(self, key):
        return jnp.zeros(()), jnp.ones(1)

    def step(self, key, state, action):
        return Step(state, jnp.ones(1), 1.0, self.terminates)


class Delayed(Env):
    """Shows a cue, then pays one step later for how near the first action came to it."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, key):
        obs = jnp.array([jnp.where(jax.random.bernoulli(key), 0.5, -0.5), 0.0])
        return (obs, False), obs

    def step(self, key, state, action):
        obs, second = state
        value = action - 0.5 if isinstance(self.action_space, spaces.Discrete) else action[0]
        earned = 1 - jnp.minimum(jnp.abs(value - obs[0]), 1)
        after = jnp.array([0.0, earned])
        return Step((after, True), after, jnp.where(second, obs[1], 0.0), second)


class Sampled(Env):
    """Random observations from any space."""

    max_episode_steps = 4

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, key):
        return jnp.zeros(()), _sample(self.observation_space, key)

    def step(self, key, state, action):
        return Step(state, _sample(self.observation_space, key), 1.0, False)


def _sample(space, key):
    if isinstance(space, spaces.Dict):
        return {name: _sample(part, key) for name, part in space.spaces.items()}
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    return jax.random.bernoulli(key, shape=space.shape).astype(dtype)


class Payer(Env):
    """Pays the action and `bonus` at each of `length` steps."""

    action_space = spaces.Box(-100, 100, (1,), np.float32)

    def __init__(self, length=2, bonus=0.0, width=1):
        self.max_episode_steps, self.bonus = length, bonus
        self.observation_space = spaces.Box(-1, 1, (width,), np.float32)

    def reset(self, key):
        return jnp.zeros(()), jnp.zeros(self.observation_space.shape)

    def step(self, key, state, action):
        return Step(state, jnp.zeros(self.observation_space.shape), action[0] + self.bonus, False)


class Spoiled(Env):
    """Its reward or observation is `value` at step `at` of its one long episode."""

    observation_space = action_space = UNIT

    def __init__(self, part="reward", at=70, value="nan"):
        self.part, self.at, self.value = part, at, float(value)

    def reset(self, key):
        return jnp.zeros((), jnp.int32), jnp.zeros(1)

    def step(self, key, state, action):
        obs, reward = (
            jnp.where((state + 1 == self.at) & (self.part == name), self.value, 0.0) for name in ("obs", "reward")
        )
        return Step(state + 1, obs[None], reward, False)
