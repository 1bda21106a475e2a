"""Gymnasium envs whose right handling is easy to see. Importing this registers them."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Gates(gymnasium.Env):
    """One of four gates is open, and the others would pay more. `gives` says how it hands out its mask."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(4)
    illegal = 0
    """How many illegal actions all instances have been given."""

    def __init__(self, gives="info"):
        self.gives = gives
        if gives == "method":
            self.action_masks = lambda: (np.arange(4) == self.open).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(first=True)

    def step(self, action):
        Gates.illegal += int(action != self.open)
        reward = float(action != self.open)
        obs, info = self._draw()
        return obs, reward, False, False, info

    def _draw(self, first=False):
        self.open = self.np_random.integers(4)
        mask = (np.arange(4) == self.open).astype(np.int8)
        given = {"info": mask, "logits": 1e9 * (mask - 1), "short": mask[:3], "late": None if first else mask}
        info = {} if given.get(self.gives) is None else {"action_mask": given[self.gives]}
        return self.np_random.random(2, np.float32), info


class Levels(gymnasium.Env):
    """Twelve numbers between 0 and 1, which a stack of twelve makes look like a grey image."""

    observation_space, action_space = spaces.Box(0, 1, (12,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(12, np.float32), {}

    def step(self, action):
        return self.np_random.random(12, np.float32), float(action[0]), False, False, {}


gymnasium.register("Gates-v0", Gates, max_episode_steps=5)
gymnasium.register("Levels-v0", Levels, max_episode_steps=5)
gymnasium.register(
    "StackedLevels-v0", lambda: gymnasium.wrappers.FrameStackObservation(Levels(), 12), max_episode_steps=5
)
