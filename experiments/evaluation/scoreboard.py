"""The scores of an evaluation in progress."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

BYTES_PER_EPISODE = 33
"""Its return, length and flag, and two more numbers while their deviation is taken."""


class Scoreboard:
    """Shares the episodes out among lanes, and enters each one's score when it ends.

    Lane `i` of `n` has the episodes `i`, `i + n` and so on. Taking the first ones to end would favour short episodes.
    One env plays each lane. If there are fewer envs than lanes, they play them in waves. A team's episode ends with
    its last agent's, and its return is the mean of theirs.

    Attributes:
        playing: The number of each env's current episode.
        remaining: How many episodes the envs still owe in this wave.
    """

    def __init__(self, episodes: int, lanes: int, agents: int = 1) -> None:
        self.returns = np.zeros(episodes)
        self.lengths = np.zeros(episodes, np.int64)
        self.terminated = np.zeros(episodes, bool)
        self.playing = np.arange(0)
        self.remaining = 0
        self._episodes = episodes
        self._lanes = lanes
        self._agents = agents

    def begin(self, first_lane: int, num_envs: int) -> np.ndarray:
        """Gives the lanes from `first_lane` on to `num_envs` envs. Returns how many episodes each row owes."""
        lanes = np.arange(first_lane, first_lane + num_envs)
        self.playing = np.where(lanes < self._lanes, lanes, self._episodes)
        owed = -((self.playing - self._episodes) // self._lanes)
        self.remaining = int(owed.sum())
        return owed.repeat(self._agents)

    def add(self, rows: Mapping[str, Tensor]) -> None:
        """Enters the episodes that ended in one step, or in a rollout."""

        def column(name: str) -> np.ndarray:
            return rows[name].numpy(force=True).reshape(-1, len(self.playing), self._agents)

        terminated = np.all(column("terminated"), axis=2)
        ended = (terminated | column("truncated")[..., 0]) & (self.playing < self._episodes)
        for step in np.flatnonzero(ended.any(1)):
            scored = ended[step] & (self.playing < self._episodes)
            episodes = self.playing[scored]
            self.returns[episodes] = column("episode_return")[step, scored].mean(1)
            self.lengths[episodes] = column("episode_length")[step, scored, 0]
            self.terminated[episodes] = terminated[step, scored]
            self.playing[scored] += self._lanes
            self.remaining -= len(episodes)
