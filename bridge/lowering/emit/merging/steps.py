"""The step of a loop, in the form that suits its device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.interop.packing import WORD, Packing
from tandemrl.bridge.lowering.emit.merging.plan import plan
from tandemrl.bridge.lowering.emit.merging.replay import Replay
from tandemrl.bridge.lowering.emit.merging.trace import Trace

Arrays = list[Any]
Function = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
"""Takes a loop's state and one of its rows. Returns the next state, and that step's results."""

_SMALL_STATE = 1 << 17  # elements. A GPU copies so many in less time than it takes to launch a kernel.
_SMALL_RESULT = 1 << 16


class Step:
    """A loop's step as it is written, which suits a CPU.

    The loop starts from `pack(state)` and calls the step. `unpack` gives its last state and its stacked results.
    """

    def __init__(self, function: Function) -> None:
        self._function = function

    def pack(self, state: Arrays) -> Any:
        return state

    def pack_results(self, results: Arrays) -> Any:
        return results

    def __call__(self, state: Any, row: Arrays) -> tuple[Any, Any]:
        return self._function(state, row)

    def unpack(self, state: Any, stacks: Any) -> tuple[Arrays, Arrays]:
        return state, stacks


def step_for(members: int, function: Function, state: Arrays, row: Arrays) -> Step:
    """The step of a loop that starts from this state, and has rows of these shapes and dtypes.

    Args:
        members: How many copies of the loop a GPU runs side by side, or 0 on a CPU.
    """
    if not members:
        return Step(function)

    def flat(*arrays: Any) -> Arrays:
        after, results = function(list(arrays[: len(state)]), list(arrays[len(state) :]))
        return [*after, *results]

    trace = Trace(flat, *state, *row)
    return Step(function) if trace.has_effects else _MergedStep(trace, len(state), members)


def merged(members: int, function: Callable[[], Sequence[jax.Array]]) -> Sequence[jax.Array]:
    """`function()`, with fewer kernels on a GPU."""
    if not members or (trace := Trace(function)).has_effects:
        return function()
    replay = Replay(trace, [])
    for stage in plan(trace, members):
        replay.do(stage)
    return list(map(jnp.asarray, replay.values(trace.outputs)))


class _Bundle:
    """Some arrays that travel as one. Flags take 32 bits in it, so that they need no array of their own."""

    def __init__(self, types: Sequence[Any]) -> None:
        self._dtypes = [x.dtype for x in types]
        widened = [WORD if x.dtype == bool and x.ndim <= 1 else x.dtype for x in types]
        self._structs = [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(types, widened, strict=True)]
        self._packing = Packing(self._structs)

    def pack(self, arrays: Sequence[Any]) -> Arrays:
        return self._packing.pack([jnp.asarray(x, like.dtype) for x, like in zip(arrays, self._structs, strict=True)])

    def unpack(self, carriers: Arrays) -> Arrays:
        return [x.astype(dtype) for x, dtype in zip(self._packing.unpack(carriers), self._dtypes, strict=True)]


class _MergedStep(Step):
    """A step whose small arrays of state travel in a bundle for each stage that writes some, and its results in one."""

    def __init__(self, trace: Trace, carried: int, members: int) -> None:
        self._trace = trace
        self._after, self._results = trace.outputs[:carried], trace.outputs[carried:]
        small = [x for x in self._after if members * trace.types[x].size <= _SMALL_STATE]
        self._stages = plan(trace, members, small)
        written = [set(stage.values) for stage in self._stages if stage.kind == "state"]
        self._groups = [[place for place, x in enumerate(self._after) if x in values] for values in written]
        self._groups += [[place] for place, x in enumerate(self._after) if x not in small]
        self._bundles = [_Bundle([trace.types[self._after[place]] for place in group]) for group in self._groups]

        is_small = [members * trace.types[x].size <= _SMALL_RESULT for x in self._results]
        self._result_groups = [[place for place, yes in enumerate(is_small) if yes]]
        self._result_groups += [[place] for place, yes in enumerate(is_small) if not yes]
        self._result_bundles = [_Bundle([trace.types[self._results[p]] for p in g]) for g in self._result_groups]

        varying = set(trace.inputs)
        for op in trace.ops:
            if not varying.isdisjoint(op.inputs):
                varying.update(op.outputs)
        ahead = Replay(trace, [])
        groups = [ahead.ops(stage) for stage in self._stages if stage.kind == "products"]
        sides = [side for ops in groups for side in zip(*(op.inputs for op in ops), strict=True)]
        self._stacks = {side: ahead.stack(side) for side in sides if len(set(side)) > 1 and varying.isdisjoint(side)}

    def pack(self, state: Arrays) -> Any:
        return [b.pack([state[p] for p in group]) for b, group in zip(self._bundles, self._groups, strict=True)]

    def _unpacked(self, groups: Any, parts: Any) -> Arrays:
        found = {p: x for group, arrays in zip(groups, parts, strict=True) for p, x in zip(group, arrays, strict=True)}
        return [found[place] for place in range(len(found))]

    def __call__(self, state: Any, row: Arrays) -> tuple[Any, Any]:
        before = self._unpacked(self._groups, [b.unpack(x) for b, x in zip(self._bundles, state, strict=True)])
        replay = Replay(self._trace, [*before, *row], self._stacks)
        after: list[Any] = []
        for stage in self._stages:
            if stage.kind != "state":
                replay.do(stage)
                continue
            bundle, values = self._bundles[len(after)], [self._after[p] for p in self._groups[len(after)]]
            after.append(lax.optimization_barrier(bundle.pack(replay.values(values))))
            replay.known.update(zip(values, bundle.unpack(after[-1]), strict=True))
        for bundle, group in zip(self._bundles[len(after) :], self._groups[len(after) :], strict=True):
            after.append(bundle.pack(replay.values(self._after[p] for p in group)))
        return after, self.pack_results(replay.values(self._results))

    def pack_results(self, results: Arrays) -> Any:
        pairs = zip(self._result_bundles, self._result_groups, strict=True)
        return [b.pack([results[p] for p in g]) if g else [] for b, g in pairs]

    def unpack(self, state: Any, stacks: Any) -> tuple[Arrays, Arrays]:
        after = self._unpacked(self._groups, [b.unpack(x) for b, x in zip(self._bundles, state, strict=True)])
        parts = [jax.vmap(b.unpack)(x) if x else [] for b, x in zip(self._result_bundles, stacks, strict=True)]
        return after, self._unpacked(self._result_groups, parts)
