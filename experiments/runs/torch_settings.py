"""Torch's settings for the whole process, which a run changes for as long as it lasts."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

_WORK_FOR_THREADS = 5_000_000
"""Policy weights times batch size. Below this, waking a second thread costs more than it saves."""


def default_threads(jit: bool, device: torch.device, policy: nn.Module, batch: int) -> int:
    """One thread where torch has little to do on the CPU, and otherwise as many as torch has now."""
    work = sum(weight.numel() for weight in policy.parameters()) * batch
    little = jit or work < _WORK_FOR_THREADS
    return 1 if little and device.type == "cpu" else torch.get_num_threads()


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """A context in which torch has so many intra-op threads."""
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextlib.contextmanager
def deterministic_cudnn(enabled: bool) -> Iterator[None]:
    """A context in which cuDNN is deterministic or not. XLA's programs follow that."""
    previous = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = previous
