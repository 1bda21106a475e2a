"""The compiled programs of a jitted function: one call of its graph, or a loop with a call for each row."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch import Tensor

from tandemrl.bridge.interop import devices
from tandemrl.bridge.interop.dlpack import check_fits, jax_dtype
from tandemrl.bridge.interop.packing import Packing
from tandemrl.bridge.interop.programs import QUICK_TO_COMPILE, Program, compile_for, cpu_options_for
from tandemrl.bridge.interop.transport import Slot, Staging, copy_in
from tandemrl.bridge.lowering.capture.random_ops import in_eager_order
from tandemrl.bridge.lowering.emit.interpret import Arrays, interpret
from tandemrl.bridge.lowering.graph import Graph, Ref
from tandemrl.bridge.lowering.recording.record import is_recording
from tandemrl.bridge.lowering.running.function import Lowered

_MOST_ROWS = 1024
_STAGING_BYTES = 32 << 20
_WHOLE_BYTES = 256 << 10  # for outputs and host values, which take their full capacity on every call
_MOST_STATIC_COUNTS = 8


class _Compiled(NamedTuple):
    """A program that returns its packed outputs and its new state, with the layout of those outputs."""

    program: Program
    outputs: Packing


class _Runner:
    """What a single call and a loop share: staging buffers with the leading axes `lead`, and the way back.

    Args:
        cut: Whether the graph's nested loops take only their first rows. Such a program serves only for the check.
    """

    def __init__(self, lowered: Lowered, lead: tuple[int, ...], cut: bool, **more: Sequence[Slot]) -> None:
        self._cut = cut
        self._for_check: Self | None = None
        self._graph = lowered.graph
        self._layout = lowered.state.layout
        self._device = lowered.device
        self._signature = lowered.signature
        self._shared = lowered.shared_structs()
        inputs = [slot._replace(shape=lead + slot.shape) for slot in lowered.input_slots]
        noise = [slot._replace(shape=lead + slot.shape) for slot in lowered.noise_slots]
        self._staging = Staging(lowered.device, state=self._layout.slots, inputs=inputs, noise=noise, **more)

    def for_check(self, lowered: Lowered) -> Self:
        """The program to compare with plain torch: this one, or the same with its nested loops cut short."""
        if self._cut or not self._graph.repeats:
            return self
        if self._for_check is None:
            self._for_check = type(self)(lowered, cut=True)  # type: ignore[call-arg]
        return self._for_check

    def _compile(self, function: Program, lead: tuple[int, ...], kind: object) -> _Compiled:
        """Compiles `function(sent, fixed, mutable)`, which returns outputs with the axes `lead`, and the new state."""
        graph, layout = self._graph, self._layout
        packing = Packing([jax.ShapeDtypeStruct(lead + ref.shape, jax_dtype(ref.dtype)) for ref in graph.outputs])

        def program(sent: Arrays, shared: Arrays) -> tuple[Arrays, Arrays]:
            outputs, mutable = function(sent, *layout.split(graph, shared, self._staging.read(sent, "state")))
            return packing.pack(outputs), layout.join(graph, mutable)

        options = cpu_options(graph) | (QUICK_TO_COMPILE if self._cut and graph.repeats else {})
        arguments = self._staging.structs, self._shared
        work = self._signature, kind, self._cut
        return _Compiled(compile_for(self._device, program, *arguments, cpu_options=options, work=work), packing)

    def _execute(self, compiled: _Compiled, lowered: Lowered, calls: int) -> list[Tensor]:
        """Runs a program on what has been staged, stores the new state, and returns the outputs in JAX's memory."""
        shared = lowered.load(self._staging.tensors["state"])
        outputs, state = compiled.program(self._staging.send(), shared)
        lowered.store(state, calls)
        return compiled.outputs.export(outputs, self._device)


class SingleCall(_Runner):
    """A graph compiled as it is."""

    def __init__(self, lowered: Lowered, cut: bool = False) -> None:
        super().__init__(lowered, (), cut)
        self._compiled = self._compile(self._call, (), "call")

    def run(self, lowered: Lowered, inputs: list[Tensor]) -> list[Tensor]:
        """Makes one call, stores the new state, and returns the graph's outputs."""
        copy_in(self._staging.tensors["inputs"], inputs)
        lowered.recording.load()
        noise = zip(lowered.recording.draws, self._staging.tensors["noise"], strict=True)
        for draw, target in in_eager_order(noise, self._cut):
            draw.fill(target)
        pairs = zip(self._execute(self._compiled, lowered, 1), lowered.output_types, strict=True)
        return [output.to(device, dtype, copy=True) for output, (device, dtype) in pairs]

    def _call(self, sent: Arrays, fixed: Arrays, mutable: Arrays) -> tuple[Arrays, Arrays]:
        read = self._staging.read
        return interpret(self._graph, fixed, mutable, read(sent, "inputs"), read(sent, "noise"), cut=self._cut)


class Loop(_Runner):
    """A graph compiled as a loop over the first rows of its staging buffers.

    One program takes the count of rows as an argument, and so serves every length. On a GPU such a loop waits at every
    turn for the host to read its condition, so there a count that comes a second time gets a program of its own.
    """

    def __init__(self, lowered: Lowered, cut: bool = False) -> None:
        slots = [*lowered.input_slots, *lowered.noise_slots]
        staged = _STAGING_BYTES // _row_bytes(slots)
        whole = _WHOLE_BYTES // _row_bytes([*lowered.graph.outputs, *(slot for slot in slots if slot.on_host)])
        limits = [proxy.most_calls or _MOST_ROWS for proxy in lowered.recording.proxies.values()]
        self._capacity = 1 if cut else max(1, min(_MOST_ROWS, staged, whole, *limits))
        super().__init__(lowered, (self._capacity,), cut, count=[Slot((), torch.int32, on_host=True)])
        self._asynchronous = devices.is_asynchronous(lowered.device)
        self._first_rows = functools.lru_cache(_MOST_STATIC_COUNTS)(functools.partial(_first_rows, self._staging))
        self._noise_rows = [] if self._asynchronous else [_rows(noise) for noise in self._staging.tensors["noise"]]
        self._seen: Counter[int] = Counter()
        self._static: dict[int, _Compiled] = {}
        self._any_count = self._compile_loop(1 if self._capacity == 1 else None)

    def run(self, lowered: Lowered, inputs: list[Tensor], rows: int) -> list[Tensor]:
        """Makes a call for each of the inputs' rows, stores the new state, and returns the graph's outputs, stacked."""
        if rows > self._capacity:  # a later chunk must not raise once an earlier one has changed the state
            for tensor in inputs:
                check_fits(tensor)
        chunks = []
        for start in range(0, rows, self._capacity):
            count = min(self._capacity, rows - start)
            chunk = inputs if count == rows else [tensor[start : start + count] for tensor in inputs]
            chunks.append(self._run_chunk(lowered, chunk, count))
        columns = zip(zip(*chunks, strict=True), lowered.output_types, strict=True)
        return [torch.cat(parts).to(device, dtype) for parts, (device, dtype) in columns]

    def _run_chunk(self, lowered: Lowered, inputs: list[Tensor], count: int) -> list[Tensor]:
        compiled = self._program_for(count)
        input_targets, noise_targets = self._first_rows(count)
        self._staging.tensors["count"][0].fill_(count)
        copy_in(input_targets, inputs)
        lowered.recording.load()
        draws = lowered.recording.draws
        in_scans = any(draw.loops for draw in draws)
        if in_scans and (count == 1 or not self._asynchronous):  # the check compares a single row with eager torch
            for targets in zip(*(target.unbind() for target in noise_targets), strict=True):
                for draw, target in in_eager_order(zip(draws, targets, strict=True), self._cut):
                    draw.fill(target)
        elif self._asynchronous:  # each fill is a launch
            for draw, target in zip(draws, noise_targets, strict=True):
                draw.fill(target)
        elif draws:  # in the order of eager calls, so that a seed gives the same numbers
            pairs = list(zip(draws, self._noise_rows, strict=True))
            for row in range(count):
                for draw, targets in pairs:
                    draw.fill(targets[row])
        return [output[:count] for output in self._execute(compiled, lowered, count)]

    def _program_for(self, count: int) -> _Compiled:
        if self._asynchronous and self._capacity > 1 and count not in self._static and not is_recording():
            self._seen[count] += 1
            if self._seen[count] > 1 and len(self._static) < _MOST_STATIC_COUNTS:
                self._static[count] = self._compile_loop(count)
        return self._static.get(count, self._any_count)

    def _compile_loop(self, count: int | None) -> _Compiled:
        return self._compile(functools.partial(self._repeat, count), (count or self._capacity,), ("loop", count))

    def _repeat(self, count: int | None, sent: Arrays, fixed: Arrays, mutable: Arrays) -> tuple[Arrays, Arrays]:
        """Runs the graph on each of the first `count` rows, or on as many as the staged count says."""
        read = self._staging.read

        def body(row: jax.Array, carried: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            stacked, state = carried
            given = read(sent, "inputs", row), read(sent, "noise", row)
            outputs, state = interpret(self._graph, fixed, state, *given, cut=self._cut)
            return [
                lax.dynamic_update_index_in_dim(x, y, row, 0, allow_negative_indices=False)
                for x, y in zip(stacked, outputs, strict=True)
            ], state

        stacked = [
            jnp.zeros((count or self._capacity, *ref.shape), jax_dtype(ref.dtype)) for ref in self._graph.outputs
        ]
        return lax.fori_loop(0, count or read(sent, "count")[0], body, (stacked, list(mutable)))


def cpu_options(graph: Graph) -> dict[str, Any]:
    """XLA's options on a CPU, for a program that runs this graph."""
    return {} if any(function.costly for function in graph.foreign) else cpu_options_for(graph.busy_sizes)


def _row_bytes(tensors: Sequence[Ref | Slot]) -> int:
    return max(1, sum(math.prod(tensor.shape) * jax_dtype(tensor.dtype).itemsize for tensor in tensors))


@torch.inference_mode(False)  # later calls may come from outside inference mode
def _first_rows(staging: Staging, count: int) -> list[list[Tensor]]:
    return [[tensor[:count] for tensor in staging.tensors[section]] for section in ("inputs", "noise")]


@torch.inference_mode(False)
def _rows(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.unbind()
