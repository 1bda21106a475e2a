"""Runs a recorded graph on JAX arrays."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.lowering.emit.memory import Memory
from tandemrl.bridge.lowering.emit.merging.norms import with_single_norms
from tandemrl.bridge.lowering.emit.merging.trace import left_alone
from tandemrl.bridge.lowering.emit.repeat import run_repeat
from tandemrl.bridge.lowering.emit.rounding import exact_rules
from tandemrl.bridge.lowering.emit.rules import RULES
from tandemrl.bridge.lowering.emit.rules.table import Rule
from tandemrl.bridge.lowering.emit.scan import run_scan
from tandemrl.bridge.lowering.graph import Foreign, Graph, Node, Ref, Repeat, Varied

Arrays = Sequence[jax.Array]

# JAX's default on a GPU is TensorFloat-32, where torch's is full float32.
_PRECISION = {"highest": "highest", "high": "high", "medium": "default"}
_HALVES = (torch.bfloat16, torch.float16)
# On 16-bit tensors, torch computes these in float32 and rounds once. Rounded first, a factor of 0.99 would be 0.988,
# and the square of 300 would be infinite.
_IN_FLOAT32 = {
    *("add", "sub", "rsub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv"),
    *("linalg_vector_norm", "var", "std", "var_mean", "native_layer_norm", "prod", "cumsum", "cumprod"),
    *("_softmax", "_log_softmax", "huber_loss", "smooth_l1_loss"),
    *(name + suffix for name in ("leaky_relu", "elu", "softplus", "mse_loss") for suffix in ("", "_backward")),
}


class MemberTable(NamedTuple):
    """One member's table, among the tables of all. Slicing it out would copy it."""

    tables: jax.Array
    member: jax.Array


def interpret(
    graph: Graph,
    fixed: Sequence[Any],
    mutable: Arrays,
    inputs: Arrays,
    noise: Arrays,
    *,
    varied: Arrays = (),
    shelves: Mapping[int, Any] | None = None,
    cut: bool = False,
    gpu_members: int = 0,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Computes one call of a recorded function. The arrays stand for the graph's fields of the same names.

    Args:
        varied: In a population's graph, the member's value of each `Varied` argument.
        shelves: The stocks that foreign functions take items from, by the buffer that counts those.
        cut: For a check, each `Repeat` takes only its first rows, and each `Foreign` is left to its stand-in.
        gpu_members: How many members a GPU runs side by side, or 0 on a CPU. Loops then merge their kernels.

    Returns:
        The function's outputs, and the new values of `mutable`.
    """
    memory = Memory(graph.sizes)
    for refs, values in ((graph.fixed, fixed), (graph.mutable, mutable), (graph.inputs, inputs), (graph.noise, noise)):
        for ref, value in zip(refs, values, strict=True):
            memory.write(ref, value)
    exact = exact_rules(graph)

    def run(nodes: Sequence[Node], memory: Memory) -> None:
        for node in with_single_norms(nodes, gpu_members) if gpu_members else nodes:
            if node.op == "scan" and isinstance(node.args[0], Repeat):
                run_repeat(node.args[0], memory, run, cut, gpu_members)
            elif node.op == "scan":
                run_scan(node.args[0], memory, run, gpu_members)
            elif node.op == "foreign":
                with jax.default_matmul_precision(envs_precision):
                    _call_foreign(node, memory, varied, shelves or {}, cut, gpu_members)
            elif node.op == "take_rows":
                _take_rows(node, memory)
            else:
                apply(node, memory)

    def apply(node: Node, memory: Memory) -> None:
        try:
            _apply(RULES[exact.get(id(node)) or rule_name(node)], node, memory, varied)
        except Exception as error:
            differs = any(isinstance(arg, Varied) for arg in (*node.args, *node.kwargs.values()))
            reason = "its numbers cannot differ between members. Put them in tensors." if differs else error
            raise LoweringError(f"Cannot lower aten.{node.op} at {node.source}: {reason}") from error

    envs_precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    with jax.default_matmul_precision(_PRECISION[graph.precision]), jax.numpy_rank_promotion("allow"):
        run(graph.nodes, memory)
    return [memory.read(ref) for ref in graph.outputs], [memory.read(ref) for ref in graph.mutable]


def rule_name(node: Node) -> str:
    """The rule for a node. Rules see no strides, so a choice that depends on them is made here."""
    transposed = node.op == "mm" and node.args[0].layout.stride[0] == 1 and min(node.args[0].shape) > 1
    return "mm_transposed" if transposed else node.op


def _call_foreign(
    node: Node, memory: Memory, varied: Arrays, shelves: Mapping[int, Any], cut: bool, gpu_members: int
) -> None:
    called, operands = node.args
    arrays = [memory.read(ref) for ref in operands]
    shelf = next((shelves[ref.buffer] for ref in operands if ref.buffer in shelves), None)

    def function_of(foreign: Foreign) -> Any:
        function = functools.partial(foreign.function, shelf=shelf) if foreign.takes else foreign.function
        return left_alone(function) if foreign.costly and gpu_members else function

    if isinstance(called, Varied):
        results = lax.switch(varied[called.number], list(map(function_of, called.choices)), *arrays)
    else:
        results = (called.stand_in if cut else function_of(called))(*arrays)
    for ref, result in zip(node.outputs, results, strict=True):
        assert ref is not None
        memory.write(ref, _conform(result, ref))


def _take_rows(node: Node, memory: Memory) -> None:
    ref, index = node.args[0], memory.read(node.args[1])
    table = memory.as_given(ref)
    if isinstance(table, MemberTable):
        rows = table.tables.at[table.member, index].get(mode="promise_in_bounds")
    else:
        rows = table.reshape(ref.shape).at[index].get(mode="promise_in_bounds")
    assert node.outputs[0] is not None
    memory.write(node.outputs[0], rows)


def _apply(rule: Rule, node: Node, memory: Memory, varied: Arrays) -> None:
    """Reads a node's operands from memory, and writes its results there."""

    def load(arg: Any) -> Any:
        if isinstance(arg, Ref):
            value = memory.read(arg)
            return value.astype(jnp.float32) if widened and arg.dtype in _HALVES else value
        if isinstance(arg, Varied):
            return varied[arg.number]
        return [load(item) for item in arg] if isinstance(arg, list) else arg

    present = [ref for ref in node.outputs if ref is not None]
    if all(0 in ref.shape for ref in present):
        return
    widened = node.op in _IN_FLOAT32 and present[0].dtype in _HALVES
    out = jax.ShapeDtypeStruct(present[0].shape, jnp.float32 if widened else jax_dtype(present[0].dtype))
    results = rule(out, *map(load, node.args), **{name: load(arg) for name, arg in node.kwargs.items()})
    for ref, result in zip(node.outputs, results if isinstance(results, tuple) else (results,), strict=True):
        if ref is not None and 0 not in ref.shape:
            memory.write(ref, _conform(result, ref))


def _conform(result: Any, ref: Ref) -> jax.Array:
    """Gives a rule's result the dtype and shape that torch's had."""
    dtype = jax_dtype(ref.dtype)
    if dtype.kind in "iu" and dtype.itemsize < 4 and isinstance(result, jax.Array) and result.dtype.kind == "f":
        result = result.astype(jnp.int32)  # a float that does not fit wraps in torch, where XLA would clip it
    if not isinstance(result, jax.Array) or result.dtype != dtype or result.weak_type:
        result = lax.convert_element_type(result, dtype)
    return result if result.shape == ref.shape else jnp.broadcast_to(result, ref.shape)
