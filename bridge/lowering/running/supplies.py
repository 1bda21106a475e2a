"""Keeps a runner's program supplied with what its foreign functions use up. `interop/stock.py` has the idea."""

import math
from collections.abc import Sequence

import jax
import torch

from tandemrl.bridge.interop.stock import Stock, as_number, distance
from tandemrl.bridge.lowering.emit.interpret import Arrays
from tandemrl.bridge.lowering.graph import Node
from tandemrl.bridge.lowering.recording.recording import Recording
from tandemrl.bridge.lowering.running.state import State

_STOCK_BYTES = 256 << 20
"""A call takes only as many rows as fit in this, even if each takes all that it can. One row may need more."""
_MARGIN = 1.5
"""How many more items a call is given than the rate of the previous one asks for."""


class Supply:
    """One kind of item, for each of some recordings of the same work.

    Args:
        place: Which of a recording's `supplied` it is.

    Attributes:
        buffer: That of the count of items taken, in the graph.
        most_rows: How many rows a call should have at most.
    """

    def __init__(self, recordings: Sequence[Recording], place: int) -> None:
        self._counts, self._sources = zip(*(recording.supplied[place] for recording in recordings), strict=True)
        first = recordings[0]
        self._index = [tensor.data_ptr() for tensor in first.mutable].index(self._counts[0].data_ptr())
        self.buffer = first.graph.mutable[self._index].buffer
        self._most_in_a_row = _most_taken(first.graph.nodes, self.buffer)
        self.most_rows = max(_STOCK_BYTES // (len(recordings) * self._most_in_a_row * self._sources[0].item_bytes), 1)
        self._next = [0] * len(recordings)
        self._rates = [0.0] * len(recordings)

    def open(self, rows: int, device: torch.device) -> list[jax.ShapeDtypeStruct]:
        """Makes room for calls of so many rows. Returns the shapes and dtypes of what `provide` gives."""
        self._stock = Stock(self._sources, rows * self._most_in_a_row, device)
        return self._stock.structs

    def provide(self, members: Sequence[int], rows: int) -> list[jax.Array]:
        """Before a call, makes the items that it is likely to take. Returns the stock."""
        counts = torch.stack([self._counts[member] for member in members]).tolist()
        for member, words in zip(members, counts, strict=True):
            self._next[member] = as_number(words)
            likely = max(self._sources[member].batch, math.ceil(_MARGIN * self._rates[member] * rows))
            self._stock.provide(member, self._next[member], min(likely, rows * self._most_in_a_row))
        return self._stock.arrays()

    def has_sufficed(self, state: State, joined: Arrays, members: Sequence[int], rows: int) -> bool:
        """After a call that has returned the state `joined`, whether there were enough items for all its members."""
        sufficed = True
        for member, words in zip(members, state.peek(joined, self._index).tolist(), strict=False):
            taken = distance(self._next[member], as_number(words))
            self._rates[member] = taken / rows
            sufficed &= self._stock.holds(member, self._next[member], taken)
        return sufficed


def _most_taken(nodes: Sequence[Node], buffer: int) -> int:
    """The most items that these ops can add to the count in `buffer`."""
    most = 0
    for node in nodes:
        if node.op == "scan":
            most += node.args[0].length * _most_taken(node.args[0].nodes, buffer)
        elif node.op == "foreign" and any(ref.buffer == buffer for ref in node.operands):
            most += node.args[0].takes
    return most
