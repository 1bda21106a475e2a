"""Keeps the steps of compiled loops apart from the rest of a recording, and knows which scans cannot be loops.

One recorded step stands for all the steps of a scan. That is true only if the step writes to nothing but its own
tensors, and if those leave it only as its carry and output. A scan that breaks a rule is noted in `Unrolling`, and the
function is recorded again with that scan as a plain Python loop. The step of a `Repeat` may write outside itself too.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture.torch_compat import storage_id

_ESCAPES = "a tensor leaves its step other than as the carry or the output"


class Unrolling:
    """Which of a function's scans are not recorded as loops. A scan is known by the line that calls it."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        """The scans that are unrolled, and why."""
        self.lengths: dict[str, int] = {}
        """The most steps that each scan has taken."""
        self.first_step_apart: set[str] = set()
        """The scans whose first step changes the form of the carry, and so is recorded ahead of the loop."""
        self.last_steps_apart: Counter[str] = Counter()
        """How many of each scan's last steps are recorded after the loop, since gradients skip a part of them."""
        self.rooms: dict[int, int] = {}
        """The rows that the function needs to add to each replay memory, by the number of its proxy."""
        self._failure: tuple[str, str, bool] | None = None
        self._starts_again = False

    def start_again(self) -> None:
        """Notes that a recording is about to fail only for want of what `rooms` or `last_steps_apart` now say."""
        self._starts_again = True

    def blame(self, source: str, reason: str, only_first_step: bool = False) -> None:
        """Notes why a recording is about to fail, unless that is known already."""
        self._failure = self._failure or (source, reason, only_first_step)

    def give_way(self) -> bool:
        """After a failed recording, unrolls what may have caused it. Returns whether another attempt could differ."""
        failure, self._failure = self._failure, None
        if self._starts_again:
            self._starts_again = False
            return True
        if failure is None:
            loops = self.lengths.keys() - self.reasons.keys()
            self.reasons |= dict.fromkeys(sorted(loops), "the function could not be recorded with it as a loop")
            return bool(loops)
        source, reason, only_first_step = failure
        if source in self.reasons:
            return False
        if only_first_step and source not in self.first_step_apart:
            self.first_step_apart.add(source)
        else:
            self.reasons[source] = reason
        return True


@dataclass(eq=False)
class Scope:
    """One recorded step of a loop, forward or backward."""

    source: str
    """The line that calls the scan."""
    parent: "Scope | None"
    """The step of an outer loop that it is part of."""
    forward: "Scope | None" = None
    """For a backward step, the step that it differentiates, whose tensors it may read."""
    given: set[int] = field(default_factory=set)
    """The buffers of its carry and row."""
    repeats: int = 0
    """If it is the step of a `Repeat`, and so may write outside itself, that loop's length."""
    written: dict[int, None] = field(default_factory=dict)
    """The buffers outside it that it writes to, in order."""


class Scopes:
    """Which step each buffer of one recording belongs to."""

    def __init__(self, unrolling: Unrolling, refuse: Callable[[str, str, str], NoReturn]) -> None:
        self.unrolling = unrolling
        self.owners: dict[int, Scope | None] = {}
        """By buffer. `None` is the function itself."""
        self._refuse = refuse
        self._open: list[Scope] = []
        self._unrecorded: dict[int, tuple[str, torch.UntypedStorage]] = {}  # kept alive, so that the id stays its own
        self._frozen: dict[int, str] = {}

    @property
    def current(self) -> Scope | None:
        """The innermost step that is being recorded."""
        return self._open[-1] if self._open else None

    @contextmanager
    def opened(self, source: str, forward: Scope | None = None, repeats: int = 0) -> Iterator[Scope]:
        """A context in which new buffers belong to a new step."""
        self._open.append(Scope(source, self.current, forward, repeats=repeats))
        try:
            yield self._open[-1]
        finally:
            self._open.pop()

    def repeats(self) -> int:
        """How often one call of the function runs the code that is being recorded."""
        return math.prod(scope.repeats or 1 for scope in self._open)

    def require_repeats(self, reason: str) -> None:
        """Unrolls any open loop that is not a `Repeat`."""
        for scope in self._open:
            if not scope.repeats:
                self.unroll(scope.source, reason)

    def unroll(self, source: str, reason: str, only_first_step: bool = False) -> NoReturn:
        """Ends this recording, so that the next one unrolls the scan at `source`."""
        self.unrolling.blame(source, reason, only_first_step)
        self._refuse("a scan as a loop", f"{reason}.", source)

    def note_unrecorded(self, source: str, tensors: Iterable[Tensor]) -> None:
        """Notes tensors that a step made while the recorder was off. They must not pass for state from outside."""
        for tensor in tensors:
            self._unrecorded[storage_id(tensor)] = source, tensor.untyped_storage()

    def freeze(self, source: str, buffers: Iterable[int]) -> None:
        """Notes buffers that may share memory in eager torch but do not in the graph, so that a write would differ."""
        self._frozen |= dict.fromkeys(buffers, source)

    def check_new(self, tensor: Tensor) -> None:
        """Call it for a tensor that seems to come from outside the function."""
        if storage_id(tensor) in self._unrecorded:
            self.unroll(self._unrecorded[storage_id(tensor)][0], _ESCAPES)

    def check_use(self, buffer: int) -> None:
        """Call it whenever a buffer is used."""
        owner = self.owners.get(buffer)
        if owner is not None and not any(owner in (scope, scope.forward) for scope in self._open):
            self.unroll(owner.source, _ESCAPES)

    def check_write(self, buffer: int) -> None:
        """Call it before a buffer is changed in place."""
        for scope in reversed(self._open):
            is_own = self.owners.get(buffer) is scope
            if buffer in scope.given or not (is_own or scope.repeats):
                self.unroll(scope.source, "its step changes its carry, its row or a tensor from outside in place")
            if is_own:
                break
            scope.written[buffer] = None
        if buffer in self._frozen:
            self.unroll(self._frozen[buffer], "its last carry shares memory with a tensor that is changed in place")
