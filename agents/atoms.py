"""Distributions of the return, as probabilities on evenly spaced atoms. Bellemare et al., 2017."""

import torch
from torch import Tensor, nn

from tandemrl.agents.ranks import average_over_ranks


class Atoms(nn.Module):
    """So many evenly spaced returns, from `low` to `high`. They are its buffer `z`.

    Its methods take a batch of distributions, as `probabilities` on some `returns`, both of shape [batch, atoms].
    """

    z: Tensor

    def __init__(self, low: float, high: float, count: int) -> None:
        super().__init__()
        self.register_buffer("z", torch.linspace(low, high, count))

    def project(self, probabilities: Tensor, returns: Tensor) -> Tensor:
        """Shares the probability of each return between the two atoms beside it, or gives it to the nearest end."""
        last = len(self.z) - 1
        place = ((returns - self.z[0]) * (last / (self.z[-1] - self.z[0]))).clamp(0, last)
        below = place.long().clamp(0, last - 1)
        to_above = probabilities * (place - below)
        target = torch.zeros_like(probabilities).scatter_add(1, below, probabilities - to_above)
        return target.scatter_add(1, below + 1, to_above)

    def widen(self, probabilities: Tensor, returns: Tensor) -> None:
        """Moves each end outwards by the mean amount that `project` would cut off there."""
        below = (probabilities * (returns - self.z[0]).clamp(max=0)).sum(1).mean()
        above = (probabilities * (returns - self.z[-1]).clamp(min=0)).sum(1).mean()
        average_over_ranks([below, above])
        self.z.add_(below.lerp(above, torch.linspace(0, 1, len(self.z), device=self.z.device)))
