"""Keeps the agents that are out of the game from teaching anything, whatever learns from the rollout."""

from typing import Any

import torch
from torch import Tensor

from tandemrl.bridge.interop import trees
from tandemrl.jaxenvs.wrappers.players import IN_PLAY


def with_stand_ins(entries: dict[str, Any], agents: int) -> dict[str, Any]:
    """A team's rollout, in which each step of an agent that is out is a copy of its first teammate's in play.

    That teammate changes only when its own episode ends. So every row still holds consecutive steps up to each end,
    as returns and replay memories need.
    """
    in_play = entries[IN_PLAY].reshape(-1, agents)
    own = torch.arange(in_play.numel(), device=in_play.device).view(in_play.shape)
    first = torch.where(in_play, own, own[:, -1:]).amin(1, keepdim=True)
    sources = torch.where(in_play, own, first).flatten()

    def copied(entry: Tensor) -> Tensor:
        return entry.flatten(0, 1).index_select(0, sources).view(entry.shape)

    return trees.map_tensors(copied, entries) | {IN_PLAY: entries[IN_PLAY]}
