"""Reads numbers from a device. Each read makes the host wait for the device, so those of a round are made together."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tandemrl.bridge.interop import devices

_MOST_WAITING = 256  # a check holds on to the tensors that it is about


class _Checks(threading.local):
    """The checks of one thread that wait for their numbers."""

    def __init__(self) -> None:
        self.postponed = False
        self.waiting: list[tuple[Sequence[Tensor], Callable[..., None]]] = []


_checks = _Checks()


def check(scalars: Sequence[Tensor], judge: Callable[..., None]) -> None:
    """Calls `judge`, which may raise, with the scalars' values: at once, or inside `one_round` with the next `read`."""
    if not _checks.postponed:
        judge(*[scalar.item() for scalar in scalars])
        return
    _checks.waiting.append((scalars, judge))
    if len(_checks.waiting) >= _MOST_WAITING:
        read([])


def are_postponed() -> bool:
    """Whether a check that is made now would wait."""
    return _checks.postponed


def read(scalars: Sequence[Tensor]) -> list[float]:
    """The values of one-element tensors, in one transfer with those of the waiting checks, which are judged first."""
    waiting, _checks.waiting = _checks.waiting, []
    values = iter(_transfer([*(scalar for checked, _ in waiting for scalar in checked), *scalars]))
    for checked, judge in waiting:
        judge(*[next(values) for _ in checked])
    return list(values)


def read_all(vector: Tensor) -> list[float]:
    """`read`, for the elements of one tensor."""
    if devices.is_asynchronous(vector.device):
        return read([vector])
    read([])
    return vector.tolist()


@contextmanager
def one_round() -> Iterator[None]:
    """A context in which checks wait for a `read`, or else for its end.

    A check that fails takes the place of any error that came after it, since it is likely to be the cause.
    """
    before, _checks.postponed = _checks.postponed, True
    try:
        yield
    finally:
        _checks.postponed = before
        read([])


@contextmanager
def at_once() -> Iterator[None]:
    """A context in which no check waits. Those that were waiting are judged first."""
    read([])
    before, _checks.postponed = _checks.postponed, False
    try:
        yield
    finally:
        _checks.postponed = before


def _transfer(tensors: list[Tensor]) -> list[float]:
    """The elements of all the tensors, in order."""
    read = {}
    for device in {tensor.device for tensor in tensors}:
        # The first part makes the others float64 too, which holds all of them exactly.
        parts = [tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors if tensor.device == device]
        read[device] = iter(torch.cat([torch.zeros(1, dtype=torch.float64, device=device), *parts]).tolist()[1:])
    return [value for tensor in tensors for value in itertools.islice(read[tensor.device], tensor.numel())]
