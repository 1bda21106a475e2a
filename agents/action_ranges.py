"""The ranges of continuous actions: which bounds are real, and the maps between a network's units and the env's."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tandemrl.agents.legacy import is_legacy

UNBOUNDED = 1e6
"""Envs write "no bound" as a huge number as often as infinity. From this size on, a bound is read so."""
RESCALES = "rescales_actions"
"""Marks a `Rescaling` module in the metadata of a state dict."""
_ORDER_OF_ONE = 0.25, 4.0


def real_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The bounds of an action space, with infinity for each that stands for "no bound".

    Size counts against the other bound where both have one sign, so that a range from 2e6 to 3e6 stays as it is.
    """
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    if is_legacy():
        return low, high
    no_low = low / UNBOUNDED <= np.minimum(high, -1)
    no_high = high / UNBOUNDED >= np.maximum(low, 1)
    return np.where(no_low, -np.inf, low), np.where(no_high, np.inf, high)


def is_bounded(space: spaces.Box) -> bool:
    """Whether all of `real_bounds` are finite."""
    return bool(np.isfinite(real_bounds(space)).all())


class ActionRange(nn.Module):
    """Maps actions in [-1, 1], of shape [batch, size], to the bounds and the shape of a Box."""

    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self.register_buffer("centre", torch.tensor((space.high + space.low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((space.high - space.low) / 2, dtype=torch.float32))

    def forward(self, unit: Tensor) -> Tensor:
        return torch.addcmul(self.centre, unit.reshape(-1, *self.centre.shape), self.radius)

    def to_unit(self, action: Tensor) -> Tensor:
        """The inverse of calling it, but in the shape of `action`."""
        return (action - self.centre) / self.radius


class Rescaling(nn.Module):
    """The base of a network whose units for actions are given by `range`, which is None if they are the env's.

    After a warm start on other bounds it has a range all the same, so it takes any that its state dict has.
    """

    range: ActionRange | None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})[RESCALES] = True

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if getattr(self, "range", None) is None and (centre := state.get(f"{prefix}range.centre")) is not None:
            self.range = ActionRange(spaces.Box(-1, 1, tuple(centre.shape))).to(next(self.parameters()).device)
        super()._load_from_state_dict(state, prefix, *others)


def rescaling(space: spaces.Box) -> ActionRange | None:
    """The map from values of order 1 to the actions of `space`, or `None` if its own units are of that order.

    They are if each range is centred on 0 with a bound between 1/4 and 4, as in the tasks that CleanRL's settings are
    for, or has no bounds. Of a range with one bound, [-1, 1] goes to the legal stretch of that length nearest to 0.
    """
    if is_legacy():
        return None
    low, high = real_bounds(space)
    bounded = np.isfinite(low) & np.isfinite(high) & (high > low)
    nearest = np.clip(0.0, low + 1, high - 1)
    low, high = np.where(bounded, low, nearest - 1), np.where(bounded, high, nearest + 1)
    smallest, largest = _ORDER_OF_ONE
    if ((low == -high) & (high >= smallest) & (high <= largest)).all():
        return None
    return ActionRange(spaces.Box(low, high, dtype=np.float64))
