"""The values that each integer tensor of a graph can have, whatever the graph's inputs are."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.lowering.graph import Constant, Node, Ref


class Range(NamedTuple):
    """The lowest and the highest possible value. A bool is 0 or 1."""

    low: float
    high: float

    def within(self, other: "Range") -> bool:
        """Whether every value of this range is in the other."""
        return other.low <= self.low and self.high <= other.high


ANY = Range(-math.inf, math.inf)
_ONE = Range(1, 1)
_FOLLOWED = torch.bool, torch.int32, torch.int64


@functools.cache
def limits(dtype: torch.dtype) -> Range:
    """What a program can hold in a tensor of this dtype."""
    if dtype.is_floating_point:
        return ANY
    if dtype is torch.bool:
        return Range(0, 1)
    held = np.iinfo(jax_dtype(dtype))
    return Range(held.min, held.max)


class Ranges:
    """The range of each buffer, at one point of a walk through a graph's nodes.

    Args:
        sizes: The number of elements in each buffer.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._known: dict[int, Range] = {}

    def copy(self) -> "Ranges":
        """The same knowledge, to which other things can be added."""
        other = Ranges(self._sizes)
        other._known.update(self._known)
        return other

    def of(self, arg: Any) -> Range:
        """The range of an op's argument."""
        if isinstance(arg, Ref):
            return self._known.get(arg.buffer) or limits(arg.dtype)
        values = np.asarray(arg.values if isinstance(arg, Constant) else arg)
        return Range(int(values.min()), int(values.max())) if values.dtype.kind in "biu" and values.size else ANY

    def write(self, ref: Ref, values: Range = ANY) -> None:
        """Notes a write to a tensor. Values that its dtype cannot hold may wrap around to any others."""
        if ref.dtype in _FOLLOWED:
            values = values if self._fills(ref) else _hull(values, self.of(ref))
            self._known[ref.buffer] = values if values.within(limits(ref.dtype)) else limits(ref.dtype)

    def narrow(self, ref: Ref, bounds: Range) -> None:
        """Notes that an assertion has found a tensor within these bounds."""
        if self._fills(ref):
            self.write(ref, Range(max(self.of(ref).low, bounds.low), min(self.of(ref).high, bounds.high)))

    def results(self, node: Node) -> list[Range]:
        """The ranges of a node's outputs in exact arithmetic, where nothing overflows."""
        first = node.outputs[0] if node.outputs else None
        if node.op in _ORDERINGS and len(node.outputs) == 2:
            return [self.of(node.args[0]), _positions(node)]
        if first is None or first.dtype not in _FOLLOWED:
            return [ANY] * len(node.outputs)
        return [self._result(node, first), *[ANY] * (len(node.outputs) - 1)]

    def _result(self, node: Node, out: Ref) -> Range:
        op, args = node.op, node.args
        if op in _MOVES:
            return self.of(args[0])
        if op in ("argmax", "argmin"):
            return _positions(node)
        if op in ("cat", "stack"):
            return _hull(*map(self.of, args[0]))
        if op in ("where", "masked_fill"):
            return _hull(self.of(args[op == "where"]), self.of(args[2]))
        if op in ("sum", "cumsum"):
            terms = math.prod(args[0].shape) // (max(math.prod(out.shape), 1) if op == "sum" else 1)
            return _corners(operator.mul, self.of(args[0]), Range(0, terms)) if self.of(args[0]) != ANY else ANY
        if op not in _ELEMENTWISE or any(ref.dtype not in _FOLLOWED for ref in node.operands):
            return ANY
        given = [None if arg is None else self.of(arg) for arg in args]
        options = {name: self.of(arg) for name, arg in node.kwargs.items() if name == "alpha"}
        known = [values for values in (*given, *options.values()) if values]
        if ANY in known or (op not in _COMPARISONS and not all(values.within(limits(out.dtype)) for values in known)):
            return ANY
        return _ELEMENTWISE[op](*given, **options)

    def _fills(self, ref: Ref) -> bool:
        """Whether a tensor has every element of its buffer."""
        step = 1
        for stride, size in sorted(zip(ref.layout.stride, ref.shape, strict=True)):
            if size != 1 and stride:
                step *= size if stride == step else 0
        return step == self._sizes[ref.buffer]


def _hull(*ranges: Range) -> Range:
    return Range(min(values.low for values in ranges), max(values.high for values in ranges))


def _corners(function: Callable[..., float], *ranges: Range) -> Range:
    """The range of a function that only rises or only falls in each of its arguments."""
    values = list(itertools.starmap(function, itertools.product(*ranges)))
    return Range(min(values), max(values))


def _positions(node: Node) -> Range:
    """The places along the axis that an op such as `argmax` or `sort` works on."""
    x, *rest = node.args
    default = -1 if node.op in ("sort", "topk") else None
    dim = node.kwargs.get("dim", [*rest[node.op == "topk" :], default][0])
    return Range(0, (math.prod(x.shape) if dim is None or not x.shape else x.shape[dim]) - 1)


def _sum(x: Range, y: Range, alpha: Range = _ONE) -> Range:
    return _corners(lambda x, y, alpha: x + alpha * y, x, y, alpha)


def _difference(x: Range, y: Range, alpha: Range = _ONE) -> Range:
    return _corners(lambda x, y, alpha: x - alpha * y, x, y, alpha)


def _quotient(x: Range, y: Range) -> Range:
    """Holds whether it is rounded down or towards zero."""
    if y.low <= 0:
        return _hull(x, _corners(operator.neg, x))
    return _hull(_corners(operator.floordiv, x, y), _corners(lambda x, y: x // y + (x < 0), x, y))


def _clamped(x: Range, low: Range | None = None, high: Range | None = None) -> Range:
    raised = _corners(max, x, low) if low else x
    return _corners(min, raised, high) if high else raised


def _masked(x: Range, y: Range) -> Range:
    if x.within(Range(0, 1)) and y.within(Range(0, 1)):
        return _corners(min, x, y)
    return Range(0, y.high) if y.low >= 0 else ANY


_MOVES = {
    *("assign", "clone", "_to_copy", "lift_fresh_copy", "flip", "repeat", "amax", "amin", "_is_all_true"),
    *("gather", "index", "_unsafe_index", "index_select", "take", "take_rows", "embedding"),
}
_ORDERINGS = {"max", "min", "sort", "topk"}
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
_ELEMENTWISE: dict[str, Callable[..., Range]] = {
    **{name: lambda x, y, compare=compare: _corners(compare, x, y) for name, compare in _COMPARISONS.items()},
    "add": _sum,
    "sub": _difference,
    "rsub": lambda x, y, *alpha, **options: _difference(y, x, *alpha, **options),
    "mul": lambda x, y: _corners(operator.mul, x, y),
    "neg": lambda x: _corners(operator.neg, x),
    "abs": lambda x: Range(0, max(-x.low, x.high)),
    "div": _quotient,
    "floor_divide": _quotient,
    "remainder": lambda x, y: Range(0, y.high - 1) if y.low > 0 else ANY,
    "bitwise_and": _masked,
    "clamp": _clamped,
    "clamp_min": lambda x, y: _corners(max, x, y),
    "maximum": lambda x, y: _corners(max, x, y),
    "clamp_max": lambda x, y: _corners(min, x, y),
    "minimum": lambda x, y: _corners(min, x, y),
}
