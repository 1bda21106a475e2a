"""The arguments of one call or one `.scan` of a jitted function: how they are recorded, checked and run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tandemrl._errors import BadIndexError, BadValueError, InputError, LoweringError
from tandemrl.bridge.interop import reads, trees
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.checking.verify import verify
from tandemrl.bridge.lowering.recording import reports
from tandemrl.bridge.lowering.recording.arguments import Containers, overlap, overlaps_itself
from tandemrl.bridge.lowering.recording.record import record
from tandemrl.bridge.lowering.recording.recording import is_recording
from tandemrl.bridge.lowering.running import locks
from tandemrl.bridge.lowering.running.lowered import Lowered
from tandemrl.bridge.lowering.running.runner import Runner


def name_of(function: Callable[..., Any]) -> str:
    """What messages call a function."""
    return str(getattr(function, "__name__", type(function).__name__))


def deliver(
    lowered: Lowered, outputs: list[Tensor], notes: Tensor | None, at_row: Callable[[int], None] | None = None
) -> None:
    """Delivers the reports with which `outputs` end, and raises if the `notes` have a failed assertion.

    A bad index comes first, since it explains what the reports find. Any other failure may follow from a NaN, and the
    reports know where that came from.
    """

    def raise_failure(kind: type[Exception], failed: float) -> None:
        if failed and notes is not None and isinstance(error := lowered.runner.asserted.first_failure(notes)[1], kind):
            raise error

    flags = [] if notes is None else [notes.any()]
    for flag in flags:
        reads.check([flag], functools.partial(raise_failure, BadIndexError))
    for report, place in reports.places(lowered.recording.reports, len(outputs)):
        reports.deliver(report, outputs[place], at_row)
    for flag in flags:
        reads.check([flag], functools.partial(raise_failure, BadValueError))


class Call:
    """The arguments of one call or scan, and how a program runs on them."""

    looped: bool
    """Whether its tensors have a leading axis of rows."""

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

    def roots(self) -> dict[str, Any]:
        """Where the search for its guards starts: at the function, and at the arguments' other values and classes."""
        others = enumerate([*trees.statics(self._spec), *trees.kinds(self._spec)])
        return {name_of(self._function): self._function} | {f"<argument {index}>": value for index, value in others}

    def first_row(self) -> list[Tensor]:
        """The tensors that the function's first call gets."""
        raise NotImplementedError

    def on(self, inputs: list[Tensor]) -> Any:
        """Calls the function with `inputs` in place of the tensors. This is what is recorded."""
        raise NotImplementedError

    def lower(self, name: str) -> Lowered:
        """Records the call."""
        inputs = self.first_row()
        with locks.recording():
            return Lowered(name, record(name, self.on, inputs, self.roots()), inputs)

    def run(self, lowered: Lowered, runner: Runner) -> Any:
        """Runs the program, and returns the function's result."""
        raise NotImplementedError

    def check(self, lowered: Lowered, make_runner: Callable[[Lowered], Runner]) -> bool:
        """Compares a program with the function itself, on the first row. See `verify`."""
        runner = make_runner(lowered)
        with locks.recording():
            return verify(lowered.name, lowered.recording, self.first_row(), *self._both_sides(lowered, runner))

    def _both_sides(self, lowered: Lowered, runner: Runner) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """The first row through the program, and through the function itself."""
        raise NotImplementedError

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        raise NotImplementedError

    def _rebuilt(self, inputs: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return trees.unflatten(self._spec, [inputs[place] for place in self._places])

    def finish(self, lowered: Lowered, outputs: list[Tensor], at_row: Callable[[int], None] | None = None) -> None:
        """Acts on the last of a runner's outputs: the arguments that were written to, the reports and any failure.

        Args:
            at_row: See `reports.deliver`.
        """
        notes = outputs.pop() if len(outputs) > len(lowered.graph.outputs) else None
        for index in reversed(lowered.recording.written_inputs):
            target, values = self.tensors[index], outputs.pop()
            (target[: len(values)] if self.looped else target).copy_(values)
        if not is_recording():
            deliver(lowered, outputs, notes, at_row)

    def refuse_overlaps(self, lowered: Lowered) -> None:
        """A program gets a copy of each argument, so a write would not reach whatever shares its memory."""
        tensors = self.tensors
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


class PlainCall(Call):
    """A plain call. What the function assigns in its arguments' containers reaches the caller's."""

    looped = False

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

    def run(self, lowered: Lowered, runner: Runner, copy: bool = True) -> Any:
        self.refuse_overlaps(lowered)
        outputs = runner.run(self.tensors, copy=copy)
        self.finish(lowered, outputs)
        result, edits = trees.unflatten(lowered.recording.spec, outputs)
        if edits:
            Containers(self._arguments, self._spec).apply(edits)
        return result

    def _both_sides(self, lowered: Lowered, runner: Runner) -> tuple[Callable[[], Any], Callable[[], Any]]:
        args, kwargs = self._arguments

        def with_arguments_after(function: Callable[[], Any]) -> Any:
            with Containers(self._arguments, self._spec).restored():
                tensors, spec = trees.flatten((function(), self._arguments))
            return trees.Static(spec), tensors

        return (
            lambda: with_arguments_after(lambda: self.run(lowered, runner)),
            lambda: with_arguments_after(lambda: self._function(*args, **kwargs)),
        )

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape


class ScanCall(Call):
    """A call for each row. Each row has containers of its own, which are dropped afterwards."""

    looped = True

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

    def run(self, lowered: Lowered, runner: Runner) -> Any:
        self.refuse_overlaps(lowered)
        outputs = runner.run(self.tensors, self.rows)
        self.finish(lowered, outputs)
        return trees.unflatten(lowered.recording.spec, outputs, lead=(self.rows,))

    def run_eagerly(self, keep: Callable[[Tensor], Tensor]) -> Any:
        """The scan as a Python loop. `keep` copies each result, since the next call may overwrite it."""
        results = []
        for row in range(self.rows):
            tensors, spec = trees.flatten(self.on_row([tensor[row] for tensor in self.tensors]))
            results.append([keep(tensor) for tensor in tensors])
        return trees.unflatten(spec, map(torch.stack, zip(*results, strict=True)), lead=(self.rows,))

    def _both_sides(self, lowered: Lowered, runner: Runner) -> tuple[Callable[[], Any], Callable[[], Any]]:
        row = self.first_row()
        # The caller made no rows to compare with, but a row that was rebuilt faithfully comes apart as it went in.
        tensors, spec = trees.flatten(trees.unflatten(self._spec, row))
        if not trees.derives_attributes(self._spec) and (
            spec != self._spec or list(map(id, tensors)) != list(map(id, row))
        ):
            raise LoweringError("Cannot take a row of these arguments. Pass tensors in a dict or a TensorDict.")

        def compiled() -> Any:
            self.refuse_overlaps(lowered)
            outputs = runner.run([tensor[:1] for tensor in self.tensors])
            self.finish(lowered, outputs)
            return trees.unflatten(lowered.recording.spec, [output[0] for output in outputs])

        return compiled, lambda: self.on(row)

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape[1:]
