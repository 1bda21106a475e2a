"""A loop's step, or a single call, in the form that suits its device.

Throughout, `members` is how many copies of the work a GPU runs side by side. It is 0 on a CPU, which merges nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tandemrl.bridge.lowering.emit.merging import limits
from tandemrl.bridge.lowering.emit.merging.bundles import Bundle, join, split
from tandemrl.bridge.lowering.emit.merging.plan import Plan
from tandemrl.bridge.lowering.emit.merging.replay import Replay
from tandemrl.bridge.lowering.emit.merging.trace import Trace

Arrays = list[Any]
Function = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
"""Takes a loop's state and one of its rows. Returns the next state, and that step's results."""


class Step:
    """A loop's step as it is written. A loop starts from `pack`, calls the step, and ends with `unpack`."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def pack(self, state: Arrays) -> Arrays:
        """The state, as the loop carries it."""
        return state

    def pack_results(self, results: Arrays) -> Arrays:
        """One step's results, as the loop stacks them."""
        return results

    def __call__(self, state: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
        return self._function(state, row)

    def unpack(self, state: Arrays, stacks: Arrays) -> tuple[Arrays, Arrays]:
        """The loop's last state and its stacked results, as the function gives them."""
        return state, stacks


def step_for(members: int, function: Function, state: Arrays, rows: Arrays, length: int) -> Step:
    """The step of a loop that starts from this state, and takes up to `length` rows of arrays like these."""
    if not members:
        return Step(function)

    def flat(*arrays: Any) -> Arrays:
        after, results = function(list(arrays[: len(state)]), list(arrays[len(state) :]))
        return [*after, *results]

    trace = Trace(flat, members, *state, *(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in rows))
    return Step(function) if trace.has_effects else _MergedStep(trace, len(state), length)


def merged(members: int, function: Callable[[], Sequence[jax.Array]]) -> Sequence[jax.Array]:
    """`function()`, which is no step of a loop."""
    if not members or (trace := Trace(function, members)).has_effects:
        return function()
    replay = Replay(Plan(trace, trace.outputs), [])
    replay.follow_plan()
    return list(map(jax.numpy.asarray, replay.values(trace.outputs)))


class _MergedStep(Step):
    """A step that follows a `Plan`. Its state is in parts: the plan's groups, each as one array, and then the rest."""

    def __init__(self, trace: Trace, carried: int, length: int) -> None:
        self._trace = trace
        self._after, self._results = trace.outputs[:carried], trace.outputs[carried:]
        self._plan = Plan(trace, self._after)
        groups = (stage.values for stage in self._plan.stages if stage.kind == "state")
        self._groups = [list(map(self._after.index, group)) for group in groups if set(group) <= set(self._after)]
        """The places in the state of each group's arrays."""
        self._rest = sorted(set(range(carried)).difference(*self._groups))

        parts = jax.eval_shape(self._parts, [trace.types[value] for value in self._after])
        room = limits.BUNDLED // trace.members
        rooms = [min(room, limits.BUNDLED_GROUP)] * len(self._groups) + [room] * len(self._rest)
        self._state_bundle = Bundle(parts, [x.size < room for x, room in zip(parts, rooms, strict=True)])
        results = [trace.types[value] for value in self._results]
        room = min(room, limits.BUNDLED_STACK // (trace.members * max(length, 1)))
        self._result_bundle = Bundle(results, [x.size < room for x in results])
        self._stacks = Replay(self._plan, []).unchanging_stacks()

    def pack(self, state: Arrays) -> Arrays:
        return self._state_bundle.pack(self._parts(state))

    def pack_results(self, results: Arrays) -> Arrays:
        return self._result_bundle.pack(results)

    def __call__(self, state: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
        parts = self._state_bundle.unpack(state)
        groups = (tuple(self._trace.inputs[place] for place in group) for group in self._groups)
        replay = Replay(self._plan, [*self._arrays(parts), *row], self._stacks, dict(zip(groups, parts, strict=False)))
        replay.follow_plan()
        parts = [replay.joined(tuple(self._after[place] for place in group)) for group in self._groups]
        parts += replay.values(self._after[place] for place in self._rest)
        return self._state_bundle.pack(parts), self.pack_results(replay.values(self._results))

    def unpack(self, state: Arrays, stacks: Arrays) -> tuple[Arrays, Arrays]:
        results = jax.vmap(self._result_bundle.unpack)(stacks) if stacks else []
        return self._arrays(self._state_bundle.unpack(state)), results

    def _parts(self, state: Arrays) -> Arrays:
        return [join([state[place] for place in group]) for group in self._groups] + [state[x] for x in self._rest]

    def _arrays(self, parts: Arrays) -> Arrays:
        arrays = dict(zip(self._rest, parts[len(self._groups) :], strict=True))
        for group, joined in zip(self._groups, parts, strict=False):
            shapes = self._trace.shapes(self._after[place] for place in group)
            arrays.update(zip(group, split(joined, shapes), strict=True))
        return [arrays[place] for place in range(len(arrays))]
