"""The rows of a replay memory, which a compiled function can add to and sample from without a copy of them.

A program cannot write into torch's memory. So it reads the stored rows where they lie, and puts those that it adds in
a small overlay, which its later reads look at first. When the call has ended, the overlay is written into the ring.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.interop import devices
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.capture.counterparts import Counterparts, MismatchError
from tandemrl.bridge.lowering.capture.nesting import Nest, Proxy, untraced
from tandemrl.bridge.lowering.capture.preconditions import require
from tandemrl.bridge.lowering.capture.random_ops import Draw
from tandemrl.bridge.lowering.capture.torch_compat import storage_id
from tandemrl.bridge.nested.count import Count

Key = str | tuple[str, ...]
Columns = dict[Key, Tensor]

STREAM = "_stream"
"""The column of each row's tag. See `streams.py`."""
_WRITTEN = 2  # its place in `Overlay.counts`
EMPTY = "The replay memory is empty. Add a batch before sampling."
_LARGEST_DRAW = 2**31 - 1  # Its remainders favour no row by more than capacity / 2³¹.
_INDICES = 2**30  # Rows are numbered as they come, and the numbers start again near this.
_MOST_CALLS = 256
_OVERLAY_BYTES = 256 << 10, 4 << 20  # between these, the overlay for many calls takes a share of the ring's size
OVERLAY_SHARE = 1 / 16


class Ring:
    """Columns of `capacity` rows, in which each new row takes the place of the oldest.

    Attributes:
        columns: Empty until the first rows show their shapes.
        added: How many rows were ever added.
        tag: What the next rows get in the column `STREAM`.
        width: The first number of that tag, or 0 if only the device knows it.
        period: The multiple of `capacity` at which the rows' indices start again.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.columns: Columns = {}
        self.added = 0
        self.width = 0
        self.period = capacity * max(_INDICES // capacity, 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of format 1 have no tags, and the earliest have `added` under a private name."""
        if "stride" not in state:
            vars(self).update(state)
            return
        Ring.__init__(self, state["capacity"])
        self.restore(state["columns"], state.get("added", state.get("_added", 0)), state["stride"])

    def __tandemrl_parts__(self) -> tuple[Any, ...]:
        """What a recording has of it, besides its `Overlay`."""
        return (self.capacity,)

    def __len__(self) -> int:
        nest = nesting.current()
        return self.held if nest is None or not self.columns else _overlay(nest, self).constant_length(nest)

    @property
    def held(self) -> int:
        """The number of rows that the columns have."""
        return min(self.added, self.capacity)

    def allocate(self, rows: Mapping[Key, Tensor]) -> None:
        """Makes empty columns for rows like these."""

        def make() -> None:
            self.tag = next(iter(rows.values())).new_zeros(2, dtype=torch.int32)
            like = {**rows, STREAM: self.tag[None]}
            self.columns = {key: x.new_empty(self.capacity, *x.shape[1:]) for key, x in like.items()}
            for column in self.columns.values():
                column[-1] = 0  # A program takes this for the newest row of an empty ring.

        self.width = 0
        untraced(make)

    def restore(self, rows: Mapping[Key, Tensor], added: int, tags: Tensor | int) -> None:
        """Replaces the contents. In place of tags, format 1 has the one width of all rows, or 0 if that is unknown."""
        self.added, self.columns = added, {}
        if not added:
            return
        self.allocate(rows)
        if isinstance(tags, int):
            tags = torch.tensor([[min(tags or self.capacity, self.capacity), 0]])
        for key, values in {**rows, STREAM: tags}.items():
            self.columns[key][: self.held] = values[: self.held]
        self.tag.copy_(self.columns[STREAM][(added - 1) % self.capacity])

    def admit(self, rows: Mapping[Key, Tensor]) -> None:
        """Prepares to add these rows, and raises unless they are like the earlier ones."""
        if not self.columns:
            self.allocate(rows)
        _check_same_layout(rows, self.columns)
        if nest := nesting.for_state():
            _overlay(nest, self, len(next(iter(rows.values()))))

    def append(self, rows: Mapping[Key, Tensor]) -> None:
        """Adds rows that were admitted to every column. Of more than `capacity`, only the last are kept."""
        count = len(next(iter(rows.values())))
        rows = {**rows, STREAM: self.tag.expand(count, 2)}
        if nest := nesting.for_state():
            _overlay(nest, self).append(nest, rows, count)
            return
        kept = min(count, self.capacity)
        _write(self.columns, (self.added + count - kept) % self.capacity, rows, count - kept, kept)
        self.added += count

    def reader(self) -> "Reader":
        """What a sample is taken from."""
        nest = nesting.for_state()
        if not self.columns or (nest is None and not self.added):
            raise InputError(EMPTY)
        return Reader(self) if nest is None else _OverlayReader(self, nest, _overlay(nest, self))


class Reader:
    """Reads a ring in plain torch."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self.capacity = ring.capacity
        self.device = ring.tag.device
        self._held: Any = ring.held
        self._next_index: Any = ring.added % ring.period

    def draw(self, count: Count, size: int) -> Tensor:
        """`count.rows * size` slots that hold a row, drawn uniformly by torch's generator."""
        return torch.randint(self._held, (count.rows * size,), device=self.device)

    def take(self, key: Key, slots: Tensor) -> Tensor:
        """The rows of one column in these slots."""
        return self._ring.columns[key].index_select(0, slots)

    def tags(self, slots: Tensor, part: int) -> Tensor:
        """One of the two numbers in these slots' tags. Torch gathers single numbers much faster than rows."""
        return self._ring.columns[STREAM][:, part].index_select(0, slots)

    def newer_than(self, slots: Tensor) -> Tensor:
        """How many rows have been added after the one in each slot."""
        return (self._next_index - 1 - slots) % self.capacity

    def slots_by_age(self, ages: Tensor) -> Tensor:
        """The slots of the rows after which so many have been added, or of the oldest row."""
        return (self._next_index - 1 - ages.clamp(max=self._held - 1)) % self.capacity

    def index_of(self, slots: Tensor) -> Tensor:
        """The indices of the rows in these slots. A later row in the same slot has another."""
        return (self._next_index - 1 - self.newer_than(slots)) % self._ring.period

    def find(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """For each index, whether a row has had it, and whether that row is still held."""
        period = self._ring.period
        age = (self._next_index - 1 - index.clamp(0, period)) % period
        is_held = age < self._held
        return (index >= 0) & (index < period) & (is_held | (age < period // 2)), is_held


class Overlay(Proxy):
    """The rows that the calls of one program add to a ring.

    Attributes:
        tables: The ring's columns, in dtypes that JAX can share.
        recent: For each table, room for the added rows.
        counts: The index of the overlay's first row, the rows that the ring had before it, and the rows that it has.
        expected: The rows that the host knows the coming calls to add, while it draws their random numbers.
    """

    def __init__(self, ring: Ring, room: int) -> None:
        self.ring = ring
        self.room = room
        self.tables = {key: _as_words(column) for key, column in ring.columns.items()}
        self.recent = {key: table.new_zeros(room, *table.shape[1:]) for key, table in self.tables.items() if room}
        self.counts = torch.zeros(3, dtype=torch.int32, device=next(iter(self.tables.values())).device)
        self.expected = 0
        self._columns = ring.columns
        self._length_read: int | None = None

    def load(self) -> None:
        self.expected = 0
        counts = [self.ring.added % self.ring.period, self.ring.held, 0]
        self.counts.copy_(torch.tensor(counts, dtype=torch.int32, device="cpu"), non_blocking=True)

    def store(self) -> None:
        if self.room:
            start, _, written = self.counts.tolist()
            if written:
                _write(self.tables, start % self.ring.capacity, self.recent, 0, min(written, self.ring.capacity))
            self.ring.width = 0
            self.ring.added += written

    def moved(self, other: Counterparts) -> "Overlay":
        ring = other.of(self.ring)
        if not ring.columns:
            ring.allocate(self._columns)
        if list(ring.columns) != list(self._columns):
            raise MismatchError
        moved = Overlay(ring, self.room)
        vars(moved).update(most_calls=self.most_calls, _length_read=self._length_read)
        other.pair_all(self._tensors(), moved._tensors())
        return moved

    def filled(self) -> list[Tensor]:
        return list(self.tables.values()) if self.room else []

    def rehouse(self, storage: int, memory: torch.UntypedStorage) -> None:
        for key, column in self._columns.items():
            if storage_id(column) == storage:
                held = column[: self.ring.held]
                # A new dict tells any other function's overlay that it is out of date.
                self.ring.columns = self._columns = self._columns | {
                    key: column.new_empty(0).set_(memory).view(column.shape)
                }
                self._columns[key][: len(held)] = held
                self.tables[key] = _as_words(self._columns[key])

    def _tensors(self) -> list[Tensor]:
        return [*self.tables.values(), *self.recent.values(), self.counts, self.ring.tag]

    def outdated_by(self) -> str | None:
        if self.ring.columns is not self._columns:
            return "a replay memory that was loaded"
        return None if self._length_read in (None, self.ring.held) else "the length of a replay memory"

    def constant_length(self, nest: Nest) -> int:
        """The ring's length as a Python number, which a function can have only if it adds nothing."""
        self._length_read = self.ring.held
        self._refuse_a_changing_length(nest)
        return self._length_read

    def append(self, nest: Nest, rows: Mapping[Key, Tensor], count: int) -> None:
        """See `Ring.append`."""
        capacity = self.ring.capacity
        if nest.recorder is not None:
            self._make_room(nest, count)
            self._refuse_a_changing_length(nest)
            if not devices.is_asynchronous(self.counts.device):
                announce = functools.partial(self._expect, count)
                nest.recorder.draw(Draw("announce", (), (1,), torch.int32, self.counts.device, None, filler=announce))
        kept = min(count, capacity)
        first = self.counts[_WRITTEN] % capacity
        places = (torch.arange(count - kept, count, device=self.counts.device) + first) % capacity
        places = places.clamp(
            max=self.room - 1
        )  # Such bounds always hold. Stated, they spare a program its assertions.
        for key, recent in self.recent.items():
            values = rows[key][count - kept :].to(recent.device)
            if values.dtype is torch.int64:
                values = torch.stack([values, -(values < 0).long()], -1).int()
            if nest.recorder is None:
                recent[places] = values
            else:
                nest.recorder.put_rows(recent, places, values)
        self.counts[_WRITTEN].add_(count)

    def _expect(self, count: int, target: Tensor) -> None:
        self.expected += count

    def _make_room(self, nest: Nest, count: int) -> None:
        assert nest.recorder is not None
        number = list(nest.proxies.values()).index(self)
        needed = nest.rows_added[number] = nest.rows_added.get(number, 0) + count * nest.recorder.scopes.repeats()
        if self.room < min(needed, self.ring.capacity):
            nest.unrolling.rooms[number] = _room(nest, self.ring, max(needed, 2 * self.room))
            nest.unrolling.start_again()
            nest.recorder.refuse("a replay memory", "it needs more room.")
        self.most_calls = None if self.room == self.ring.capacity else self.room // needed

    def _refuse_a_changing_length(self, nest: Nest) -> None:
        if nest.recorder is not None and self.room and self._length_read is not None:
            reason = "the function also adds to it. Decide outside the function, and pass the decision as a bool."
            nest.recorder.refuse("the length of a replay memory", reason)


class _OverlayReader(Reader):
    """Reads a ring through its overlay."""

    def __init__(self, ring: Ring, nest: Nest, overlay: Overlay) -> None:
        super().__init__(ring)
        self._recorder = nest.recorder
        self._overlay = overlay
        start, held, self._written = overlay.counts.clone().unbind()
        start = start.clamp(0, ring.period)
        self._start = start % ring.capacity
        self._next_index = start + self._written.clamp(0, _INDICES - 1)
        self._held = (held + self._written).clamp(1, ring.capacity)

    def draw(self, count: Count, size: int) -> Tensor:
        """On a CPU the host draws below the length that it expects, so a seed gives the slots of plain torch."""
        shape = (count.rows * size,)
        if devices.is_asynchronous(self.device):
            numbers = torch.randint(_LARGEST_DRAW, shape, device=self.device)
        elif self._recorder is None:
            numbers = torch.randint(int(self._held), shape, device=self.device)
        else:
            fill = functools.partial(_fill_slots, self._overlay, count, size)
            numbers = self._recorder.draw(
                Draw("random_", (_LARGEST_DRAW,), shape, torch.int64, self.device, None, filler=fill)
            )
        return numbers % self._held

    def take(self, key: Key, slots: Tensor) -> Tensor:
        overlay = self._overlay
        table = overlay.tables[key]
        rows = table.index_select(0, slots) if self._recorder is None else self._recorder.take_rows(table, slots)
        if overlay.room:
            places = slots - self._start
            places = torch.where(places < 0, places + self._ring.capacity, places)
            recent = overlay.recent[key].index_select(0, places.clamp(0, overlay.room - 1))
            rows = torch.where((places < self._written).view(-1, *[1] * (rows.ndim - 1)), recent, rows)
        if self._ring.columns[key].dtype is not torch.int64:
            return rows
        low, high = rows.unbind(-1)
        if self._recorder is not None:
            require(high == low >> 31, f"The replay memory's {key!r} has an integer beyond the 32 bits of a program")
        return low.long()

    def tags(self, slots: Tensor, part: int) -> Tensor:
        return self.take(STREAM, slots)[:, part]


def _overlay(nest: Nest, ring: Ring, first_rows: int = 0) -> Overlay:
    """The ring's overlay in this function. A new one has room for `first_rows`, unless more is known to be needed."""

    def make() -> Overlay:
        repeats = nest.recorder.scopes.repeats() if nest.recorder else 1
        rooms = nest.unrolling.rooms
        return Overlay(ring, rooms.setdefault(len(nest.proxies), _room(nest, ring, first_rows * repeats)))

    return nest.proxy(ring, make)


def _room(nest: Nest, ring: Ring, rows: int) -> int:
    """The size of an overlay, for a function that adds so many rows in a call."""
    if nest.many_calls and rows:
        size = sum(column.nbytes for column in ring.columns.values())
        allowed = sorted([*_OVERLAY_BYTES, int(OVERLAY_SHARE * size)])[1]
        rows *= max(1, min(_MOST_CALLS, allowed * ring.capacity // max(size * rows, 1)))
    return min(rows, ring.capacity)


def _fill_slots(overlay: Overlay, count: Count, size: int, target: Tensor) -> None:
    held = min(overlay.ring.added + overlay.expected, overlay.ring.capacity)
    if not held:
        raise InputError(EMPTY)
    target[: count.rows * size].random_(held)


def _as_words(column: Tensor) -> Tensor:
    """JAX shares no 64-bit memory, so an int64 column is read as pairs of a low and a high word."""
    return column.unsqueeze(-1).view(torch.int32) if column.dtype is torch.int64 else column


def _write(columns: Mapping[Key, Tensor], slot: int, rows: Mapping[Key, Tensor], first: int, count: int) -> None:
    """Copies `count` of the rows, from `first` on, to the slots from `slot` on."""
    for key, column in columns.items():
        new, before_wrap = rows[key], min(count, column.shape[0] - slot)
        column[slot : slot + before_wrap] = new if before_wrap == new.shape[0] else new[first : first + before_wrap]
        if before_wrap < count:
            column[: count - before_wrap] = new[first + before_wrap : first + count]


def _check_same_layout(new: Mapping[Key, Tensor], stored: Mapping[Key, Tensor]) -> None:
    """Raises `InputError` unless the new rows have the keys, shapes and dtypes of the stored ones."""
    found = {key: (tuple(rows.shape[1:]), rows.dtype) for key, rows in new.items()}
    wanted = {key: (tuple(rows.shape[1:]), rows.dtype) for key, rows in stored.items() if key != STREAM}
    if found != wanted:
        differences = [
            f"{key!r} is {found.get(key, 'missing')}, was {wanted.get(key, 'missing')}"
            for key in wanted | found
            if found.get(key) != wanted.get(key)
        ]
        raise InputError(f"The batch differs from earlier ones: {'; '.join(differences)}. See `batch.select`.")
