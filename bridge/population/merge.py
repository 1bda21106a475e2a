"""Makes one graph of the members' graphs. The numbers in which they differ become data, and all else must be equal."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.lowering.capture.random_ops import Draw
from tandemrl.bridge.lowering.graph import Constant, Foreign, Graph, Node, Varied, every_node
from tandemrl.bridge.lowering.recording.record import Recording
from tandemrl.bridge.population.noise import in_program

# In these ops an integer is a number to compute with. In any other it is an axis, a size or a mode.
_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "lerp", "addcmul", "addcdiv"),
    *("eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max", "masked_fill", "assign"),
}

_Change = Callable[[Any, Node | None], Any]


class MembersDifferError(LoweringError):
    """Some members do other work than the first."""

    def __init__(self, message: str, members: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.members = list(members)


class Merged(NamedTuple):
    """The work of every member."""

    graph: Graph
    draws: tuple[Draw, ...]
    varied: list[np.ndarray]
    """For each `Varied` argument of the graph and the draws, its values, with a leading axis of members."""


def merge(recordings: dict[int, Recording]) -> Merged:
    """Merges the recordings, which are given by member. Raises `MembersDifferError` unless they can share a program."""
    (first, model), *_ = recordings.items()
    forms: dict[Any, tuple[Graph, tuple[Draw, ...], list[Any]]] = {}
    values, faults = [], {}
    for member, recording in recordings.items():
        draws = tuple(map(in_program, recording.draws))
        key = recording.graph.signature, draws  # Seeds alone change neither, so most members need no second look.
        if key not in forms:
            forms[key] = _without_numbers(recording.graph, draws)
        values.append(forms[key][2])
        if line := _difference(model, next(iter(forms.values())), recording, forms[key]):
            faults[member] = line
    if faults:
        member, line = next(iter(faults.items()))
        raise MembersDifferError(
            f"Member {member} does other work than member {first} at {line}. Members may differ in their tensors' "
            "values and in numbers, but not in shapes, counts or which ops they run.",
            list(faults),
        )

    columns = zip(*values, strict=True)
    varied: list[np.ndarray] = []

    def lift(value: Any, node: Node | None) -> Any:
        column = next(columns)
        choices: tuple[Foreign, ...] = ()
        if isinstance(value, Foreign):
            assert node is not None
            choices, stacked = _distinct_functions(column, node)
        else:
            stacked = _stacked(column)
        if all(row.tobytes() == stacked[0].tobytes() for row in stacked):
            return value
        varied.append(stacked)
        return Varied(len(varied) - 1, choices)

    _, draws = next(iter(forms))
    return Merged(*_changed(model.graph, draws, lift), varied)


def _without_numbers(graph: Graph, draws: tuple[Draw, ...]) -> tuple[Graph, tuple[Draw, ...], list[Any]]:
    """The graph and the draws with None for each value that may differ, and those values in order."""
    values: list[Any] = []
    return *_changed(graph, draws, lambda value, _: values.append(value)), values


def _changed(graph: Graph, draws: tuple[Draw, ...], change: _Change) -> tuple[Graph, tuple[Draw, ...]]:
    """Passes each value that may differ between members through `change`."""

    def argument(value: Any, node: Node) -> Any:
        is_number = type(value) is float or (type(value) is int and node.op in _ARITHMETIC)
        return change(value, node) if is_number or isinstance(value, Constant | Foreign) else value

    def rewritten(nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            if node.op == "scan":
                loop, operands = node.args
                yield replace(node, args=(replace(loop, nodes=tuple(rewritten(loop.nodes))), operands))
            else:
                args = tuple(argument(value, node) for value in node.args)
                yield replace(node, args=args, kwargs={key: argument(x, node) for key, x in node.kwargs.items()})

    graph = replace(graph, nodes=tuple(rewritten(graph.nodes)))
    return graph, tuple(
        draw if draw.method == "random_" else replace(draw, args=tuple(change(value, None) for value in draw.args))
        for draw in draws
    )


def _difference(model: Recording, model_form: tuple[Any, ...], recording: Recording, form: tuple[Any, ...]) -> str:
    """Where a member's work first differs from the model's in more than its numbers. It is empty if nowhere."""
    (ours, our_draws, _), (theirs, their_draws, _) = model_form, form
    if form is not model_form and repr(ours) != repr(theirs):
        for one, other in itertools.zip_longest(every_node(ours.nodes), every_node(theirs.nodes)):
            if _outline(one) != _outline(other):
                return (other or one).source
        for one, other in zip(every_node(ours.nodes), every_node(theirs.nodes), strict=True):
            if repr(one) != repr(other):
                return other.source
        return "the size of a tensor that it uses, or its return statement"
    if our_draws != their_draws:
        return "a random draw"
    return "" if model.spec == recording.spec else "its return statement"


def _outline(node: Node | None) -> Any:
    """What an op does, whichever buffers it does it on. One op more renumbers all the later buffers."""
    if node is None:
        return None
    return node.op, [ref and (ref.shape, ref.dtype) for ref in (*node.operands, *node.outputs)]


def _stacked(column: Sequence[Any]) -> np.ndarray:
    arrays = np.broadcast_arrays(*(value.values if isinstance(value, Constant) else value for value in column))
    stacked = np.stack(arrays)
    return stacked.astype(jax.dtypes.canonicalize_dtype(stacked.dtype))


def _distinct_functions(column: Sequence[Foreign], node: Node) -> tuple[tuple[Foreign, ...], np.ndarray]:
    """The functions that really differ, as envs with other parameters do, and each member's place among them."""
    by_identity = {function.identity: function for function in column}
    structs = [jax.ShapeDtypeStruct(ref.shape, jax_dtype(ref.dtype)) for ref in node.operands]
    texts = {
        identity: jax.jit(function.function).lower(*structs).as_text() if len(by_identity) > 1 else ""
        for identity, function in by_identity.items()
    }
    by_text = {text: by_identity[identity] for identity, text in texts.items()}
    places = {text: place for place, text in enumerate(by_text)}
    return tuple(by_text.values()), np.array([places[texts[function.identity]] for function in column], np.int32)
