"""The step of a loop, in the form that suits its device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.interop.packing import WORD, Packing
from tandemrl.bridge.lowering.emit.merging.forms import Forms
from tandemrl.bridge.lowering.emit.merging.plan import plan
from tandemrl.bridge.lowering.emit.merging.replay import Replay, join, split
from tandemrl.bridge.lowering.emit.merging.trace import Trace

Arrays = list[Any]
Function = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
"""Takes a loop's state and one of its rows. Returns the next state, and that step's results."""

_SMALL_STATE = 1 << 14  # elements. A GPU copies so many in less time than it takes to launch a kernel.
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
    replay = Replay(trace, forms := Forms(trace), [])
    for stage in plan(trace, forms, members, trace.outputs):
        replay.do(stage)
    return list(map(jnp.asarray, replay.values(trace.outputs)))


class _Bundle:
    """Some arrays, of which the small ones travel as one. Flags take 32 bits there, so that they can be among them."""

    def __init__(self, types: Sequence[Any], small: int) -> None:
        self._dtypes = [x.dtype for x in types]
        widened = [WORD if x.dtype == bool and x.ndim <= 1 and x.size < small else x.dtype for x in types]
        self._structs = [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(types, widened, strict=True)]
        self._packing = Packing(self._structs, alone_from=small * WORD.itemsize)

    def pack(self, arrays: Sequence[Any]) -> Arrays:
        return self._packing.pack([jnp.asarray(x, like.dtype) for x, like in zip(arrays, self._structs, strict=True)])

    def unpack(self, carriers: Arrays) -> Arrays:
        return [x.astype(dtype) for x, dtype in zip(self._packing.unpack(carriers), self._dtypes, strict=True)]


class _MergedStep(Step):
    """A step that follows a plan. Its state travels in parts: each of the plan's groups, and each other array."""

    def __init__(self, trace: Trace, carried: int, members: int) -> None:
        self._trace, self._forms = trace, Forms(trace)
        self._after, self._results = trace.outputs[:carried], trace.outputs[carried:]
        self._stages = plan(trace, self._forms, members, self._after)
        self._groups = [list(map(self._after.index, stage.values)) for stage in self._stages if stage.kind == "state"]
        self._others = sorted(set(range(carried)).difference(*self._groups))
        parts = jax.eval_shape(self._parts, [trace.types[value] for value in self._after])
        self._state_bundle = _Bundle(parts, _SMALL_STATE // members)
        self._result_bundle = _Bundle([trace.types[value] for value in self._results], _SMALL_RESULT // members)

        varying = set(trace.inputs)
        for op in trace.ops:
            if not varying.isdisjoint(op.inputs):
                varying.update(op.outputs)
        ahead = Replay(trace, self._forms, [])
        groups = [ahead.ops(stage) for stage in self._stages if stage.kind == "products"]
        sides = [side for ops in groups for side in zip(*(op.inputs for op in ops), strict=True)]
        self._stacks = {side: ahead.stack(side) for side in sides if len(set(side)) > 1 and varying.isdisjoint(side)}

    def pack(self, state: Arrays) -> Any:
        return self._state_bundle.pack(self._parts(state))

    def pack_results(self, results: Arrays) -> Any:
        return self._result_bundle.pack(results)

    def __call__(self, state: Any, row: Arrays) -> tuple[Any, Any]:
        parts = self._state_bundle.unpack(state)
        replay = Replay(self._trace, self._forms, [*self._arrays(parts), *row], self._stacks)
        for group, joined in zip(self._groups, parts, strict=False):
            replay.joined[tuple(self._trace.inputs[place] for place in group)] = joined
        for stage in self._stages:
            replay.do(stage)
        parts = [replay.join(stage.values) for stage in self._stages if stage.kind == "state"]
        parts += replay.values(self._after[place] for place in self._others)
        return self._state_bundle.pack(parts), self.pack_results(replay.values(self._results))

    def unpack(self, state: Any, stacks: Any) -> tuple[Arrays, Arrays]:
        results = jax.vmap(self._result_bundle.unpack)(stacks) if stacks else []
        return self._arrays(self._state_bundle.unpack(state)), results

    def _parts(self, state: Arrays) -> Arrays:
        return [join([state[place] for place in group]) for group in self._groups] + [state[x] for x in self._others]

    def _arrays(self, parts: Arrays) -> Arrays:
        arrays = dict(zip(self._others, parts[len(self._groups) :], strict=True))
        for group, joined in zip(self._groups, parts, strict=False):
            shapes = [self._trace.types[self._after[place]].shape for place in group]
            arrays.update(zip(group, split(joined, shapes), strict=True))
        return [arrays[place] for place in range(len(arrays))]
