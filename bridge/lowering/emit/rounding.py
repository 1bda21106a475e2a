"""Finds the quotients and products whose last bit matters.

XLA turns `x / c` into `x * (1 / c)`, and may round `x * y + z` once where torch rounds twice. That is rounding like any
other, until the result is cut to an integer or compared with a number: `(41.0 / 41).floor()` must be 1, not 0. XLA may
even compute one position in both ways, and so pair the index of one bin with the weight of the next. Such quotients and
products, as in C51's projection or in binning an observation, are rounded as in torch.
"""

from collections.abc import Sequence

from tandemrl.bridge.lowering.graph import Graph, Node, Ref, Scan

_CUTS = {
    *("floor", "ceil", "round", "trunc", "floor_divide", "remainder", "fmod"),
    *("searchsorted", "bucketize", "histc", "isin"),
}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Ops that take round numbers to round numbers, so that an exact result is still exact after them.
_KEEP_EXACT = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"),
    *("relu", "where", "masked_fill", "assign", "clone", "_to_copy", "cat", "stack", "repeat", "flip"),
    *("index", "index_put", "index_select", "gather", "scatter", "constant_pad_nd"),
}


def exact_rules(graph: Graph) -> dict[int, str]:
    """The rule for each quotient and product that is cut or compared later on, by the `id` of its node."""
    rules: dict[int, str] = {}
    _trace_back(graph.nodes, set(), rules)
    return rules


def _trace_back(nodes: Sequence[Node], decisive: set[int], rules: dict[int, str]) -> None:
    """Goes through the nodes from the last, and adds to the `decisive` buffers and to the rules."""
    for node in reversed(nodes):
        if node.op == "scan":
            _trace_through_loop(node.args[0], decisive, rules)
            continue
        passes_on = node.op in _KEEP_EXACT and any(ref and ref.buffer in decisive for ref in node.outputs)
        if passes_on or _decides(node):
            decisive.update(ref.buffer for ref in node.operands if ref.dtype.is_floating_point)
        if passes_on and node.op in ("div", "mul") and node.kwargs.get("rounding_mode") is None:
            rules[id(node)] = f"{node.op}_exact"


def _trace_through_loop(scan: Scan, decisive: set[int], rules: dict[int, str]) -> None:
    """A step may cut what an earlier one has computed, so this goes round until it finds nothing new."""
    copies = [(link.inner, link.outer) for link in (*scan.stacks, *scan.sums)]
    copies += [(link.outer, link.inner) for link in scan.rows]
    for carry in scan.carries:
        copies += [(carry.initial, carry.before), (carry.after, carry.before), (carry.after, carry.final)]
    known = -1
    while known < len(decisive):
        known = len(decisive)
        decisive.update([source.buffer for source, target in copies if target.buffer in decisive])
        _trace_back(scan.nodes, decisive, rules)


def _decides(node: Node) -> bool:
    """Whether the last bit of an operand can change the node's result by a whole step."""
    if node.op in _COMPARISONS:
        return not isinstance(node.args[1], Ref)
    if node.op in ("_to_copy", "assign"):
        return not any(ref and ref.dtype.is_floating_point for ref in node.outputs)
    return node.op in _CUTS or node.kwargs.get("rounding_mode") is not None
