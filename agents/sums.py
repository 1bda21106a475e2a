"""Discounted sums along a rollout, as in returns and advantages."""

import torch
from torch import Tensor

from tandemrl.bridge.interop import devices
from tandemrl.bridge.jit import jit
from tandemrl.bridge.lowering.recording.recording import is_recording


def discounted_sums(terms: Tensor, factors: Tensor) -> Tensor:
    """x_t = terms_t + factors_t x_t+1, from the last step back. All three have the shape [steps, envs]."""
    if devices.is_asynchronous(terms.device):
        return _by_doubling(terms, factors)
    if not is_recording():
        sums = terms.clone()
        for t in reversed(range(len(sums) - 1)):
            sums[t].addcmul_(factors[t], sums[t + 1])
        return sums

    # A compiled function would unroll that loop, and keeps this one.
    later = torch.zeros_like(terms[0])

    def step(term: Tensor, factor: Tensor) -> Tensor:
        return later.copy_(torch.addcmul(term, factor, later))

    return jit(step).scan(terms.flip(0), factors.flip(0)).flip(0)


def _by_doubling(terms: Tensor, factors: Tensor) -> Tensor:
    """For a GPU, in log₂(steps) passes: x_t = terms_t + factors_t x_t+span holds throughout, as the span doubles."""
    span = 1
    while span < len(terms):
        terms = torch.cat([terms[:-span].addcmul(factors[:-span], terms[span:]), terms[-span:]])
        factors = torch.cat([factors[:-span] * factors[span:], factors[-span:]])
        span *= 2
    return terms
