"""Chooses which of a function's ops to do as one.

- Products of equal shapes, at the same depth in the function, are one batched product. Twin critics have those.
- A reduction waits until its result is needed. All others of that length which can be done by then are done with it.
  So the gradients of all biases and the means of all metrics are one sum.
- In a loop, the small arrays of the state are written as one. An optimizer's whole step is then a single kernel.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import Literal, NamedTuple

from tandemrl.bridge.lowering.emit.merging.forms import Forms, Group
from tandemrl.bridge.lowering.emit.merging.trace import Op, Trace

_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
_MOST_OPS = 32  # XLA fuses nothing into a kernel that has very many operands.
_MOST_JOINED = 1 << 17
_MOST_SUMMED = 1 << 21
_MOST_STACKED = 1 << 22  # elements; a larger product fills the GPU by itself


class Stage(NamedTuple):
    """Some values to compute at once. For "rows" and "columns", the ops that make them reduce along those."""

    kind: Literal["products", "rows", "columns", "state"]
    values: Group


def plan(trace: Trace, forms: Forms, members: int, state: Collection[int] = ()) -> list[Stage]:
    """The stages, in an order in which they can be done. All other ops are done when they are needed.

    Args:
        members: How many copies of the function run side by side.
        state: The values to write as one, as far as they are known at the same time.
    """
    return _Planner(trace, forms, members, state).stages


class _Planner:
    """It numbers the products, the reductions and the values of the state. A set of those is the bits of an integer."""

    def __init__(self, trace: Trace, forms: Forms, members: int, state: Collection[int]) -> None:
        self.stages: list[Stage] = []
        self._trace, self._forms, self._members = trace, forms, members
        self._needs: dict[int, int] = defaultdict(int)
        """For each value, the products and reductions that it depends on."""
        self._reads: dict[int, int] = defaultdict(int)
        """For each value, the values of the state that it depends on."""
        self._state = [x for x in dict.fromkeys(state) if members * trace.types[x].size <= _MOST_JOINED]
        self._ops: list[Op] = []
        self._waiting: dict[Hashable, dict[int, None]] = defaultdict(dict)
        self._done = self._written = 0
        products = self._survey()
        for key in sorted(products, key=lambda key: key[0]):
            largest = max(trace.types[x].size for op in [self._ops[products[key][0]]] for x in op.inputs + op.outputs)
            width = max(1, min(_MOST_OPS, _MOST_STACKED // max(1, members * largest)))
            for start in range(0, len(products[key]), width):
                self._do("products", products[key][start : start + width])
        self._reduce((1 << len(self._ops)) - 1)
        self._write()

    def _survey(self) -> dict[tuple[int, Hashable], list[int]]:
        """Finds what depends on what. Returns the products by their depth and form."""
        types, depths = self._trace.types, defaultdict[int, int](int)
        products: dict[tuple[int, Hashable], list[int]] = defaultdict(list)
        first_use: dict[int, int] = {}
        places = {value: place for place, value in enumerate(self._state)}
        for op in self._trace.ops:
            needs = reads = depth = 0
            for x in op.inputs:
                needs, reads, depth = needs | self._needs[x], reads | self._reads[x], max(depth, depths[x])
            number = len(self._ops)
            if is_product := op.name == "dot_general":
                depth += 1
                products[depth, (tuple(op.params.items()), *(types[x] for x in op.inputs))].append(number)
                first_use.update({x: number for x in op.inputs if x not in first_use})
            elif kind := self._kind_of_reduction(op):
                self._waiting[kind][number] = None
            if is_product or kind:
                self._ops.append(op)
                needs |= 1 << number
            for x in op.outputs:
                self._needs[x], depths[x] = needs, depth
                self._reads[x] = reads | 1 << places[x] if x in places else reads
        for group in products.values():  # A backward pass then stacks what the forward pass has stacked already.
            group.sort(key=lambda number: min(first_use[x] for x in self._ops[number].inputs))
        return products

    def _kind_of_reduction(self, op: Op) -> tuple[str, str, int, Hashable] | None:
        if op.name not in _REDUCTIONS:
            return None
        x = self._trace.types[op.inputs[0]]
        summed = [axis in op.params["axes"] for axis, size in enumerate(x.shape) if size > 1]
        kind = "columns" if summed == sorted(summed, reverse=True) else "rows" if summed == sorted(summed) else None
        length = math.prod(x.shape[axis] for axis in op.params["axes"])
        return (kind, op.name, length, x.dtype) if kind and x.size else None

    def _do(self, kind: str, numbers: list[int]) -> None:
        ops = [self._ops[number] for number in numbers]
        for x in (x for op in ops for x in op.inputs):
            self._reduce(self._needs[x])
        if any(self._reads[x] & ~self._written for op in ops for x in op.inputs):
            self._write()
        self.stages.append(Stage(kind, tuple(op.outputs[0] for op in ops)))  # type: ignore[arg-type]
        self._done |= sum(1 << number for number in numbers)

    def _reduce(self, needs: int) -> None:
        """Does these reductions, and with each the others of its kind that need nothing more."""
        while missing := needs & ~self._done:
            kind = self._kind_of_reduction(self._ops[(missing & -missing).bit_length() - 1])
            assert kind is not None
            first = (missing & -missing).bit_length() - 1
            others = (number for number in self._ready(kind) if number != first)
            numbers, room = [first], _MOST_SUMMED // self._members - self._size(first)
            for number in others:
                if len(numbers) < _MOST_OPS and self._size(number) <= room:
                    numbers.append(number)
                    room -= self._size(number)
            for number in numbers:
                del self._waiting[kind][number]
            self._do(kind[0], numbers)

    def _size(self, number: int) -> int:
        return self._trace.types[self._ops[number].inputs[0]].size

    def _ready(self, kind: Hashable) -> Iterator[int]:
        for number in itertools.islice(self._waiting[kind], 4 * _MOST_OPS):
            if not self._needs[self._ops[number].inputs[0]] & ~self._done:
                yield number

    def _write(self) -> None:
        """Writes all of the state that is known by now."""
        places = [
            place
            for place, value in enumerate(self._state)
            if not self._written >> place & 1 and not self._needs[value] & ~self._done
        ]
        self.stages += [Stage("state", group) for group in self._forms.groups(self._state[place] for place in places)]
        self._written |= sum(1 << place for place in places)
