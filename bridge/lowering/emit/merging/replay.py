"""Computes a `Trace`'s values stage by stage."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.merging.forms import Forms, Group
from tandemrl.bridge.lowering.emit.merging.plan import Stage
from tandemrl.bridge.lowering.emit.merging.trace import Op, Trace


class Replay:
    """One call of a traced function. A value is computed when it is first asked for.

    Args:
        arguments: The arrays of the trace's inputs.
        stacks: Stacked values that are known already.
    """

    def __init__(
        self, trace: Trace, forms: Forms, arguments: Sequence[Any], stacks: Mapping[Group, jax.Array] | None = None
    ) -> None:
        self.known = trace.constants | dict(zip(trace.inputs, arguments, strict=False))
        self.joined: dict[Group, jax.Array] = {}
        self._trace, self._forms = trace, forms
        self._stacks = dict(stacks or {})
        self._makers = {x: place for place, op in enumerate(trace.ops) for x in op.outputs}

    def values(self, wanted: Iterable[int]) -> list[Any]:
        """The arrays of these values."""
        wanted = list(wanted)
        places, unknown = set(), list(wanted)
        while unknown:
            value = unknown.pop()
            if value not in self.known and (place := self._makers[value]) not in places:
                places.add(place)
                unknown += self._trace.ops[place].inputs
        for op in (self._trace.ops[place] for place in sorted(places)):
            self.known.update(zip(op.outputs, op(*(self.known[x] for x in op.inputs)), strict=True))
        return [self.known[value] for value in wanted]

    def ops(self, stage: Stage) -> list[Op]:
        """The ops that make a stage's values."""
        return [self._trace.ops[self._makers[value]] for value in stage.values]

    def stack(self, values: tuple[int, ...]) -> jax.Array:
        """These values as one array."""
        if values not in self._stacks:
            self._stacks[values] = jnp.stack(self.values(values))
        return self._stacks[values]

    def do(self, stage: Stage) -> None:
        """Computes the values of a stage of products or reductions."""
        if stage.kind == "state":
            sources = tuple(map(self._forms.source, stage.values))
            self.joined[sources] = lax.optimization_barrier(self.join(sources))
            self.known.update(zip(stage.values, split(self.joined[sources], self._shapes(stage.values)), strict=True))
        elif len(ops := self.ops(stage)) > 1:
            results = self._multiply(ops) if stage.kind == "products" else self._reduce(ops, stage.kind == "rows")
            self.known.update(zip(stage.values, results, strict=True))

    def join(self, group: Group) -> jax.Array:
        """These values, end to end. If they have one formula, it is done once, on its operands laid out alike."""
        group = tuple(map(self._forms.source, group))
        if group not in self.joined:
            formula = self._forms.formula(group)
            if formula is None or all(value in self.known for value in group):
                self.joined[group] = join(self.values(group))
            else:
                op, operands = formula
                sizes = list(map(math.prod, self._shapes(group)))
                [self.joined[group]] = op(*(self._spread(column, sizes) for column in operands))
        return self.joined[group]

    def _spread(self, group: Group, sizes: list[int]) -> jax.Array:
        """These values end to end, with a single number repeated to fill its size."""
        own = list(map(math.prod, self._shapes(group)))
        if own == [1] * len(group) and len(set(group)) == 1:
            return jnp.broadcast_to(jnp.reshape(self.values(group[:1])[0], ()), sum(sizes))
        if own == sizes:
            return self.join(group)
        if own == [1] * len(group):
            places = lax.iota(jnp.int32, sum(sizes))
            owners = sum((places >= end).astype(jnp.int32) for end in itertools.accumulate(sizes[:-1]))
            return self.join(group).at[owners].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return join([jnp.broadcast_to(jnp.ravel(x), size) for x, size in zip(self.values(group), sizes, strict=True)])

    def _shapes(self, values: Iterable[int]) -> list[tuple[int, ...]]:
        return [self._trace.types[value].shape for value in values]

    def _multiply(self, ops: list[Op]) -> Sequence[jax.Array]:
        sides = list(zip(*(op.inputs for op in ops), strict=True))
        axes = [0 if len(set(side)) > 1 else None for side in sides]
        operands = [self.values(side)[0] if axis is None else self.stack(side) for side, axis in zip(sides, axes)]
        [results] = jax.vmap(ops[0], axes, axis_size=len(ops))(*operands)
        return [results[place] for place in range(len(ops))]

    def _reduce(self, ops: list[Op], along_rows: bool) -> list[jax.Array]:
        shapes = self._shapes(op.outputs[0] for op in ops)
        sizes = list(map(math.prod, shapes))
        operands = zip(self.values(op.inputs[0] for op in ops), sizes, strict=True)
        tables = [jnp.reshape(x, (size, -1) if along_rows else (-1, size)) for x, size in operands]
        reduce = ops[0]._replace(params=ops[0].params | {"axes": (int(along_rows),)})
        [results] = lax.optimization_barrier(reduce(jnp.concatenate(tables, int(not along_rows))))
        return split(results, shapes)


def join(arrays: Sequence[Any]) -> jax.Array:
    """The arrays end to end."""
    return jnp.concatenate([jnp.ravel(x) for x in arrays])


def split(joined: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """The arrays that `join` was given."""
    bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [lax.reshape(lax.slice(joined, [start], [stop]), shape) for (start, stop), shape in zip(bounds, shapes, strict=True)]
