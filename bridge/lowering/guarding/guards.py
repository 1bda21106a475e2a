"""Guards: the Python values that a recording depends on, and the test that they are still the same.

A recording freezes every Python value that the function read. `search.py` finds those values and makes a guard for
each. They are tested before every call, so that test runs in a few loops that never leave C.
"""

import enum
import functools
import operator
import pickle
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, starmap
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

SCALARS = (bool, int, float, complex, str, bytes, np.generic, enum.Enum, torch.dtype, torch.device, range, type(None))
"""The types whose values cannot change, so that an equal value is as good as the same one."""
MISSING: Any = object()
"""What a guard reads where there is no value."""

_Maker = TypeVar("_Maker", bound=Callable[..., "Guard | None"])


class Role(enum.Enum):
    """What it means if the function itself changes a guarded value, which a compiled program cannot do."""

    STATE = enum.auto()
    """A value that the user's code names. The function is refused."""
    CACHE = enum.auto()
    """A value that only a library names. It may change once, as a cache fills, and stays changed."""
    INTERNAL = enum.auto()
    """A variable of a foundation, such as torch. One that keeps changing is bookkeeping, and loses its guard."""


@dataclass(eq=False, slots=True)
class Guard:
    """One value, and how to read it again."""

    path: str
    """How messages name the value, such as `self.config['gamma']`."""
    role: Role
    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None
    by_equality: bool = False
    """Whether `read` makes a new number, shape or string of bytes each time."""
    sized: Collection[Any] | None = None
    """For a guard on a collection: it holds while this keeps its length and `views` yield the same objects."""
    views: tuple[Iterable[Any], ...] = ()
    value: Any = field(init=False)
    original: Any = field(init=False)
    changes: int = 0
    """How many recorded calls have changed it."""
    owner: Any = None
    """The object that holds the value."""
    recipe: tuple[Any, ...] = ()
    """The function that made it, and its arguments after the path, the role and the owner."""

    def __post_init__(self) -> None:
        self.value = self.read()
        self.original = self.value

    def holds(self) -> bool:
        """Whether the value is the expected one."""
        return self.read() == self.value if self.by_equality else same(self.read(), self.value)

    def on(self, owner: Any) -> "Guard | None":
        """The same guard on another owner, unless that cannot have one."""
        make, *arguments = self.recipe
        return make(self.path, self.role, owner, *arguments)


def with_recipe(make: _Maker) -> _Maker:
    """Decorates a function `(path, role, owner, ...)` that makes a guard, so that the guard's `on` works."""

    @functools.wraps(make)
    def noting(path: str, role: Role, owner: Any, *arguments: Any) -> Guard | None:
        guard = make(path, role, owner, *arguments)
        if guard is not None:
            guard.owner, guard.recipe = owner, (noting, *arguments)
        return guard

    return cast(_Maker, noting)


def same(a: Any, b: Any) -> bool:
    """Whether a recording that was made with one value holds for the other."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if type(a) is float:
        return a.hex() == b.hex()
    return isinstance(a, SCALARS) and bool(a == b)


class _Reads:
    """Reads the values of many guards in order. Most are an item of a dict or an attribute, which need no call each."""

    def __init__(self, guards: list[Guard]) -> None:
        items, attributes, others = [], [], []
        for guard in guards:
            function, args = getattr(guard.read, "func", None), getattr(guard.read, "args", ())
            owner = getattr(function, "__self__", None)
            if type(owner) is dict and function == owner.get and len(args) == 2:
                items.append((guard, owner, *args))
            elif function is getattr and len(args) == 2:
                attributes.append((guard, *args))
            else:
                others.append((guard, guard.read))
        groups: list[tuple[Any, list[Any]]] = [(dict.get, items), (getattr, attributes), (operator.call, others)]
        self.guards = [row[0] for _, rows in groups for row in rows]
        self.expected = [guard.value for guard in self.guards]
        self._calls = [(function, *list(zip(*rows, strict=True))[1:]) for function, rows in groups if rows]

    def values(self) -> Iterator[Any]:
        return chain.from_iterable(starmap(map, self._calls))


class _Table:
    """The guards, laid out in flat lists for the test before each call."""

    def __init__(self, guards: list[Guard]) -> None:
        self._identical = _Reads([guard for guard in guards if guard.sized is None and not guard.by_equality])
        self._equal = _Reads([guard for guard in guards if guard.by_equality])
        self._collections = [guard for guard in guards if guard.sized is not None]
        self._sized = [guard.sized for guard in guards if guard.sized is not None]
        self._lengths: list[int] | None = (
            None  # these three are taken whenever the collections' guards are seen to hold
        )
        self._views: list[Iterable[Any]] = []
        self._items: list[Any] = []

    def first_broken(self) -> Guard | None:
        identical, equal = self._identical, self._equal
        for guard in compress(identical.guards, map(operator.is_not, identical.values(), identical.expected)):
            if not guard.holds():
                return guard
        lengths = list(map(len, self._sized))
        if lengths != self._lengths or any(map(operator.is_not, chain.from_iterable(self._views), self._items)):
            views = [view for guard in compress(self._collections, lengths) for view in guard.views]
            items = list(chain.from_iterable(views))
            for guard in self._collections:
                if not guard.holds():
                    return guard
            self._lengths, self._views, self._items = lengths, views, items
        return next(compress(equal.guards, map(operator.ne, equal.values(), equal.expected)), None)


class Guards:
    """The guards of one recording, and the tensors and random generators that were found with them."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, str] = {}
        """Each tensor that the function can reach, with its path."""
        self.parameters: list[Tensor] = []
        """Those of them that take gradients."""
        self.torch_generators: list[torch.Generator] = []
        self._guards: list[Guard] = []
        self._table: _Table | None = None
        self._streams: list[tuple[str, Any, Any]] = []
        self.add_generator("random", random)
        self.add_generator("np.random", np.random)

    def __len__(self) -> int:
        return len(self._guards)

    def __iter__(self) -> Iterator[Guard]:
        return iter(self._guards)

    def add(self, guard: Guard) -> Any:
        """Adds a guard, and returns its value."""
        self._guards.append(guard)
        self._table = None
        return guard.value

    def remove(self, guard: Guard) -> None:
        """Stops testing a guard."""
        self._guards.remove(guard)
        self._table = None

    def accept(self, guard: Guard) -> None:
        """Expects the guard's present value from now on."""
        guard.value = guard.read()
        self._table = None

    def changed(self) -> str | None:
        """The path of a value that is no longer the same, if there is one."""
        if self._table is None:
            self._table = _Table(self._guards)
        guard = self._table.first_broken()
        return None if guard is None else guard.path

    def broken(self) -> list[Guard]:
        """Every guard that does not hold."""
        return [guard for guard in self._guards if not guard.holds()]

    def restore(self, *, originals: bool = False) -> None:
        """Puts back the expected values, or those that were first found. A foundation's variables are left alone."""
        for guard in reversed(self._guards):
            if originals:
                guard.value = guard.original
                self._table = None
            if guard.write is not None and guard.role is not Role.INTERNAL and not guard.holds():
                guard.write(guard.value)

    def add_generator(self, path: str, generator: Any) -> None:
        """Notes the state of one of Python's, NumPy's or torch's random generators."""
        if isinstance(generator, torch.Generator):
            self.torch_generators.append(generator)
        self._streams.append((path, generator, _generator_state(generator)))

    def generators(self) -> list[tuple[str, Any]]:
        """Those that were added, with their paths."""
        return [(path, generator) for path, generator, _ in self._streams[2:]]

    def save_streams(self) -> None:
        """Notes the present state of each random generator."""
        self._streams = [(path, generator, _generator_state(generator)) for path, generator, _ in self._streams]

    def drawn_from(self) -> str | None:
        """The path of a Python or NumPy random generator that has been used since its state was noted."""
        for path, generator, state in self._streams:
            if not isinstance(generator, torch.Generator) and _generator_state(generator) != state:
                return path
        return None

    def restore_streams(self) -> None:
        """Takes each random generator back to its noted state."""
        for _, generator, state in self._streams:
            if isinstance(generator, torch.Generator):
                generator.set_state(state)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = pickle.loads(state)
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            else:
                generator.set_state(pickle.loads(state))


def _generator_state(generator: Any) -> Any:
    """NumPy's states hold arrays, so they are pickled to make them comparable."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else pickle.dumps(generator.get_state(legacy=False))
