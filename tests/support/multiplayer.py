"""A team and a game whose right values are known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import tandemrl


class Relay(tandemrl.Env):
    """Agent i plays i + 1 steps, and earns 1 in each for naming the cue that it sees. Afterwards it is fed rubbish."""

    num_agents = 3
    observation_space = spaces.Box(-1, 3, (2,))  # the cue, and the agent's steps left

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, key):
        return self.observed(key, jnp.arange(1, 4))

    def step(self, key, state, action):
        cue, left = state
        state, obs = self.observed(key, left - 1)
        right = (action.reshape(3) > 0) == cue
        info = {"right": right[2], "health": jnp.where(left > 0, 1.0, -99.0)}
        return tandemrl.Step(state, obs, jnp.where(left > 0, right, jnp.nan), left == 1, info=info)

    def observed(self, key, left):
        cue = jax.random.bernoulli(key, shape=(3,))
        return (cue, left), jnp.where(left[:, None] < 0, jnp.nan, jnp.stack([2.0 * cue - 1, left], 1))

    def render(self, state):
        return np.full((8, 8, 3), 60 * state[1][2], np.uint8)


class Recall(tandemrl.Env):
    """Each agent sees a cue of its own once, and has to name it two steps later."""

    num_agents = 2
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, key):
        cue = jax.random.bernoulli(key, shape=(2,))
        return (cue, 0), 2.0 * cue[:, None] - 1

    def step(self, key, state, action):
        cue, time = state
        return tandemrl.Step((cue, time + 1), jnp.zeros((2, 1)), (time == 2) * (action == cue), time == 2)


class Stones(tandemrl.Env):
    """The players take one stone or two, and the last stone pays 1. Taking two costs 0.25. Whoever leaves three or six
    moves again."""

    most = 7
    observation_space = spaces.Dict({"pile": spaces.Discrete(most + 1), "action_mask": spaces.MultiBinary(2)})
    action_space = spaces.Discrete(2)

    def reset(self, key):
        pile, player = jax.random.randint(key, (2,), jnp.array([1, 0]), jnp.array([self.most + 1, 2]))
        return (pile, player), self.observed(pile)

    def step(self, key, state, action):
        pile = state[0] - 1 - action
        player = jnp.where(pile % 3 == 0, state[1], 1 - state[1])
        return tandemrl.Step((pile, player), self.observed(pile), (pile == 0) - 0.25 * action, pile == 0)

    def player_to_move(self, state):
        return state[1]

    def observed(self, pile):
        return {"pile": pile, "action_mask": pile > jnp.arange(2)}

    def render(self, state):
        return np.full((8, 8, 3), 30 * state[0], np.uint8)


@functools.cache
def solved_stones(pile, gamma):
    """The value of each legal move, by minimax."""

    def value(move):
        left = pile - 1 - move
        later = gamma * max(solved_stones(left, gamma)) * (1 if left % 3 == 0 else -1) if left else 1
        return later - 0.25 * move

    return [value(move) for move in range(min(pile, 2))]
