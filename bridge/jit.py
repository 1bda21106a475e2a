"""`jit`: an ordinary torch update, run as a compiled JAX loop."""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.interop.dlpack import check_fits, export_array
from tandemrl.bridge.interop.programs import IN_PLACE, IN_SEQUENCE, compile_for
from tandemrl.bridge.interop.transport import Staging
from tandemrl.bridge.lowering.emit.interpret import Arrays, interpret
from tandemrl.bridge.lowering.emit.memory import jax_dtype
from tandemrl.bridge.lowering.function import Cache, Lowered
from tandemrl.bridge.lowering.graph import Graph, Ref
from tandemrl.bridge.lowering.packing import Packing
from tandemrl.bridge.lowering.recording import is_recording

_MOST_ROWS = 1024
_STAGING_BYTES = 32 << 20
_OUTPUT_BYTES = 256 << 10  # outputs are allocated at full capacity on every call
_SMALL_TENSOR = 1 << 16  # elements; with none larger, a second thread costs more to wake than it saves


def jit(function: Callable[..., Any]) -> "Jitted":
    """Compiles a torch function, which may call `backward()` and `optimizer.step()`.

    Calling the result has the effect of calling `function`, and `.scan` calls it once for each row of its arguments.
    What cannot be compiled raises `tandemrl.LoweringError` and changes nothing.
    """
    if not callable(function):
        raise InputError(f"jit takes a function, not {type(function).__name__}.")
    return Jitted(function)


class Jitted:
    """What `jit` returns. Arguments that are not tensors are static: each value gets a program of its own."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._cache: Cache[_Loop] = Cache(
            function, "Keep shapes fixed, and pass numbers and NumPy arrays that change as tensors."
        )

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_jit_{owner.__qualname__}.{name}"  # not `name`, which would hide a subclass's override

    def __get__(self, instance: Any, owner: type | None = None) -> "Jitted":
        """As a method's decorator, gives each instance a `Jitted` of its own."""
        if instance is None or not hasattr(self, "_attribute"):
            return self
        bound = vars(instance).get(self._attribute)
        if bound is None or getattr(bound._function, "__self__", None) is not instance:  # a copy inherits the entry
            bound = vars(instance)[self._attribute] = Jitted(types.MethodType(self._function, instance))
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles leave the compiled programs behind."""
        return Jitted, (self._function,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_recording():
            return self._function(*args, **kwargs)
        tensors, spec = trees.flatten((args, kwargs))
        outputs, result = self._run([tensor[None] for tensor in tensors], spec, 1)
        return trees.unflatten(result, [output[0] for output in outputs])

    def scan(self, *args: Any, **kwargs: Any) -> Any:
        """One call for each row of the tensors' leading axis, in order, with the results stacked."""
        tensors, spec = trees.flatten((args, kwargs), drop_dims=1)
        lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
        if len(lengths) != 1 or 0 in lengths:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors) or "no tensors"
            raise InputError(f"scan needs tensors that share a leading axis of one row or more, but got {shapes}.")
        rows = lengths.pop()
        if is_recording():
            calls = (trees.unflatten(spec, [tensor[row] for tensor in tensors]) for row in range(rows))
            each, specs = zip(*(trees.flatten(self._function(*a, **k)) for a, k in calls), strict=True)
            return trees.unflatten(specs[0], map(torch.stack, zip(*each, strict=True)), lead=(rows,))
        outputs, result = self._run(tensors, spec, rows)
        return trees.unflatten(result, outputs, lead=(rows,))

    def _run(self, tensors: list[Tensor], spec: trees.TreeSpec, rows: int) -> tuple[list[Tensor], trees.TreeSpec]:
        for tensor in tensors:
            if tensor.requires_grad:
                raise InputError(
                    "An argument of a jitted function requires grad, but gradients cannot flow out of a compiled "
                    "program. Detach it, or compute it inside the function."
                )
            check_fits(tensor)

        def call(inputs: list[Tensor]) -> Any:
            args, kwargs = trees.unflatten(spec, inputs)
            return self._function(*args, **kwargs)

        key = spec, tuple((tensor.shape[1:], tensor.dtype, tensor.device) for tensor in tensors)
        lowered, loop = self._cache.get(key, call, lambda: [t[0] for t in tensors], trees.statics(spec), _Loop)
        if any(map(lowered.writes_to, tensors)):
            raise InputError("The jitted function also writes to one of its arguments by another name. Pass a clone.")
        starts = range(0, rows, loop.capacity)
        chunks = [
            loop.run(lowered, [t[i : i + loop.capacity] for t in tensors], min(loop.capacity, rows - i)) for i in starts
        ]
        outputs = [
            torch.cat(parts).to(ref.dtype)
            for parts, ref in zip(zip(*chunks, strict=True), lowered.graph.outputs, strict=True)
        ]
        for index in reversed(lowered.recording.written_inputs):
            tensors[index].copy_(outputs.pop())
        return outputs, lowered.recording.spec


def _row_bytes(refs: Sequence[Ref]) -> int:
    return max(1, sum(math.prod(ref.shape) * jax_dtype(ref.dtype).itemsize for ref in refs))


class _Loop:
    """A graph compiled as a loop over the first `count` rows of staging tensors.

    The count is an argument, so single calls and scans of every length share one compilation.
    """

    def __init__(self, lowered: Lowered, example: list[Tensor]) -> None:
        graph, sample = lowered.graph, lowered.recording.sample
        assert sample is not None
        fitting = _STAGING_BYTES // _row_bytes(graph.inputs + graph.noise), _OUTPUT_BYTES // _row_bytes(graph.outputs)
        self.capacity = max(1, min(_MOST_ROWS, *fitting))

        staging = Staging(lowered.device)
        self._inputs, self._noise = (
            [staging.reserve(ref.buffer, (self.capacity, *ref.shape), ref.dtype) for ref in refs]
            for refs in (graph.inputs, graph.noise)
        )
        with torch.inference_mode(False):
            self._noise_rows = [mirror.tensor.unbind() for mirror in self._noise]
        for mirror, value in zip(self._inputs + self._noise, example + sample.noise, strict=True):
            mirror.tensor[0] = value
        arguments = self._arguments(lowered, 1)
        loop = functools.partial(_repeat, graph, self.capacity)
        options = IN_PLACE | IN_SEQUENCE if max(graph.sizes, default=0) <= _SMALL_TENSOR else IN_PLACE
        self._program = compile_for(lowered.device, loop, *arguments, cpu_options=options, work=graph.signature)
        outputs, packed = self._program(*arguments)
        lowered.verify([export_array(array)[0] for array in outputs], packed)

    def _arguments(self, lowered: Lowered, count: int) -> tuple[Any, ...]:
        return np.int32(count), *lowered.load(), [m.array() for m in self._inputs], [m.array() for m in self._noise]

    def run(self, lowered: Lowered, inputs: list[Tensor], count: int) -> list[Tensor]:
        for mirror, tensor in zip(self._inputs, inputs, strict=True):
            mirror.tensor[:count].copy_(tensor)
        if draws := list(zip(lowered.recording.draws, self._noise_rows, strict=True)):
            for row in range(count):  # in the order of eager calls, so that one seed gives both the same numbers
                for draw, rows in draws:
                    draw.fill(rows[row])
        arguments = self._arguments(lowered, count)
        outputs, packed = self._program(*arguments)
        lowered.store(packed)
        return [export_array(array)[:count] for array in outputs]


def _repeat(
    graph: Graph, capacity: int, count: jax.Array, fixed: Arrays, mutable: Arrays, inputs: Arrays, noise: Arrays
) -> Any:
    def body(row: jax.Array, carried: Any) -> Any:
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
