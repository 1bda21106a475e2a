"""The inputs of a `scan`, and the plain Python loop over them that every compiled form has to equal."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.interop import trees

Step = Callable[[Any, Any], tuple[Any, Any]]
"""`step(carry, row)` returns the next carry and an output."""


class Rows(NamedTuple):
    """Nested tensors that share a leading axis."""

    tensors: list[Tensor]
    spec: trees.TreeSpec
    """How one row is made of the tensors' rows."""

    @classmethod
    def of(cls, inputs: Any) -> "Rows":
        """The rows of nested tensors. There must be at least one."""
        tensors, spec = trees.flatten(inputs, drop_dims=1)
        lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
        if len(lengths) != 1 or 0 in lengths:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors) or "no tensors"
            raise InputError(
                f"scan needs inputs that share a leading axis of one row or more, but got {shapes}. Let the step "
                "close over a tensor that is the same for every row. To repeat it n times, pass `torch.arange(n)`."
            )
        return cls(tensors, spec)

    @property
    def length(self) -> int:
        """The number of rows."""
        return len(self.tensors[0])

    def part(self, rows: slice) -> "Rows":
        """Some of the rows."""
        return Rows([tensor[rows] for tensor in self.tensors], self.spec)

    def nested(self) -> Any:
        """The inverse of `of`."""
        return trees.unflatten(self.spec, self.tensors, lead=(self.length,))


def call_step(step: Step, carry: Any, row: Any) -> tuple[Any, Any]:
    """One call of `step`, with a clear error if it does not return a pair."""
    result = step(carry, row)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(
            f"The step of a scan must return `(carry, output)`, but it returned {type(result).__name__}. "
            "Either may be None."
        )
    return result[0], result[1]


def python_loop(step: Step, carry: Any, rows: Rows) -> tuple[Any, Any]:
    """Calls `step` for each row. Returns the last carry, and the outputs stacked."""
    carry = trees.map_tensors(lambda tensor: tensor, carry)  # so that the step cannot assign to the caller's containers
    outputs = []
    for row in zip(*(tensor.unbind() for tensor in rows.tensors), strict=True):
        carry, output = call_step(step, carry, trees.unflatten(rows.spec, row))
        outputs.append(trees.flatten(output))
    leaves, specs = zip(*outputs, strict=True)
    refuse_other_forms(specs)
    return carry, trees.unflatten(specs[0], map(torch.stack, zip(*leaves, strict=True)), lead=(len(outputs),))


def refuse_other_forms(specs: tuple[trees.TreeSpec, ...]) -> None:
    """Raises unless the outputs with these specs can be stacked."""
    if any(spec != specs[0] for spec in specs):
        raise InputError(
            "The outputs of a scan are stacked, so every step must return them in the same form, with the same keys "
            "in the same order. A value that differs from step to step must be a tensor."
        )
