"""Records a `scan` as one node, which holds the ops of one step.

The first step is recorded. If it makes more of the carry need gradients, the next is recorded in its place. The other
steps run in plain torch and are only compared with it (`transcript.py`), so the code after the loop gets true values.
`loop_gradients.py` adds the backward loop, and `scopes.py` says when a scan is unrolled instead.
"""

import operator
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.capture.loop_gradients import RecordedStep, attach_backward
from tandemrl.bridge.lowering.capture.random_ops import Turns
from tandemrl.bridge.lowering.capture.rows import Rows, Step, call_step, python_loop, refuse_other_forms
from tandemrl.bridge.lowering.capture.transcript import DIFFERS, Entry, Transcript
from tandemrl.bridge.lowering.graph import Carry, Link, Ref, Scan
from tandemrl.bridge.lowering.source import user_line


class _Thread(threading.local):
    recorder: Recorder | None = None
    transcript: Transcript | None = None
    """That of the innermost step which is running."""


_thread = _Thread()


@contextmanager
def recording_loops(recorder: Recorder) -> Iterator[None]:
    """A context in which this thread's scans go to `recorder`."""
    before, _thread.recorder = _thread.recorder, recorder
    try:
        yield
    finally:
        _thread.recorder = before


def scan_rows(step: Step, carry: Any, rows: Rows) -> tuple[Any, Any]:
    """Has the effect of `python_loop`. While a function is recorded, it adds a loop to the graph where it can."""
    recorder = _thread.recorder
    if recorder is None or rows.length == 1:
        return python_loop(step, carry, rows)
    source = user_line()
    unrolling = recorder.scopes.unrolling
    unrolling.lengths[source] = max(rows.length, unrolling.lengths.get(source, 0))
    if source in unrolling.reasons:
        return python_loop(step, carry, rows)
    start, stop = int(source in unrolling.first_step_apart), rows.length - unrolling.last_steps_apart[source]
    if (start, stop) == (0, rows.length):
        return _Loop(recorder, source, step, carry, rows).run()
    if stop <= start:
        return python_loop(step, carry, rows)

    parts = []
    if start:
        carry, outputs = python_loop(step, carry, rows.part(slice(start)))
        parts.append(outputs)
    carry, outputs = _Loop(recorder, source, step, carry, rows.part(slice(start, stop))).run()
    parts.append(outputs)
    if stop < rows.length:
        carry, outputs = python_loop(step, carry, rows.part(slice(stop, None)))
        parts.append(outputs)
    leaves, specs = zip(*(trees.flatten(outputs, drop_dims=1) for outputs in parts), strict=True)
    refuse_other_forms(specs)
    return carry, trees.unflatten(specs[0], map(torch.cat, zip(*leaves, strict=True)), lead=(rows.length,))


class _Loop:
    """One scan while it is being recorded."""

    def __init__(self, recorder: Recorder, source: str, step: Step, carry: Any, rows: Rows) -> None:
        self._recorder = recorder
        self._source = source
        self._step = step
        self._rows = rows
        self._initial, self._carry_spec = trees.flatten(carry)
        self._carry = self._initial
        self._outputs: list[list[Tensor]] = []
        self._output_spec: trees.TreeSpec = None
        outer = _thread.transcript
        self._outer = outer if outer is not None and outer.listening else None
        self._expected: list[Entry] | None = self._outer.expected_of_scan() if self._outer else None
        self._first: Transcript | None = None
        self._needs_grad: list[bool] = []  # for the carry's tensors, then the row's

    def run(self) -> tuple[Any, Any]:
        """Takes all the steps, and returns the last carry and the stacked outputs."""
        with self._as_one_call():
            if torch_compat.transforms_are_active():
                self._unroll("it runs under a transform of torch.func, or with forward-mode gradients")
            sources = [*self._initial, *self._rows.tensors]
            self._needs_grad = [tensor.requires_grad and torch.is_grad_enabled() for tensor in sources]
            is_recorded = self._outer is None or self._outer.recorded
            # Named before any step runs, or the rows of a tensor from outside would pass for something a step made.
            source_refs = [self._recorder.use(tensor) for tensor in sources] if is_recorded else []
            recorded = self._record_steps() if is_recorded else None
            results = self._compare_steps()
            assert self._first is not None
            if self._outer is not None:
                self._outer.add_scan(self._first, sources + self._first.closed_over, results)
            if recorded is not None:
                self._add_node(recorded, sources, source_refs, results)
            carried = len(self._initial)
            outputs = trees.unflatten(self._output_spec, results[carried:], lead=(self._rows.length,))
            return trees.unflatten(self._carry_spec, results[:carried]), outputs

    @contextmanager
    def _as_one_call(self) -> Iterator[None]:
        """Hides the loop's work from an outer step's transcript, and takes the blame for any error."""
        if self._outer is not None:
            self._outer.listening = False
        try:
            yield
        except Exception as error:  # a step may work only when unrolled, as one does that calls `int` on a constant row
            self._recorder.scopes.unrolling.blame(self._source, f"as a loop, it raised {type(error).__name__}: {error}")
            self._recorder.error = self._recorder.error or LoweringError(f"The scan at {self._source} raised: {error}")
            raise
        finally:
            if self._outer is not None:
                self._outer.listening = True

    def _unroll(self, reason: str, only_first_step: bool = False) -> NoReturn:
        self._recorder.scopes.unroll(self._source, reason, only_first_step)

    def _record_steps(self) -> RecordedStep:
        """Records steps until one's carry needs gradients wherever a later one's will."""
        while True:
            recorded = self._record_step()
            before = self._needs_grad.copy()
            for index, tensor in enumerate(self._carry):
                self._needs_grad[index] |= tensor.requires_grad and torch.is_grad_enabled()
            if self._needs_grad == before or len(self._outputs) == self._rows.length:
                return recorded

    def _record_step(self) -> RecordedStep:
        recorder = self._recorder
        with recorder.scopes.opened(self._source) as scope, recorder.set_aside() as (nodes, noise):
            with torch_compat.without_dispatch_modes():
                given = self._given(copied=True)
            given_refs = [recorder.adopt(tensor) for tensor in given]
            scope.given.update(ref.buffer for ref in given_refs)
            transcript, results = self._take_step(given, recorded=True)
            results = transcript.substituted(results)
            result_refs = [recorder.use(tensor) for tensor in results]
        torch.clear_autocast_cache()  # it may hold tensors of this step
        closed_over = [tensor for tensor in transcript.closed_over if id(tensor) in transcript.stand_ins]
        stand_ins = [transcript.stand_ins[id(tensor)] for tensor in closed_over]
        recorder.forget_leaves(stand_ins)
        return RecordedStep(scope, nodes, noise, given, given_refs, closed_over, stand_ins, results, result_refs)

    def _compare_steps(self) -> list[Tensor]:
        """Takes the remaining steps with the recorder off. Returns the last carry's tensors, then the outputs'."""
        with torch_compat.without_dispatch_modes():
            while len(self._outputs) < self._rows.length:
                transcript, _ = self._take_step(self._given(copied=False), recorded=False)
                with torch_compat.without_function_modes():
                    self._recorder.scopes.note_unrecorded(self._source, transcript.made)
            torch.clear_autocast_cache()
            with torch.no_grad(), torch_compat.without_function_modes():
                stacked = map(torch.stack, zip(*self._outputs, strict=True))
                return [*(tensor.clone() for tensor in self._carry), *stacked]

    def _given(self, copied: bool) -> list[Tensor]:
        """The next step's carry and row, as new leaves."""
        with torch_compat.without_function_modes():
            tensors = [tensor.detach() for tensor in self._carry]
            tensors += [tensor.detach()[len(self._outputs)] for tensor in self._rows.tensors]
            if copied:
                tensors = [tensor.clone() for tensor in tensors]
            return [tensor.requires_grad_(flag) for tensor, flag in zip(tensors, self._needs_grad, strict=True)]

    def _take_step(self, given: list[Tensor], recorded: bool) -> tuple[Transcript, list[Tensor]]:
        """Calls the user's step. Returns its transcript, and the tensors of its carry and output."""
        carried = len(self._initial)
        with torch_compat.without_function_modes():
            carry = trees.unflatten(self._carry_spec, given[:carried])
            row = trees.unflatten(self._rows.spec, given[carried:])
        transcript = Transcript(given, self._expected, recorded, self._unroll)
        before, _thread.transcript = _thread.transcript, transcript
        try:
            with transcript:
                carry, output = call_step(self._step, carry, row)
        finally:
            _thread.transcript = before

        with torch_compat.without_function_modes():
            self._carry, carry_spec = trees.flatten(carry)
            outputs, self._output_spec = trees.flatten(output)
            if carry_spec != self._carry_spec or _forms(self._carry) != _forms(given[:carried]):
                self._unroll("its carry changes its shape, dtype or Python values", only_first_step=not self._outputs)
        results = self._carry + outputs
        transcript.add_entry(("return", self._output_spec), results)
        if self._first is None:
            self._first, self._expected = transcript, transcript.entries
        elif not all(map(operator.is_, transcript.closed_over, self._first.closed_over)):
            self._unroll(DIFFERS)
        self._outputs.append(outputs)
        return transcript, results

    def _add_node(self, step: RecordedStep, sources: list[Tensor], outer: list[Ref], results: list[Tensor]) -> None:
        recorder = self._recorder
        carried, length = len(self._initial), self._rows.length
        finals = [recorder.adopt(tensor) for tensor in results]
        scan = Scan(
            nodes=tuple(step.nodes),
            length=length,
            carries=tuple(map(Carry, outer[:carried], step.given_refs, step.result_refs, finals)),
            rows=(*map(Link, outer[carried:], step.given_refs[carried:]), *self._noise_rows(step)),
            stacks=list(map(Link, finals[carried:], step.result_refs[carried:])),
        )
        recorder.add_scan(scan, step.scope)

        # In eager torch, a last carry that the step did not make, or returned twice, is another name for a tensor.
        last = [carry.after.buffer for carry in scan.carries]
        borrowed = {b for b in last if b in step.scope.given or recorder.scopes.owners.get(b) is not step.scope}
        if borrowed or len(set(last)) < len(last):
            recorder.scopes.freeze(self._source, [ref.buffer for ref in finals[:carried]])
        if borrowed:
            recorder.scopes.freeze(self._source, [*borrowed, *(ref.buffer for ref in outer)])

        if torch.is_grad_enabled():
            sources = sources + step.closed_over
            attach_backward(recorder, scan, step, self._outer.substituted(sources) if self._outer else sources, results)

    def _noise_rows(self, step: RecordedStep) -> list[Link]:
        """Makes each of the step's draws one draw for all the steps."""
        recorder, length = self._recorder, self._rows.length
        loop = Turns(len(recorder.draws))
        links = []
        for draw, ref in step.noise:
            links.append(Link(recorder.stack_of(ref, length, step.scope.parent), ref))
            recorder.add_draw(replace(draw, shape=(length, *draw.shape), loops=(loop, *draw.loops)), links[-1].outer)
        return links


def _forms(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
