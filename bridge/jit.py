"""`jit`: an ordinary torch update, run as a compiled JAX loop."""

import functools
import math
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch import Tensor

from tandemrl._errors import InputError, LoweringError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.interop.dlpack import check_fits, export_array
from tandemrl.bridge.interop.programs import IN_PLACE, IN_SEQUENCE, compile_for
from tandemrl.bridge.interop.transport import Staging
from tandemrl.bridge.lowering.arguments import Containers, overlap, overlaps_itself
from tandemrl.bridge.lowering.emit.interpret import Arrays, interpret
from tandemrl.bridge.lowering.emit.memory import jax_dtype
from tandemrl.bridge.lowering.function import Cache, Lowered, is_enabled
from tandemrl.bridge.lowering.graph import Graph, Ref
from tandemrl.bridge.lowering.packing import Packing
from tandemrl.bridge.lowering.recording import is_recording

_MOST_ROWS = 1024
_STAGING_BYTES = 32 << 20
_OUTPUT_BYTES = 256 << 10  # outputs are allocated at full capacity on every call
_SMALL_TENSOR = 1 << 16  # elements; with none larger, a second thread costs more to wake than it saves

_ADVICE = (
    "Keep shapes fixed. If the function computes with a number or NumPy array that changes, pass that as a tensor. If "
    "it branches on one, decide outside and pass the decision as a bool, as in `update(batch, step % 2 == 0)`."
)


def jit(function: Callable[..., Any]) -> "Jitted":
    """Compiles a torch function, which may call `backward()` and `optimizer.step()`.

    Calling the result has the effect of calling `function`, and `.scan` calls it once for each row of its arguments.
    What cannot be compiled raises `tandemrl.LoweringError` and changes nothing. With `TANDEMRL_JIT=0` in the
    environment, the function runs in plain torch.
    """
    if not callable(function):
        raise InputError(f"jit takes a function, not {type(function).__name__}.")
    return Jitted(function)


class Jitted:
    """A compiled torch function, as `jit` returns it.

    Arguments that are not tensors are static: each value gets a program of its own. Calls from several threads take
    turns.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._cache: Cache[_Loop] = Cache(function, _ADVICE)
        self._lock = threading.RLock()

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_jit_{owner.__qualname__}.{name}"  # not `name`, which would hide a subclass's override

    def __get__(self, instance: Any, owner: type | None = None) -> "Jitted":
        """As a method's decorator, gives each instance a `Jitted` of its own."""
        if instance is None or not hasattr(self, "_attribute"):
            return self
        bound = vars(instance).get(self._attribute)
        if bound is None or getattr(bound.__wrapped__, "__self__", None) is not instance:  # a copy inherits the entry
            bound = Jitted(types.MethodType(self._function, instance))
            vars(instance)[self._attribute] = bound
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles leave the compiled programs behind."""
        return Jitted, (self._function,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """One call of the function. Its results are detached."""
        if is_recording():
            return self._function(*args, **kwargs)
        if not is_enabled():
            return trees.map_tensors(Tensor.detach, self._function(*args, **kwargs))
        return self._run(_SingleCall(self._function, args, kwargs))

    def scan(self, *args: Any, **kwargs: Any) -> Any:
        """One call for each row of the tensors' leading axis, in order, with the results stacked."""
        scan = _Scan(self._function, args, kwargs)
        if is_recording():
            return scan.run_eagerly(Tensor.clone)
        if not is_enabled():
            return scan.run_eagerly(lambda tensor: tensor.detach().clone())
        return self._run(scan)

    def explain(self) -> str:
        """A description of the latest program: its inputs, state and op counts, and why it was last recorded."""
        with self._lock:
            return self._cache.explain()

    def _run(self, call: "_Call") -> Any:
        for tensor in call.tensors:
            if tensor.requires_grad:
                raise InputError(
                    "An argument of a jitted function requires grad, but gradients cannot flow out of a compiled "
                    "program. Detach it, or compute it inside the function."
                )
            if tensor.layout != torch.strided:
                raise LoweringError("Cannot lower a function with a sparse argument. Pass its to_dense().")
            check_fits(tensor)
        with self._lock:
            lowered, loop = self._cache.get(call.key(), call.on, call.first_row, call.statics(), _build, call.check)
            with lowered.running():
                return call.run(lowered, loop)


class _Call:
    """The arguments of one call or scan, and how a program runs on them."""

    def __init__(self, function: Callable[..., Any], tensors: list[Tensor], spec: trees.TreeSpec) -> None:
        self.tensors = tensors
        self._function = function
        self._spec = spec
        first_places: dict[int, int] = {}
        # A tensor that is passed twice is one tensor inside the function too.
        self._places = tuple(first_places.setdefault(id(tensor), index) for index, tensor in enumerate(tensors))

    def key(self) -> tuple[Any, ...]:
        """What a recording depends on, of the arguments."""
        forms = tuple((self._row_shape(t), t.dtype, t.device, t.is_contiguous()) for t in self.tensors)
        return type(self), self._spec, self._places, forms

    def statics(self) -> Iterator[Any]:
        """The arguments' other values and classes, whose attributes the function may read."""
        yield from trees.statics(self._spec)
        yield from trees.kinds(self._spec)

    def first_row(self) -> list[Tensor]:
        """The tensors that the function's first call gets."""
        raise NotImplementedError

    def on(self, inputs: list[Tensor]) -> Any:
        """Calls the function with `inputs` in place of the tensors. This is what is recorded."""
        raise NotImplementedError

    def run(self, lowered: Lowered, loop: "_Loop") -> Any:
        """Runs the program, and returns the function's result."""
        raise NotImplementedError

    def check(self, lowered: Lowered, loop: "_Loop") -> None:
        """Compares the program with the function itself, on the first row."""
        raise NotImplementedError

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        raise NotImplementedError

    def _rebuilt(self, inputs: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return trees.unflatten(self._spec, [inputs[place] for place in self._places])

    def _run_rows(self, lowered: Lowered, loop: "_Loop", tensors: list[Tensor], rows: int) -> list[Tensor]:
        """The stacked outputs for tensors that have `rows` rows, which also receive what is written to them."""
        self._refuse_overlaps(lowered, tensors)
        chunks = []
        for start in range(0, rows, loop.capacity):
            count = min(loop.capacity, rows - start)
            chunks.append(loop.run(lowered, [tensor[start : start + count] for tensor in tensors], count))
        columns = zip(zip(*chunks, strict=True), lowered.graph.outputs, strict=True)
        outputs = [torch.cat(parts).to(ref.dtype) for parts, ref in columns]
        for index in reversed(lowered.recording.written_inputs):
            tensors[index].copy_(outputs.pop())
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


class _SingleCall(_Call):
    """A plain call. What the function assigns in its arguments' containers reaches the caller's."""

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

    def run(self, lowered: Lowered, loop: "_Loop") -> Any:
        outputs = self._run_rows(lowered, loop, [tensor[None] for tensor in self.tensors], 1)
        result, edits = trees.unflatten(lowered.recording.spec, [output[0] for output in outputs])
        if edits:
            Containers(self._arguments, self._spec).apply(edits)
        return result

    def check(self, lowered: Lowered, loop: "_Loop") -> None:
        args, kwargs = self._arguments

        def with_arguments_after(function: Callable[[], Any]) -> Any:
            with Containers(self._arguments, self._spec).restored():
                tensors, spec = trees.flatten((function(), self._arguments))
            return trees.Static(spec), tensors

        lowered.check(
            self.tensors,
            compiled=lambda: with_arguments_after(lambda: self.run(lowered, loop)),
            untouched=lambda: with_arguments_after(lambda: self._function(*args, **kwargs)),
        )

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape


class _Scan(_Call):
    """A call for each row. Each row has containers of its own, which are dropped afterwards."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(function, *trees.flatten((args, kwargs), drop_dims=1))
        lengths = {len(tensor) if tensor.ndim else 0 for tensor in self.tensors}
        if len(lengths) != 1 or 0 in lengths:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in self.tensors) or "no tensors"
            raise InputError(f"scan needs tensors that share a leading axis of one row or more, but got {shapes}.")
        self._rows = lengths.pop()

    def first_row(self) -> list[Tensor]:
        return [tensor[0] for tensor in self.tensors]

    def on(self, inputs: list[Tensor]) -> Any:
        args, kwargs = self._rebuilt(inputs)
        return self._function(*args, **kwargs)

    def run(self, lowered: Lowered, loop: "_Loop") -> Any:
        outputs = self._run_rows(lowered, loop, self.tensors, self._rows)
        return trees.unflatten(lowered.recording.spec, outputs, lead=(self._rows,))

    def run_eagerly(self, keep: Callable[[Tensor], Tensor]) -> Any:
        """The scan as a Python loop. `keep` copies each result, since the next call may overwrite it."""
        results = []
        for row in range(self._rows):
            tensors, spec = trees.flatten(self.on([tensor[row] for tensor in self.tensors]))
            results.append([keep(tensor) for tensor in tensors])
        return trees.unflatten(spec, map(torch.stack, zip(*results, strict=True)), lead=(self._rows,))

    def check(self, lowered: Lowered, loop: "_Loop") -> None:
        row = self.first_row()
        # The caller made no rows to compare with, but a row that was rebuilt faithfully comes apart as it went in.
        tensors, spec = trees.flatten(trees.unflatten(self._spec, row))
        if not trees.derives_attributes(self._spec) and (
            spec != self._spec or list(map(id, tensors)) != list(map(id, row))
        ):
            raise LoweringError("Cannot take a row of these arguments. Pass tensors in a dict or a TensorDict.")

        def compiled() -> Any:
            outputs = self._run_rows(lowered, loop, [tensor[:1] for tensor in self.tensors], 1)
            return trees.unflatten(lowered.recording.spec, [output[0] for output in outputs])

        lowered.check(row, compiled, untouched=lambda: self.on(row))

    def _row_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape[1:]


def _build(lowered: Lowered) -> "_Loop":
    try:
        return _Loop(lowered)
    except (LoweringError, InputError):
        raise
    except Exception as error:
        raise LoweringError(
            f"JAX could not compile the recorded function: {error}. TANDEMRL_JIT=0 runs it in plain torch."
        ) from error


def _row_bytes(refs: Sequence[Ref]) -> int:
    return max(1, sum(math.prod(ref.shape) * jax_dtype(ref.dtype).itemsize for ref in refs))


class _Loop:
    """A graph compiled as a loop over the first `count` rows of staging buffers.

    The count is an argument, so single calls and scans of every length share one compilation.
    """

    def __init__(self, lowered: Lowered) -> None:
        graph = lowered.graph
        rows_in = _STAGING_BYTES // _row_bytes(graph.inputs + graph.noise)
        rows_out = _OUTPUT_BYTES // _row_bytes(graph.outputs)
        self.capacity = max(1, min(_MOST_ROWS, rows_in, rows_out))

        staging = Staging(lowered.device)
        self._inputs = [staging.reserve(ref.buffer, (self.capacity, *ref.shape), ref.dtype) for ref in graph.inputs]
        self._noise = [staging.reserve(ref.buffer, (self.capacity, *ref.shape), ref.dtype) for ref in graph.noise]
        with torch.inference_mode(False):
            self._noise_rows = [buffer.tensor.unbind() for buffer in self._noise]
        loop = functools.partial(_repeat, graph, self.capacity)
        options = IN_PLACE | IN_SEQUENCE if max(graph.sizes, default=0) <= _SMALL_TENSOR else IN_PLACE
        arguments = self._arguments(lowered, 1)
        self._program = compile_for(lowered.device, loop, *arguments, cpu_options=options, work=graph.signature)

    def run(self, lowered: Lowered, inputs: list[Tensor], count: int) -> list[Tensor]:
        """Runs `count` rows, stores the new state, and returns the stacked outputs."""
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.tensor[:count].copy_(tensor)
        draws = list(zip(lowered.recording.draws, self._noise_rows, strict=True))
        for row in range(count if draws else 0):  # in the order of eager calls, so that a seed gives the same numbers
            for draw, rows in draws:
                if draw.dtype is torch.float64:  # drawn in 32 bits, they would be other numbers
                    rows[row].copy_(draw.tensor())
                else:
                    draw.fill(rows[row])
        outputs, packed = self._program(*self._arguments(lowered, count))
        lowered.store(packed)
        return [export_array(array)[:count] for array in outputs]

    def _arguments(self, lowered: Lowered, count: int) -> tuple[Any, ...]:
        fixed, mutable = lowered.load()
        inputs = [buffer.array() for buffer in self._inputs]
        noise = [buffer.array() for buffer in self._noise]
        return np.int32(count), fixed, mutable, inputs, noise


def _repeat(
    graph: Graph, capacity: int, count: jax.Array, fixed: Arrays, mutable: Arrays, inputs: Arrays, noise: Arrays
) -> tuple[Arrays, Arrays]:
    """Runs the graph on each of the first `count` rows. Returns the stacked outputs and the packed state."""

    def body(row: jax.Array, carried: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        stacked, state = carried
        taken = (
            [lax.dynamic_index_in_dim(x, row, keepdims=False, allow_negative_indices=False) for x in group]
            for group in (inputs, noise)
        )
        outputs, state = interpret(graph, fixed, state, *taken)
        return [
            lax.dynamic_update_index_in_dim(x, y, row, 0, allow_negative_indices=False)
            for x, y in zip(stacked, outputs, strict=True)
        ], state

    stacked = [jnp.zeros((capacity, *ref.shape), jax_dtype(ref.dtype)) for ref in graph.outputs]
    stacked, mutable = lax.fori_loop(0, count, body, (stacked, list(mutable)))
    return stacked, Packing(graph).pack(mutable)
