"""`scan`: a loop over the rows of tensors, which stays a loop when it is compiled."""

from collections.abc import Callable
from typing import Any

import torch

from tandemrl._errors import InputError
from tandemrl.bridge.interop import trees


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any) -> tuple[Any, Any]:
    """Calls `carry, output = step(carry, row)` for each row of `inputs`, and returns the last carry and the outputs."""
    tensors, spec = trees.flatten(inputs, drop_dims=1)
    lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError("scan needs tensors that share a leading axis of one row or more.")
    outputs = []
    for row in zip(*(tensor.unbind() for tensor in tensors), strict=True):
        carry, output = step(carry, trees.unflatten(spec, row))
        leaves, output_spec = trees.flatten(output)
        outputs.append(leaves)
    return carry, trees.unflatten(output_spec, map(torch.stack, zip(*outputs, strict=True)), lead=(len(outputs),))
