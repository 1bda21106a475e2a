"""Makes one graph of the members' graphs. The numbers in which they differ become data, and all else must be equal."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from torch import Tensor

from tandemrl.bridge.interop.dlpack import to_torch
from tandemrl.bridge.lowering.capture.random_ops import Draw
from tandemrl.bridge.lowering.graph import Constant, Foreign, Graph, Node, Varied, every_node
from tandemrl.bridge.lowering.recording.recording import Recording
from tandemrl.bridge.lowering.running.noise import in_program

# In these ops an integer is a number to compute with. In any other it is an axis, a size or a mode.
_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "lerp", "addcmul", "addcdiv"),
    *("eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max", "masked_fill", "assign"),
}

_Change = Callable[[Any, Node | None], Any]


class Merged(NamedTuple):
    """The work of every member."""

    graph: Graph
    draws: tuple[Draw, ...]
    varied: list[Tensor]
    """For each `Varied` argument of the graph and the draws, its values, with a leading axis of members."""


class Work:
    """What a recording computes, in two parts: the numbers in which members may differ, and all else."""

    def __init__(self, recording: Recording) -> None:
        self.graph = recording.graph
        self.draws = tuple(map(in_program, recording.draws))
        self._result = recording.spec, tuple(recording.written_inputs), *(report.size for report in recording.reports)
        self.numbers: list[Any] = []

    @functools.cached_property
    def outline(self) -> Hashable:
        """Is equal for the works that can be merged."""
        return hashlib.sha1(repr(self._bare).encode()).digest(), self._result

    def first_difference(self, other: "Work") -> str:
        """Where another work first differs from this one in more than its numbers."""
        ours, theirs = (list(every_node(graph.nodes)) for graph in (self._bare[0], other._bare[0]))  # noqa: SLF001
        for describe in (_shapes, repr):
            for one, another in itertools.zip_longest(ours, theirs):
                if describe(one) != describe(another):
                    return (another or one).source
        return "a random draw, the size of a tensor that it uses, or its return statement"

    @functools.cached_property
    def _bare(self) -> tuple[Graph, tuple[Draw, ...]]:
        """The graph and the draws with None for each value that may differ. Those values go into `numbers`."""
        return _changed(self.graph, self.draws, lambda value, _: self.numbers.append(value))


def merge(works: Sequence[Work]) -> Merged:
    """Merges the members' works, which have the same outline."""
    first = works[0]
    distinct = {work: place for place, work in enumerate(dict.fromkeys(works))}
    if len(distinct) == 1:
        return Merged(first.graph, first.draws, [])
    assert all(work.outline == first.outline for work in distinct)
    columns = zip(*(work.numbers for work in distinct), strict=True)
    members = [distinct[work] for work in works]
    varied: list[Tensor] = []

    def lift(value: Any, node: Node | None) -> Any:
        column = next(columns)
        choices, stacked = _distinct_functions(column) if isinstance(value, Foreign) else ((), _stacked(column))
        if all(row.tobytes() == stacked[0].tobytes() for row in stacked):
            return value
        varied.append(to_torch(stacked[members]))
        return Varied(len(varied) - 1, choices)

    return Merged(*_changed(first.graph, first.draws, lift), varied)


def _changed(graph: Graph, draws: tuple[Draw, ...], change: _Change) -> tuple[Graph, tuple[Draw, ...]]:
    """Passes each value that may differ between members through `change`."""

    def argument(value: Any, node: Node) -> Any:
        is_number = type(value) is float or (type(value) is int and node.op in _ARITHMETIC)
        return change(value, node) if is_number or isinstance(value, Constant | Foreign) else value

    def rewritten(nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            if node.op == "scan":
                loop, operands = node.args
                yield replace(node, args=(replace(loop, nodes=tuple(rewritten(loop.nodes))), operands))
            else:
                args = tuple(argument(value, node) for value in node.args)
                yield replace(node, args=args, kwargs={key: argument(x, node) for key, x in node.kwargs.items()})

    graph = replace(graph, nodes=tuple(rewritten(graph.nodes)))
    return graph, tuple(
        draw if draw.method == "random_" else replace(draw, args=tuple(change(value, None) for value in draw.args))
        for draw in draws
    )


def _shapes(node: Node | None) -> Any:
    """What an op does, whichever buffers it does it on. One op more renumbers all the later buffers."""
    if node is None:
        return None
    return node.op, [ref and (ref.shape, ref.dtype) for ref in (*node.operands, *node.outputs)]


def _stacked(column: Sequence[Any]) -> np.ndarray:
    arrays = np.broadcast_arrays(*(value.values if isinstance(value, Constant) else value for value in column))
    stacked = np.stack(arrays)
    return stacked.astype(jax.dtypes.canonicalize_dtype(stacked.dtype))


def _distinct_functions(column: Sequence[Foreign]) -> tuple[tuple[Foreign, ...], np.ndarray]:
    """The functions that really differ, as envs with other parameters do, and each member's place among them."""
    by_owner = {function.owner: function for function in column}
    owners = list(by_owner)
    return tuple(by_owner.values()), np.array([owners.index(function.owner) for function in column], np.int32)
