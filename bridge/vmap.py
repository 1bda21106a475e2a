"""`vmap`: many torch functions that do the same work on their own state, run as one compiled program."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tandemrl._errors import InputError, LoweringError, RunError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.jit import Jitted
from tandemrl.bridge.lowering.checking.audit import StaleRecordingError
from tandemrl.bridge.lowering.recording import reports
from tandemrl.bridge.lowering.recording.arguments import Containers
from tandemrl.bridge.lowering.recording.recording import is_recording
from tandemrl.bridge.lowering.running import teams
from tandemrl.bridge.lowering.running.calls import PlainCall, deliver
from tandemrl.bridge.lowering.running.function import Cache, Library, is_enabled
from tandemrl.bridge.lowering.running.lowered import Lowered
from tandemrl.bridge.lowering.running.noise import own_keys
from tandemrl.bridge.lowering.source import user_stacklevel
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.parameters import integer

_ADVICE = "Keep shapes fixed, a scan's length too. Pass a number that changes as a tensor with a row for each member."
_NEXT_KEY = torch.tensor([0, 1], dtype=torch.int32, device="cpu")  # Keys need only differ; see `jaxenvs/keys.py`.


def vmap(functions: Iterable[Callable[..., Any]], *, seeds: Iterable[int] | None = None) -> "Population":
    """Runs N functions as one program. Use the result in a `with` block, and call it there.

    Each function is ordinary torch code, as `jit` takes it, with networks, optimizers, envs and a replay memory of its
    own. They may differ in those tensors' values, and in any number that sets no shape or count.

    Args:
        functions: The members.
        seeds: The seed of each member's random numbers. By default they follow from the member's own generator, such
            as its collector's, or else from the values of its tensors.
    """
    return Population(functions, seeds)


class Population:
    """Many functions as one, as `vmap` returns them. Closing it audits them.

    Attributes:
        errors: By member, the first error that it met, such as an invalid action. The others go on unharmed.
    """

    def __init__(self, functions: Iterable[Callable[..., Any]], seeds: Iterable[int] | None = None) -> None:
        if callable(functions) and not isinstance(functions, Iterable):
            raise InputError("vmap takes a list of functions, one for each member, and not a single function.")
        self._functions = [getattr(f, "__wrapped__", f) if isinstance(f, Jitted) else f for f in functions]
        if not self._functions or not all(map(callable, self._functions)):
            raise InputError("vmap takes a list of one or more functions.")
        self._keys: Tensor | None = None
        if seeds is not None:
            numbers = [integer("seeds", seed, minimum=0) for seed in seeds]
            if len(numbers) != len(self):
                raise InputError(f"vmap got {len(numbers)} seeds for {len(self)} functions.")
            self._keys = torch.from_numpy(np.stack([seed_data(seed) for seed in numbers]).view(np.int32))
        self.errors: dict[int, Exception] = {}
        self._open = False
        self._forget_recordings()

    def __len__(self) -> int:
        return len(self._functions)

    def __enter__(self) -> Self:
        if self._open:
            raise InputError("This population is open already.")
        self._open = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._open = False
        if kind is None and self._last_call:
            for member in reversed(range(len(self))):
                self._caches[member].audit_at_the_end(self._last_call(member))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """One call of every member. Tensors, in the arguments and the result, have a leading axis of members."""
        if not self._open:
            raise InputError("A population runs only while it is open: `with tandemrl.vmap(functions) as members:`.")
        if is_recording():
            raise LoweringError("A population cannot be called inside a jitted function. Move that into its members.")
        tensors, spec = trees.flatten((args, kwargs), drop_dims=1)
        if any(tensor.shape[:1] != (len(self),) for tensor in tensors):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise InputError(
                f"Each tensor needs a row for each of the {len(self)} members, but they have the shapes {shapes}. "
                f"To give all members the same `x`, pass `x.expand({len(self)}, *x.shape)`."
            )
        if not is_enabled():
            return self._call_in_turn(tensors, spec)
        members = self._recordings(functools.partial(self._call_of, tensors, spec))
        if self._keys is None:
            self._keys = own_keys([member.recording for member in members])
        places, results = [], []
        for team in teams.teams(members):
            places += team
            results.append(self._play(members, team, tensors, self._keys))
        self._keys = self._keys + _NEXT_KEY
        outputs = results[0] if len(results) == 1 else _in_order(results, places)
        result, edits = trees.unflatten(members[0].recording.spec, outputs, lead=(len(self),))
        if edits:
            Containers((args, kwargs), spec).apply(edits)
        return result

    def state_dict(self) -> dict[str, Any]:
        """What the members' own objects do not hold: the keys of their random numbers."""
        return {"keys": None if self._keys is None else self._keys.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues from the `state_dict` of a population of as many members."""
        if "keys" not in state:
            raise InputError("This is not the state_dict() of a population.")
        if state["keys"] is not None and len(state["keys"]) != len(self):
            raise InputError(f"This state was saved from a population of {len(state['keys'])}, not {len(self)}.")
        self._keys = None if state["keys"] is None else state["keys"].to("cpu", copy=True)

    def _forget_recordings(self) -> None:
        self._library = Library()
        self._caches = [Cache(function, _ADVICE, self._library) for function in self._functions]
        self._last_call: Callable[[int], PlainCall] | None = None

    def _call_of(self, tensors: list[Tensor], spec: trees.TreeSpec, member: int) -> PlainCall:
        return PlainCall(self._functions[member], *trees.unflatten(spec, [x[member] for x in tensors]))

    def _recordings(self, call_of: Callable[[int], PlainCall]) -> list[Lowered]:
        """Each member's, for these arguments. They begin with the same work, and a later change may part them."""
        first = call_of(0)
        first.refuse_unfit_tensors()
        key = first.key()
        try:
            members = [cache.find(key, functools.partial(call_of, n)) for n, cache in enumerate(self._caches)]
        except StaleRecordingError:
            self._forget_recordings()
            raise
        for place, *_ in teams.teams(members)[1:]:
            if self._last_call is None or not _return_alike(members[0], members[place]):
                raise LoweringError(
                    f"Member {place} does other work than member 0 at "
                    f"{members[0].work.first_difference(members[place].work)}. Members may differ in their tensors' "
                    "values and in numbers, but not in shapes, counts or which ops they run. A replay memory's "
                    "capacity is a shape, and an optimizer's weight_decay or momentum of 0 takes ops away."
                )
        self._last_call = call_of
        return members

    def _play(self, everyone: list[Lowered], team: list[int], tensors: list[Tensor], keys: Tensor) -> list[Tensor]:
        """Calls the members of one team, and returns the tensors of their results."""
        members = [everyone[place] for place in team]
        rows: Any = slice(None) if len(team) == len(self) else team
        teams.form_team(members, self._library, looped=False)
        outputs = teams.play(members, [tensor[rows] for tensor in tensors], keys[rows])
        model = members[0].recording
        notes = outputs.pop() if len(outputs) > len(model.graph.outputs) else None
        for index in reversed(model.written_inputs):
            tensors[index][rows] = outputs.pop()
        flags = [outputs[place.start] for _, place in reports.places(model.reports, len(outputs))]
        flags = [flag.reshape(len(team), -1) != 0 for flag in (*flags, notes) if flag is not None]
        for row in torch.cat(flags, 1).any(1).nonzero().flatten().tolist() if flags else ():
            try:
                deliver(members[row], [x[row] for x in outputs], None if notes is None else notes[row])
            except (InputError, RunError) as error:
                if self.errors.setdefault(team[row], error) is error:
                    message = f"Member {team[row]} has failed, and its results mean nothing from here on. {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=user_stacklevel())
        return outputs[: len(outputs) - sum(report.size for report in model.reports)]

    def _call_in_turn(self, tensors: Sequence[Tensor], spec: trees.TreeSpec) -> Any:
        """The same in plain torch, with torch's own random numbers."""
        results = []
        for member, function in enumerate(self._functions):
            args, kwargs = trees.unflatten(spec, [tensor[member] for tensor in tensors])
            leaves, result_spec = trees.flatten(function(*args, **kwargs))
            results.append([leaf.detach() for leaf in leaves])
        return trees.unflatten(result_spec, map(torch.stack, zip(*results, strict=True)), lead=(len(self),))


def _return_alike(*members: Lowered) -> bool:
    def form(member: Lowered) -> Any:
        recording = member.recording
        count = len(member.graph.outputs) - len(recording.written_inputs) - sum(x.size for x in recording.reports)
        return recording.spec, *((ref.shape, ref.dtype) for ref in member.graph.outputs[:count])

    return len(set(map(form, members))) == 1


def _in_order(results: list[list[Tensor]], places: list[int]) -> list[Tensor]:
    order = np.argsort(places).tolist()
    return [torch.cat(column)[order] for column in zip(*results, strict=True)]
