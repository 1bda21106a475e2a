"""Running statistics for observations and rewards. They are buffers, and change only in `observe`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tandemrl.agents import ranks

_CLIP = 10.0
_EPSILON = 1e-8


class Moments(nn.Module):
    """The mean and variance of all that it has observed; 0 and 1 before that. Calling it standardises and clips."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("var", torch.ones(shape))

    def observe(self, values: Tensor) -> None:
        """Pools two samples' moments. Chan, Golub and LeVeque, 1979."""
        values = ranks.joined(values.reshape(-1, *self.mean.shape).float())
        var, mean = torch.var_mean(values, 0, correction=0)
        share, shift = len(values) / self.count.add_(len(values)), mean - self.mean
        self.var.lerp_(var, share).add_(share * (1 - share) * shift.square())
        self.mean.lerp_(mean, share)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * (self.var + _EPSILON).rsqrt()).clamp(-_CLIP, _CLIP)


class ObservationNormalizer(nn.Module):
    """Standardises the parts of an observation that are floats. With `enabled=False` it changes nothing."""

    def __init__(self, space: gymnasium.Space, enabled: bool) -> None:
        super().__init__()
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        self.keys = tuple(parts)
        self.parts = nn.ModuleList(ObservationNormalizer(part, enabled) for part in parts.values())
        floats = isinstance(space, spaces.Box) and space.low.dtype.kind == "f"
        self.moments = Moments(space.shape or ()) if enabled and floats else None

    def observe(self, obs: Any) -> None:
        if self.moments is not None:
            self.moments.observe(obs)
        part: Any
        for key, part in zip(self.keys, self.parts, strict=True):
            part.observe(obs[key])

    def forward(self, obs: Any) -> Any:
        if self.keys:
            return {key: part(obs[key]) for key, part in zip(self.keys, self.parts, strict=True)}
        return obs if self.moments is None else self.moments(obs)


class RewardScaler(nn.Module):
    """Divides rewards by the deviation of the discounted return so far, so that values are of order 1."""

    discounted: Tensor

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma, self.moments = gamma, Moments()
        self.register_buffer("discounted", torch.zeros(num_envs))

    def observe(self, reward: Tensor, ended: Tensor) -> None:
        """Takes consecutive rollouts, of shape [steps, envs]."""
        returns, kept = reward.clone(), self.gamma * ~ended
        returns[0] += self.discounted
        for before, keep, now in zip(returns, kept, returns[1:], strict=False):
            now.addcmul_(keep, before)
        self.discounted.copy_(kept[-1] * returns[-1])
        self.moments.observe(returns)

    def forward(self, reward: Tensor) -> Tensor:
        return (reward * (self.moments.var + _EPSILON).rsqrt()).clamp(-_CLIP, _CLIP)
