"""What the calls inside one recorded function share, such as a collector's, a replay memory's and another `.scan`.

A function runs in one of three ways: plainly, while it is recorded, or in plain torch to check its program. `current`
tells them apart.
"""

import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from tandemrl.bridge.interop import trees
from tandemrl.bridge.interop.stock import Source
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.counterparts import Counterparts, MismatchError
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.capture.scopes import Unrolling

Value = TypeVar("Value")


class Proxy:
    """Lasting tensors that stand for an object's state inside a recorded function, since a graph knows only tensors."""

    most_calls: int | None = None
    """How many calls of the function may come between `load` and `store`, if there is a limit."""

    def load(self) -> None:
        """Before a program runs, brings the tensors up to date with the object."""

    def store(self) -> None:
        """After it has run, brings the object up to date with the tensors."""

    def moved(self, other: Counterparts) -> "Proxy":
        """A proxy like this one for the counterpart of its object. It pairs their tensors."""
        raise NotImplementedError

    def filled(self) -> list[Tensor]:
        """The tensors that `store` writes to."""
        return []

    def supplied(self) -> list[tuple[Tensor, Source]]:
        """For each kind of item that its foreign functions use up, the tensor that counts them, and their source."""
        return []

    def rehouse(self, storage: int, memory: torch.UntypedStorage) -> None:
        """If the table with this `storage_id` is its object's, moves that into other memory."""

    def outdated_by(self) -> str | None:
        """What has changed so that the function must be recorded again, if anything."""
        return None


_Proxy = TypeVar("_Proxy", bound=Proxy)


class Report(NamedTuple):
    """Tensors that a program hands to the host, which a compiled function cannot look at while it runs."""

    callback: Callable[[Any], None]
    """Gets the evidence after the call, wherever the flag is set. It may raise."""
    spec: trees.TreeSpec
    """How the evidence is made of the tensors that follow the flag."""
    size: int
    """The number of tensors, with the flag."""

    def moved(self, other: Counterparts) -> "Report":
        """The same report, for a function on the counterparts of this one's objects."""
        if isinstance(self.callback, types.MethodType):
            return self._replace(callback=types.MethodType(self.callback.__func__, other.of(self.callback.__self__)))
        if getattr(self.callback, "__closure__", True):  # it may hold anything of its own function's
            raise MismatchError
        return self


@dataclass
class Nest:
    """One run of a function that is being recorded or checked."""

    recorder: Recorder | None
    """None in a check."""
    unrolling: Unrolling
    proxies: dict[int, Proxy] = field(default_factory=dict)
    """By the id of the object that each stands for."""
    parameters: list[Tensor] = field(default_factory=list)
    """Those that the function is known to leave with a gradient."""
    stepped: list[int] = field(default_factory=list)
    """The id of each parameter that an optimizer has updated, in order."""
    reports: list[tuple[Report, list[Tensor]]] = field(default_factory=list)
    rows_added: dict[int, int] = field(default_factory=dict)
    """To each replay memory so far, by the number of its proxy."""
    many_calls: bool = False
    """Whether the program will make a call for each of many rows."""
    learning_rates: dict[Optimizer, Tensor] = field(default_factory=dict)
    """For optimizers whose rate differs from row to row, the argument that has it."""

    def proxy(self, owner: object, make: Callable[[], _Proxy]) -> _Proxy:
        """The proxy for `owner`. The first use makes and loads it."""
        if id(owner) not in self.proxies:
            self.proxies[id(owner)] = untraced(make)
            untraced(self.proxies[id(owner)].load)
        return cast(_Proxy, self.proxies[id(owner)])


class _Thread(threading.local):
    nest: Nest | None = None


_thread = _Thread()


def current() -> Nest | None:
    """The nest of the function that this thread is recording or checking, if any."""
    return _thread.nest


def for_state() -> Nest | None:
    """`current`, for a call that changes state or has ops of its own. No step of a `tandemrl.scan` can hold that."""
    nest = _thread.nest
    if nest is not None and nest.recorder is not None:
        nest.recorder.scopes.require_repeats("its step calls .scan, a collector or a replay memory")
    return nest


@contextmanager
def entered(nest: Nest) -> Iterator[None]:
    """A context in which `current` gives `nest`."""
    before, _thread.nest = _thread.nest, nest
    try:
        yield
    finally:
        _thread.nest = before


def untraced(function: Callable[[], Value]) -> Value:
    """Calls `function` out of sight of the recorder, and of the search for guards, which knows this function's name."""
    with torch_compat.without_function_modes(), torch_compat.without_dispatch_modes():
        return function()
