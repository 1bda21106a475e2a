"""When updates fall due, and how ε and the learning rate fall.

A schedule takes one step, or the array of steps that `Round.plan` gives, and returns a value for each.
"""

from typing import Any, Protocol

import numpy as np
import torch

from tandemrl.bridge.nested.count import Count


class _RunLength(Protocol):
    """The options of a `Config` that say how long its run and its schedules are."""

    @property
    def total_timesteps(self) -> int: ...
    @property
    def schedule_timesteps(self) -> int | None: ...


class _UpdateSchedule(_RunLength, Protocol):
    """The options of a `Config` that say when an agent with a replay memory makes its updates."""

    @property
    def learning_starts(self) -> int: ...
    @property
    def train_frequency(self) -> int: ...
    @property
    def gradient_steps(self) -> int: ...


class _TargetSchedule(_UpdateSchedule, Protocol):
    """The options of a `Config` that say when a target network moves, and how far."""

    @property
    def target_network_frequency(self) -> int: ...
    @property
    def tau(self) -> float: ...


class _EpsilonSchedule(_RunLength, Protocol):
    """The options of a `Config` that say how ε-greedy exploration falls."""

    @property
    def start_e(self) -> float: ...
    @property
    def end_e(self) -> float: ...
    @property
    def exploration_fraction(self) -> float: ...


def updates_due(config: _UpdateSchedule, step: Any) -> Any:
    """The number of updates that belong to a run's first `step` transitions, however many envs made them.

    A round of `gradient_steps` updates falls due at each multiple of `train_frequency` after `learning_starts`.
    """
    last_round = _least(step, config.total_timesteps) // config.train_frequency
    warmup_rounds = config.learning_starts // config.train_frequency
    return (last_round - _least(last_round, warmup_rounds)) * config.gradient_steps


def updates_in_a_round(config: _UpdateSchedule, rollout: int) -> int:
    """The most updates that can fall due during one rollout of this many transitions."""
    rounds = -(-rollout // config.train_frequency)
    return min(rounds * config.gradient_steps, updates_due(config, config.total_timesteps))


def due(config: _UpdateSchedule, step: Any, updates: int, rollout: int, group: int = 1) -> Count:
    """How many updates a round has to make. Its `value` is for `train`, and its `rows` for the round itself.

    Args:
        step: The transitions so far, with the round's own.
        updates: The updates before the round, or before the block's first round.
        rollout: The transitions of one round.
        group: Counts whole groups of so many updates. A part of a group waits for the next round.
    """
    most = updates_in_a_round(config, rollout)
    groups = (updates_due(config, step) - _least(updates_due(config, step), updates)) // group
    if isinstance(groups, np.ndarray):  # The earlier rounds of the block have made theirs.
        groups[1:] = groups[1:] - groups[:-1]
    return Count(groups, most=-(-most // group))


def made_before(due: Count, updates: int, group: int = 1) -> np.ndarray:
    """The number of updates before each round of a block, if there were `updates` before its first."""
    return updates + (np.cumsum(due.value) - due.value) * group


def target_rates(config: _TargetSchedule, first: int, count: int, device: torch.device | None = None) -> torch.Tensor:
    """How far the target network moves after each of `count` updates, the earliest of which is number `first`.

    `target_network_frequency` counts transitions. So a rate is 0 unless a move falls due between the transition that
    its update belongs to and that of the next update. If several fall due, they are made as one.
    """
    numbers = first + torch.arange(count + 1, device=device)
    first_round = config.learning_starts // config.train_frequency + 1
    steps = (first_round + numbers // config.gradient_steps) * config.train_frequency
    moves_before = (steps - 1) // config.target_network_frequency
    return 1 - (1 - config.tau) ** moves_before.diff()


def horizon(config: _RunLength) -> int:
    """The step at which the schedules end. A run that is extended keeps it."""
    return config.schedule_timesteps or config.total_timesteps


def share_left(config: _RunLength, step: Any) -> Any:
    """The share of the schedule that lies after `step`. It falls linearly from 1 to 0, and stays there."""
    return 1 - _least(step / horizon(config), 1.0)


def epsilon_at(config: _EpsilonSchedule, step: Any) -> Any:
    """ε, the chance of a random action. It falls linearly from `start_e` to `end_e`, and stays there."""
    duration = config.exploration_fraction * horizon(config)
    falling = config.start_e + (config.end_e - config.start_e) * step / (duration or 1)
    epsilon = np.where(step >= duration, config.end_e, falling)
    return epsilon if epsilon.ndim else float(epsilon)


def _least(numbers: Any, limit: float) -> Any:
    return np.minimum(numbers, limit) if isinstance(numbers, np.ndarray) else min(numbers, limit)


def set_learning_rate(optimizer: torch.optim.Optimizer, value: float) -> None:
    """Sets the learning rate of every parameter group. A compiled update follows it without compiling again."""
    for group in optimizer.param_groups:
        group["lr"] = value
