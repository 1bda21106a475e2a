"""Things that are made ahead of a program which uses them up in order, such as the first states of episodes.

A program cannot make one only when it needs it: a GPU would stop for the host at the branch, and `jax.vmap` would take
both sides. So the items are numbered, and each depends on its number alone. The program counts those that it takes. If
it has taken more than there were, its results are dropped, and it runs again with more. What it computes therefore
never depends on how many were in stock.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from tandemrl.bridge.interop.packing import torch_dtype
from tandemrl.bridge.interop.transport import SharedTensor

_NUMBERS = 1 << 64


class Source(NamedTuple):
    """Where the items come from."""

    structs: Sequence[jax.ShapeDtypeStruct]
    """The arrays of one item."""
    batch: int
    make: Callable[[int], Sequence[Tensor]]
    """Gives `batch` items, from this number on."""

    @property
    def item_bytes(self) -> int:
        """The size of one item."""
        return sum(struct.size * struct.dtype.itemsize for struct in self.structs)


class Stock:
    """The next items of each of some members, in tensors that a program reads in place.

    Args:
        sources: One for each member, with items of the same shapes.
        most: The most items that one run of the program can take of a member's.
        device: Where the program runs.

    Attributes:
        structs: The shapes and dtypes of what `arrays` returns.
    """

    def __init__(self, sources: Sequence[Source], most: int, device: torch.device) -> None:
        self._sources = sources
        self._most = most
        self._first = [0] * len(sources)
        self._held = [0] * len(sources)
        self.structs = structs(sources[0].structs, len(sources), most + sources[0].batch)
        with torch.inference_mode(False):  # later calls may come from outside inference mode
            tensors = [torch.empty(x.shape, dtype=torch_dtype(x.dtype), device=device) for x in self.structs]
        self._bounds, *self._tables = tensors
        self._shared = list(map(SharedTensor, tensors))

    def holds(self, member: int, first: int, count: int) -> bool:
        """Whether a member has so many items, from the number `first` on."""
        return distance(self._first[member], first) + count <= self._held[member]

    def provide(self, member: int, first: int, count: int) -> None:
        """Makes those of these items that are missing, but no more than a run can take."""
        count = min(count, self._most)
        if self.holds(member, first, count):
            return
        source = self._sources[member]
        used = min(distance(self._first[member], first), self._held[member])
        held = self._held[member] - used
        self._held[member] = 0  # in case of an interrupt
        for table in self._tables:
            table[member, :held] = table[member, used : used + held].clone()
        while held < count:
            for table, items in zip(self._tables, source.make((first + held) % _NUMBERS), strict=True):
                table[member, held : held + source.batch] = items
            held += source.batch
        self._bounds[member] = torch.from_numpy(np.array([as_words(first)[1], held], np.uint32).view(np.int32))
        self._first[member], self._held[member] = first, held

    def arrays(self) -> list[jax.Array]:
        """The stock as the argument of one call."""
        return [tensor.array() for tensor in self._shared]


def structs(item: Sequence[jax.ShapeDtypeStruct], members: int, room: int) -> list[jax.ShapeDtypeStruct]:
    """The arrays of a stock: each member's first number and how many items it holds, then a table for each array."""
    tables = [jax.ShapeDtypeStruct((members, room, *array.shape), array.dtype) for array in item]
    return [jax.ShapeDtypeStruct((members, 2), np.int32), *tables]


def take(arrays: Sequence[jax.Array], member: Any, numbers: jax.Array) -> list[jax.Array]:
    """Inside a program, a member's items of these numbers, of which the low 32 bits are given.

    Beyond the stock they repeat. Such a run is dropped, but its count is then a fair guess at what it needs.
    """
    bounds, *tables = arrays
    first, held = jax.lax.bitcast_convert_type(bounds[member], jnp.uint32)
    places = ((numbers - first) % held).astype(jnp.int32)
    return [table.at[member, places].get(mode="promise_in_bounds") for table in tables]


def distance(earlier: int, later: int) -> int:
    """How many items lie between two numbers."""
    return (later - earlier) % _NUMBERS


def as_number(words: Sequence[int] | np.ndarray) -> int:
    """The number that a program holds as a high and a low word."""
    return int(words[0]) % (1 << 32) << 32 | int(words[1]) % (1 << 32)


def as_words(number: int) -> np.ndarray:
    """The inverse of `as_number`."""
    return np.array(divmod(number, 1 << 32), np.uint32)
