"""Moves the tensors that a recorded function uses from outside, its state, into a program and back.

Tensors of one dtype travel end to end as one, so a call takes as many torch ops for forty layers as for two, and for
many members as for one. Between calls every tensor is torch's own, and has its present value.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.interop import devices
from tandemrl.bridge.interop.dlpack import export_array, import_copy, jax_dtype
from tandemrl.bridge.interop.packing import LARGE_BYTES
from tandemrl.bridge.interop.transport import SharedTensor, Slot, copy_in, is_worth_sharing
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.strides import as_own
from tandemrl.bridge.lowering.emit.interpret import Arrays, MemberTable
from tandemrl.bridge.lowering.graph import Graph, Ref
from tandemrl.bridge.lowering.recording.recording import Recording
from tandemrl.bridge.lowering.running.stacks import stacked_tables


@dataclass(frozen=True)
class StateLayout:
    """How a graph's state travels. A tensor is named by its index in `graph.fixed + graph.mutable`.

    It holds no tensors, so recordings with equal graphs and layouts share a program.
    """

    shared: tuple[int, ...]
    """The large tensors that all members have in common, and the tables. The program reads them where they lie."""
    stacked: tuple[int, ...]
    """Those of the tables that each member has for itself. They lie in one stack."""
    staged: tuple[tuple[int, ...], ...]
    """The groups in which the others go in."""
    slots: tuple[Slot, ...]
    """The room that each of those groups needs."""
    returned: tuple[tuple[int, ...], ...]
    """The groups in which updated tensors come back."""

    def split(self, graph: Graph, shared: Arrays, staged: Arrays, places: Arrays = ()) -> tuple[Arrays, Arrays]:
        """Inside the program, one member's values of `graph.fixed` and of `graph.mutable`."""
        refs = graph.fixed + graph.mutable
        values: dict[int, Any] = dict(zip(self.shared, shared, strict=True))
        values |= {index: MemberTable(values[index], place) for index, place in zip(self.stacked, places, strict=True)}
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

    def joined_structs(self, graph: Graph) -> list[jax.ShapeDtypeStruct]:
        """The shapes and dtypes of what `join` gives."""
        groups = [[graph.mutable[index - len(graph.fixed)] for index in group] for group in self.returned]
        return [jax.ShapeDtypeStruct((sum(map(_size, refs)),), jax_dtype(refs[0].dtype)) for refs in groups]


class State:
    """Torch's own tensors behind some recordings of the same work, for a program that runs on `device`.

    Attributes:
        shared_structs: The shapes and dtypes of what `load` returns.
        places: For each of `layout.stacked`, where each member's table lies in its stack.
    """

    def __init__(self, recordings: Sequence[Recording], device: torch.device) -> None:
        _refuse_common_writes(recordings)
        graph = recordings[0].graph
        self._fixed = len(graph.fixed)
        self._tensors = [[*recording.fixed, *recording.mutable] for recording in recordings]
        # An optimizer keeps its step counts on the host. Reading them back would wait for the device, so the host
        # counts for itself.
        self._counters = _counters(recordings[0]) if devices.is_asynchronous(device) else {}
        shared: dict[int, Tensor] = {}
        readers: dict[int, Callable[[], jax.Array]] = {}
        places: dict[int, Tensor] = {}
        staged: dict[tuple[torch.dtype, torch.device, bool], list[int]] = {}
        returned: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        for index, column in enumerate(zip(*self._tensors, strict=True)):
            tensor, written = column[0], index >= len(graph.fixed)
            is_table = not written and graph.fixed[index].buffer in graph.tables
            is_common = all(other.data_ptr() == tensor.data_ptr() for other in column)
            if (is_common or is_table) and is_worth_sharing(tensor, device, written, at_any_size=is_table):
                if not is_common:
                    tensor, places[index] = stacked_tables(recordings, index)
                shared[index], readers[index] = tensor, SharedTensor(tensor).array
            elif is_common and len(column) > 1 and tensor.nbytes >= LARGE_BYTES and tensor.device == device:
                shared[index], readers[index] = tensor, functools.partial(import_copy, tensor)
            else:
                on_host = index in self._counters or tensor.device != device
                staged.setdefault((tensor.dtype, tensor.device, on_host), []).append(index)
            if written and index not in self._counters:
                returned.setdefault((tensor.dtype, tensor.device), []).append(index)

        self.places = list(places.values())
        self.shared_structs = [jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for x in shared.values()]
        self._readers = list(readers.values())
        self._flat = [[as_own(tensor.view(-1)) for tensor in own] for own in self._tensors]
        self._of = functools.lru_cache(len(recordings))(self._groups_of)
        self.layout = StateLayout(
            shared=tuple(shared),
            stacked=tuple(places),
            staged=tuple(map(tuple, staged.values())),
            slots=tuple(
                Slot((sum(self._tensors[0][index].numel() for index in group),), dtype, on_host)
                for (dtype, _, on_host), group in staged.items()
            ),
            returned=tuple(map(tuple, returned.values())),
        )

    def load(self, targets: Sequence[Tensor], members: tuple[int, ...]) -> list[jax.Array]:
        """Fills the flat tensors of `layout.slots`, one member after another, and returns the shared tensors."""
        for group, target in zip(self._of(members).staged, targets, strict=True):
            if group[0].dtype is target.dtype:
                torch.cat(group, out=target)
            else:
                copy_in([target], [torch.cat(group)])
        return [read() for read in self._readers]

    def store(self, joined: Arrays, members: tuple[int, ...], calls: int) -> None:
        """Writes what `layout.join` gave, after so many calls of the function, into torch's own tensors."""
        groups = self._of(members)
        for (targets, sizes), values in zip(groups.returned, map(export_array, joined), strict=True):
            if values.ndim > 1:
                values = values[: len(members)].view(-1)
            if values.dtype is not targets[0].dtype or values.device != targets[0].device:
                values = values.to(targets[0])
            torch.split_with_sizes_copy(values, sizes, out=targets)
        if groups.counters:
            increments = [calls * increment for increment in self._counters.values()]
            torch_compat.foreach_add_(groups.counters, increments * len(members))

    def peek(self, joined: Arrays, index: int) -> Tensor:
        """The new values of `graph.mutable[index]` in what `layout.join` gave, with a flat row for each member."""
        index += self._fixed
        number, group = next((number, group) for number, group in enumerate(self.layout.returned) if index in group)
        start = sum(len(self._flat[0][other]) for other in group[: group.index(index)])
        return torch.atleast_2d(export_array(joined[number]))[:, start : start + len(self._flat[0][index])]

    def _groups_of(self, members: tuple[int, ...]) -> "_Groups":
        def flat(group: Iterable[int]) -> list[Tensor]:
            return [self._flat[member][index] for member in members for index in group]

        returned = [(group, list(map(len, group))) for group in map(flat, self.layout.returned)]
        return _Groups(list(map(flat, self.layout.staged)), returned, flat(self._counters))


class _Groups(NamedTuple):
    """The flat tensors of some members, in the groups in which they travel. Those that come back have their sizes."""

    staged: list[list[Tensor]]
    returned: list[tuple[list[Tensor], list[int]]]
    counters: list[Tensor]


def _refuse_common_writes(recordings: Sequence[Recording]) -> None:
    written = [[*own.mutable, *(x for proxy in own.proxies.values() for x in proxy.filled())] for own in recordings]
    writers = {torch_compat.storage_id(x): member for member, tensors in enumerate(written) for x in tensors}
    for member, recording in enumerate(recordings):
        for tensor in (*recording.fixed, *written[member]):
            if (writer := writers.get(torch_compat.storage_id(tensor), member)) != member:
                raise InputError(
                    f"Member {member} uses a tensor of shape {tuple(tensor.shape)} that member {writer} writes to. "
                    "Give each member its own networks, optimizers, envs and replay memory. An optimizer keeps the "
                    "tensors that it loads, so give it a copy.deepcopy of another's state_dict."
                )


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
