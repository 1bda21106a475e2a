"""Modules that rescale observations and rewards by running statistics.

The statistics are buffers, so they are saved with the module. Only `observe` changes them.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import gymnasium
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tandemrl.agents import ranks
from tandemrl.agents.observations import MASK, PRIVILEGED, Observation
from tandemrl.agents.sums import discounted_sums

_CLIP = 10.0
_EPSILON = 1e-8
_MOST_COUNTED = 2_000_000_000
"""A compiled program counts in 32 bits. Beyond this, the oldest values slowly lose their weight."""


class Moments(nn.Module):
    """A running mean and variance, which start at 0 and 1. Calling it standardises values and clips them to ±10."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("var", torch.ones(shape))

    def observe(self, values: Tensor) -> None:
        """Takes in values of shape [..., *shape] from every rank, by the rule of Chan, Golub and LeVeque (1979)."""
        values = ranks.joined(values.reshape(-1, *self.mean.shape).float())
        var, mean = torch.var_mean(values, 0, correction=0)
        self.count.clamp_(max=_MOST_COUNTED).add_(len(values))
        share = len(values) / self.count
        shift = mean - self.mean
        self.var.lerp_(var, share).add_(share * (1 - share) * shift.square())
        self.mean.lerp_(mean, share)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * (self.var + _EPSILON).rsqrt()).clamp(-_CLIP, _CLIP)


class ObservationNormalizer(nn.Module):
    """Standardises the parts of an observation that are floats, but no action mask.

    With `enabled=False` it changes nothing. Calling it needs no "privileged_state", which a deployed policy lacks.
    """

    def __init__(self, space: gymnasium.Space, enabled: bool) -> None:
        super().__init__()
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        self.keys = tuple(parts)
        self.parts = nn.ModuleList(ObservationNormalizer(part, enabled and key != MASK) for key, part in parts.items())
        is_float = isinstance(space, spaces.Box) and space.low.dtype.kind == "f"
        self.moments = Moments(space.shape or ()) if enabled and is_float else None

    def observe(self, obs: Observation) -> None:
        """Adds observations, with any leading axes, to the statistics."""
        if not isinstance(obs, Tensor):
            for key, part in zip(self.keys, self.parts, strict=True):
                cast(ObservationNormalizer, part).observe(obs[key])
        elif self.moments is not None:
            self.moments.observe(obs)

    def forward(self, obs: Observation) -> Observation:
        if self.keys and not isinstance(obs, Tensor):
            absent = PRIVILEGED if obs.get(PRIVILEGED, None) is None else None
            return {key: part(obs[key]) for key, part in zip(self.keys, self.parts, strict=True) if key != absent}
        return obs if self.moments is None else self.moments(obs)


def observe_all(parts: Iterable[object], obs: Observation) -> None:
    """Adds observations to every normalizer in the networks among `parts`, so that all have the same statistics."""
    for part in parts:
        if isinstance(part, ObservationNormalizer):
            part.observe(obs)
        elif isinstance(part, nn.Module):
            observe_all(part.children(), obs)


class RewardScaler(nn.Module):
    """Divides rewards by the running standard deviation of the discounted return, so that values are of order 1."""

    discounted: Tensor
    """What each env's unfinished episode adds to its next discounted return."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.moments = Moments()
        self.register_buffer("discounted", torch.zeros(num_envs))

    def observe(self, reward: Tensor, ended: Tensor) -> None:
        """Takes in a rollout, which must follow on from the previous one.

        Args:
            reward: The rewards, of shape [steps, envs].
            ended: Whether each step was the last of its episode, of shape [steps, envs].
        """
        terms = reward.clone()
        discounts = self.gamma * ~ended
        terms[0] += self.discounted
        returns = discounted_sums(terms.flip(0), discounts.roll(1, 0).flip(0)).flip(0)  # from the first step on
        self.discounted.copy_(discounts[-1] * returns[-1])
        self.moments.observe(returns)

    def forward(self, reward: Tensor) -> Tensor:
        return (reward * (self.moments.var + _EPSILON).rsqrt()).clamp(-_CLIP, _CLIP)
