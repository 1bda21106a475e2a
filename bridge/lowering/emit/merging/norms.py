"""Finds the norm of some tensors' norms, as `clip_grad_norm_` takes it, and makes it a single sum."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from tandemrl.bridge.lowering.emit.merging import limits
from tandemrl.bridge.lowering.graph import Node, Ref


def with_single_norms(nodes: Sequence[Node], members: int) -> Iterator[Node]:
    """The nodes, in which such a norm reads the tensors themselves. `members` copies of them run side by side."""
    makers: dict[Ref | None, Node] = {}  # the norms and stacks whose operands and result are still as they were
    for node in nodes:
        stack = makers.get(node.args[0]) if _is_full_norm(node) else None
        norms = [makers.get(ref) for ref in stack.operands] if stack and stack.op == "stack" else []
        tensors = [norm.args[0] for norm in norms if norm and _is_full_norm(norm)]
        size = sum(math.prod(tensor.shape) for tensor in tensors)
        if len(tensors) == len(norms) and 0 < members * size <= limits.STACKED:
            node = replace(node, op="norm_of_all", args=(tensors,), kwargs={})
        written = {ref.buffer for ref in node.outputs if ref}
        makers = {
            result: maker
            for result, maker in makers.items()
            if node.op != "scan" and not any(ref and ref.buffer in written for ref in (result, *maker.operands))
        }
        if node.op == "stack" or _is_full_norm(node):
            makers[node.outputs[0]] = node
        yield node


def _is_full_norm(node: Node) -> bool:
    """Whether it is the Euclidean norm of all of a tensor, in float32."""
    if node.op != "linalg_vector_norm" or node.args[1:2] not in ((), (2,)):
        return False
    [x], [norm] = node.operands, node.outputs
    return norm is not None and math.prod(norm.shape) == 1 and x.dtype is norm.dtype is torch.float32
