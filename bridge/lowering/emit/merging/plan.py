"""Chooses which of a function's ops to do as one.

- Products of equal shapes, with equally many products ahead of them, are one batched product. Twin critics have those.
- A reduction waits until its result is needed. All others of its length that can be done by then are done with it.
  So the gradients of all biases and the means of all metrics are one sum.
- New state waits in the same way. All that is known by then is computed in the groups that `Forms` finds.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple

from tandemrl.bridge.lowering.emit.merging import limits
from tandemrl.bridge.lowering.emit.merging.forms import Forms, Group
from tandemrl.bridge.lowering.emit.merging.thin import PAIRWISE
from tandemrl.bridge.lowering.emit.merging.trace import Op, Trace

Kind = Literal["products", "rows", "columns", "state"]
"""For "rows" and "columns", the ops are reductions along those."""


class Stage(NamedTuple):
    """Some values to compute at once."""

    kind: Kind
    values: Group


class _Reduction(NamedTuple):
    """What the reductions of one stage have in common."""

    kind: Kind
    name: str
    length: int
    dtype: Hashable


class Plan:
    """The stages of a trace.

    It numbers the products and reductions, and also the values of the state. A set of either is the bits of an integer.

    Args:
        state: The values that the function leaves behind.

    Attributes:
        stages: In an order in which they can be done.
    """

    def __init__(self, trace: Trace, state: Iterable[int]) -> None:
        self.trace, self.forms = trace, Forms(trace)
        self.stages: list[Stage] = []
        small = [value for value in state if self._size(value) <= limits.JOINED]
        self._state = list(dict.fromkeys([*self.forms.earlier_versions(small), *small]))
        self._ops: list[Op] = []
        self._needs: dict[int, int] = defaultdict(int)  # for each value, the numbered ops that it depends on
        self._reads: dict[int, int] = defaultdict(int)  # and the values of the state
        self._waiting: dict[_Reduction, dict[int, None]] = defaultdict(dict)
        self._done = self._written = 0

        for alike in self._survey():
            first = self._ops[alike[0]]
            largest = max(1, *map(self._size, first.inputs + first.outputs))
            width = max(1, min(limits.OPS, limits.STACKED // largest))
            for start in range(0, len(alike), width):
                self._do("products", alike[start : start + width])
        self._reduce((1 << len(self._ops)) - 1)
        self._write()

    def _survey(self) -> list[list[int]]:
        """Finds what depends on what. Returns the products that are alike, the earliest first."""
        depths: dict[int, int] = defaultdict(int)
        products: dict[tuple[int, Hashable], list[int]] = defaultdict(list)
        first_use: dict[int, int] = {}
        places = {value: place for place, value in enumerate(self._state)}
        for op in self.trace.ops:
            needs = reads = depth = 0
            for x in op.inputs:
                needs, reads, depth = needs | self._needs[x], reads | self._reads[x], max(depth, depths[x])
            number = len(self._ops)
            reduction = self._as_reduction(op)
            if reduction:
                self._waiting[reduction][number] = None
            elif op.name == "dot_general":
                depth += 1
                products[depth, (*op.params.items(), *(self.trace.types[x] for x in op.inputs))].append(number)
                first_use.update({x: number for x in op.inputs if x not in first_use})
            if reduction or op.name == "dot_general":
                self._ops.append(op)
                needs |= 1 << number
            for x in op.outputs:
                self._needs[x], depths[x] = needs, depth
                self._reads[x] = reads | 1 << places[x] if x in places else reads
        for alike in products.values():  # In this order, a backward pass needs the stacks of its forward pass.
            alike.sort(key=lambda number: min(first_use[x] for x in self._ops[number].inputs))
        return [products[key] for key in sorted(products, key=lambda key: key[0])]

    def _as_reduction(self, op: Op) -> _Reduction | None:
        """None unless the op reduces the first axes of an array, or the last ones."""
        if op.name not in PAIRWISE or not (x := self.trace.types[op.inputs[0]]).size:
            return None
        reduced = [axis in op.params["axes"] for axis, size in enumerate(x.shape) if size > 1]
        length = math.prod(x.shape[axis] for axis in op.params["axes"])
        if reduced == sorted(reduced, reverse=True):
            return _Reduction("columns", op.name, length, x.dtype)
        return _Reduction("rows", op.name, length, x.dtype) if reduced == sorted(reduced) else None

    def _do(self, kind: Kind, numbers: list[int]) -> None:
        """Does these ops, after what they need."""
        ops = [self._ops[number] for number in numbers]
        operands = [x for op in ops for x in op.inputs]
        for x in operands:
            self._reduce(self._needs[x])
        if any(self._reads[x] & ~self._written for x in operands):
            self._write()
        if len(ops) > 1:
            self.stages.append(Stage(kind, tuple(op.outputs[0] for op in ops)))
        self._done |= sum(1 << number for number in numbers)

    def _reduce(self, needs: int) -> None:
        """Does these reductions, and with each the others like it that need nothing more."""
        while missing := needs & ~self._done:
            first = (missing & -missing).bit_length() - 1
            reduction = self._as_reduction(self._ops[first])
            assert reduction is not None
            waiting = self._waiting[reduction]
            del waiting[first]
            numbers, room = [first], limits.SUMMED - self._size(self._ops[first].inputs[0])
            for number in list(itertools.islice(waiting, 4 * limits.OPS)):
                [x] = self._ops[number].inputs
                if len(numbers) < limits.OPS and self._size(x) <= room and not self._needs[x] & ~self._done:
                    del waiting[number]
                    numbers.append(number)
                    room -= self._size(x)
            self._do(reduction.kind, numbers)

    def _write(self) -> None:
        """Computes all of the state that needs nothing more."""
        unwritten = (place for place in range(len(self._state)) if not self._written >> place & 1)
        ready = [place for place in unwritten if not self._needs[self._state[place]] & ~self._done]
        self.stages += [Stage("state", group) for group in self.forms.groups(self._state[place] for place in ready)]
        self._written |= sum(1 << place for place in ready)

    def _size(self, value: int) -> int:
        return self.trace.members * self.trace.types[value].size
