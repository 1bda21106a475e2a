"""The Gymnasium side of `tandemrl bench`. Async workers import this module, so it must import neither torch nor JAX."""

import math
import os
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

SIZE = 15
DOOR_COLUMNS = [0, 5, 10]
EMPTY, AGENT, WALL, GOAL = range(4)
MOVES = ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))
WORKER_BYTES = 256 * 2**20  # the memory allowed for each async worker


class NumpyDoors(gymnasium.Env):
    """Doors-v0 with its default parameters, as an ordinary Gymnasium env."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.MultiDiscrete(np.full(SIZE**2, 4), dtype=np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))
        self.grid = np.full((SIZE, SIZE), EMPTY, np.uint8)
        self.grid[SIZE // 2] = WALL
        self.grid[SIZE // 2, DOOR_COLUMNS] = EMPTY
        self.agent = (SIZE - 1, 0)
        self.goal = (0, 0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        column, goal_column = self.np_random.integers(SIZE, size=2).tolist()
        self.agent = (SIZE - 1, column)
        self.goal = (0, goal_column)
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        before = math.dist(self.agent, self.goal)
        down, right = MOVES[action]
        row, column = self.agent[0] + down, self.agent[1] + right
        if 0 <= row < SIZE and 0 <= column < SIZE and self.grid.item(row, column) != WALL:
            self.agent = row, column
        return self._observe(), before - math.dist(self.agent, self.goal), self.agent == self.goal, False, {}

    def _observe(self) -> np.ndarray:
        grid = self.grid.copy()
        grid[self.goal] = GOAL
        grid[self.agent] = AGENT
        return grid.ravel()


def make_env(env_id: str) -> gymnasium.Env:
    """The env and its time limit, without the checking wrappers of `gymnasium.make`, which would only slow it."""
    return TimeLimit(NumpyDoors(), 35) if env_id == "Doors-v0" else TimeLimit(CartPoleEnv(), 500)


def make_sync(env_id: str, num_envs: int) -> SyncVectorEnv:
    """Envs that step one after another, in this process."""
    return SyncVectorEnv([partial(make_env, env_id)] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)


def make_async(env_id: str, num_envs: int) -> AsyncVectorEnv:
    """Envs that step in a process each."""
    # A process forked after JAX has run can hang.
    makers = [partial(make_env, env_id)] * num_envs
    return AsyncVectorEnv(makers, context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def async_limit() -> int:
    """The most worker processes worth starting on this machine."""
    limit = min(8 * cores(), 64)
    if hasattr(os, "sysconf"):
        limit = min(limit, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // WORKER_BYTES)
    return limit
