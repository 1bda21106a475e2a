"""What the DQN and the SAC share: a NumPy replay memory with the field names of CleanRL's, and their printing."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor


class Samples(NamedTuple):
    """A batch of transitions. Discrete actions, rewards and dones are columns, of shape `[batch_size, 1]`."""

    observations: Tensor
    next_observations: Tensor
    actions: Tensor
    rewards: Tensor
    dones: Tensor


class NumpyReplay:
    """The latest transitions of one env."""

    def __init__(self, capacity: int, envs: VectorEnv) -> None:
        obs = envs.single_observation_space.shape
        action = envs.single_action_space
        self._capacity = capacity
        self._added = 0
        self._fields = [
            np.zeros((capacity, *obs), np.float32),
            np.zeros((capacity, *obs), np.float32),
            np.zeros((capacity, *(action.shape or (1,))), action.dtype),
            np.zeros((capacity, 1), np.float32),
            np.zeros((capacity, 1), np.float32),
        ]

    def add(self, *transition: np.ndarray) -> None:
        """Stores one step, given in the order of `Samples`."""
        for field, value in zip(self._fields, transition, strict=True):
            field[self._added % self._capacity] = value[0]
        self._added += 1

    def sample(self, batch_size: int) -> Samples:
        """Transitions drawn uniformly."""
        rows = np.random.randint(min(self._added, self._capacity), size=batch_size)
        return Samples(*(torch.from_numpy(field[rows]) for field in self._fields))


class Log:
    """Prints each episode's return, and the speed."""

    def __init__(self) -> None:
        self.returns: list[float] = []
        self._start = time.perf_counter()

    def episodes(self, global_step: int, returns: Iterable[float]) -> None:
        """Notes the returns of the episodes that have just ended, if any have."""
        for episodic_return in map(float, returns):
            self.returns.append(episodic_return)
            print(f"global_step={global_step}, episodic_return={episodic_return:.1f}")

    def speed(self, steps: int) -> None:
        """Prints the env steps a second since the start."""
        print("SPS:", int(steps / (time.perf_counter() - self._start)))
