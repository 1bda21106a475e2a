"""The JAX function that a runner compiles: a graph, called for each of some rows and for each of some members."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.interop.transport import Staging
from tandemrl.bridge.lowering.emit.interpret import Arrays, interpret
from tandemrl.bridge.lowering.emit.merging.steps import merged, step_for
from tandemrl.bridge.lowering.running.merge import Merged
from tandemrl.bridge.lowering.running.noise import from_key
from tandemrl.bridge.lowering.running.state import StateLayout

Results = tuple[Arrays, Arrays]
"""The graph's outputs, and the new state as `StateLayout.join` gives it."""
_OF_A_MEMBER = "state", "inputs", "keys", "varied", "places", "member"


class Form(NamedTuple):
    """The axes of one program. An axis that is None does not exist."""

    members: int | None
    """How many members it has room for. With this axis, random numbers come from keys, and otherwise from torch."""
    rows: int | None
    """How many rows it has room for."""
    takes_all_rows: bool
    """Whether it always takes so many. Otherwise the staged "counts" say how many rows and members it takes."""
    side_by_side: bool
    """Whether the members run under `jax.vmap`. A CPU core gains nothing by that, so it takes them in turn."""
    cut: bool
    """Whether it is for a check. See `interpret`."""

    @property
    def lead(self) -> tuple[int, ...]:
        """The leading axes of its inputs and outputs."""
        return tuple(size for size in (self.members, self.rows) if size is not None)


def run(
    work: Merged,
    layout: StateLayout,
    form: Form,
    staging: Staging,
    sent: Arrays,
    shared: Arrays,
    stocks: Mapping[int, Arrays],
) -> Results:
    """Inside the program, does all of one run's work on what `staging` has sent. `stocks` are those of `Supply`."""
    graph = work.graph
    counts = staging.read(sent, "counts")

    gpu_members = (form.members or 1) * form.side_by_side
    interpreted = functools.partial(interpret, graph, cut=form.cut, gpu_members=gpu_members)

    def for_rows(call: Callable[[jax.Array | None, Arrays], Results], mutable: Arrays) -> Results:
        def once() -> Arrays:
            return [array for arrays in call(None, mutable) for array in arrays]

        def function(state: Arrays, row: Arrays) -> Any:
            return call(row[0], state)[::-1]

        def turn(row: jax.Array, carried: Any) -> Any:
            state, outputs = step(carried[0], [row])
            return state, _with_row(carried[1], outputs, row)

        if form.rows is None:
            results = merged(gpu_members, once)
            return results[: len(graph.outputs)], layout.join(graph, results[len(graph.outputs) :])
        step = step_for(gpu_members, function, list(mutable), [jax.ShapeDtypeStruct((), jnp.int32)])
        outputs = step.pack_results([jnp.zeros(ref.shape, jax_dtype(ref.dtype)) for ref in graph.outputs])
        stacks = jax.tree.map(lambda x: jnp.zeros((form.rows, *x.shape), x.dtype), outputs)
        rows = form.rows if form.takes_all_rows else counts[0]
        mutable, outputs = step.unpack(*lax.fori_loop(0, rows, turn, (step.pack(list(mutable)), stacks)))
        return outputs, layout.join(graph, mutable)

    def shelves(member: Any = 0) -> dict[int, Any]:
        return {buffer: (stock, member) for buffer, stock in stocks.items()}

    def alone() -> Results:
        fixed, mutable = layout.split(graph, shared, staging.read(sent, "state"))

        def call(row: jax.Array | None, state: Arrays) -> Results:
            given = staging.read(sent, "inputs", row), staging.read(sent, "noise", row)
            return interpreted(fixed, state, *given, shelves=shelves())

        return for_rows(call, mutable)

    def member(own: Mapping[str, Arrays]) -> Results:
        fixed, mutable = layout.split(graph, shared, own["state"], own["places"])

        def call(row: jax.Array | None, state: Arrays) -> Results:
            key, *inputs = (x if row is None else _row(x, row) for x in (*own["keys"], *own["inputs"]))
            noise = from_key(work.draws, key, own["varied"])
            if gpu_members:  # XLA would draw the numbers again in every kernel that reads them.
                noise = list(map(lax.optimization_barrier, noise))
            return interpreted(fixed, state, inputs, noise, varied=own["varied"], shelves=shelves(*own["member"]))

        return for_rows(call, mutable)

    def in_turn(number: jax.Array, results: Results) -> Results:
        outputs, state = member({name: staging.read(sent, name, number) for name in _OF_A_MEMBER})
        return _with_row(results, (list(outputs), list(state)), number)

    if form.members is None:
        return alone()
    everyone = {name: staging.read(sent, name) for name in _OF_A_MEMBER}
    if form.members == 1:
        return jax.tree.map(lambda x: x[None], member(jax.tree.map(lambda x: x[0], everyone)))
    if form.side_by_side:
        return jax.vmap(member)(everyone)
    outputs = [jnp.zeros((*form.lead, *ref.shape), jax_dtype(ref.dtype)) for ref in graph.outputs]
    state = [jnp.zeros((form.members, *struct.shape), struct.dtype) for struct in layout.joined_structs(graph)]
    return lax.fori_loop(0, counts[-1], in_turn, (outputs, state))


def _row(array: jax.Array, row: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, row, keepdims=False, allow_negative_indices=False)


def _with_row(stacks: Any, values: Any, row: jax.Array) -> Any:
    put = functools.partial(lax.dynamic_update_index_in_dim, index=row, axis=0, allow_negative_indices=False)
    return jax.tree.map(put, stacks, values)
