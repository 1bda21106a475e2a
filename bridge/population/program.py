"""The compiled programs of a population: one call of every member, and the move of added rows into replay memories."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from tandemrl.bridge.interop import devices
from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.interop.programs import Program, compile_for
from tandemrl.bridge.lowering.emit.interpret import MemberTable, interpret
from tandemrl.bridge.lowering.running.runner import cpu_options
from tandemrl.bridge.nested.ring import FLUSHED, HELD, START, WRITTEN
from tandemrl.bridge.population.merge import Merged
from tandemrl.bridge.population.noise import noise
from tandemrl.bridge.population.spread import AXIS, Spread

Arrays = list[jax.Array]


class Given(NamedTuple):
    """What a call only reads. All but `call` and the shared ones among `fixed` have a leading axis of places."""

    fixed: Arrays
    inputs: Arrays
    varied: Arrays
    keys: jax.Array
    active: jax.Array
    call: jax.Array
    """The call's number, from which it gets other random numbers than the calls before."""


def compile_call(merged: Merged, shared: Sequence[bool], spread: Spread, mutable: Arrays, given: Given) -> Program:
    """Compiles `(mutable, given) -> (mutable, outputs)`, which takes over the memory of `mutable`.

    A GPU runs its members side by side, under `jax.vmap`. A CPU core gains nothing by that, so it takes them in turn,
    each with its weights in the cache, and skips those that are not active.

    Args:
        shared: For each of the graph's fixed tensors, whether all members read the same one.
    """
    graph = merged.graph

    def one_member(mutable: Arrays, own: Given) -> tuple[Arrays, Arrays]:
        numbers = noise(merged.draws, own.keys, own.call, own.varied)
        outputs, mutable = interpret(graph, own.fixed, mutable, own.inputs, numbers, varied=own.varied)
        return mutable, outputs

    def in_turn(mutable: Arrays, given: Given) -> tuple[Arrays, Arrays]:
        order = jnp.argsort(~given.active, stable=True)

        def turn(number: jax.Array, carried: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            at: dict[str, Any] = {"index": order[number], "axis": 0, "allow_negative_indices": False}

            def own(array: jax.Array) -> jax.Array:
                return lax.dynamic_index_in_dim(array, keepdims=False, **at)

            fixed: list[Any] = [
                array if is_shared else MemberTable(array, at["index"]) if ref.buffer in graph.tables else own(array)
                for ref, array, is_shared in zip(graph.fixed, given.fixed, shared, strict=True)
            ]
            inputs, varied = list(map(own, given.inputs)), list(map(own, given.varied))
            mine = Given(fixed, inputs, varied, own(given.keys), own(given.active), given.call)
            results = one_member(list(map(own, carried[0])), mine)
            return jax.tree.map(
                lambda whole, part: lax.dynamic_update_index_in_dim(whole, part, **at), carried, results
            )

        outputs = [jnp.zeros((spread.per_device, *ref.shape), jax_dtype(ref.dtype)) for ref in graph.outputs]
        return lax.fori_loop(0, given.active.sum(), turn, (mutable, outputs))

    def axes(own: Any, common: Any) -> tuple[Any, Any]:
        return own, Given([common if is_shared else own for is_shared in shared], own, own, own, own, common)

    side_by_side = devices.is_asynchronous(spread.device)
    local = jax.vmap(one_member, in_axes=axes(0, None)) if side_by_side else in_turn
    split = PartitionSpec(AXIS)
    program = jax.shard_map(
        local, mesh=spread.mesh, in_specs=axes(split, PartitionSpec()), out_specs=split, check_vma=False
    )
    work = "population", graph.signature, merged.draws, tuple(shared), side_by_side
    return compile_for(
        spread.device, program, mutable, given, cpu_options=cpu_options(graph), work=work, mesh=spread.mesh, donates=1
    )


def compile_flush(spread: Spread, tables: Arrays, counts: jax.Array, recent: Arrays) -> Program:
    """Compiles `(tables, counts, recent) -> (tables, counts)`, which writes an `Overlay` into its ring in place."""

    def flush(tables: Arrays, counts: jax.Array, recent: Arrays) -> tuple[Arrays, jax.Array]:
        capacity, room = len(tables[0]), len(recent[0])
        start, written = counts[START], counts[WRITTEN]
        slots = jnp.where(jnp.arange(room) < written, (start + jnp.arange(room)) % capacity, capacity)
        tables = [table.at[slots].set(rows, mode="drop") for table, rows in zip(tables, recent, strict=True)]
        counts = counts.at[START].set((start + written) % capacity).at[FLUSHED].add(written).at[WRITTEN].set(0)
        return tables, counts.at[HELD].set(jnp.minimum(counts[HELD] + written, capacity))

    split = PartitionSpec(AXIS)
    program = jax.shard_map(jax.vmap(flush), mesh=spread.mesh, in_specs=split, out_specs=split, check_vma=False)
    return compile_for(spread.device, program, tables, counts, recent, work="flush", mesh=spread.mesh, donates=2)
