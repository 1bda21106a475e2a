"""Carries each parameter's `.grad` through a lowered call.

A backward pass binds a new tensor to `.grad`, and a compiled program can only write into memory it knows. So each
gradient that takes part gets one lasting tensor, which holds the incoming value before a call, then the outgoing one.
Between calls no `.grad` is bound to it, so a gradient that the user keeps changes only where it would in eager torch.
"""

import copy
from collections.abc import Iterable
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
    is_read: bool
    """Whether the call uses the incoming value."""
    is_new: bool
    """Whether it binds `.grad` anew. Otherwise it changes the present tensor in place."""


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
        self.slots: list[_Slot] = []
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
            if outgoing is not incoming:
                recorder.new_gradients.add(parameter)
            if outgoing is None:
                incoming.zero_()
            elif outgoing is not incoming:
                incoming.copy_(outgoing.detach())
            is_new = parameter in recorder.new_gradients
            self.slots.append(_Slot(parameter, incoming, outgoing is None, buffer is not None, is_new))

    def moved(self, other: Counterparts) -> "Gradients":
        """The same, for the counterparts of these parameters."""
        moved = copy.copy(self)
        slots = [_Slot(other.of(parameter), other.or_copy(grad), *flags) for parameter, grad, *flags in self.slots]
        had_none = [(other.of(parameter), none) for parameter, none in self._had_none if parameter in other]
        vars(moved).update(produced=list(map(other.of, self.produced)), slots=slots, _had_none=had_none)
        return moved

    def fit(self) -> bool:
        """Whether the gradients that are present now are the ones that the recording met."""
        return all((parameter.grad is None) is had_none for parameter, had_none in self._had_none)

    def bind(self) -> None:
        """After a recorded step of a loop, binds each `.grad` to its lasting tensor, where the next step finds it."""
        for slot in self.slots:
            slot.parameter.grad = None if slot.cleared else slot.tensor


def load_gradients(calls: Iterable[Gradients]) -> None:
    """Before some calls, brings the present gradients into the lasting tensors."""
    pairs = [(slot.tensor, slot.parameter.grad) for call in calls for slot in call.slots if slot.is_read]
    if absent := [tensor for tensor, grad in pairs if grad is None]:
        torch_compat.foreach_zero_(absent)
    _copy([(tensor, grad) for tensor, grad in pairs if grad is not None])


def store_gradients(calls: Iterable[Gradients]) -> None:
    """After those calls, leaves each `.grad` as the functions would have."""
    new, in_place = [], []
    for slot in (slot for call in calls for slot in call.slots):
        if slot.cleared:
            slot.parameter.grad = None
        elif slot.is_new or (grad := slot.parameter.grad) is None:
            new.append(slot)
        else:
            in_place.append((grad, slot.tensor))
    _copy(in_place)
    if new:
        with torch.inference_mode(False):
            copies = torch_compat.foreach_clone([slot.tensor for slot in new])
        for slot, grad in zip(new, copies, strict=True):
            slot.parameter.grad = grad


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Each pair is a target and its source."""
    if pairs:
        with torch.no_grad():
            torch_compat.foreach_copy_(*zip(*pairs, strict=True))


def stand_ins(parameters: list[Tensor]) -> Grads:
    """The lasting tensors for gradients that a call produces, holding their present values."""
    return {p: torch.zeros_like(p) if p.grad is None else p.grad.detach().clone() for p in parameters}
