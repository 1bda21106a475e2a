"""The priorities of a replay memory's rows, in a tree of sums from which slots are drawn in proportion.

Each level is a table of *pages*, and holds the sum of each page of the level below. The leaves are the priorities.
A program changes a copy of the tree. If it changes few of many leaves, it copies only their pages.
"""

import itertools
import math

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.capture.counterparts import Counterparts
from tandemrl.bridge.lowering.capture.nesting import Nest, Proxy, untraced
from tandemrl.bridge.lowering.capture.torch_compat import storage_id

_PAGE = 64
_WIDEST_ROOT = 256
_FEWEST_COPIES = 256
_LARGEST_SHARE = 1 / 8  # of the pages. To copy more one by one takes longer than to copy them all.


class Priorities:
    """A priority for each of `capacity` slots, which is 0 until it is set. One more slot takes what is to be dropped.

    Attributes:
        levels: From the leaves to the root, which is one page. It is empty until `allocate`.
        highest: The highest priority so far.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.levels: list[Tensor] = []

    def __tandemrl_parts__(self) -> tuple[int]:
        """What a recording has of it, besides its `_Copies`."""
        return (self.capacity,)

    def allocate(self, device: torch.device) -> None:
        """Makes the tree anew, with all priorities 0."""
        size, shapes = self.capacity + 1, []
        while size > _WIDEST_ROOT:
            size = -(-size // _PAGE)
            shapes.append((size, _PAGE))
        shapes.append((1, (math.isqrt(size - 1) + 1) ** 2))
        self.levels = untraced(lambda: [_zeros(shape, device) for shape in shapes])
        self.highest = untraced(lambda: _zeros((), device) + 1)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Slots, each drawn with a chance in proportion to its priority, and those priorities."""
        copies = self._copies()
        *lower, weights = self.levels
        # Each level has numbers of its own. One float32 could not tell a million rows apart.
        first, *uniforms = torch.rand(len(self.levels), 2, count, 1, dtype=torch.float32, device=weights.device)
        child = place = _choose(weights, first)
        for level, uniform in zip(reversed(lower), uniforms, strict=True):
            page = place.clamp(max=len(level) - 1)
            weights = _read(level, page, copies)
            child = _choose(weights, uniform)
            place = page * _PAGE + child
        return place.clamp(max=self.capacity - 1), weights.expand(count, -1).gather(1, child[:, None]).squeeze(1)

    def set(self, slots: Tensor, values: Tensor) -> None:
        """Sets the priorities in these slots. One that is named twice takes the higher value."""
        copies = self._copies(len(slots))
        leaves, places = (copies.pages, copies.open(slots)) if copies else (self.levels[0], slots)
        leaves.view(-1).scatter_reduce_(0, places, values, "amax", include_self=False)
        self.highest.copy_(self.highest.maximum(values.amax()))
        for level, above in itertools.pairwise(self.levels):
            slots = slots // _PAGE
            if len(slots) >= len(level):
                above.view(-1)[: len(level)] = level.sum(1)
            else:
                above.view(-1)[slots] = _read(level, slots, copies).sum(1)

    def _copies(self, writes: int = 0) -> "_Copies | None":
        """Inside a function that copies single pages, those copies, with room for so many more."""
        nest = nesting.for_state()
        if nest is None:
            return None
        rooms = nest.unrolling.rooms
        copies = nest.proxy(self, lambda: _Copies(self, rooms.setdefault(len(nest.proxies), self._room(nest, writes))))
        if nest.recorder is not None and copies.room:
            number = list(nest.proxies.values()).index(copies)
            needed = nest.rows_added[number] = nest.rows_added.get(number, 0) + writes * nest.recorder.scopes.repeats()
            if needed > copies.room:
                rooms[number] = self._room(nest, max(needed, 2 * copies.room))
                nest.unrolling.start_again()
                nest.recorder.refuse("a replay memory", "its priorities need more room.")
        return copies if copies.room else None

    def _room(self, nest: Nest, writes: int) -> int:
        """How many pages a function that sets so many priorities copies one by one, or 0 if it copies them all."""
        room = max(writes, _FEWEST_COPIES)
        return 0 if nest.many_calls or room > _LARGEST_SHARE * len(self.levels[0]) else room


class _Copies(Proxy):
    """The pages of leaves that one call changes. It reads the others where they lie.

    Attributes:
        pages: The copies.
        origins: Which page each is a copy of.
        latest: For each page of the leaves, its latest copy, or -1.
        used: The number of copies.
    """

    def __init__(self, tree: Priorities, room: int) -> None:
        self.tree = tree
        self.room = room
        self._levels = tree.levels
        self.leaves = leaves = tree.levels[0]
        self.pages = leaves.new_zeros(room, _PAGE)
        self.origins = leaves.new_zeros(room, dtype=torch.int32)
        self.latest = leaves.new_zeros(len(leaves) if room else 0, dtype=torch.int32)
        self.used = leaves.new_zeros((), dtype=torch.int32)

    def read(self, pages: Tensor) -> Tensor:
        """These pages of the leaves, as they are by now."""
        nest = nesting.current()
        stored = nest.recorder.take_rows(self.leaves, pages) if nest and nest.recorder else self.leaves[pages]
        copy = self.latest.index_select(0, pages)
        return torch.where(copy[:, None] < 0, stored, self.pages.index_select(0, copy.clamp(0, self.room - 1)))

    def open(self, slots: Tensor) -> Tensor:
        """Copies the pages of these slots, and returns the slots' places among the copies."""
        pages = slots // _PAGE
        new = (self.used + torch.arange(len(slots), device=slots.device)).clamp(0, self.room - 1)
        self.pages[new] = self.read(pages)
        self.origins[new] = pages.int()
        self.latest.scatter_reduce_(0, pages, new.int(), "amax")
        self.used.add_(len(slots))
        return self.latest.index_select(0, pages).clamp(0, self.room - 1).long() * _PAGE + slots % _PAGE

    def load(self) -> None:
        if self.room:
            self.latest.fill_(-1)
            self.used.zero_()

    def store(self) -> None:
        if self.room:
            pages = self.origins[: int(self.used)]
            self.leaves.index_copy_(0, pages.long(), self.pages.index_select(0, self.latest.index_select(0, pages)))

    def moved(self, other: Counterparts) -> "_Copies":
        tree = other.of(self.tree)
        if not tree.levels:
            tree.allocate(self.leaves.device)
        moved = _Copies(tree, self.room)
        other.pair_all(self._tensors(), moved._tensors())
        return moved

    def filled(self) -> list[Tensor]:
        return [self.leaves] if self.room else []

    def rehouse(self, storage: int, memory: torch.UntypedStorage) -> None:
        if storage_id(self.leaves) == storage:
            self.leaves = self.leaves.new_empty(0).set_(memory).view(self.leaves.shape).copy_(self.leaves)
            # A new list tells any other function's copies that they are out of date.
            self.tree.levels = self._levels = [self.leaves, *self._levels[1:]]

    def outdated_by(self) -> str | None:
        return None if self.tree.levels is self._levels else "a replay memory that was loaded"

    def _tensors(self) -> list[Tensor]:
        own = [self.pages, self.origins, self.latest, self.used] if self.room else []
        return [*self._levels, self.tree.highest, *own]


def _zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=device)


def _read(level: Tensor, pages: Tensor, copies: _Copies | None) -> Tensor:
    return copies.read(pages) if copies and level is copies.leaves else level.index_select(0, pages)


def _choose(pages: Tensor, uniforms: Tensor) -> Tensor:
    """A place on each page. Running sums are slow, so it takes the page as a square, and draws a row of that first."""
    side = math.isqrt(pages.shape[1])
    squares = pages.view(-1, side, side)
    row = _column(squares.sum(2), uniforms[0])
    among_all = row if len(pages) == 1 else row + side * torch.arange(len(row), device=row.device)
    return row * side + _column(squares.view(-1, side).index_select(0, among_all), uniforms[1])


def _column(weights: Tensor, uniform: Tensor) -> Tensor:
    """For each row, the last column that begins below its share of the total. No rounding picks a weight of 0."""
    sums = weights.cumsum(1)
    begun = (weights > 0) & (sums - weights <= uniform * sums[:, -1:])
    columns = torch.arange(weights.shape[1], dtype=torch.int32, device=weights.device)
    return (begun * columns).amax(1).long().clamp(0, len(columns) - 1)
