"""The rows of a replay memory, which a compiled function can add to and sample from without a copy of them.

A program cannot write into torch's memory. So it reads the stored rows where they lie, and puts those that it adds in
a small overlay, which its later reads look at first. When the call has ended, the overlay is written into the ring.
"""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.interop import devices
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.capture.nesting import Nest, Proxy, untraced
from tandemrl.bridge.lowering.capture.random_ops import Draw
from tandemrl.bridge.nested.count import Count

Key = str | tuple[str, ...]
Columns = dict[Key, Tensor]

START, HELD, WRITTEN, FLUSHED = range(4)
"""The places in `Overlay.counts`: the slot of the overlay's first row, the rows that the ring had before it, the rows
that have been added to it, and those that a population has moved from it to its own copy of the ring."""
EMPTY = "The replay memory is empty. Add a batch before sampling."
_LARGEST_DRAW = 2**31 - 1  # Its remainders favour no row by more than capacity / 2³¹.
_MOST_CALLS = 64
_OVERLAY_BYTES = 4 << 20


class Ring:
    """Columns of `capacity` rows, in which each new row takes the place of the oldest.

    Attributes:
        columns: Empty until the first rows show their shapes.
        catch_up: While a population adds the rows, it brings `added` up to date.
        stride: For its owner: the rows from a transition to its env's next one, or 0 if that is not known.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.columns: Columns = {}
        self._added = 0
        self.stride = 0
        self.catch_up: Callable[[], None] | None = None

    @property
    def added(self) -> int:
        """How many rows were ever added."""
        if self.catch_up:
            self.catch_up()
        return self._added

    @added.setter
    def added(self, count: int) -> None:
        self._added = count

    def __len__(self) -> int:
        nest = nesting.current()
        return self.held if nest is None or not self.columns else _overlay(nest, self).constant_length(nest)

    @property
    def held(self) -> int:
        """The number of rows that the columns have."""
        return min(self.added, self.capacity)

    def allocate(self, rows: Mapping[Key, Tensor]) -> None:
        """Makes empty columns for rows like these."""
        self.columns = untraced(lambda: {key: x.new_empty(self.capacity, *x.shape[1:]) for key, x in rows.items()})

    def append(self, rows: Mapping[Key, Tensor]) -> None:
        """Adds rows to every column. Of more than `capacity`, only the last are kept."""
        count = len(next(iter(rows.values())))
        nest = nesting.for_state()
        if nest is not None:
            _overlay(nest, self, count).append(nest, rows, count)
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
        self.device = next(iter(ring.columns.values())).device

    def draw(self, count: Count, size: int) -> Tensor:
        """`count.rows * size` slots that hold a row, drawn uniformly by torch's generator."""
        return torch.randint(self._ring.held, (count.rows * size,), device=self.device)

    def take(self, key: Key, slots: Tensor) -> Tensor:
        """The rows of one column in these slots."""
        return self._ring.columns[key].index_select(0, slots)

    def newer_than(self, slots: Tensor) -> Tensor:
        """How many rows have been added after the one in each slot."""
        return (self._ring.added - 1 - slots) % self._ring.capacity


class Overlay(Proxy):
    """The rows that the calls of one program add to a ring.

    Attributes:
        tables: The ring's columns, in dtypes that JAX can share.
        recent: For each table, room for the added rows.
        counts: See `START`.
        expected: The rows that the host knows the coming calls to add, while it draws their random numbers.
    """

    def __init__(self, ring: Ring, room: int) -> None:
        self.ring = ring
        self.room = room
        self.tables = {key: _as_words(column) for key, column in ring.columns.items()}
        self.recent = {key: table.new_zeros(room, *table.shape[1:]) for key, table in self.tables.items() if room}
        self.counts = torch.zeros(4, dtype=torch.int32, device=next(iter(self.tables.values())).device)
        self.expected = 0
        self._columns = ring.columns
        self._loaded = self._added = ring.added
        self._length_read: int | None = None

    def load(self) -> None:
        self.expected = 0
        self._loaded = self._added = self.ring.added
        counts = torch.tensor([self._added % self.ring.capacity, self.ring.held, 0, 0], dtype=torch.int32, device="cpu")
        self.counts.copy_(counts, non_blocking=True)

    def store(self) -> None:
        if self.room:
            start, _, written, flushed = self.counts.tolist()
            if written:
                _write(self.tables, start, self.recent, 0, min(written, self.ring.capacity))
            self.count_in(flushed + written)

    def count_in(self, rows: int) -> None:
        """Tells the ring that it has had so many rows since `load`."""
        if self._added != self._loaded + rows:
            self.ring.added = self._added = self._loaded + rows

    def is_loaded(self) -> bool:
        return self.ring.added == self._added and self.ring.columns is self._columns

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
        places = (torch.arange(count - kept, count, device=self.counts.device) + self.counts[WRITTEN]) % capacity
        for key, recent in self.recent.items():
            values = rows[key][count - kept :].to(recent.device)
            if values.dtype is torch.int64:
                values = torch.stack([values, -(values < 0).long()], -1).int()
            recent.index_put_((places,), values)
        self.counts[WRITTEN].add_(count)

    def _expect(self, count: int, target: Tensor) -> None:
        self.expected += count

    def _make_room(self, nest: Nest, count: int) -> None:
        assert nest.recorder is not None
        number = list(nest.proxies.values()).index(self)
        needed = nest.rows_added[number] = nest.rows_added.get(number, 0) + count * nest.recorder.scopes.repeats()
        if self.room < min(needed, self.ring.capacity):
            nest.unrolling.start_again(number, _room(nest, self.ring, max(needed, 2 * self.room)))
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
        self._start, held, self._written, _ = overlay.counts.clone().unbind()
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
            recent = overlay.recent[key].index_select(0, places.clamp(max=overlay.room - 1))
            rows = torch.where((places < self._written).view(-1, *[1] * (rows.ndim - 1)), recent, rows)
        return rows[..., 0].long() if self._ring.columns[key].dtype is torch.int64 else rows

    def newer_than(self, slots: Tensor) -> Tensor:
        return (self._start + self._written - 1 - slots) % self._ring.capacity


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
        size = rows * sum(column.nbytes for column in ring.columns.values()) // ring.capacity
        rows *= max(1, min(_MOST_CALLS, _OVERLAY_BYTES // max(size, 1)))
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
        before_wrap = min(count, len(column) - slot)
        column[slot : slot + before_wrap] = rows[key][first : first + before_wrap]
        if before_wrap < count:
            column[: count - before_wrap] = rows[key][first + before_wrap : first + count]
