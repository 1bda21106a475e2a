"""Finds the values that one formula gives, element by element, from arrays of different sizes.

An optimizer's step and a target network's update are such formulas. Done once on the arrays laid end to end, each is
one small kernel.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from tandemrl.bridge.lowering.emit.merging.trace import Op, Trace

Group = tuple[int, ...]
"""Values of the same form."""

_MOVES = {"reshape", "squeeze", "broadcast_in_dim"}
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n", "convert_element_type"),
    *("sqrt", "rsqrt", "square", "pow", "integer_pow", "exp", "expm1", "log", "log1p", "tanh", "is_finite"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
}
_TALLEST = 64  # ops from a formula's operands to its result
_FEWEST = 3  # Two values are more likely alike by chance, and gain little.


class Forms:
    """The formula of each value of a trace, as far back as its ops are elementwise."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._sources: dict[int, int] = {}
        self._ops: dict[int, Op] = {}
        self._sizes = sizes = [x.size for x in trace.types]
        self._forms: dict[int, Hashable] = {}
        self._heights: dict[int, int] = defaultdict(int)
        for op in trace.ops:
            value = op.outputs[0]
            if op.name == "slice" and trace.types[value].ndim == 1:
                self._forms[value] = "part of", op.inputs[0]
            elif all(sizes[x] in (1, sizes[value]) for x in op.inputs) and sizes[value]:
                if op.name in _MOVES:
                    self._sources[value] = self.source(op.inputs[0])
                elif op.name in _ARITHMETIC:
                    self._ops[value] = op

        # A number that scales several arrays, such as a rate, is part of the formula. So two optimizers have two.
        factors = (x for value, op in self._ops.items() for x in op.inputs if sizes[value] > 1)
        scaled = Counter(self.source(x) for x in factors if not trace.types[x].shape)
        numbers: dict[Hashable, int] = {}
        for value, op in list(self._ops.items()):
            operands = self._operands(value)
            height = 1 + max(self._heights[x] for x in operands)
            if height > _TALLEST or scaled[value] > 1:
                del self._ops[value]
                continue
            forms = [
                self._forms[x] if x in self._ops else (trace.types[x].dtype, x if scaled[x] > 1 else None)
                for x in operands
            ]
            self._forms[value] = numbers.setdefault((op.name, *op.params.items(), *forms), len(numbers))
            self._heights[value] = height

    def source(self, value: int) -> int:
        """The value of which this is a reshaped copy, or the single number that fills it, or else itself."""
        return self._sources.get(value, value)

    def sources(self, values: Iterable[int]) -> Group:
        """The `source` of each."""
        return tuple(map(self.source, values))

    def formula(self, group: Group) -> tuple[Op, list[Group]] | None:
        """The last op of these sources' formula and the sources that it takes, if they have one formula."""
        if all(value in self._ops and self._forms[value] == self._forms[group[0]] for value in group):
            return self._ops[group[0]], list(zip(*map(self._operands, group), strict=True))
        return None

    def groups(self, values: Iterable[int]) -> list[Group]:
        """Those of the values that are better kept end to end, with operands ahead of what they give.

        Besides the results of a formula, those are its operands, such as gradients, and the parts of one array.
        """
        left = {self.source(x): x for x in values if self._sizes[self.source(x)] == self._sizes[x]}
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for source in sorted(left.keys() & self._forms.keys()):
            alike[self._forms[source]].append(source)
        groups: list[Group] = []
        for sources in sorted(alike.values(), key=lambda sources: -self._heights[sources[0]]):
            if len(results := tuple(x for x in sources if x in left)) >= _FEWEST:
                for found in self._operands_first(results, set()):
                    if len(left.keys() & found) == len(found):
                        groups.append(tuple(map(left.pop, found)))
        return groups

    def earlier_versions(self, values: Iterable[int]) -> list[int]:
        """The values inside the formulas of these that other ops read too, as the weights between two steps are."""
        seen: set[Group] = set()
        inside = [found for group in self.groups(values) for found in self._operands_first(self.sources(group), seen)]
        members = {value for group in inside for value in group}
        others = (op for op in self._trace.ops if self.source(op.outputs[0]) not in members)
        read = {self.source(x) for op in others for x in op.inputs}
        return [value for group in inside if self.formula(group) and not read.isdisjoint(group) for value in group]

    def _operands(self, value: int) -> Group:
        return self.sources(self._ops[value].inputs)

    def _operands_first(self, group: Group, seen: set[Group]) -> Iterator[Group]:
        seen.add(group)
        if formula := self.formula(group):
            for operands in formula[1]:
                if operands not in seen:
                    yield from self._operands_first(operands, seen)
        yield group
