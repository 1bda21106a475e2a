"""Members that have been recorded for one kind of arguments, with their state and their program."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from torch import Tensor

from tandemrl._errors import InputError, RunError
from tandemrl.bridge.interop import clock, reads
from tandemrl.bridge.interop.programs import Program
from tandemrl.bridge.lowering.recording import reports
from tandemrl.bridge.lowering.recording.record import Recording, record_like
from tandemrl.bridge.lowering.running import locks
from tandemrl.bridge.lowering.running.calls import PlainCall
from tandemrl.bridge.lowering.running.function import Cache
from tandemrl.bridge.population.merge import merge
from tandemrl.bridge.population.program import Given, compile_call
from tandemrl.bridge.population.spread import Spread
from tandemrl.bridge.population.state import StackedState

_CHANGED = "The envs or the memory of member {} were changed while the population held them. Close it first."


class Ensemble:
    """The members' recordings, merged into one program. It holds their state until `store` gives it back.

    Only the first member is traced and compared with plain torch. The others must record as it does.

    Args:
        calls: Each member's function with its own row of the arguments, by the member's number.
        cache: The first member's cache of recordings.

    Attributes:
        members: Their numbers, in the order of the arguments' and the results' rows.
    """

    def __init__(self, calls: dict[int, PlainCall], cache: Cache[Any]) -> None:
        self.members = list(calls)
        self._places = {member: place for place, member in enumerate(calls)}
        first = calls[self.members[0]]
        self.key = first.key()
        build = functools.partial(first.build, only_for_check=True)
        self._lowered, _ = cache.get(self.key, first.on, first.first_row, first.statics(), build, first.check)
        self.model = self._lowered.recording
        with reads.at_once(), clock.section("compile"), locks.recording():
            self.recordings: dict[int, Recording] = {self.members[0]: self.model}
            for member in self.members[1:]:
                call = calls[member]
                roots = call.roots()
                self.recordings[member] = record_like(self._lowered.name, call.on, call.tensors, self.model, roots)
            self._merged = merge(self.recordings)
            self._spread = Spread(self._lowered.device, len(calls))
            self._state = StackedState(list(self.recordings.values()), self._spread)
        self._varied = list(map(self._spread.put, self._merged.varied))
        self._playing = np.arange(self._spread.places) < len(calls)
        self._active = jax.device_put(self._playing.copy(), self._spread.split)
        self._program: Program | None = None
        self._stored: dict[int, bool] = dict.fromkeys(calls, True)
        """The members whose torch objects are up to date, and whether their replay memories are too."""
        self._is_edited = False

    @property
    def playing(self) -> list[int]:
        """The members that have not left."""
        return [member for member, place in self._places.items() if self._playing[place]]

    def outdated_by(self, member: int) -> str | None:
        """A Python value that the member's function reads, if one has changed."""
        with locks.calling():
            return (self._lowered if member == self.members[0] else self.recordings[member]).outdated_by()

    def on_use(self, tensor: Tensor, is_written: bool) -> None:
        """For a `Watch`. Gives a member its state before torch uses it, and notes writes for the next call."""
        place = self._state.writer_of(tensor)
        if place is None:
            if is_written:
                self._state.note_write(tensor)
        elif self._playing[place]:
            self.store([self.members[place]])
            self._is_edited |= is_written

    def refuse_unseen_changes(self, members: Iterable[int]) -> None:
        """Raises if one of these has had a change that used no tensor of its state, as a reset of its envs does."""
        for member in members:
            if member not in self._stored and not self._is_loaded(member):
                raise InputError(_CHANGED.format(member))

    def run(self, inputs: Sequence[Tensor], keys: np.ndarray, call: int) -> tuple[list[Tensor], dict[int, Exception]]:
        """Makes one call of every member that has not left.

        Returns:
            The tensors of the results, and by member the error of any check that has failed.
        """
        self._take_in_changes()
        spread, state, model = self._spread, self._state, self.model
        number = spread.put_whole(np.array(call, np.uint32))
        given = Given(state.fixed, list(map(spread.put, inputs)), self._varied, spread.put(keys), self._active, number)
        if self._program is None:
            self._program = compile_call(self._merged, state.shared, spread, state.mutable, given)
        state.mutable, outputs = self._program(state.mutable, given)
        del given  # Its tables are about to be given away.
        state.flush()
        for member in self._stored:
            if self._playing[self._places[member]]:
                state.take_over(self._places[member])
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

    def _take_in_changes(self) -> None:
        used = [member for member in self._stored if self._playing[self._places[member]]]
        if self._is_edited or not all(map(self._is_loaded, used)):
            self.store(self.playing)
            self._state = StackedState(list(self.recordings.values()), self._spread)
            self._is_edited = False
        self._state.refresh()

    def _is_loaded(self, member: int) -> bool:
        return all(proxy.is_loaded() for proxy in self.recordings[member].proxies.values())
