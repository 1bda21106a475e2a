"""Moves the tensors that a recorded function uses from outside, its state, into a program and back.

Tensors of one dtype travel end to end as one, so a call takes as many torch ops for forty layers as for two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from tandemrl.bridge.interop import devices
from tandemrl.bridge.interop.dlpack import export_array
from tandemrl.bridge.interop.transport import SharedTensor, Slot, copy_in, is_worth_sharing
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.emit.interpret import Arrays
from tandemrl.bridge.lowering.graph import Graph, Ref
from tandemrl.bridge.lowering.recording.record import Recording


@dataclass(frozen=True)
class StateLayout:
    """How a graph's state travels. A tensor is named by its index in `graph.fixed + graph.mutable`.

    It holds no tensors, so recordings with equal graphs and layouts share a program.
    """

    shared: tuple[int, ...]
    """The large tensors, which the program reads where they lie."""
    staged: tuple[tuple[int, ...], ...]
    """The groups in which the others go in."""
    slots: tuple[Slot, ...]
    """The room that each of those groups needs."""
    returned: tuple[tuple[int, ...], ...]
    """The groups in which updated tensors come back."""

    def split(self, graph: Graph, shared: Arrays, staged: Arrays) -> tuple[Arrays, Arrays]:
        """Inside the program, the values of `graph.fixed` and of `graph.mutable`."""
        refs = graph.fixed + graph.mutable
        values = dict(zip(self.shared, shared, strict=True))
        for group, joined in zip(self.staged, staged, strict=True):
            start = 0
            for index in group:
                stop = start + _size(refs[index])
                values[index] = joined[start:stop].reshape(refs[index].shape)
                start = stop
        ordered = [values[index] for index in range(len(refs))]
        return ordered[: len(graph.fixed)], ordered[len(graph.fixed) :]

    def join(self, graph: Graph, mutable: Arrays) -> list[jax.Array]:
        """Inside the program, one flat array for each group that comes back."""
        first = len(graph.fixed)
        return [jnp.concatenate([mutable[index - first].reshape(-1) for index in group]) for group in self.returned]


class State:
    """Torch's own tensors behind one recording, for a program that runs on `device`."""

    def __init__(self, recording: Recording, device: torch.device) -> None:
        tensors = [*recording.fixed, *recording.mutable]
        first_mutable = len(recording.fixed)
        # An optimizer keeps its step counts on the host. Reading them back would wait for the device, so the host
        # counts for itself.
        counters = _counters(recording) if devices.is_asynchronous(device) else {}
        shared = []
        staged: dict[tuple[torch.dtype, torch.device, bool], list[int]] = {}
        returned: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        for index, tensor in enumerate(tensors):
            written = index >= first_mutable
            is_table = not written and recording.graph.fixed[index].buffer in recording.graph.tables
            if is_worth_sharing(tensor, device, written, at_any_size=is_table):
                shared.append(index)
            else:
                on_host = index in counters or tensor.device != device
                staged.setdefault((tensor.dtype, tensor.device, on_host), []).append(index)
            if written and index not in counters:
                returned.setdefault((tensor.dtype, tensor.device), []).append(index)

        def flat(group: list[int]) -> list[Tensor]:
            return [tensors[index].view(-1) for index in group]

        self._shared = [SharedTensor(tensors[index]) for index in shared]
        self._staged = [flat(group) for group in staged.values()]
        self._returned = [(flat(group), [tensors[index].numel() for index in group]) for group in returned.values()]
        self._counters = [tensors[index] for index in counters]
        self._increments = list(counters.values())
        self.layout = StateLayout(
            shared=tuple(shared),
            staged=tuple(map(tuple, staged.values())),
            slots=tuple(
                Slot((sum(tensors[index].numel() for index in group),), dtype, on_host)
                for (dtype, _, on_host), group in staged.items()
            ),
            returned=tuple(map(tuple, returned.values())),
        )

    def load(self, targets: Sequence[Tensor]) -> list[jax.Array]:
        """Fills the tensors of `layout.slots`, and returns the shared tensors."""
        for group, target in zip(self._staged, targets, strict=True):
            if group[0].dtype is target.dtype:
                torch.cat(group, out=target)
            else:
                copy_in([target], [torch.cat(group)])
        return [shared.array() for shared in self._shared]

    def store(self, joined: Arrays, calls: int) -> None:
        """Writes what `layout.join` gave, after so many calls of the function, into torch's own tensors."""
        for (targets, sizes), values in zip(self._returned, map(export_array, joined), strict=True):
            if values.dtype is not targets[0].dtype or values.device != targets[0].device:
                values = values.to(targets[0])
            torch.split_with_sizes_copy(values, sizes, out=targets)
        if self._counters:
            torch_compat.foreach_add_(self._counters, [calls * increment for increment in self._increments])


def _size(ref: Ref) -> int:
    return math.prod(ref.shape)


def _counters(recording: Recording) -> dict[int, int]:
    """The single numbers on the host that a call only adds whole numbers to: by index, what it adds to each."""
    graph = recording.graph
    pairs = enumerate(zip(graph.mutable, recording.mutable, strict=True), len(graph.fixed))
    indices = {ref.buffer: index for index, (ref, tensor) in pairs if tensor.is_cpu and tensor.numel() == 1}
    increments = dict.fromkeys(indices, 0)
    for node in graph.nodes:
        for output in node.outputs:
            if output is not None and output.buffer in increments:
                if node.op == "add" and len(node.args) == 2 and type(node.args[1]) is int and not node.kwargs:
                    increments[output.buffer] += node.args[1]
                else:
                    del increments[output.buffer]
    return {indices[buffer]: increment for buffer, increment in increments.items()}
