"""The runner: it runs a recorded function for some rows of some members, and leaves their new state in torch.

A call is one row of one member, a scan or a block of rounds is many rows, and a population is many members.
"""

import functools
import math
import os
import queue
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor

from tandemrl._errors import InputError, LoweringError
from tandemrl.bridge.interop import clock, devices, reads
from tandemrl.bridge.interop.dlpack import check_fits, jax_dtype
from tandemrl.bridge.interop.packing import LARGE_BYTES, Packing
from tandemrl.bridge.interop.programs import (
    Program,
    Recent,
    compile_for,
    cpu_options_for,
    cpu_options_for_costly_envs,
    quick_to_compile,
)
from tandemrl.bridge.interop.transport import Slot, Staging, copy_in
from tandemrl.bridge.lowering.capture.random_ops import in_eager_order
from tandemrl.bridge.lowering.emit.assertions import with_assertions
from tandemrl.bridge.lowering.emit.interpret import Arrays
from tandemrl.bridge.lowering.graph import Graph, Ref
from tandemrl.bridge.lowering.recording.recording import is_recording, load, store
from tandemrl.bridge.lowering.running import program
from tandemrl.bridge.lowering.running.lowered import Lowered
from tandemrl.bridge.lowering.running.merge import Merged, merge
from tandemrl.bridge.lowering.running.program import Form
from tandemrl.bridge.lowering.running.state import State
from tandemrl.bridge.lowering.running.supplies import Supply

_MOST_ROWS = 1024
_STAGING_BYTES = 32 << 20
_WHOLE_BYTES = 256 << 10  # for outputs and host values, which take their full capacity on every call
_GROUP_BYTES = 4 << 20  # for the members that a CPU core takes in one go, whose state is copied meanwhile
_MOST_STATIC_COUNTS = 8
_NUMBER = Slot((), torch.int32, on_host=True)


class _Compiled(NamedTuple):
    """A program that returns its packed outputs and its new state, with the layout of those outputs."""

    program: Program
    outputs: Packing


class Runner:
    """A compiled program, bound to the tensors of the recordings that it runs.

    Args:
        members: Recordings of the same work. There can be more than one only with `keyed`.
        programs: Where compiled programs are kept for other runners of the same work.
        looped: Whether inputs and outputs have a leading axis of rows.
        keyed: Whether they have an axis of members ahead of that, and each row draws its random numbers from a key.
            Otherwise torch draws them, as it would for the function itself.
        cut: Whether it is for a check, which takes one row. See `interpret`.

    Attributes:
        asserted: The graph that it runs. If that has assertions, their notes follow the recorded graph's outputs.
    """

    def __init__(
        self, members: Sequence[Lowered], programs: Recent, *, looped: bool, keyed: bool = False, cut: bool = False
    ) -> None:
        first = members[0]
        self.places = {member: place for place, member in enumerate(members)}
        self._recordings = [member.recording for member in members]
        self._first, self._programs, self._device = first, programs, first.device
        self._asynchronous = devices.is_asynchronous(first.device)
        self._work = merge([member.work for member in members]) if keyed else Merged(first.graph, (), [])
        self.asserted = with_assertions(self._work.graph, [draw.values for draw in first.recording.draws])
        self._work = self._work._replace(graph=self.asserted.graph)
        self._output_types = first.output_types + [(first.device, torch.int32)] * bool(self.asserted.assertions)
        self._state = State(self._recordings, first.device)

        noise = () if keyed else first.noise_slots
        self._supplies = [] if cut else [Supply(self._recordings, x) for x in range(len(first.recording.supplied))]
        rows = (1 if cut else _room_for_rows(first, noise, self._supplies)) if looped else None
        self._stock_structs = {supply.buffer: supply.open(rows or 1, first.device) for supply in self._supplies}
        self._threads = 1 if self._asynchronous else min(len(members), _cores())
        size = (rows or 1) * _bytes([*first.input_slots, *first.graph.outputs]) + _bytes(self._state.layout.slots)
        groups = self._threads * math.ceil(len(members) * size / self._threads / _GROUP_BYTES)
        width = math.ceil(len(members) / (1 if self._asynchronous else groups)) if keyed else None
        self._form = form = Form(width, rows, rows == 1, self._asynchronous, cut)

        def ahead(slots: Sequence[Slot], lead: tuple[int, ...] = form.lead[:keyed]) -> list[Slot]:
            return [slot._replace(shape=lead + slot.shape) for slot in slots]

        self._sections = {
            "state": ahead(self._state.layout.slots),
            "inputs": ahead(first.input_slots, form.lead),
            "noise": ahead(noise, form.lead),
            "keys": ahead([_NUMBER._replace(shape=(2,))] * keyed, form.lead),
            "varied": ahead([Slot(values.shape[1:], values.dtype, on_host=True) for values in self._work.varied]),
            "places": ahead([_NUMBER] * len(self._state.places)),
            "member": ahead([_NUMBER] * (keyed and bool(self._supplies))),
            "counts": [_NUMBER] * len(form.lead),
        }
        self._stagings = [Staging(first.device, **self._sections) for _ in range(self._threads)]
        self._used = functools.lru_cache(4 * _MOST_STATIC_COUNTS)(_used_parts)
        self._noise_rows = _noise_rows(self._stagings[0]) if looped and not self._asynchronous else []
        self._seen: Counter[int] = Counter()
        self._static: dict[int, _Compiled] = {}
        self._compiled = self._compile(form)

    def run(self, inputs: Sequence[Tensor], rows: int = 1, copy: bool = True) -> list[Tensor]:
        """Runs a program that is not keyed, and returns the graph's outputs. Without `copy` they may be JAX's."""
        outputs = self._play(self._stagings[0], (0,), inputs, rows)
        copy &= self._form.rows is None  # Joining the rows has made a copy.
        return [x.to(*kind, copy=copy) for x, kind in zip(outputs, self._output_types, strict=True)]

    def run_members(self, members: Sequence[Lowered], inputs: Sequence[Tensor], keys: Tensor) -> list[Tensor]:
        """Runs a keyed program for these of its members, and returns the graph's outputs. A key is two int32."""
        assert self._form.members is not None
        places = tuple(map(self.places.__getitem__, members))
        rows = 1 if self._form.rows is None else keys.shape[1]
        groups = min(len(places), self._threads * math.ceil(len(places) / self._form.members / self._threads))
        parts = [slice(len(places) * part // groups, len(places) * (part + 1) // groups) for part in range(groups)]
        free: queue.SimpleQueue[Staging] = queue.SimpleQueue()
        for staging in self._stagings:
            free.put(staging)

        def play(part: slice) -> list[Tensor]:
            staging = free.get()
            try:
                return self._play(staging, places[part], [tensor[part] for tensor in (*inputs, keys)], rows)
            finally:
                free.put(staging)

        if groups == 1 or self._threads == 1:
            outputs = list(map(play, parts))
        else:
            for tensor in inputs:
                check_fits(tensor)
            with ThreadPoolExecutor(self._threads) as threads:  # They end here: a check is less strict beside threads.
                outputs = [job.result() for job in [threads.submit(play, part) for part in parts]]
        columns = zip(zip(*outputs, strict=True), self._output_types, strict=True)
        return [torch.cat(column).to(*kind) for column, kind in columns]

    def _play(self, staging: Staging, members: tuple[int, ...], inputs: Sequence[Tensor], rows: int) -> list[Tensor]:
        """Takes the rows in as many runs of the program as its room needs."""
        room, axis = self._form.rows, len(self._form.lead) - 1
        if room is None:
            return self._execute(staging, members, inputs, 1)
        if rows > room:  # a later chunk must not raise once an earlier one has changed the state
            for tensor in inputs:
                check_fits(tensor)
        chunks = []
        for start in range(0, rows, room):
            count = min(room, rows - start)
            chunk = inputs if count == rows else [tensor.narrow(axis, start, count) for tensor in inputs]
            chunks.append(self._execute(staging, members, chunk, count))
        return [torch.cat(parts, axis) for parts in zip(*chunks, strict=True)]

    def _execute(self, staging: Staging, members: tuple[int, ...], inputs: Sequence[Tensor], rows: int) -> list[Tensor]:
        """Runs the program once, stores the new state, and returns the outputs in JAX's memory."""
        form = self._form
        compiled = self._program_for(rows)
        used = (len(members),) * (form.members is not None) + (rows,) * (form.rows is not None)
        targets = self._used(staging, used, form.members is not None)
        for target, count in zip(staging.tensors["counts"], reversed(used), strict=True):
            target.fill_(count)
        copy_in(targets["inputs"] + targets["keys"], inputs)
        load([self._recordings[member] for member in members])
        if form.members is None:
            self._draw(targets["noise"], rows)
        elif places := targets["varied"] + targets["places"] + targets["member"]:
            index = torch.tensor(members, device="cpu")
            constants = [values[index] for values in (*self._work.varied, *self._state.places)]
            copy_in(places, constants + [index] * len(targets["member"]))
        shared = self._state.load(targets["state"], members)
        while True:
            stocks = {supply.buffer: supply.provide(members, rows) for supply in self._supplies}
            outputs, state = compiled.program(staging.send(), shared, stocks)
            sufficed = [supply.has_sufficed(self._state, state, members, rows) for supply in self._supplies]
            if all(sufficed):  # Otherwise these results are dropped, and the stocks grow.
                break
        tensors = compiled.outputs.export(outputs, self._device)
        tensors = [tensor[tuple(map(slice, used))] for tensor in tensors] if used else tensors
        # In a population or a run a failure is the end of its member, so there it can wait to be read with the results.
        raises_now = self.asserted.assertions and form.members is None and not reads.are_postponed()
        if raises_now and (failure := self.asserted.first_failure(tensors[-1])):
            rows, error = failure
            if rows:  # The rows before it take effect, as in eager torch.
                staging.tensors["counts"][0].fill_(rows)
                self._store(self._compiled.program(staging.send(), shared, stocks)[1], members, rows)
            raise error
        self._store(state, members, rows)
        return tensors

    def _store(self, state: Arrays, members: tuple[int, ...], rows: int) -> None:
        self._state.store(state, members, rows)
        store([self._recordings[member] for member in members])

    def _draw(self, targets: list[Tensor], rows: int) -> None:
        """Has torch draw the rows' random numbers. On a CPU they are those of eager calls, drawn in that order."""
        draws, cut = self._recordings[0].draws, self._form.cut
        if self._form.rows is None:
            for draw, target in in_eager_order(zip(draws, targets, strict=True), cut):
                draw.fill(target)
        elif any(draw.loops for draw in draws) and (rows == 1 or not self._asynchronous):  # a check takes one row
            for row in zip(*(target.unbind() for target in targets), strict=True):
                for draw, target in in_eager_order(zip(draws, row, strict=True), cut):
                    draw.fill(target)
        elif self._asynchronous:  # each fill is a launch
            for draw, target in zip(draws, targets, strict=True):
                draw.fill(target)
        elif draws:
            pairs = list(zip(draws, self._noise_rows, strict=True))
            for number in range(rows):
                for draw, by_row in pairs:
                    draw.fill(by_row[number])

    def _program_for(self, rows: int) -> _Compiled:
        """One program serves every count of rows, but a GPU waits at every row for the host to read its condition.

        So there a scan's count that comes a second time gets a program of its own. A round is too long to notice.
        """
        form = self._form
        is_scan = form.members is None and (form.rows or 1) > 1
        if self._asynchronous and is_scan and rows not in self._static and not is_recording():
            self._seen[rows] += 1
            if self._seen[rows] > 1 and len(self._static) < _MOST_STATIC_COUNTS:
                self._static[rows] = self._compile(form._replace(rows=rows, takes_all_rows=True))
        return self._static.get(rows, self._compiled)

    def _compile(self, form: Form) -> _Compiled:
        work, layout, staging, graph = self._work, self._state.layout, self._stagings[0], self._work.graph
        structs = [jax.ShapeDtypeStruct(form.lead + ref.shape, jax_dtype(ref.dtype)) for ref in graph.outputs]
        packing = Packing(structs, alone_from=LARGE_BYTES, aligned=bool(graph.foreign))  # a batch may go back to JAX

        def function(sent: Arrays, shared: Arrays, stocks: dict[int, Arrays]) -> tuple[Arrays, Arrays]:
            outputs, state = program.run(work, layout, form, staging, sent, shared, stocks)
            return packing.pack(outputs), state

        arguments = staging.structs, self._state.shared_structs, self._stock_structs
        options = _cpu_options(graph) | (quick_to_compile() if form.cut else {})
        sizes = tuple(map(tuple, self._sections.values())), tuple(jax.tree.leaves(arguments[1:]))
        key = self._first.settings, graph.signature, work.draws, layout, form, sizes
        make = functools.partial(compile_for, self._device, function, *arguments, cpu_options=options, work=key)
        try:
            with clock.waiting_for(_in_words(self._first, form)):
                return _Compiled(self._programs.get(key, make), packing)
        except (LoweringError, InputError):
            raise
        except Exception as error:
            raise LoweringError(
                f"JAX could not compile the recorded function: {error}. TANDEMRL_JIT=0 runs it in plain torch."
            ) from error


def _in_words(lowered: Lowered, form: Form) -> str:
    if form.cut:
        return f"a short form of {lowered.name}, to check it against torch"
    return lowered.name + ", with the envs' step" * bool(lowered.graph.foreign)


def _cpu_options(graph: Graph) -> dict[str, Any]:
    is_costly = any(function.costly for function in graph.foreign)
    return (cpu_options_for_costly_envs if is_costly else cpu_options_for)(graph.busy_sizes)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _room_for_rows(lowered: Lowered, noise: Sequence[Slot], supplies: Sequence[Supply]) -> int:
    slots = [*lowered.input_slots, *noise]
    staged = _STAGING_BYTES // _bytes(slots)
    whole = _WHOLE_BYTES // _bytes([*lowered.graph.outputs, *(slot for slot in slots if slot.on_host)])
    limits = [proxy.most_calls or _MOST_ROWS for proxy in lowered.recording.proxies.values()]
    return max(1, min(_MOST_ROWS, staged, whole, *limits, *(supply.most_rows for supply in supplies)))


def _bytes(tensors: Sequence[Ref | Slot]) -> int:
    return max(1, sum(math.prod(tensor.shape) * jax_dtype(tensor.dtype).itemsize for tensor in tensors))


@torch.inference_mode(False)  # later calls may come from outside inference mode
def _used_parts(staging: Staging, used: tuple[int, ...], keyed: bool) -> dict[str, list[Tensor]]:
    """The first members and rows of the staging's tensors."""
    index = tuple(map(slice, used))
    parts = {name: [x[index] for x in staging.tensors[name]] for name in ("inputs", "noise", "keys")}
    parts |= {name: [x[index[:keyed]] for x in staging.tensors[name]] for name in ("varied", "places", "member")}
    return parts | {"state": [x[index[:keyed]].view(-1) for x in staging.tensors["state"]]}


@torch.inference_mode(False)
def _noise_rows(staging: Staging) -> list[tuple[Tensor, ...]]:
    return [tensor.unbind() for tensor in staging.tensors["noise"]]
