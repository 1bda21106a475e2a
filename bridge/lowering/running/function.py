"""Keeps the recordings of a torch function current: it tests their guards, and records, checks and audits them."""

import contextlib
import os
import time
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from tandemrl.bridge.interop import clock, reads
from tandemrl.bridge.interop.programs import Recent
from tandemrl.bridge.lowering.capture.counterparts import MismatchError
from tandemrl.bridge.lowering.checking.audit import StaleRecordingError, audit
from tandemrl.bridge.lowering.guarding.twins import Twin
from tandemrl.bridge.lowering.recording.record import record_like
from tandemrl.bridge.lowering.recording.recording import shared_with
from tandemrl.bridge.lowering.running import explain, locks
from tandemrl.bridge.lowering.running.calls import Call, name_of
from tandemrl.bridge.lowering.running.lowered import Lowered
from tandemrl.bridge.lowering.running.runner import Runner
from tandemrl.bridge.lowering.source import user_stacklevel

_KEPT_RECORDINGS = 4  # for each kind of input: enough to switch between train() and eval(), say
_KEPT_PROGRAMS = 16
_QUIET_REPEATS = 5
_OTHER_ARGUMENTS = "the shapes or non-tensor values of its arguments"


def is_enabled() -> bool:
    """Whether functions are compiled at all. `TANDEMRL_JIT=0` in the environment says no."""
    return os.environ.get("TANDEMRL_JIT", "").lower() not in ("0", "false", "no", "off")


class Library:
    """What the members of a population share: their programs, and the latest recordings for each kind of input."""

    def __init__(self) -> None:
        self.programs = Recent(_KEPT_PROGRAMS)
        self.models: dict[Hashable, deque[Lowered]] = defaultdict(lambda: deque(maxlen=_KEPT_RECORDINGS))


class LastCalls(OrderedDict["Cache", Call]):
    """The latest call of each compiled function that a run has used, for an audit when the run ends."""

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """A context whose calls are noted."""
        token = _LAST_CALLS.set(self)
        try:
            yield
        finally:
            _LAST_CALLS.reset(token)
            while len(self) > _KEPT_PROGRAMS:  # A loop may make a new function in every round.
                self.popitem(last=False)

    def audit(self) -> None:
        """Raises `StaleRecordingError` if one of the functions no longer does what its program has done."""
        while self:
            cache, call = self.popitem()
            cache.audit_at_the_end(call)


_LAST_CALLS: ContextVar[LastCalls | None] = ContextVar("last_calls", default=None)


class Cache:
    """The recordings of one function.

    Args:
        function: The user's function.
        advice: What to tell a user whose function keeps being recorded again.
        library: Makes the function a member, whose runner is a keyed one. Otherwise each recording gets its own runner.
    """

    def __init__(self, function: Callable[..., Any], advice: str, library: Library | None = None) -> None:
        self._advice = advice
        self._name = f"`{name_of(function)}`"
        self._library = library
        self._programs = library.programs if library else Recent(_KEPT_PROGRAMS)
        self._recordings: OrderedDict[Hashable, list[Lowered]] = OrderedDict()
        self._times_recorded = 0
        self._last_cause = "it was the first call"

    def get(self, call: Call) -> Lowered:
        """A recording of the call that is still true. Ask once for each run."""
        if (last_calls := _LAST_CALLS.get()) is not None:
            last_calls[self] = call
        return self.find(call.key(), lambda: call)

    def find(self, key: Hashable, make_call: Callable[[], Call]) -> Lowered:
        """`get`, for a caller that has the call's key, and would make the call itself only if it is needed."""
        cause = _OTHER_ARGUMENTS
        entries = self._recordings.get(key, [])
        for index, lowered in enumerate(entries):
            with locks.calling():
                changed = lowered.outdated_by()
            if changed is None:
                entries.insert(0, entries.pop(index))
                if len(self._recordings) > 1:  # hashing the key again takes longer than this test
                    self._recordings.move_to_end(key)
                if lowered.schedule.count_call() or lowered.schedule.fault:
                    self._audit(entries, make_call())
                return lowered
            if index == 0:
                cause = changed

        start = time.perf_counter()
        with reads.at_once(), clock.section("compile"):
            lowered = self._lower(key, make_call())
        lowered.schedule.count_call()
        lowered.schedule.working_seconds += time.perf_counter() - start
        self._recordings[key] = [lowered, *entries[: _KEPT_RECORDINGS - 1]]
        self._recordings.move_to_end(key)
        if len(self._recordings) > _KEPT_PROGRAMS:
            self._recordings.popitem(last=False)
        self._count_recording(cause)
        return lowered

    def audit_at_the_end(self, call: Call) -> None:
        """Audits the recording of the function's last call, unless it is known to be out of date."""
        entries = self._recordings.get(call.key())
        if entries and (entries[0].schedule.is_behind or entries[0].schedule.fault):
            with entries[0].modes.applied():
                if entries[0].outdated_by() is None:
                    self._audit(entries, call)

    def explain(self) -> str:
        """A description of the recording that was used last."""
        entries = next(reversed(self._recordings.values()), None)
        if not entries:
            reason = "it is recorded at its next call" if is_enabled() else "TANDEMRL_JIT=0 runs it in plain torch"
            return f"{self._name} is not compiled: {reason}."
        lowered = entries[0]
        times = "once" if self._times_recorded == 1 else f"{self._times_recorded} times"
        heading = f"{self._name} runs on {lowered.device}. It was recorded {times}, last because {self._last_cause}."
        return f"{heading}\n{explain.describe(lowered.recording, lowered.schedule)}"

    def _lower(self, key: Hashable, call: Call) -> Lowered:
        models = self._library.models[key] if self._library else deque()
        with locks.recording():
            if lowered := self._like_one_of(models, call):
                return lowered
        lowered = call.lower(self._name)
        lowered.verified = any(model.work.outline == lowered.work.outline for model in models)
        if not lowered.verified:
            for warning in explain.cautions(self._name, lowered.recording):
                warnings.warn(warning, RuntimeWarning, stacklevel=user_stacklevel())
            if self._library is None:
                lowered.runner = Runner([lowered], self._programs, looped=call.looped)
            self._check(lowered, call)
        if lowered.verified:
            models.appendleft(lowered)
        return lowered

    def _like_one_of(self, models: deque[Lowered], call: Call) -> Lowered | None:
        """Shares the recording of an equal member. If one differs only in numbers, it records in the quick way."""
        alike: list[tuple[Lowered, Twin]] = []
        inputs = call.first_row()
        for model in models:
            with contextlib.suppress(MismatchError):
                if model.schedule.fault or model.outdated_by():
                    continue
                twin = Twin(model.recording.search, call.roots())
                if not twin.is_equal:
                    alike.append((model, twin))
                    continue
                lowered = model.shared_with(shared_with(model.recording, twin))
                if lowered.outdated_by():
                    continue
                if model.schedule.members == 1:  # They may differ in a value that no guard sees.
                    try:
                        audit(self._name, call.on, inputs, lowered.recording)
                    except StaleRecordingError:
                        return None
                model.schedule.members += 1
                return lowered
        for model, twin in alike[:1]:
            with contextlib.suppress(MismatchError):
                lowered = Lowered(self._name, record_like(self._name, call.on, inputs, model.recording, twin), inputs)
                if lowered.work.outline == model.work.outline and not lowered.outdated_by():
                    lowered.verified = True
                    models.appendleft(lowered)
                    return lowered
        return None

    def _check(self, lowered: Lowered, call: Call) -> None:
        """Compares one row with plain torch. That takes a program in which torch draws, and whose loops are short."""

        def runner(checked: Lowered) -> Runner:
            if self._library is None and not checked.graph.repeats:
                return checked.runner
            return Runner([checked], self._programs, looped=call.looped, cut=True)

        lowered.verified = call.check(lowered, runner)

    def _audit(self, entries: list[Lowered], call: Call) -> None:
        """Audits the first entry. One that is stale is dropped, so that the next call records the function anew."""
        lowered = entries[0]
        start = time.perf_counter()
        with reads.at_once(), locks.recording():
            try:
                if lowered.schedule.fault:  # found in a member that shares the recording
                    raise StaleRecordingError(lowered.schedule.fault)
                audit(self._name, call.on, call.first_row(), lowered.recording)
            except StaleRecordingError as error:
                lowered.schedule.fault = str(error)
                del entries[0]
                raise
            if not lowered.verified:
                self._check(lowered, call)
        lowered.schedule.count_audit(time.perf_counter() - start)

    def _count_recording(self, cause: str) -> None:
        if self._times_recorded:
            self._last_cause = f"of {cause}"
        self._times_recorded += 1
        if self._times_recorded == 1 + _QUIET_REPEATS:
            message = f"{self._name} keeps being recorded and compiled again, last because of {cause}. {self._advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=user_stacklevel())
