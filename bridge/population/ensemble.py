"""Members that have been recorded for one kind of arguments, with their state and their program."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from torch import Tensor

from tandemrl._errors import InputError, RunError
from tandemrl.bridge.interop import clock, reads
from tandemrl.bridge.interop.programs import Program
from tandemrl.bridge.lowering import locks, reports
from tandemrl.bridge.lowering.audit import StaleRecordingError
from tandemrl.bridge.lowering.calls import PlainCall
from tandemrl.bridge.lowering.function import Cache, Lowered
from tandemrl.bridge.lowering.recording import Recording, first_difference, record_again, record_like
from tandemrl.bridge.population.merge import merge
from tandemrl.bridge.population.program import Given, compile_call
from tandemrl.bridge.population.spread import Spread
from tandemrl.bridge.population.state import StackedState

_CHANGED = "The state of member {} was changed while the population held it. Change it while that is closed."


class Ensemble:
    """The members' recordings, merged into one program. It holds their state until `store` gives it back.

    Only one member, the sentinel, has guards and is compared with plain torch. The others must record as it does.

    Args:
        calls: Each member's function with its own row of the arguments, by the member's number.
        cache_of: Gives a member's cache of recordings.

    Attributes:
        members: Their numbers, in the order of the arguments' and the results' rows.
    """

    def __init__(self, calls: dict[int, PlainCall], cache_of: Callable[[int], Cache[Any]]) -> None:
        self.members = list(calls)
        self._calls = calls
        self._cache_of = cache_of
        self._places = {member: place for place, member in enumerate(calls)}
        self._sentinel = self.members[0]
        self._lowered = self._guarded(self._sentinel)
        self.model = self._lowered.recording
        self.key = calls[self._sentinel].key()
        with reads.at_once(), clock.section("compile"), locks.recording():
            self.recordings: dict[int, Recording] = {self._sentinel: self.model}
            for member in self.members[1:]:
                call = calls[member]
                self.recordings[member] = record_like(self._lowered.name, call.on, call.tensors, self.model)
            self._merged = merge(self.recordings)
            self._spread = Spread(self._lowered.device, len(calls))
            self._state = StackedState(list(self.recordings.values()), self._spread)
        self._varied = list(map(self._spread.put, self._merged.varied))
        self._playing = np.arange(self._spread.places) < len(calls)
        self._active = jax.device_put(self._playing.copy(), self._spread.split)
        self._program: Program | None = None
        self._stored: dict[int, bool] = dict.fromkeys(calls, True)
        """The members whose torch objects are up to date, and whether their replay memories are too."""

    @property
    def playing(self) -> list[int]:
        """The members that have not left."""
        return [member for member, place in self._places.items() if self._playing[place]]

    def is_outdated(self) -> bool:
        """Whether a Python value that the sentinel's function reads has changed."""
        if not self._playing[self._places[self._sentinel]]:
            self._sentinel = self.playing[0]
            self.store([self._sentinel])
            self._lowered = self._guarded(self._sentinel)
            self._state.accept(self._places[self._sentinel])
        with locks.calling():
            return self._lowered.outdated_by() is not None

    def follow_the_sentinel(self) -> None:
        """Takes in what the members only read, such as a learning rate, if torch has changed the sentinel's."""
        places, others = self._state.changed(self._places[self._sentinel])
        if others:
            raise InputError(_CHANGED.format(self._sentinel))
        if places:
            self._state.reload(places)

    def follow_every_member(self) -> None:
        """Takes in whatever torch has changed. A member's own state may have been, if it has had `store` first."""
        changes = {member: self._state.changed(self._places[member]) for member in self.playing}
        edited = [member for member, (_, others) in changes.items() if others]
        if stale := [member for member in edited if not self._stored.get(member)]:
            raise InputError(_CHANGED.format(stale[0]))
        if edited:
            self.store(self.playing)
            self._state = StackedState(list(self.recordings.values()), self._spread)
        elif places := {place for places, _ in changes.values() for place in places}:
            self._state.reload(places)

    def update_lengths(self) -> None:
        """Keeps the lengths of the members' replay memories true."""
        self._state.update_lengths([self._places[member] for member in self.playing])

    def held_storages(self, member: int) -> set[int]:
        """The memory of a member whose values in torch are out of date."""
        return self._state.storages(self._places[member])

    def run(self, inputs: Sequence[Tensor], keys: np.ndarray, call: int) -> tuple[list[Tensor], dict[int, Exception]]:
        """Makes one call of every member that has not left.

        Returns:
            The tensors of the results, and by member the error of any check that has failed.
        """
        spread, state, model = self._spread, self._state, self.model
        number = spread.put_whole(np.array(call, np.uint32))
        given = Given(state.fixed, list(map(spread.put, inputs)), self._varied, spread.put(keys), self._active, number)
        if self._program is None:
            self._program = compile_call(self._merged, state.shared, spread, state.mutable, given)
        state.mutable, outputs = self._program(state.mutable, given)
        del given  # Its tables are about to be given away.
        state.flush()
        self._stored = {}

        def get(index: int) -> Tensor:
            return spread.get(outputs[index]).to(model.output_devices[index], model.graph.outputs[index].dtype)

        stop = len(outputs) - len(model.written_inputs)
        for offset, index in enumerate(model.written_inputs):
            inputs[index].copy_(get(stop + offset))
        errors: dict[int, Exception] = {}
        for number_of_report, (_, place) in enumerate(reports.places(model.reports, stop)):
            flagged = get(place.start).reshape(spread.size, -1).any(1).nonzero().flatten().tolist()
            tensors = [get(index) for index in range(place.start, place.stop)] if flagged else []
            for row in flagged:
                member = self.members[row]
                if self._playing[row] and member not in errors:
                    try:
                        reports.deliver(self.recordings[member].reports[number_of_report], [x[row] for x in tensors])
                    except (InputError, RunError) as error:
                        errors[member] = error
        return [get(index) for index in range(stop - sum(report.size for report in model.reports))], errors

    def store(self, members: Iterable[int], replay: bool = True) -> None:
        """Gives these members' torch objects their present values. Without `replay`, the memories' rows are left."""
        behind = [member for member in members if member not in self._stored or (replay and not self._stored[member])]
        if behind:
            self._state.store([self._places[member] for member in behind], replay)
        self._stored |= dict.fromkeys(behind, replay)

    def leave(self, members: Sequence[int]) -> None:
        """Gives these members their state for good. Later calls leave them out."""
        self.store(members)
        self._playing[[self._places[member] for member in members]] = False
        self._active = jax.device_put(self._playing.copy(), self._spread.split)

    def unseen_changes(self) -> str | None:
        """Before `store`, names a member whose state torch has changed behind the population's back."""
        for member in self.playing:
            if self._state.changed(self._places[member])[1]:
                return _CHANGED.format(member)
        return None

    def audit(self, unseen_reads: dict[int, bool]) -> None:
        """After `store`, raises if a member other than the sentinel no longer does what was recorded."""
        for member, recording in self.recordings.items():
            if member == self._sentinel:
                continue
            call = self._calls[member]
            with reads.at_once(), locks.recording():
                again = record_again(self._lowered.name, call.on, call.tensors, recording)
            line = first_difference(recording, again)
            if line or unseen_reads[member]:
                what = f"a value that it reads at {line}" if line else "a learning rate or a tensor that it reads"
                raise StaleRecordingError(
                    f"Member {member} changed {what} while the population was open, and calls have used the old one. "
                    "Such a change is seen only if the first member has one too."
                )

    def unseen_reads(self) -> dict[int, bool]:
        """By member, whether torch has changed a tensor that it only reads, though none of the sentinel's."""
        changed = {member: bool(self._state.changed(place)[0]) for member, place in self._places.items()}
        return {member: found and not changed[self._sentinel] for member, found in changed.items()}

    def _guarded(self, member: int) -> Lowered:
        """The member's recording with its guards, once a program of it has been compared with plain torch."""
        call = self._calls[member]
        build = functools.partial(call.build, only_for_check=True)
        lowered, _ = self._cache_of(member).get(call.key(), call.on, call.first_row, call.statics(), build, call.check)
        return lowered
