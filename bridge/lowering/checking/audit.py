"""The audit: records a function again now and then, to catch the values that no guard covers.

Such a value lies in a file, in a C extension or in a container that is too large to guard. An audit that finds nothing
changes nothing, so what a run computes does not depend on when audits happen.
"""

import threading
import traceback

from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.bridge.lowering.capture.transcript import run_unrecorded
from tandemrl.bridge.lowering.recording.record import Call, first_difference, generator_ids, record_again
from tandemrl.bridge.lowering.recording.recording import Recording

_FIRST_CALL = 2
_SPACING = 8  # audits come at calls 2, 16, 128 and so on
_SHARE_OF_TIME = 0.01  # and in between, as long as they take no more of the function's own time than this

_ADVICE = (
    "A value has changed where no guard can see it, such as in a file, a C extension or a very large array, and recent "
    "calls have used the old one. Read that value outside the function, and pass it in as a tensor or a number."
)


class StaleRecordingError(LoweringError):
    """A function no longer does what was recorded, so some of its compiled calls were wrong."""


class Schedule:
    """Says at which calls a recording is audited. Members that share the recording share its schedule too."""

    def __init__(self) -> None:
        self.members = 1
        self.calls = 0
        self.audits = 0
        self.working_seconds = 0.0
        """The time spent on compiling and running the function."""
        self.audit_seconds = 0.0
        self.is_behind = False
        """Whether there has been a call since the latest audit, other than the one that it was made for."""
        self.fault: str | None = None
        """What an audit has found."""
        self._next_call = _FIRST_CALL

    def count_call(self) -> bool:
        """Counts a call, and returns whether an audit is due before it."""
        self.calls += 1
        self.is_behind = True
        if self.calls >= self._next_call * self.members:
            self._next_call *= _SPACING
            return True
        if not self.audits:
            return False
        after_one_more = self.audit_seconds * (self.audits + 1) / self.audits
        return after_one_more <= _SHARE_OF_TIME * self.working_seconds

    def count_audit(self, seconds: float) -> None:
        """Books an audit that has taken so long."""
        self.audits += 1
        self.is_behind = False
        self.audit_seconds += seconds


def audit(name: str, call: Call, inputs: list[Tensor], recording: Recording) -> None:
    """Raises `StaleRecordingError` unless `call(inputs)` still records as `recording` did."""
    search = recording.search
    search.guards.save_streams()
    try:
        fault = _find_fault(name, call, inputs, recording)
    except BaseException:
        search.guards.restore()
        raise
    changed = search.accept_caches()
    if changed and threading.active_count() > 1:
        return  # another thread may have done that, and the next call will record the function anew
    if changed and not fault:
        fault = StaleRecordingError(f"{name} no longer does what was compiled: it now changes `{changed}`. {_ADVICE}")
    if fault:
        search.guards.restore()
        search.guards.restore_streams()
        raise fault


def _find_fault(name: str, call: Call, inputs: list[Tensor], old: Recording) -> StaleRecordingError | None:
    try:
        new = record_again(name, call, inputs, old)
    except LoweringError as error:
        if threading.active_count() > 1 and "seeds its generator" in str(error):
            return None  # another thread has drawn a random number meanwhile
        if error.__cause__ is not None and _came_from_an_op(error.__cause__):
            return None  # The program raises for that data itself.
        fault = StaleRecordingError(f"An audit could not record {name} again. {error}")
        fault.__cause__ = error
        return fault
    line = first_difference(old, new)
    if line is None and (old.spec != new.spec or old.graph.outputs != new.graph.outputs):
        line = "its return statement"
    if line is None and generator_ids(old) != generator_ids(new):
        line = "a random draw"
    if line is None and old.steps.stepped != new.steps.stepped:
        line = "an optimizer's step"
    if line is None:
        return None
    return StaleRecordingError(f"{name} no longer does what was compiled: it now runs differently at {line}. {_ADVICE}")


def _came_from_an_op(error: BaseException) -> bool:
    """Whether a torch op refused its data, as it does an index that is out of range."""
    callers = ("__torch_dispatch__", run_unrecorded.__name__)
    return any(frame.f_code.co_name in callers for frame, _ in traceback.walk_tb(error.__traceback__))
