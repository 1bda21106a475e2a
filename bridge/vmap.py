"""`vmap`: many torch functions that do the same work on their own state, run as one compiled program."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tandemrl._errors import InputError, LoweringError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.jit import Jitted
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.checking.audit import StaleRecordingError
from tandemrl.bridge.lowering.recording.arguments import Containers
from tandemrl.bridge.lowering.recording.record import is_recording
from tandemrl.bridge.lowering.running.calls import PlainCall
from tandemrl.bridge.lowering.running.function import Cache, is_enabled
from tandemrl.bridge.lowering.source import user_stacklevel
from tandemrl.bridge.population.ensemble import Ensemble
from tandemrl.bridge.population.noise import own_keys
from tandemrl.bridge.population.watch import Watch
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.parameters import integer

_ADVICE = "Each time, every member is recorded again. Pass what changes as a tensor with a row for each member."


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
    """Many functions as one, as `vmap` returns them.

    While it is open it holds the members' state. A member's torch objects get their new values when it closes, or
    when torch code in the same thread uses one.

    Attributes:
        errors: By member, the first error that a check found, such as an invalid action. The others go on unharmed.
    """

    def __init__(self, functions: Iterable[Callable[..., Any]], seeds: Iterable[int] | None = None) -> None:
        if callable(functions) and not isinstance(functions, Iterable):
            raise InputError("vmap takes a list of functions, one for each member, and not a single function.")
        self._functions = [getattr(f, "__wrapped__", f) if isinstance(f, Jitted) else f for f in functions]
        if not self._functions or not all(map(callable, self._functions)):
            raise InputError("vmap takes a list of one or more functions.")
        self._keys: np.ndarray | None = None
        if seeds is not None:
            numbers = [integer("seeds", seed, minimum=0) for seed in seeds]
            if len(numbers) != len(self):
                raise InputError(f"vmap got {len(numbers)} seeds for {len(self)} functions.")
            self._keys = np.stack([seed_data(seed) for seed in numbers])
        self.errors: dict[int, Exception] = {}
        self._cache: Cache[Any] = Cache(self._functions[0], _ADVICE)
        self._ensemble: Ensemble | None = None
        self._calls = 0
        self._open = False
        self._watch = Watch(self._on_use)

    def __len__(self) -> int:
        return len(self._functions)

    def __enter__(self) -> Self:
        if self._open:
            raise InputError("This population is open already.")
        self._open = True
        self._watch.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._open = False
        self._watch.close()
        self._release(checked=kind is None)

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

        def call_of(member: int) -> PlainCall:
            return PlainCall(self._functions[member], *trees.unflatten(spec, [x[member] for x in tensors]))

        if not is_enabled():
            return self._call_in_turn(tensors, spec)
        self._watch.see(tensors, is_written=False)
        with self._watch.paused():
            ensemble = self._current(call_of)
            assert self._keys is not None
            outputs, errors = ensemble.run(tensors, self._keys, self._calls)
        self._calls += 1
        for member in errors.keys() - self.errors.keys():
            self.errors[member] = errors[member]
            message = f"Member {member} has failed, and its results mean nothing from here on. {errors[member]}"
            warnings.warn(message, RuntimeWarning, stacklevel=user_stacklevel())
        result, edits = trees.unflatten(ensemble.model.spec, outputs, lead=(len(self),))
        if edits:
            Containers((args, kwargs), spec).apply(edits)
        return result

    def _current(self, call_of: Callable[[int], PlainCall]) -> Ensemble:
        """The members' program for these arguments. Other kinds of argument, or other Python values, need a new one."""
        first = call_of(0)
        first.refuse_unfit_tensors()
        if self._ensemble is not None and (self._ensemble.key != first.key() or self._ensemble.outdated_by(0)):
            self._release(checked=True)
        if self._ensemble is None:
            with torch_compat.without_dispatch_modes():  # The watch would slow the recordings.
                self._ensemble = Ensemble({member: call_of(member) for member in range(len(self))}, self._cache)
            if self._keys is None:
                self._keys = own_keys(list(self._ensemble.recordings.values()))
        return self._ensemble

    def _on_use(self, tensor: Tensor, is_written: bool) -> None:
        if self._ensemble is not None:
            self._ensemble.on_use(tensor, is_written)

    def _release(self, checked: bool) -> None:
        """Gives every member its state back. With `checked`, raises for a change that the calls have not followed."""
        ensemble, self._ensemble = self._ensemble, None
        if ensemble is None:
            return
        try:
            ensemble.refuse_unseen_changes(ensemble.members if checked else ())
        finally:
            ensemble.store(ensemble.members)
        for member in ensemble.members[1:] if checked and not ensemble.outdated_by(0) else ():
            if cause := ensemble.outdated_by(member):
                raise StaleRecordingError(
                    f"Member {member} changed {cause} while the population was open, and any later call has used the "
                    "old value. Change the first member's at the same time, or close the population first."
                )

    def _call_in_turn(self, tensors: Sequence[Tensor], spec: trees.TreeSpec) -> Any:
        """The same in plain torch, with torch's own random numbers."""
        results = []
        for member, function in enumerate(self._functions):
            args, kwargs = trees.unflatten(spec, [tensor[member] for tensor in tensors])
            leaves, result_spec = trees.flatten(function(*args, **kwargs))
            results.append([leaf.detach() for leaf in leaves])
        return trees.unflatten(result_spec, map(torch.stack, zip(*results, strict=True)), lead=(len(self),))
