"""Adds assertions to a graph, for the values on which torch would raise or would need more than 32 bits.

A program cannot raise. So it notes the first assertion that fails in one more output, and the host raises afterwards.
An assertion is left out where `ranges.py` shows that it always holds.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor

from tandemrl._errors import BadIndexError, BadValueError
from tandemrl.bridge.interop.dlpack import NARROWED, jax_dtype
from tandemrl.bridge.lowering.emit.ranges import Range, Ranges, limits
from tandemrl.bridge.lowering.emit.wrapping import needed_whole
from tandemrl.bridge.lowering.graph import Carry, Graph, Node, Ref, Repeat, Scan

BAD_INDEX = "An index is out of range"
NO_FACTORS = "A matrix is singular, is not positive definite, or is not finite"
_BEYOND_32_BITS = "A compiled program holds integers in 32 bits, up to 2,147,483,647"
_OVERFLOW = f"An integer overflows{{line}}. {_BEYOND_32_BITS}. Divide sooner, or compute with floats."
_NO_INTEGER = (
    "A float that is turned into an integer is NaN or is beyond ±{limit:,}{{line}}. "
    "A compiled program computes in 32 bits. Use clamp or nan_to_num first."
)
_EXACT_IN_FLOAT32 = 2**24  # A program computes float64 in 32 bits, which hold every integer below this.

_ALONG_AN_AXIS = {"gather", "index_select", "index_reduce", "scatter", "scatter_add", "scatter_reduce"}
_SUBSCRIPTS = {"index", "_unsafe_index", "index_put", "_unsafe_index_put"}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
_TAKE_A_DTYPE = {"assign", "_to_copy", "sum", "cumsum", "prod", "cumprod"}
_CAN_OVERFLOW = {
    *_TAKE_A_DTYPE,
    *("add", "sub", "rsub", "mul", "neg", "abs", "pow", "addcmul", "div", "floor_divide", "bitwise_left_shift"),
    *("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "addbmm", "_trilinear", "convolution"),
    *("scatter_add", "scatter_reduce", "index_reduce", "avg_pool2d", "avg_pool3d"),
}
_SPARSE = 16  # A table that is so many times as large as what is added to it is looked at only where it changes.


class FactorError(BadValueError, torch.linalg.LinAlgError):
    """A compiled call has met a matrix that torch cannot factorise."""


_ERRORS = {NO_FACTORS: FactorError, BAD_INDEX: BadIndexError}
"""For an "assert" node, by how its message begins."""


class Assertion(NamedTuple):
    """What to raise if one assertion fails. In the message, `{line}` and `{evidence}` are filled in."""

    error: type[BadValueError]
    message: str
    source: str


class Asserted(NamedTuple):
    """A graph with its assertions, numbered from 1. If it has any, its last output is the note of a failure."""

    graph: Graph
    assertions: list[Assertion]

    def first_failure(self, notes: Tensor) -> tuple[int, BadValueError] | None:
        """The first row whose note has a failure, and the error for that. `notes` may also be that of one call."""
        for row, (number, evidence) in enumerate(notes.reshape(-1, 2).tolist()):
            if number:
                error, message, source = self.assertions[number - 1]
                return row, error(message.replace("{evidence}", str(evidence)).replace("{line}", f" at {source}"))
        return None


def with_assertions(graph: Graph, noise: Sequence[Range]) -> Asserted:
    """The graph as a program runs it. `noise` has the range of each of its random draws."""
    writer = _Writer(graph)
    for ref, values in zip(graph.noise, noise, strict=True):
        writer.ranges.write(ref, values)
    nodes = writer.rewritten(graph.nodes)
    if not writer.assertions:
        return Asserted(replace(graph, nodes=nodes), [])
    nodes = Node("assign", (0,), {}, (writer.note,), ""), *nodes
    graph = replace(graph, nodes=nodes, sizes=tuple(writer.sizes), outputs=(*graph.outputs, writer.note))
    return Asserted(graph, writer.assertions)


class _Writer:
    """Walks through a graph's nodes in order, and puts assertions ahead of those that need them."""

    def __init__(self, graph: Graph) -> None:
        self.assertions: list[Assertion] = []
        self.ranges = Ranges(graph.sizes)
        self.sizes = list(graph.sizes)
        self.note = self._new((2,), torch.int32)
        self._graph = graph

    def rewritten(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        """The nodes with their assertions."""
        return tuple(new for node in nodes for new in self._in_place_of(node))

    def _in_place_of(self, node: Node) -> Iterator[Node]:
        if node.op == "scan":
            yield replace(node, args=(self._loop(node.args[0]), *node.args[1:]))
            return
        if node.op == "assert":
            condition, message = node.args
            error = next((kind for start, kind in _ERRORS.items() if message.startswith(start)), BadValueError)
            yield from self._not_zero(node, condition, error, f"{message.rstrip('.')}{{line}}.")
            return
        out = node.outputs[0] if node.outputs else None
        is_empty = out is None or 0 in out.shape
        if not is_empty:
            yield from self._valid_indices(node)
        results = self.ranges.results(node)
        if out is not None and not is_empty and not out.dtype.is_floating_point:
            if node.op in _DIVISIONS:
                yield from self._not_zero(node, node.args[1], BadValueError, "An integer is divided by zero{line}.")
            if out.dtype in NARROWED and _can_overflow(node) and not results[0].within(limits(out.dtype)):
                yield from self._no_overflow(node, out)
        yield node
        for ref, values in zip(node.outputs, results, strict=True):
            if ref is not None:
                self.ranges.write(ref, values)

    def _loop(self, loop: Scan) -> Scan:
        """Nothing is known of what one step hands to the next. A step's assertions tell nothing either if none runs."""
        outer, self.ranges = self.ranges, self.ranges.copy()
        for carry in loop.carries:
            self.ranges.write(carry.before)
        for link in loop.rows:
            self.ranges.write(link.inner, self.ranges.of(link.outer))
        before = len(self.assertions)
        nodes = self.rewritten(loop.nodes)
        inner, self.ranges = self.ranges, outer
        for link in loop.stacks:
            low, high = inner.of(link.inner)
            has_zeros = isinstance(loop, Repeat) and loop.count is not None
            self.ranges.write(link.outer, Range(min(low, 0), max(high, 0)) if has_zeros else Range(low, high))
        for carry in loop.carries:
            self.ranges.write(carry.final)
        note = [Carry(*[self.note] * 4)] if len(self.assertions) > before else []
        return replace(loop, nodes=nodes, carries=(*loop.carries, *note))

    def _valid_indices(self, node: Node) -> Iterator[Node]:
        for index, size, wraps in _indices(node):
            bounds = Range(-size if wraps else 0, size - 1)
            if not self.ranges.of(index).within(bounds):
                message = f"The index {{evidence}} is out of range for a size of {size}{{line}}."
                yield self._assertion(node, BadIndexError, message, "assert_within", index, *bounds)
                self.ranges.narrow(index, bounds)

    def _not_zero(self, node: Node, x: Any, error: type[BadValueError], message: str) -> Iterator[Node]:
        low, high = self.ranges.of(x)
        if low <= 0 <= high:
            yield self._assertion(node, error, message, "assert_true", x)

    def _no_overflow(self, node: Node, out: Ref) -> Iterator[Node]:
        x = node.args[0]
        if node.op in _TAKE_A_DTYPE and isinstance(x, Ref) and x.dtype.is_floating_point:
            limit = _EXACT_IN_FLOAT32 if x.dtype is torch.float64 else 2**31
            yield self._assertion(node, BadValueError, _NO_INTEGER.format(limit=limit), "assert_convertible", x, limit)
        if node.op in ("assign", "_to_copy") and (not isinstance(x, Ref) or x.dtype.is_floating_point):
            return
        if out.buffer not in self._needed_whole:
            return
        if sparse := self._touched_part(node):
            read, terms = sparse
            yield read
            yield self._assertion(node, BadValueError, _OVERFLOW, "assert_room", read.outputs[0], terms)
            return
        result = jax.ShapeDtypeStruct(out.shape, jax_dtype(out.dtype))
        index_at = 2 if node.op in _ALONG_AN_AXIS else 1 if node.op in (*_SUBSCRIPTS, "put") else None
        arguments = node.op, result, index_at, *node.args
        yield replace(self._assertion(node, BadValueError, _OVERFLOW, "assert_exact", *arguments), kwargs=node.kwargs)

    def _touched_part(self, node: Node) -> tuple[Node, Ref] | None:
        """For a few additions to a large table: a node that reads the elements which they go to, and what they add."""
        args: tuple[Any, ...]
        if node.op == "scatter_add":
            table, dim, index, terms = node.args
            op, args, shape = "gather", (table, dim, index), index.shape
        elif node.op == "index_put" and all(index and index.dtype is not torch.bool for index in node.args[1]):
            table, indices, terms = node.args[:3]
            shape = (*torch.broadcast_shapes(*(index.shape for index in indices)), *table.shape[len(indices) :])
            op, args = "index", (table, indices)
        else:
            return None
        if not 0 < _SPARSE * math.prod(shape) <= math.prod(table.shape):
            return None
        return Node(op, args, {}, (self._new(shape, table.dtype),), node.source), terms

    @functools.cached_property
    def _needed_whole(self) -> set[int]:
        return needed_whole(self._graph)

    def _assertion(self, node: Node, error: type[BadValueError], message: str, op: str, *args: Any) -> Node:
        self.assertions.append(Assertion(error, message, node.source))
        return Node(op, (self.note, len(self.assertions), *args), {}, (self.note,), node.source)

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Ref:
        self.sizes.append(math.prod(shape))
        return Ref.contiguous(len(self.sizes) - 1, shape, dtype)


def _can_overflow(node: Node) -> bool:
    if node.op in ("index_put", "_unsafe_index_put", "put"):
        return bool(node.args[3:] and node.args[3])  # whether it accumulates
    return node.op in _CAN_OVERFLOW or (node.op == "scatter" and "reduce" in node.kwargs)


def _indices(node: Node) -> list[tuple[Ref, int, bool]]:
    """Each index that a node takes, with the size that it indexes, and whether it may count from the end."""
    found = []
    if node.op in _ALONG_AN_AXIS:
        x, dim, index = node.args[:3]
        found = [(index, x.shape[dim] if x.shape else 1, False)]
    elif node.op == "embedding":
        found = [(node.args[1], node.args[0].shape[0], False)]
    elif node.op in ("take", "put"):
        found = [(node.args[1], math.prod(node.args[0].shape), True)]
    elif node.op in _SUBSCRIPTS:  # The rules refuse a mask beside an index.
        pairs = zip(node.args[1], node.args[0].shape, strict=False)
        found = [(index, size, True) for index, size in pairs if index and index.dtype in (torch.int32, torch.int64)]
    return [] if any(0 in index.shape for index, _, _ in found) else found
