"""Computes a traced function by its plan."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tandemrl.bridge.lowering.emit.merging.bundles import join, split
from tandemrl.bridge.lowering.emit.merging.forms import Group
from tandemrl.bridge.lowering.emit.merging.plan import Plan
from tandemrl.bridge.lowering.emit.merging.trace import Op

Together = Mapping[Group, jax.Array]


class Replay:
    """One call of a traced function. A value that is in none of the plan's stages is computed when it is asked for.

    Args:
        arguments: The arrays of the trace's inputs.
        stacks: Groups that have been stacked already.
        joined: Groups that lie end to end already.
    """

    def __init__(
        self, plan: Plan, arguments: Sequence[Any], stacks: Together | None = None, joined: Together | None = None
    ) -> None:
        self._plan, self._trace, self._forms = plan, plan.trace, plan.forms
        self._known = plan.trace.constants | dict(zip(plan.trace.inputs, arguments, strict=False))
        self._stacks, self._joined = dict(stacks or {}), dict(joined or {})

    def follow_plan(self) -> None:
        """Computes the values of each stage in turn."""
        for kind, values in self._plan.stages:
            results: Sequence[jax.Array]
            if kind == "state":
                results = split(self.joined(values), self._trace.shapes(values))
            elif kind == "products":
                results = self._multiply(self._ops(values))
            else:
                results = self._reduce(self._ops(values), along_rows=kind == "rows")
            self._known.update(zip(values, results, strict=True))

    def values(self, wanted: Iterable[int]) -> list[Any]:
        """The arrays of these values."""
        wanted = list(wanted)
        places, unknown = set(), list(wanted)
        while unknown:
            value = unknown.pop()
            if value not in self._known and (place := self._trace.makers[value]) not in places:
                places.add(place)
                unknown += self._trace.ops[place].inputs
        for op in (self._trace.ops[place] for place in sorted(places)):
            self._known.update(zip(op.outputs, op(*(self._known[x] for x in op.inputs)), strict=True))
        return [self._known[value] for value in wanted]

    def joined(self, values: Group) -> jax.Array:
        """These values, end to end. If they have one formula, that is done once, on its operands laid out alike."""
        group = self._forms.sources(values)
        if group not in self._joined:
            formula = self._forms.formula(group)
            if formula is None or all(value in self._known for value in group):
                self._joined[group] = join(self.values(group))
            else:
                op, operands = formula
                [self._joined[group]] = op(*(self._spread(operand, self._sizes(group)) for operand in operands))
        return self._joined[group]

    def unchanging_stacks(self) -> Together:
        """The operands of batched products that depend on no argument. A loop stacks them once, ahead of its steps."""
        changing = set(self._trace.inputs)
        for op in self._trace.ops:
            if not changing.isdisjoint(op.inputs):
                changing.update(op.outputs)
        products = (self._ops(values) for kind, values in self._plan.stages if kind == "products")
        sides = (side for ops in products for side in _sides(ops))
        return {side: self._stacked(side) for side in sides if len(set(side)) > 1 and changing.isdisjoint(side)}

    def _multiply(self, ops: list[Op]) -> list[jax.Array]:
        sides = _sides(ops)
        axes = [0 if len(set(side)) > 1 else None for side in sides]
        operands = [self._stacked(side) if len(set(side)) > 1 else self.values(side)[0] for side in sides]
        [results] = jax.vmap(ops[0].__call__, axes, axis_size=len(ops))(*operands)
        return [lax.index_in_dim(results, place, keepdims=False) for place in range(len(ops))]

    def _reduce(self, ops: list[Op], along_rows: bool) -> list[jax.Array]:
        outputs = [op.outputs[0] for op in ops]
        operands = zip(self.values(op.inputs[0] for op in ops), self._sizes(outputs), strict=True)
        tables = [jnp.reshape(x, (size, -1) if along_rows else (-1, size)) for x, size in operands]
        reduce = ops[0]._replace(params=ops[0].params | {"axes": (int(along_rows),)})
        # Without the barrier, XLA takes the reduction apart again.
        [results] = lax.optimization_barrier(reduce(lax.concatenate(tables, int(not along_rows))))
        return split(results, self._trace.shapes(outputs))

    def _stacked(self, group: Group) -> jax.Array:
        if group not in self._stacks:
            self._stacks[group] = jnp.stack(self.values(group))
        return self._stacks[group]

    def _spread(self, group: Group, sizes: list[int]) -> jax.Array:
        """These values end to end, where a single number is repeated to fill its size."""
        own = self._sizes(group)
        if max(own) == len(set(group)) == 1:
            return lax.broadcast(lax.reshape(self.values(group)[0], ()), [sum(sizes)])
        if own == sizes:
            return self.joined(group)
        if max(own) > 1:
            return join(
                [jnp.broadcast_to(jnp.ravel(x), size) for x, size in zip(self.values(group), sizes, strict=True)]
            )
        places = lax.iota(np.int32, sum(sizes))
        owners = sum((places >= end).astype(np.int32) for end in itertools.accumulate(sizes[:-1]))
        return self.joined(group).at[owners].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _ops(self, values: Group) -> list[Op]:
        return [self._trace.ops[self._trace.makers[value]] for value in values]

    def _sizes(self, values: Iterable[int]) -> list[int]:
        return list(map(math.prod, self._trace.shapes(values)))


def _sides(products: list[Op]) -> list[Group]:
    """The left operands of some products, and their right ones."""
    return list(zip(*(op.inputs for op in products), strict=True))
