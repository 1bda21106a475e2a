"""A torch function that runs as JAX programs: keeps its recordings current, and moves its state in and out."""

import os
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax
import torch
from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop import clock, reads
from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.interop.programs import must_be_deterministic
from tandemrl.bridge.interop.transport import Slot
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.checking.audit import Schedule, StaleRecordingError, audit
from tandemrl.bridge.lowering.checking.verify import verify
from tandemrl.bridge.lowering.recording.record import Call, Recording, record
from tandemrl.bridge.lowering.running import explain, locks
from tandemrl.bridge.lowering.running.state import State
from tandemrl.bridge.lowering.source import user_stacklevel

Program = TypeVar("Program")

_KEPT_RECORDINGS = 4  # for each kind of input: enough to switch between train() and eval(), say
_KEPT_PROGRAMS = 16
_QUIET_REPEATS = 5
_OTHER_ARGUMENTS = "the shapes or non-tensor values of its arguments"


def is_enabled() -> bool:
    """Whether functions are compiled at all. `TANDEMRL_JIT=0` in the environment says no."""
    return os.environ.get("TANDEMRL_JIT", "").lower() not in ("0", "false", "no", "off")


def _torch_modes(device: torch.device) -> tuple[Hashable, ...]:
    """The settings of torch that decide which ops a function runs, and how they are compiled."""
    return (
        torch_compat.matmul_precision(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        device.type == "cuda" and must_be_deterministic(),
    )


def roots_of(function: Callable[..., Any], statics: Iterable[Any]) -> dict[str, Any]:
    """Where the search for a call's guards starts: at the function and its other arguments, by name."""
    return {_name_of(function): function} | {f"<argument {index}>": value for index, value in enumerate(statics)}


def _name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class _Running:
    """A context that keeps other threads from recording, and books its time as a recording's work."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __enter__(self) -> None:
        locks.calling().__enter__()
        self._start = time.perf_counter()

    def __exit__(self, *error: Any) -> None:
        self._schedule.working_seconds += time.perf_counter() - self._start
        locks.calling().__exit__(None, None, None)


class Lowered:
    """One recording, bound to the tensors and Python values that it was made with.

    Attributes:
        device: Where its program runs: on the GPU if any of its tensors lies there.
        running: The context for one run of the program, from `load` to `store`.
        input_slots: The room that one call's arguments need.
        noise_slots: The room that one call's random draws need.
        output_types: The device and dtype of each of the graph's outputs.
        signature: Is equal for two recordings that can share a program.
    """

    def __init__(self, name: str, recording: Recording, inputs: list[Tensor]) -> None:
        self.recording = recording
        self.graph = recording.graph
        self.schedule = Schedule()
        self.running = _Running(self.schedule)
        self.verified = False
        placed: list[Any] = [*inputs, *recording.fixed, *recording.mutable, *recording.draws]
        devices = {item.device for item in placed if item.device.type != "cpu"}
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise LoweringError(f"Cannot lower {name}: its tensors are on {found}. Move them to one device.")
        self.device = devices.pop() if devices else torch.device("cpu")
        self.name = name
        self._modes = _torch_modes(self.device)
        self._written = {tensor.untyped_storage().data_ptr() for tensor in recording.mutable}
        self.state = State(recording, self.device)
        self.input_slots = tuple(Slot(tuple(x.shape), x.dtype, x.device != self.device) for x in inputs)
        self.noise_slots = tuple(Slot(x.shape, x.dtype, x.device != self.device) for x in recording.draws)
        self.output_types = list(zip(recording.output_devices, (ref.dtype for ref in self.graph.outputs), strict=True))
        self.signature: Hashable = (
            (self.graph.signature, len(recording.written_inputs)),
            (self.device, self.device.type == "cuda" and must_be_deterministic()),
            (self.state.layout, self.input_slots, self.noise_slots),
        )

    def outdated_by(self) -> str | None:
        """What has changed since the recording, if anything."""
        if _torch_modes(self.device) != self._modes:
            return "torch's grad mode, autocast, precision, determinism or default dtype"
        return self.recording.outdated_by()

    def writes_to(self, tensor: Tensor) -> bool:
        """Whether the tensor's storage is part of the state that the function updates."""
        return tensor.untyped_storage().data_ptr() in self._written

    def shared_structs(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes and dtypes of what `load` returns."""
        refs = self.graph.fixed + self.graph.mutable
        return [jax.ShapeDtypeStruct(refs[i].shape, jax_dtype(refs[i].dtype)) for i in self.state.layout.shared]

    def load(self, targets: Sequence[Tensor]) -> list[jax.Array]:
        """Stages the state as torch has it now in the tensors of `state.layout.slots`, and returns what is shared.

        `recording.load` comes first, and before the call's random numbers are drawn.
        """
        return self.state.load(targets)

    def store(self, joined: Sequence[jax.Array], calls: int) -> None:
        """Writes the new state that a program returned, after so many calls, into torch's own tensors."""
        self.state.store(joined, calls)
        self.recording.store()

    def check(
        self, arguments: Sequence[Tensor], compiled: Callable[[], Any], untouched: Callable[[], Any], cut: bool = False
    ) -> None:
        """Raises unless one run of the program has the effects of one call of the function. See `verify`."""
        self.verified = verify(self.name, self.recording, arguments, compiled, untouched, cut)


class Cache(Generic[Program]):
    """The recordings and compiled programs of one function.

    Args:
        function: The user's function, from which the search for guards starts.
        advice: What to tell a user whose function keeps being recorded again.
    """

    def __init__(self, function: Callable[..., Any], advice: str) -> None:
        self._function = function
        self._advice = advice
        self._name = f"`{_name_of(function)}`"
        self._recordings: OrderedDict[Hashable, list[tuple[Lowered, Program]]] = OrderedDict()
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._times_recorded = 0
        self._last_cause = "it was the first call"

    def get(
        self,
        key: Hashable,
        call: Call,
        inputs: Callable[[], list[Tensor]],
        statics: Iterable[Any],
        build: Callable[[Lowered], Program],
        check: Callable[[Lowered, Program], None],
        kind: Hashable = None,
    ) -> tuple[Lowered, Program]:
        """A recording of the function that is still true, and its program. Call it once for each run.

        Args:
            key: Tells kinds of input apart.
            call: The function, on its input tensors.
            inputs: Returns those tensors.
            statics: Its other arguments, which are guarded too.
            build: Compiles a program. It is not called again for a recording that has the same graph.
            check: Calls `Lowered.check` on a new recording.
            kind: Tells apart the programs that `build` makes of one graph.
        """
        cause = _OTHER_ARGUMENTS
        entries = self._recordings.get(key, [])
        for index, (lowered, program) in enumerate(entries):
            with locks.calling():
                changed = lowered.outdated_by()
            if changed is None:
                entries.insert(0, entries.pop(index))
                if len(self._recordings) > 1:  # hashing the key again takes longer than this test
                    self._recordings.move_to_end(key)
                if lowered.schedule.count_call():
                    self._audit(entries, call, inputs(), check)
                return lowered, program
            if index == 0:
                cause = changed

        start = time.perf_counter()
        with reads.at_once(), clock.section("compile"):
            lowered = self._record(call, inputs(), statics)
            program = self._compile(lowered, build, kind)
            with locks.recording():
                check(lowered, program)
        lowered.schedule.count_call()
        lowered.schedule.working_seconds += time.perf_counter() - start
        self._recordings[key] = [(lowered, program), *entries[: _KEPT_RECORDINGS - 1]]
        self._recordings.move_to_end(key)
        if len(self._recordings) > _KEPT_PROGRAMS:
            self._recordings.popitem(last=False)
        self._count_recording(cause)
        return lowered, program

    def explain(self) -> str:
        """A description of the recording that was used last."""
        entries = next(reversed(self._recordings.values()), None)
        if not entries:
            reason = "it is recorded at its next call" if is_enabled() else "TANDEMRL_JIT=0 runs it in plain torch"
            return f"{self._name} is not compiled: {reason}."
        lowered, _ = entries[0]
        times = "once" if self._times_recorded == 1 else f"{self._times_recorded} times"
        heading = f"{self._name} runs on {lowered.device}. It was recorded {times}, last because {self._last_cause}."
        return f"{heading}\n{explain.describe(lowered.recording, lowered.schedule)}"

    def _record(self, call: Call, inputs: list[Tensor], statics: Iterable[Any]) -> Lowered:
        roots = roots_of(self._function, statics)
        with locks.recording():
            return Lowered(self._name, record(self._name, call, inputs, roots), inputs)

    def _compile(self, lowered: Lowered, build: Callable[[Lowered], Program], kind: Hashable) -> Program:
        program = self._programs.pop((kind, lowered.signature), None)
        if program is None:
            for warning in explain.cautions(self._name, lowered.recording):
                warnings.warn(warning, RuntimeWarning, stacklevel=user_stacklevel())
            program = build(lowered)
        self._programs[kind, lowered.signature] = program
        if len(self._programs) > _KEPT_PROGRAMS:
            self._programs.popitem(last=False)
        return program

    def _audit(
        self,
        entries: list[tuple[Lowered, Program]],
        call: Call,
        inputs: list[Tensor],
        check: Callable[[Lowered, Program], None],
    ) -> None:
        """Audits the first entry. One that is stale is dropped, so that the next call records the function anew."""
        lowered, program = entries[0]
        start = time.perf_counter()
        with reads.at_once(), locks.recording():
            try:
                audit(self._name, call, inputs, lowered.recording)
            except StaleRecordingError:
                del entries[0]
                raise
            if not lowered.verified:
                check(lowered, program)
        lowered.schedule.count_audit(time.perf_counter() - start)

    def _count_recording(self, cause: str) -> None:
        if self._times_recorded:
            self._last_cause = f"of {cause}"
        self._times_recorded += 1
        if self._times_recorded == 1 + _QUIET_REPEATS:
            message = f"{self._name} keeps being recorded and compiled again, last because of {cause}. {self._advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=user_stacklevel())
