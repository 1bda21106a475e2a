"""Runs a recorded loop whose step changes state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.lowering.emit.memory import Memory
from tandemrl.bridge.lowering.emit.merging.steps import step_for
from tandemrl.bridge.lowering.emit.scan import Run
from tandemrl.bridge.lowering.graph import CHECKED_ROWS, Repeat

Arrays = list[jax.Array]


def run_repeat(loop: Repeat, memory: Memory, run: Run, cut: bool, gpu_members: int) -> None:
    """Reads a loop's operands from memory, and writes its results there.

    Args:
        cut: Takes only the first rows, whatever the loop's count, and repeats their results for the others. Over all
            the rows, rounding would lead the program and plain torch too far apart to be compared.
        gpu_members: See `interpret`.
    """
    homes = [carry.before for carry in loop.carries]
    rows = [memory.read(link.outer) for link in loop.rows]
    state = [memory.read(ref) for ref in homes]

    def function(state: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
        inner = memory.copy()
        for ref, value in zip([*homes, *(link.inner for link in loop.rows)], [*state, *row], strict=True):
            inner.write(ref, value)
        run(loop.nodes, inner)
        return [inner.read(ref) for ref in homes], [inner.read(link.inner) for link in loop.stacks]

    step = step_for(gpu_members, function, state, rows, loop.length)
    state = step.pack(state)

    def masked_step(state: Arrays, row: tuple[jax.Array, Arrays]) -> Any:
        taken, values = row
        after, results = step(state, values)
        zeros = jax.tree.map(jnp.zeros_like, results)
        return jax.tree.map(lambda new, old: jnp.where(taken, new, old), (after, results), (state, zeros))

    def counted_step(index: jax.Array, carried: tuple[Arrays, Arrays]) -> Any:
        state, stacks = carried
        at = {"index": index, "axis": 0, "allow_negative_indices": False}
        state, results = step(state, [lax.dynamic_index_in_dim(x, keepdims=False, **at) for x in rows])
        return state, [lax.dynamic_update_index_in_dim(x, y, **at) for x, y in zip(stacks, results, strict=True)]

    if cut:
        taken = min(loop.length, CHECKED_ROWS)
        state, stacks = lax.scan(step, state, [x[:taken] for x in rows], taken)
        stacks = [x[np.arange(loop.length) % taken] for x in stacks]
    elif loop.count is None:
        state, stacks = lax.scan(step, state, rows, loop.length)
    elif gpu_members:  # A count would make the host wait at each step.
        state, stacks = lax.scan(masked_step, state, (jnp.arange(loop.length) < memory.read(loop.count), rows))
    else:
        stacks = [jnp.zeros(link.outer.shape, jax_dtype(link.outer.dtype)) for link in loop.stacks]
        state, stacks = lax.fori_loop(0, memory.read(loop.count), counted_step, (state, stacks))
    state, stacks = step.unpack(state, stacks)
    for ref, value in zip([*homes, *(link.outer for link in loop.stacks)], [*state, *stacks], strict=True):
        memory.write(ref, value)
