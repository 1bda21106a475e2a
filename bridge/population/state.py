"""The state of all members, as arrays with a leading axis of places, which a population holds while it is open."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.interop import devices
from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.interop.programs import Program
from tandemrl.bridge.lowering.capture.torch_compat import storage_id
from tandemrl.bridge.lowering.capture.update_rules import Group
from tandemrl.bridge.lowering.recording.record import Recording
from tandemrl.bridge.nested.ring import FLUSHED, HELD, Overlay
from tandemrl.bridge.population.program import compile_flush
from tandemrl.bridge.population.spread import Spread


class _Ring(NamedTuple):
    """Where the tensors of one `Overlay` lie: the tables among `fixed`, and the others among `mutable`."""

    tables: list[int]
    counts: int
    recent: list[int]
    flush: Program


class StackedState:
    """The members' tensors from outside their functions. The members are numbered by their place in `recordings`.

    Attributes:
        fixed: The values of the graph's `fixed`. One that all members share has no axis of places.
        shared: Which of them those are.
        mutable: The values of the graph's `mutable`.
    """

    def __init__(self, recordings: Sequence[Recording], spread: Spread) -> None:
        self._recordings = recordings
        self._spread = spread
        for recording in recordings:
            for overlay in _filled_overlays(recording):
                overlay.ring.catch_up = None
            recording.load()
        overlays = self._overlays = [_filled_overlays(recording) for recording in recordings]
        self._tensors = [
            [*recording.fixed, *_unread_tables(recording, own)]
            for recording, own in zip(recordings, overlays, strict=True)
        ]
        self._written = [
            [*recording.mutable, *(table for overlay in own for table in overlay.tables.values())]
            for recording, own in zip(recordings, overlays, strict=True)
        ]
        self._writers = {storage_id(x): member for member, tensors in enumerate(self._written) for x in tensors}
        self._refuse_common_writes()
        self._read = len(recordings[0].fixed)
        empty = {} if any(overlay.ring.added for own in overlays for overlay in own) else self._writers
        columns = list(zip(*self._tensors, strict=True))
        self._shared = [len(column) > 1 and len(set(map(storage_id, column))) == 1 for column in columns]
        self._fixed = [
            self._zeros(column[0]) if storage_id(column[0]) in empty else self._put(index)
            for index, column in enumerate(columns)
        ]
        self.mutable = [spread.put(torch.stack(x)) for x in zip(*(each.mutable for each in recordings), strict=True)]
        self._rings = [self._ring(overlay) for overlay in overlays[0]]
        self._columns = {storage_id(x): index for index, column in enumerate(columns) for x in column}
        self._rewritten: set[int] = set()
        self._groups = [each.group for recording in recordings for each in recording.steps.hyperparameters.values()]
        self._options = list(map(_options_of, self._groups))

    @property
    def fixed(self) -> list[jax.Array]:
        return self._fixed[: self._read]

    @property
    def shared(self) -> list[bool]:
        return self._shared[: self._read]

    def writer_of(self, tensor: Tensor) -> int | None:
        """The member whose calls update this tensor, if any do."""
        return self._writers.get(storage_id(tensor))

    def note_write(self, tensor: Tensor) -> None:
        """Says that torch writes to a tensor which no call updates, in case the members read it."""
        if storage_id(tensor) in self._columns:
            self._rewritten.add(self._columns[storage_id(tensor)])

    def refresh(self) -> None:
        """Takes in the optimizers' hyperparameters, and the tensors of `note_write`."""
        if self._groups != self._options:  # one comparison in C, however many members there are
            self._options = list(map(_options_of, self._groups))
            for recording in self._recordings:
                recording.steps.load()
            for hyperparameters in self._recordings[0].steps.hyperparameters.values():
                self.note_write(hyperparameters.tensor)
        while self._rewritten:
            index = self._rewritten.pop()
            self._fixed[index] = self._put(index)

    def flush(self) -> None:
        """After a call, moves the rows that it added into the replay memories."""
        for ring in self._rings:
            tables, recent = [self._fixed[i] for i in ring.tables], [self.mutable[i] for i in ring.recent]
            tables, self.mutable[ring.counts] = ring.flush(tables, self.mutable[ring.counts], recent)
            for index, table in zip(ring.tables, tables, strict=True):
                self._fixed[index] = table

    def take_over(self, member: int) -> None:
        """After a call, leaves the member's Python objects as a plain call would, but for their tensors' values."""
        self._recordings[member].store()
        for ring, overlay in zip(self._rings, self._overlays[member], strict=True):
            overlay.ring.catch_up = functools.partial(self._count_in, member, ring, overlay)

    def store(self, members: Sequence[int], replay: bool = True) -> None:
        """Gives these members' torch objects their present values. Without `replay`, the memories' rows are left."""
        rows = self._spread.rows
        for index, array in enumerate(self.mutable):
            for member, values in zip(members, rows(array, members), strict=True):
                self._recordings[member].mutable[index].data.copy_(values)
        for ring in self._rings if replay else ():
            for index in ring.tables:
                for member, values in zip(members, rows(self._fixed[index], members), strict=True):
                    held = int(self._recordings[member].mutable[ring.counts][HELD])
                    self._tensors[member][index].data[:held] = values[:held]
        devices.wait_for_torch(self._spread.device)  # The next call writes where torch has been reading.
        for member in members:
            self._recordings[member].store()
            for overlay in self._overlays[member]:
                overlay.ring.catch_up = None

    def _count_in(self, member: int, ring: _Ring, overlay: Overlay) -> None:
        [counts] = self._spread.rows(self.mutable[ring.counts], [member])
        overlay.count_in(int(counts[FLUSHED]))

    def _put(self, place: int) -> jax.Array:
        column = [tensors[place] for tensors in self._tensors]
        return self._spread.put_whole(column[0]) if self._shared[place] else self._spread.put(torch.stack(column))

    def _zeros(self, like: Tensor) -> jax.Array:
        return jnp.zeros((self._spread.places, *like.shape), jax_dtype(like.dtype), device=self._spread.split)

    def _ring(self, overlay: Overlay) -> _Ring:
        fixed, mutable = (list(map(storage_id, x)) for x in (self._tensors[0], self._recordings[0].mutable))
        tables = [fixed.index(storage_id(table)) for table in overlay.tables.values()]
        recent = [mutable.index(storage_id(rows)) for rows in overlay.recent.values()]
        counts = mutable.index(storage_id(overlay.counts))
        arrays = [self._fixed[i] for i in tables], self.mutable[counts], [self.mutable[i] for i in recent]
        return _Ring(tables, counts, recent, compile_flush(self._spread, *arrays))

    def _refuse_common_writes(self) -> None:
        for member, tensors in enumerate(self._tensors):
            for tensor in (*tensors, *self._written[member]):
                if (writer := self._writers.get(storage_id(tensor), member)) != member:
                    raise InputError(
                        f"Member {member} uses a tensor of shape {tuple(tensor.shape)} that member {writer} writes to. "
                        "Give each member its own networks, optimizers, envs and replay memory."
                    )


def _options_of(group: Group) -> Group:
    """A copy of a parameter group that later changes to its numbers do not reach."""
    return {name: value.copy() if type(value) is list else value for name, value in group.items()}


def _filled_overlays(recording: Recording) -> list[Overlay]:
    """Those of the replay memories that the function adds to."""
    return [proxy for proxy in recording.proxies.values() if isinstance(proxy, Overlay) and proxy.room]


def _unread_tables(recording: Recording, overlays: list[Overlay]) -> list[Tensor]:
    """The columns that the function adds to but never samples, which its graph therefore lacks."""
    read = set(map(storage_id, recording.fixed))
    return [table for overlay in overlays for table in overlay.tables.values() if storage_id(table) not in read]
