"""Runs a recorded loop as one `lax.scan`."""

from collections import Counter
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.lowering.emit.memory import Memory
from tandemrl.bridge.lowering.emit.merging.steps import step_for
from tandemrl.bridge.lowering.emit.rules import RULES
from tandemrl.bridge.lowering.graph import Link, Node, Ref, Scan

Run = Callable[[Sequence[Node], Memory], None]
"""Applies nodes to a memory."""


def run_scan(scan: Scan, memory: Memory, run: Run, gpu_members: int) -> None:
    """Reads a loop's operands from memory, and writes its results there. See `interpret` for `gpu_members`."""
    writes = Counter(ref.buffer for node in scan.nodes for ref in node.outputs if ref is not None)
    products = _products(scan, writes)
    sums = [link for link in scan.sums if link not in products]
    nodes = [node for node in scan.nodes if not any(node is product for product in products.values())]
    rows = {link.inner: memory.read(link.outer) for link in scan.rows}
    unchanged = {ref.buffer: ref for ref in rows if ref.buffer not in writes}

    # What is a window on a row is in the inputs already, and needs no stacking.
    wanted = [*(link.inner for link in scan.stacks), *(ref for node in products.values() for ref in _factors(node))]
    stacked = list(dict.fromkeys(ref for ref in wanted if ref.buffer not in unchanged))

    def function(state: list[jax.Array], row: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        carry, totals = state[: len(scan.carries)], state[len(scan.carries) :]
        inner = memory.copy()
        for ref, value in zip([*(carry.before for carry in scan.carries), *rows], [*carry, *row], strict=True):
            inner.write(ref, value)
        run(nodes, inner)
        carry = [inner.read(carry.after) for carry in scan.carries]
        totals = [total + inner.read(link.inner) for total, link in zip(totals, sums, strict=True)]
        return carry + totals, [inner.read(ref) for ref in stacked]

    def all_steps(ref: Ref) -> jax.Array:
        if ref.buffer not in unchanged:
            return stacks[stacked.index(ref)]
        row = unchanged[ref.buffer]
        return rows[row] if ref == row else jax.vmap(lambda value: _window(memory, row, value, ref))(rows[row])

    initial = [memory.read(carry.initial) for carry in scan.carries]
    zeros = [jnp.zeros(link.inner.shape, jax_dtype(link.inner.dtype)) for link in sums]
    state, given = initial + zeros, list(rows.values())
    step = step_for(gpu_members, function, state, given, scan.length)
    finals, stacks = step.unpack(*lax.scan(step, step.pack(state), given, scan.length, scan.reverse))
    for ref, value in zip([*(c.final for c in scan.carries), *(s.outer for s in sums)], finals, strict=True):
        memory.write(ref, value)
    for link in scan.stacks:
        memory.write(link.outer, all_steps(link.inner))
    for link, node in products.items():
        left, right = (all_steps(ref).reshape(-1, ref.shape[1]) for ref in _factors(node))
        total = RULES["mm_transposed"](None, left.T, right)
        assert node.outputs[0] is not None
        memory.write(link.outer, _window(memory, node.outputs[0], total, link.inner))


def _products(scan: Scan, writes: Counter[int]) -> dict[Link, Node]:
    """The sums whose term is a matrix product that nothing else needs, as the gradient of a linear layer's weight is.

    Σₜ aₜᵀbₜ is a single product of the stacked a and b, which is far faster after the loop than one in each step.
    """
    uses = Counter(ref.buffer for ref in scan.step_operands)
    makers = {node.outputs[0].buffer: node for node in scan.nodes if node.op == "mm" and node.outputs[0]}
    products = {}
    for link in scan.sums:
        node = makers.get(link.inner.buffer)
        if node is None or uses[link.inner.buffer] > 1 or writes[link.inner.buffer] > 1:
            continue
        later = scan.nodes[next(index for index, other in enumerate(scan.nodes) if other is node) :]
        overwritten = {ref.buffer for other in later for ref in other.outputs if ref is not None}
        if all(ref.buffer not in overwritten and 0 not in ref.shape for ref in node.operands):
            products[link] = node
    return products


def _factors(product: Node) -> tuple[Ref, Ref]:
    """The a and b of a product aᵀb."""
    left, right = product.operands
    layout = left.layout._replace(shape=left.shape[::-1], stride=left.layout.stride[::-1])
    return Ref(left.buffer, layout, left.dtype), right


def _window(memory: Memory, whole: Ref, value: jax.Array, window: Ref) -> jax.Array:
    """What `window` holds when `whole`, on the same buffer, holds `value`."""
    scratch = memory.copy()
    scratch.write(whole, value)
    return scratch.read(window)
