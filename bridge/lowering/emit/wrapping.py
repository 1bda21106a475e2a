"""Finds the integers of which only the low bits matter, as in a hash that is then masked.

Those bits of a sum or a product are right even if it has overflowed 32 bits.
"""

import torch

from tandemrl.bridge.lowering.graph import Graph, Node, Ref, every_node

_KEEP_LOW_BITS = {
    *("add", "sub", "rsub", "mul", "neg", "sum", "cumsum", "prod", "mm", "mv", "dot"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "clone", "cat", "stack"),
}


def needed_whole(graph: Graph) -> set[int]:
    """The buffers whose high bits can reach the graph's results or its state."""
    needed = {ref.buffer for ref in (*graph.outputs, *graph.mutable)}
    nodes = list(every_node(graph.nodes))
    known = -1
    while known < len(needed):
        known = len(needed)
        for node in reversed(nodes):
            needed.update(ref.buffer for ref in _read_whole(node, needed))
    return needed


def _read_whole(node: Node, needed: set[int]) -> list[Ref]:
    if node.op == "scan":
        loop = node.args[0]
        carried = [ref for carry in loop.carries for ref in (carry.initial, carry.after)]
        linked = [ref for link in (*loop.rows, *loop.stacks) for ref in link]
        return [*carried, *linked, *filter(None, [getattr(loop, "count", None)])]
    if _drops_high_bits(node):
        return []
    if any(ref is None or ref.buffer in needed or not _is_integer(ref) for ref in node.outputs):
        return node.operands
    if node.op == "bitwise_left_shift":
        return [count for count in node.args[1:] if isinstance(count, Ref)]
    return [] if node.op in _KEEP_LOW_BITS else node.operands


def _drops_high_bits(node: Node) -> bool:
    if node.op == "_to_copy":
        return all(ref and _is_integer(ref) and ref.dtype.itemsize <= 4 for ref in node.outputs)
    if node.op not in ("bitwise_and", "remainder") or type(number := node.args[1]) is not int:
        return False
    return number >= 0 and (node.op == "bitwise_and" or number.bit_count() == 1)


def _is_integer(ref: Ref) -> bool:
    return not ref.dtype.is_floating_point and ref.dtype is not torch.bool
