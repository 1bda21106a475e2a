"""Carries each parameter's `.grad` through a lowered call.

A backward pass binds a new tensor to `.grad`, and a compiled program can only write into memory it knows. So each
gradient that takes part gets one lasting tensor, which holds the incoming value before a call, then the outgoing one.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.counterparts import Counterparts
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder

Grads = dict[Tensor, Tensor | None]


class _Slot(NamedTuple):
    """A parameter with its gradient's lasting tensor. `cleared` says that the call leaves `.grad` as None."""

    parameter: Tensor
    tensor: Tensor
    cleared: bool


class Gradients:
    """What one recorded call did to the gradients.

    Build it while the recorder is still on, since it records the copies into the lasting tensors.

    Args:
        recorder: The recorder of the call.
        before: Each parameter's `.grad` before the call.
    """

    def __init__(self, recorder: Recorder, before: Grads) -> None:
        self.produced: list[Tensor] = []
        """Parameters that the call leaves with a new gradient. For them, no incoming gradient is the same as zero."""
        self._slots: list[_Slot] = []
        self._had_none: list[tuple[Tensor, bool]] = []
        for parameter, incoming in before.items():
            outgoing = parameter.grad
            buffer = None if incoming is None else recorder.buffer_of(incoming)
            if outgoing is not None and (outgoing is not incoming or buffer in recorder.written):
                self.produced.append(parameter)
            else:
                self._had_none.append((parameter, incoming is None))
            if incoming is None or (outgoing is incoming and buffer is None):
                continue
            if outgoing is None:
                incoming.zero_()
            elif outgoing is not incoming:
                incoming.copy_(outgoing.detach())
            self._slots.append(_Slot(parameter, incoming, cleared=outgoing is None))

    def moved(self, other: Counterparts) -> "Gradients":
        """The same, for the counterparts of these parameters."""
        moved = copy.copy(self)
        slots = [_Slot(other.of(parameter), other.or_copy(grad), cleared) for parameter, grad, cleared in self._slots]
        had_none = [(other.of(parameter), none) for parameter, none in self._had_none if parameter in other]
        vars(moved).update(produced=list(map(other.of, self.produced)), _slots=slots, _had_none=had_none)
        return moved

    def fit(self) -> bool:
        """Whether the gradients that are present now are the ones that the recording met."""
        return all((parameter.grad is None) is had_none for parameter, had_none in self._had_none)

    def load(self) -> None:
        """Before a call, brings the present gradients into the lasting tensors."""
        elsewhere = [(tensor, grad) for parameter, tensor, _ in self._slots if (grad := parameter.grad) is not tensor]
        if not elsewhere:
            return
        if absent := [tensor for tensor, grad in elsewhere if grad is None]:
            torch_compat.foreach_zero_(absent)
        if present := [(tensor, grad) for tensor, grad in elsewhere if grad is not None]:
            with torch.no_grad():
                torch_compat.foreach_copy_(*zip(*present, strict=True))

    def store(self) -> None:
        """After a call, binds each `.grad` as the function would have."""
        for parameter, tensor, cleared in self._slots:
            if cleared or parameter.grad is not tensor:
                parameter.grad = None if cleared else tensor


def stand_ins(parameters: list[Tensor]) -> Grads:
    """The lasting tensors for gradients that a call produces, holding their present values."""
    return {p: torch.zeros_like(p) if p.grad is None else p.grad.detach().clone() for p in parameters}
