"""Envs so small that their trajectories and true values are known in closed form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl import Env, Step
from tandemrl.jaxenvs.core import Hints
from tandemrl.jaxenvs.spaces import space_bounds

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


class Gated(Env):
    """Two steps, in each of which one random choice of every part is forbidden. Taking one pays NaN.

    The second step costs 1 for a part's first choice, 2 for its second, and so on. Values are negative, so that the
    untrained value of a forbidden action would win any max. The terminal state allows nothing.
    """

    def __init__(self, action_space=None, rows=False):
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.first, last = (bound.reshape(-1) for bound in space_bounds(self.action_space))
        self.counts, self.rows = last - self.first + 1, rows
        shape = (len(self.counts), self.counts.max()) if rows else (self.counts.sum(),)
        self.observation_space = spaces.Dict(time=UNIT, action_mask=spaces.Box(0, 1, shape, np.int8))

    def best_return(self):
        return -float(sum(1 + 1 / self.counts))

    def _enter(self, key, time):
        forbidden = jax.random.randint(key, self.counts.shape, 0, self.counts)
        mask = (jnp.arange(self.counts.max()) != forbidden[:, None]) & (time < 2)  # a row's padding is left on
        if not self.rows:
            mask = jnp.concatenate([row[:count] for row, count in zip(mask, self.counts, strict=True)])
        return (time, forbidden), {"time": jnp.array([time / 2]), "action_mask": mask}

    def reset(self, key):
        return self._enter(key, jnp.int32(0))

    def step(self, key, state, action):
        time, forbidden = state
        column = action.reshape(-1) - self.first
        reward = jnp.where((column == forbidden).any(), jnp.nan, -time * (1.0 + column).sum())
        return Step(*self._enter(key, time + 1), reward, time == 1)


class DeadEnd(Env):
    """Its mask allows nothing after `at` steps, although the episode goes on or meets only its time limit."""

    observation_space = spaces.Dict(x=UNIT, action_mask=spaces.MultiBinary(2))
    action_space = TWO

    def __init__(self, at=2, max_episode_steps=4):
        self.at, self.max_episode_steps = at, max_episode_steps

    def reset(self, key):
        return jnp.int32(0), {"x": jnp.zeros(1), "action_mask": jnp.ones(2)}

    def step(self, key, state, action):
        return Step(state + 1, {"x": jnp.zeros(1), "action_mask": jnp.full(2, state + 1 != self.at)}, 0.0, False)


class Recall(Env):
    """Shows 0 or 1 at the first step only. At the last, that action pays 1 and the action 2 pays a half.

    So memory earns 1, and no policy without it more than 1/2. If `masked`, one random action is forbidden at each
    step and pays NaN, and memory earns 5/6.
    """

    action_space = spaces.Discrete(3)

    def __init__(self, length=4, masked=False):
        self.length, self.masked = length, masked
        seen = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Dict(x=seen, action_mask=spaces.MultiBinary(3)) if masked else seen

    def _enter(self, key, time, cue):
        forbidden = jax.random.randint(key, (), 0, 3) if self.masked else jnp.int32(-1)
        seen = jnp.array([(time == 0) * (2.0 * cue - 1), time == self.length - 1])
        obs = {"x": seen, "action_mask": jnp.arange(3) != forbidden} if self.masked else seen
        return (time, cue, forbidden), obs

    def reset(self, key):
        key, cue_key = jax.random.split(key)
        return self._enter(key, jnp.int32(0), jax.random.randint(cue_key, (), 0, 2))

    def step(self, key, state, action):
        time, cue, forbidden = state
        last = time == self.length - 1
        reward = jnp.where(action == forbidden, jnp.nan, last * ((action == cue) + 0.5 * (action == 2)))
        return Step(*self._enter(key, time + 1, cue), reward, last)


class Wage(Env):
    """Shows a wage of ±1 once, and pays it at each step until a random cut-off. So V = wage / (1 - γ)."""

    observation_space = UNIT
    action_space = TWO

    def reset(self, key):
        wage = jax.random.rademacher(key, (1,), jnp.float32)
        return wage, wage

    def step(self, key, state, action):
        return Step(state, jnp.zeros(1), state[0], False, jax.random.bernoulli(key, 0.3))


class Dial(Env):
    """One step, whose best action is `best`. The reward is minus the distance from it, in units of `scale`."""

    observation_space = UNIT

    def __init__(self, low, high, best, scale):
        self.action_space, self.best, self.scale = spaces.Box(low, high, (1,), np.float32), best, scale

    def reset(self, key):
        return jnp.zeros(()), jnp.ones(1)

    def step(self, key, state, action):
        return Step(state, jnp.ones(1), -jnp.abs(action[0] - self.best) / self.scale, True)


class Awkward(Sampled):
    """Spaces that format version 1 read in another way than today's agents do. Its stored runs name this class."""

    def __init__(self, high=20.0):
        shapes = {"grey": (10, 10), "frames": (2, 3, 3, 1), "planes": (5, 3, 3), "bytes": (4,)}
        parts = {name: spaces.Box(0, 255, shape, np.uint8) for name, shape in shapes.items()}
        super().__init__(spaces.Dict(parts | {"privileged_state": UNIT}), spaces.Box(10, high, (1,)))

    def step(self, key, state, action):
        return Step(state, _sample(self.observation_space, key), action[0] / self.action_space.high[0], False)


class Engine(NamedTuple):
    drawn: jax.Array
    slow: jax.Array
    slower: jax.Array
    unread: jax.Array


class Lottery(Env):
    """Shows a number that each episode draws, and ends at a positive action. `slower` takes two steps to show."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = UNIT

    def __init__(self, offset=0.0):
        self.offset = offset

    def __tandemrl_hints__(self):
        return Hints(costly_reset=True, scratch=lambda path: path[-1].name != "drawn")

    def reset(self, key):
        drawn = self.offset + jax.random.uniform(key)
        return Engine(drawn, drawn + 1, drawn + 2, jnp.ones(5)), jnp.array([drawn, 0.0])

    def step(self, key, state, action):
        after = Engine(state.drawn, state.slower, state.drawn, state.unread * 2)
        return Step(after, jnp.array([state.drawn, state.slow]), 1.0, action[0] > 0)

    def render(self, state):
        return np.full((2, 2, 3), 100 * state.drawn, np.uint8)
