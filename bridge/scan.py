"""`scan`: a loop over the rows of tensors, which stays a loop when it is compiled."""

from collections.abc import Callable
from typing import Any

from tandemrl._errors import InputError
from tandemrl.bridge.lowering.capture.loops import scan_rows
from tandemrl.bridge.lowering.capture.rows import Rows


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any) -> tuple[Any, Any]:
    """Calls `carry, output = step(carry, row)` for each row of `inputs`, in order.

    In plain torch this is a Python loop. Under `jit` and in a fused `Collector`, the step is compiled once, however
    many rows there are. Gradients reach the carry, the inputs and every tensor that `step` closes over.

    Args:
        step: Returns the next carry and an output. Either may be None.
        carry: The first step's carry: a tensor, or tuples, lists, dicts, dataclasses or TensorDicts of tensors.
        inputs: Tensors, nested in the same ways, that share a leading axis of one row or more.

    Returns:
        The last carry, and the outputs stacked along a new leading axis.
    """
    if not callable(step):
        raise InputError(f"scan takes a function as its step, not {type(step).__name__}.")
    return scan_rows(step, carry, Rows.of(inputs))
