"""The arguments of one call or one `.scan` of a jitted function: how they are recorded, checked and run."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tandemrl._errors import InputError, LoweringError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.recording import reports
from tandemrl.bridge.lowering.recording.arguments import Containers, overlap, overlaps_itself
from tandemrl.bridge.lowering.recording.record import is_recording
from tandemrl.bridge.lowering.running.function import Lowered, roots_of
from tandemrl.bridge.lowering.running.runner import Loop, SingleCall

_Program = TypeVar("_Program", SingleCall, Loop)


class Call(Generic[_Program]):
    """The arguments of one call or scan, and how a program runs on them."""

    program_type: Callable[[Lowered, bool], _Program]

    def __init__(self, function: Callable[..., Any], tensors: list[Tensor], spec: trees.TreeSpec) -> None:
        self.tensors = tensors
        self._function = function
        self._spec = spec
        first_places: dict[int, int] = {}
        # A tensor that is passed twice is one tensor inside the function too.
        self._places = tuple(first_places.setdefault(id(tensor), index) for index, tensor in enumerate(tensors))

    def refuse_unfit_tensors(self) -> None:
        """Raises for an argument that no program can take."""
        for tensor in self.tensors:
            if tensor.requires_grad:
                raise InputError(
                    "An argument of a jitted function requires grad, but gradients cannot flow out of a compiled "
                    "program. Detach it, or compute it inside the function."
                )
            if tensor.layout != torch.strided:
                raise LoweringError("Cannot lower a function with a sparse argument. Pass its to_dense().")

    def key(self) -> tuple[Any, ...]:
        """What a recording depends on, of the arguments."""
        forms = tuple((self._row_shape(t), t.dtype, t.device, t.is_contiguous()) for t in self.tensors)
        return type(self), self._spec, self._places, forms

    def statics(self) -> Iterator[Any]:
        """The arguments' other values and classes, whose attributes the function may read."""
        yield from trees.statics(self._spec)
        yield from trees.kinds(self._spec)

    def roots(self) -> dict[str, Any]:
        """Where the search for its guards starts."""
        return roots_of(self._function, self.statics())

    def first_row(self) -> list[Tensor]:
        """The tensors that the function's first call gets."""
        raise NotImplementedError

    def on(self, inputs: list[Tensor]) -> Any:
        """Calls the function with `inputs` in place of the tensors. This is what is recorded."""
        raise NotImplementedError

    def build(self, lowered: Lowered, only_for_check: bool = False) -> _Program:
        """Compiles a recording."""
        try:
            program = self.program_type(lowered, only_for_check)
            program.for_check(lowered)
            return program
        except (LoweringError, InputError):
            raise
        except Exception as error:
            raise LoweringError(
                f"JAX could not compile the recorded function: {error}. TANDEMRL_JIT=0 runs it in plain torch."
            ) from error

    def run(self, lowered: Lowered, program: _Program) -> Any:
        """Runs the program, and returns the function's result."""
        raise NotImplementedError

    def check(self, lowered: Lowered, program: _Program) -> None:
        """Compares the program with the function itself, on the first row."""
        raise NotImplementedError

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        raise NotImplementedError

    def _rebuilt(self, inputs: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return trees.unflatten(self._spec, [inputs[place] for place in self._places])

    def _write_back(self, lowered: Lowered, tensors: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """Acts on the graph's last outputs: the arguments that it wrote to, and its reports. Returns the outputs."""
        for index in reversed(lowered.recording.written_inputs):
            tensors[index].copy_(outputs.pop())
        if lowered.recording.reports and not is_recording():
            for report, place in reports.places(lowered.recording.reports, len(outputs)):
                reports.deliver(report, outputs[place])
        return outputs

    def _refuse_overlaps(self, lowered: Lowered, tensors: list[Tensor]) -> None:
        """A program gets a copy of each argument, so a write would not reach whatever shares its memory."""
        if any(map(lowered.writes_to, tensors)):
            raise InputError("The jitted function also writes to one of its arguments by another name. Pass a clone.")
        for index in lowered.recording.written_inputs:
            written = tensors[index]
            others = [tensor for tensor, place in zip(tensors, self._places, strict=True) if place != index]
            if overlaps_itself(written) or any(overlap(written, other) for other in others + lowered.recording.fixed):
                raise InputError(
                    f"The jitted function writes to an argument of shape {tuple(self._row_shape(self.tensors[index]))} "
                    "whose memory overlaps itself, another argument or a tensor that the function reads. Pass a clone."
                )


class PlainCall(Call[SingleCall]):
    """A plain call. What the function assigns in its arguments' containers reaches the caller's."""

    program_type = SingleCall

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arguments = args, kwargs
        super().__init__(function, *trees.flatten(self._arguments))

    def first_row(self) -> list[Tensor]:
        return self.tensors

    def on(self, inputs: list[Tensor]) -> Any:
        args, kwargs = self._rebuilt(inputs)
        containers = Containers((args, kwargs), self._spec)
        result = self._function(*args, **kwargs)
        return result, containers.edits()

    def run(self, lowered: Lowered, program: SingleCall) -> Any:
        self._refuse_overlaps(lowered, self.tensors)
        outputs = self._write_back(lowered, self.tensors, program.run(lowered, self.tensors))
        result, edits = trees.unflatten(lowered.recording.spec, outputs)
        if edits:
            Containers(self._arguments, self._spec).apply(edits)
        return result

    def check(self, lowered: Lowered, program: SingleCall) -> None:
        args, kwargs = self._arguments

        def with_arguments_after(function: Callable[[], Any]) -> Any:
            with Containers(self._arguments, self._spec).restored():
                tensors, spec = trees.flatten((function(), self._arguments))
            return trees.Static(spec), tensors

        lowered.check(
            self.tensors,
            compiled=lambda: with_arguments_after(lambda: self.run(lowered, program.for_check(lowered))),
            untouched=lambda: with_arguments_after(lambda: self._function(*args, **kwargs)),
            cut=True,
        )

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape


class ScanCall(Call[Loop]):
    """A call for each row. Each row has containers of its own, which are dropped afterwards."""

    program_type = Loop

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(function, *trees.flatten((args, kwargs), drop_dims=1))
        lengths = {len(tensor) if tensor.ndim else 0 for tensor in self.tensors}
        if len(lengths) != 1 or 0 in lengths:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in self.tensors) or "no tensors"
            raise InputError(
                f"scan needs tensors that share a leading axis of one row or more, but got {shapes}. "
                "To give every row the same tensor `x`, pass `x.expand(rows, *x.shape)`."
            )
        self.rows = lengths.pop()

    def first_row(self) -> list[Tensor]:
        return [tensor[0] for tensor in self.tensors]

    def on(self, inputs: list[Tensor]) -> Any:
        if nest := nesting.current():
            nest.many_calls = True
        return self.on_row(inputs)

    def on_row(self, row: list[Tensor]) -> Any:
        """Calls the function on one row of the tensors."""
        args, kwargs = self._rebuilt(row)
        return self._function(*args, **kwargs)

    def run(self, lowered: Lowered, program: Loop) -> Any:
        outputs = self._run_rows(lowered, program, self.tensors, self.rows)
        return trees.unflatten(lowered.recording.spec, outputs, lead=(self.rows,))

    def run_eagerly(self, keep: Callable[[Tensor], Tensor]) -> Any:
        """The scan as a Python loop. `keep` copies each result, since the next call may overwrite it."""
        results = []
        for row in range(self.rows):
            tensors, spec = trees.flatten(self.on_row([tensor[row] for tensor in self.tensors]))
            results.append([keep(tensor) for tensor in tensors])
        return trees.unflatten(spec, map(torch.stack, zip(*results, strict=True)), lead=(self.rows,))

    def check(self, lowered: Lowered, program: Loop) -> None:
        row = self.first_row()
        # The caller made no rows to compare with, but a row that was rebuilt faithfully comes apart as it went in.
        tensors, spec = trees.flatten(trees.unflatten(self._spec, row))
        if not trees.derives_attributes(self._spec) and (
            spec != self._spec or list(map(id, tensors)) != list(map(id, row))
        ):
            raise LoweringError("Cannot take a row of these arguments. Pass tensors in a dict or a TensorDict.")

        def compiled() -> Any:
            outputs = self._run_rows(lowered, program.for_check(lowered), [tensor[:1] for tensor in self.tensors], 1)
            return trees.unflatten(lowered.recording.spec, [output[0] for output in outputs])

        lowered.check(row, compiled, untouched=lambda: self.on(row), cut=True)

    def _run_rows(self, lowered: Lowered, program: Loop, tensors: list[Tensor], rows: int) -> list[Tensor]:
        self._refuse_overlaps(lowered, tensors)
        return self._write_back(lowered, tensors, program.run(lowered, tensors, rows))

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape[1:]
