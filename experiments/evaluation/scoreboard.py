"""The scores of an evaluation in progress."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

BYTES_PER_EPISODE = 33
"""Its return, length and flag, and two more numbers while their deviation is taken."""


class Scoreboard:
    """Shares the episodes out among lanes, and enters each one's score when it ends.

    Lane `i` of `n` has the episodes `i`, `i + n` and so on. Taking the first ones to end would favour short episodes.
    One env plays each lane. If there are fewer envs than lanes, they play them in waves.

    Attributes:
        playing: The number of each env's current episode.
        remaining: How many episodes the envs still owe in this wave.
    """

    def __init__(self, episodes: int, lanes: int) -> None:
        self.returns = np.zeros(episodes)
        self.lengths = np.zeros(episodes, np.int64)
        self.terminated = np.zeros(episodes, bool)
        self.playing = np.arange(0)
        self.remaining = 0
        self._episodes = episodes
        self._lanes = lanes

    def begin(self, first_lane: int, num_envs: int) -> np.ndarray:
        """Gives the lanes from `first_lane` on to `num_envs` envs. Returns how many episodes each owes."""
        lanes = np.arange(first_lane, first_lane + num_envs)
        self.playing = np.where(lanes < self._lanes, lanes, self._episodes)
        owed = -((self.playing - self._episodes) // self._lanes)
        self.remaining = int(owed.sum())
        return owed

    def add(self, rows: Mapping[str, Tensor]) -> None:
        """Enters the episodes that ended in one step, or in a rollout."""

        def column(name: str) -> np.ndarray:
            return rows[name].numpy(force=True).reshape(-1, len(self.playing))

        terminated = column("terminated")
        ended = (terminated | column("truncated")) & (self.playing < self._episodes)
        for step in np.flatnonzero(ended.any(1)):
            scored = ended[step] & (self.playing < self._episodes)
            episodes = self.playing[scored]
            self.returns[episodes] = column("episode_return")[step, scored]
            self.lengths[episodes] = column("episode_length")[step, scored]
            self.terminated[episodes] = terminated[step, scored]
            self.playing[scored] += self._lanes
            self.remaining -= len(episodes)
