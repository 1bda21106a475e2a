"""The JAX function that a runner compiles: a graph, called for each of some rows and for each of some members."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.interop.transport import Staging
from tandemrl.bridge.lowering.emit.interpret import Arrays, interpret
from tandemrl.bridge.lowering.emit.merging.steps import merged, step_for
from tandemrl.bridge.lowering.graph import Ref
from tandemrl.bridge.lowering.running.merge import Merged
from tandemrl.bridge.lowering.running.noise import from_key
from tandemrl.bridge.lowering.running.state import StateLayout

Results = tuple[Arrays, Arrays]
"""The graph's outputs, and the new state as `StateLayout.join` gives it."""
Call = Callable[[jax.Array | None, Arrays], Results]
"""Calls the graph for a row, if there are rows, from this state. Returns its outputs and its new state."""
_OF_A_MEMBER = "state", "inputs", "keys", "varied", "places", "member"


class Form(NamedTuple):
    """The axes of one program. An axis that is None does not exist."""

    members: int | None
    """How many members it has room for. With this axis, random numbers come from keys, and otherwise from torch."""
    rows: int | None
    """How many rows it has room for."""
    takes_all_rows: bool
    """Whether it always takes so many. Otherwise the staged "counts" say how many rows and members it takes."""
    on_a_gpu: bool
    """There, kernels are merged, and members run under `jax.vmap`. A CPU core gains by neither, and takes turns."""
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

    gpu_members = (form.members or 1) if form.on_a_gpu else 0
    interpreted = functools.partial(interpret, graph, cut=form.cut, gpu_members=gpu_members)

    def for_rows(call: Call, mutable: Arrays) -> Results:
        if form.rows is None:
            results = merged(gpu_members, lambda: [array for arrays in call(None, mutable) for array in arrays])
            outputs, mutable = results[: len(graph.outputs)], results[len(graph.outputs) :]
        else:
            rows = form.rows if form.takes_all_rows else counts[0]
            outputs, mutable = _loop(call, list(mutable), graph.outputs, form.rows, rows, gpu_members)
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
    if form.on_a_gpu:
        return jax.vmap(member)(everyone)
    outputs = [jnp.zeros((*form.lead, *ref.shape), jax_dtype(ref.dtype)) for ref in graph.outputs]
    state = [jnp.zeros((form.members, *struct.shape), struct.dtype) for struct in layout.joined_structs(graph)]
    return lax.fori_loop(0, counts[-1], in_turn, (outputs, state))


def _loop(
    call: Call, state: list[jax.Array], outputs: Sequence[Ref], room: int, rows: Any, gpu_members: int
) -> Results:
    """Makes the call for so many rows, of the `room` that its stacked outputs have."""

    def function(state: Arrays, row: Arrays) -> Any:
        return call(row[0], state)[::-1]

    def turn(row: jax.Array, carried: Any) -> Any:
        state, results = step(carried[0], [row])
        return state, _with_row(carried[1], results, row)

    step = step_for(gpu_members, function, state, [jax.ShapeDtypeStruct((room,), jnp.int32)], room)
    results = jax.eval_shape(step.pack_results, [jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for x in outputs])
    stacks = [jnp.zeros((room, *x.shape), x.dtype) for x in results]
    state, stacks = step.unpack(*lax.fori_loop(0, rows, turn, (step.pack(state), stacks)))
    return stacks, state


def _row(array: jax.Array, row: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, row, keepdims=False, allow_negative_indices=False)


def _with_row(stacks: Any, values: Any, row: jax.Array) -> Any:
    put = functools.partial(lax.dynamic_update_index_in_dim, index=row, axis=0, allow_negative_indices=False)
    return jax.tree.map(put, stacks, values)
