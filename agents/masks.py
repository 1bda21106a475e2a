"""Action masks: reading one from an observation, keeping to it, and finding a state that allows nothing."""

from collections.abc import Mapping
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tandemrl._errors import InputError
from tandemrl.agents.observations import MASK, Observation, has_part
from tandemrl.bridge.lowering.recording import reports
from tandemrl.jaxenvs.spaces import space_bounds
from tandemrl.jaxenvs.wrappers.legal import AS_ONES_AND_ZEROS, NOTHING_LEGAL_ADVICE, LegalActions


def only_legal(values: Tensor, obs: Observation) -> Tensor:
    """The values of a `Discrete` space's actions, with the lowest float for each one that the mask in `obs` forbids.

    Unlike -inf, that float vanishes when a terminal state's discount of 0 multiplies it.

    Args:
        values: Q-values or logits, of shape [batch, actions].
        obs: Their observations, which need not have a mask.
    """
    mask = _mask_in(obs)
    if mask is None:
        return values
    return values.masked_fill(mask.reshape(values.shape) == 0, torch.finfo(values.dtype).min)


def random_legal(obs: Observation, like: Tensor, actions: int) -> Tensor:
    """For each observation, a uniform draw from the legal ones of `range(actions)`, shaped and placed as `like`."""
    if _mask_in(obs) is None:
        return torch.randint_like(like, actions)
    return only_legal(torch.rand(len(like), actions, device=like.device), obs).argmax(1)


class Choices(nn.Module):
    """The choices of a `Discrete`, `MultiDiscrete` or `MultiBinary` action, as a table with one row for each part.

    Rows are as long as the longest. Making it checks that the env's mask, if it has one, fits its actions.

    Attributes:
        size: The number of choices, summed over the parts.
        masked: Whether the observations have a mask.
    """

    exists: Tensor
    """Which places of the table are choices and not padding, of shape [parts, longest]."""
    positions: Tensor
    """Where each place lies when the parts are laid end to end, of shape [parts * longest]."""
    first: Tensor
    """The env's value for each part's first choice, in the shape of an action."""

    def __init__(self, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> None:
        super().__init__()
        low, high = space_bounds(action_space)
        counts = (high - low + 1).reshape(-1, 1)
        columns = np.arange(counts.max())
        exists = columns < counts
        positions = (counts.cumsum(0) - counts + columns) * exists
        self.size = int(counts.sum())
        self.padded = not exists.all()
        self.masked = has_part(observation_space, MASK)
        for name, table in (("exists", exists), ("positions", positions.reshape(-1)), ("first", low)):
            self.register_buffer(name, torch.tensor(table), persistent=False)

        self.mask_shape: tuple[int, ...] = ()
        if self.masked:
            mask_space = cast(spaces.Dict, observation_space)[MASK]
            LegalActions(mask_space, action_space)  # raises unless the mask fits
            self.mask_shape = cast(tuple[int, ...], mask_space.shape)

    def table(self, flat: Tensor) -> Tensor:
        """Values of shape [..., size], with the parts end to end, as a table of shape [..., parts, longest]."""
        if self.padded:
            flat = flat.index_select(-1, self.positions)
        return flat.unflatten(-1, self.exists.shape)

    def legal(self, obs: Observation) -> Tensor:
        """Which places of the table are legal, of shape [..., parts, longest]. Without a mask it is `exists`."""
        if not self.masked:
            return self.exists
        mask = _mask_in(obs)
        if mask is None:
            raise InputError(f'This policy needs the "{MASK}" among its observations.')
        allowed = mask != 0
        if len(self.mask_shape) == 1:
            return self.table(allowed) & self.exists
        return allowed.flatten(-len(self.mask_shape)).unflatten(-1, self.exists.shape) & self.exists

    def only_legal(self, flat: Tensor, obs: Observation) -> Tensor:
        """The `table` of `flat`, with the lowest float in each place that is padding or is forbidden."""
        table = self.table(flat)
        if not (self.masked or self.padded):
            return table
        return table.masked_fill(~self.legal(obs), torch.finfo(table.dtype).min)

    def action(self, columns: Tensor) -> Tensor:
        """The env's actions for a column of each row, of shape [batch, parts]."""
        return columns.reshape(len(columns), *self.first.shape) + self.first

    def check(self, rollout: Mapping[str, Any]) -> None:
        """Raises if a state of the rollout that is not terminal leaves a part of the action with no legal choice.

        It also raises for a negative entry. That is a mask to add to the logits, which would be read inverted.
        """
        if not self.masked:
            return
        if (mask := _mask_in(rollout["obs"])) is not None and mask.dtype.is_signed:
            lowest = mask.amin()
            reports.when(lowest < 0, _raise_for_negative, lowest)
        stuck = self._stuck(rollout["obs"])
        if "next_obs" in rollout.keys():  # noqa: SIM118  # `in` is slow on a TensorDict
            stuck = stuck | (self._stuck(rollout["next_obs"]) & ~rollout["terminated"].unsqueeze(-1))
        reports.when(stuck.any(), _raise_for_stuck, stuck)

    def _stuck(self, obs: Observation) -> Tensor:
        return ~self.legal(obs).any(-1)


def _raise_for_negative(lowest: Tensor) -> None:
    raise InputError(f'The env\'s "{MASK}" holds {lowest:g}. {AS_ONES_AND_ZEROS}')


def _raise_for_stuck(stuck: Tensor) -> None:
    *_, env, part = stuck.nonzero()[0].tolist()
    what = f"choice for part {part} of the action" if stuck.shape[-1] > 1 else "action"
    raise InputError(
        f'Env {env} reached a state that is not terminal, but whose "{MASK}" leaves no legal {what}. '
        + NOTHING_LEGAL_ADVICE
    )


def _mask_in(obs: Observation) -> Tensor | None:
    return None if isinstance(obs, Tensor) else cast("Tensor | None", obs.get(MASK, None))
