"""Compares another function with a recorded one, value by value, along the paths that the recording's search took.

A recording depends on nothing but its guarded values. So if the other function has equal ones in the same places, it
would record the same graph, and its guards are the same guards on its own objects.
"""

import functools
import random
import types
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from tensordict import TensorDictBase

from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture.counterparts import Counterparts, MismatchError
from tandemrl.bridge.lowering.guarding import holders
from tandemrl.bridge.lowering.guarding.guards import SCALARS, Guard, Guards, Role, same
from tandemrl.bridge.lowering.guarding.search import Search
from tandemrl.bridge.lowering.source import is_bridge

_NUMBERS = {int, float, np.float32, np.float64}
_TRANSPARENT = (
    *(torch.Tensor, TensorDictBase, type, types.ModuleType, types.FunctionType, types.CellType, types.SimpleNamespace),
    *(np.random.Generator, np.random.RandomState, random.Random, torch.Generator, *holders.WRAPPERS),
)


class Twin:
    """Another function beside a recorded one. Making it raises `MismatchError` if they differ in more than numbers.

    Args:
        search: The recorded function's.
        roots: Where the search for the other function's guards would start.

    Attributes:
        is_equal: Whether even their numbers are equal, and the other has no value of its own that is unguarded.
    """

    def __init__(self, search: Search, roots: dict[str, Any]) -> None:
        self.counterparts = Counterparts()
        self.is_equal = True
        self._search = search
        self._roots = roots
        self._moved: dict[Guard, Guard] = {}
        self._unmet: dict[int, list[Guard]] = defaultdict(list)  # by the id of their owner
        for guard in (*search.guards, *search.links):
            self._unmet[id(guard.owner)].append(guard)
        self._queue: list[tuple[Any, Any]] = []
        self._walk(search.roots.values(), roots.values())
        # What is left was found from running code, and lies in the modules and classes that all functions share.
        for guards in list(self._unmet.values()):
            if _is_common(owner := guards[0].owner) and owner not in self.counterparts:
                self._walk([owner], [owner])
        _require(not self._unmet)

    @functools.cached_property
    def search(self) -> Search:
        """The other function's, with its guards."""
        other, ours, theirs = self.counterparts, self._search.guards, Guards()
        for guard in ours:
            theirs.add(self._moved[guard])
        theirs.tensors = {other.of(tensor): path for tensor, path in ours.tensors.items()}
        theirs.parameters = list(map(other.of, ours.parameters))
        for path, generator in ours.generators():
            theirs.add_generator(path, other.of(generator))
        return self._search.moved(
            self._roots, theirs, [self._moved[link] for link in self._search.links], other.objects
        )

    def _walk(self, ours: Iterable[Any], theirs: Iterable[Any]) -> None:
        self._add(ours, theirs)
        while self._queue:
            self._compare(*self._queue.pop())

    def _add(self, ours: Iterable[Any], theirs: Iterable[Any]) -> None:
        ours, theirs = list(ours), list(theirs)
        _require(len(ours) == len(theirs))
        self._queue += zip(ours, theirs, strict=True)

    def _compare(self, ours: Any, theirs: Any) -> None:
        kind = type(ours)
        if issubclass(kind, SCALARS):
            if not same(ours, theirs):
                _require({kind, type(theirs)} <= _NUMBERS)
                self.is_equal = False
            return
        if type(theirs) is not kind:  # each may have its own copy of a module
            _require(self._search.has_found(kind))
        if issubclass(kind, tuple):  # Python shares equal ones as it likes, so they are not paired.
            self._add((kind, *ours), (type(theirs), *theirs))
        elif kind is types.CodeType:
            _require(ours == theirs)
        elif is_bridge(kind.__module__):
            self._compare_declared(ours, theirs)
        elif not (self._is_known(ours) or issubclass(kind, torch.Tensor | torch.Generator)):
            _require(ours is theirs)
        elif self.counterparts.pair(ours, theirs):
            self._compare_contents(ours, theirs)

    def _compare_declared(self, ours: Any, theirs: Any) -> None:
        """The search stays out of the bridge's objects, which say for themselves what a recording has of them."""
        if not hasattr(ours, "__tandemrl_parts__"):
            _require(ours == theirs)
        elif self.counterparts.pair(ours, theirs):
            self._add(ours.__tandemrl_parts__(), theirs.__tandemrl_parts__())
            spaces = ((part, vars(theirs).get(name)) for name, part in vars(ours).items() if isinstance(part, Space))
            self._queue += (pair for pair in spaces if self._is_known(pair[0]))

    def _compare_contents(self, ours: Any, theirs: Any) -> None:
        if isinstance(ours, types.FunctionType):
            _require(ours.__code__ == theirs.__code__)
        elif isinstance(ours, np.ndarray):
            _require((ours.shape, ours.dtype) == (theirs.shape, theirs.dtype))
        if ours is not theirs and not _is_guarded_whole(ours):
            self.is_equal = False
        our_parts, their_parts = _parts(ours), _parts(theirs)
        _require(len(our_parts) == len(their_parts))
        self._queue += (pair for pair in zip(our_parts, their_parts, strict=True) if self._is_known(pair[0]))
        for guard in self._unmet.pop(id(ours), ()):
            moved = guard if theirs is ours else guard.on(theirs)
            if moved is None:
                raise MismatchError
            self._moved[guard] = moved
            if not guard.by_equality:
                self._queue.append((guard.value, moved.value))
            elif not isinstance(ours, torch.Tensor):  # whose address differs, and whose shape has been compared
                self.is_equal &= guard.value == moved.value

    def _is_known(self, value: Any) -> bool:
        return self._search.has_found(value) or id(value) in self._unmet or value in self.counterparts


def _require(condition: bool) -> None:
    if not condition:
        raise MismatchError


def _parts(value: Any) -> list[Any]:
    """What the search may reach from a value without a guard, since it cannot be replaced."""
    if isinstance(value, types.FunctionType):
        cells = value.__closure__ or ()
        held = [holders.cell_guard("", Role.STATE, cell).value for cell in cells]
        return [value.__globals__, vars(value), value.__defaults__, value.__kwdefaults__, *cells, *held]
    if isinstance(value, holders.WRAPPERS):
        return list(holders.wrapped_parts("", value).values())
    if isinstance(value, type):
        return list(value.__bases__)
    return [type(value), trees.instance_dict(value), *(value if isinstance(value, frozenset) else ())]


def _is_guarded_whole(value: Any) -> bool:
    """Whether guards can see all that a function may read of a value. They cannot in what is large, or written in C."""
    if isinstance(value, np.ndarray):
        return value.nbytes <= holders.LARGEST_ARRAY_BYTES
    if isinstance(value, dict | list | set | frozenset | deque):
        return len(value) <= holders.LARGEST_CONTAINER
    return isinstance(value, _TRANSPARENT) or type(value).__new__ is object.__new__


def _is_common(owner: Any) -> bool:
    """Whether the owner is a class, the variables of a module, or those of an object that can have none."""
    return isinstance(owner, type) or (type(owner) is dict and (not owner or "__name__" in owner))
