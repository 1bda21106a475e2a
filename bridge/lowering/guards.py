"""Watches the Python values that a function can reach, since a recording freezes them.

The walk starts at the function's closure, defaults and the globals that it names. In the user's objects it follows only
attributes that some reachable code names, so a step counter that the function never reads does not count as a change.
"""

import dis
import enum
import functools
import operator
import random
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from tandemrl._errors import LoweringError
from tandemrl.bridge.lowering.capture import optimizers
from tandemrl.bridge.lowering.source import is_library

_SCALARS = (bool, int, float, complex, str, bytes, np.generic, enum.Enum, torch.dtype, torch.device, range, type(None))
# Python calls special methods without naming them. These few are not called by using an object that exists.
_NOT_CALLED = {"__init__", "__post_init__", "__new__", "__repr__", "__str__", "__eq__", "__hash__", "__setstate__"}
_READ_EVERY_ATTRIBUTE = {"vars", "__dict__", "asdict", "astuple"}
_MODULE_STATE = {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
}
_MODULE_PLUMBING = set(vars(nn.Module())) - _MODULE_STATE
_LARGEST_CONTAINER = 10_000  # beyond these sizes, only the length or the identity is watched
_LARGEST_ARRAY_BYTES = 1 << 20
_MISSING = object()


class _Probe(NamedTuple):
    path: str
    read: Callable[[], Any]
    value: Any
    restore: Callable[[], Any] | None


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_same, a, b)))
    return isinstance(a, _SCALARS) and bool(a == b)


def _names_in(code: types.CodeType) -> set[str]:
    """Attributes and globals that the code names. Strings count, for `getattr`."""
    names = {*code.co_names, *(const for const in code.co_consts if isinstance(const, str))}
    return names.union(*(_names_in(const) for const in code.co_consts if isinstance(const, types.CodeType)))


def _globals_in(code: types.CodeType) -> set[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname.endswith(("_GLOBAL", "_NAME"))}
    return names.union(*(_globals_in(const) for const in code.co_consts if isinstance(const, types.CodeType)))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("tandemrl.bridge")


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


class Watch:
    """The values reachable from `roots`, as they are now."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._names = {"forward"}
        known = -1
        while known != len(self._names):  # each name that turns up may open attributes that were passed over
            known = len(self._names)
            self.parameters: list[torch.Tensor] = []
            self.torch_generators = [torch.default_generator]
            self._probes: list[_Probe] = []
            self._generators: dict[str, Any] = {"random": random, "np.random": np.random}
            self._seen: dict[int, Any] = {}
            self._queue = deque(roots.items())
            while self._queue:
                self._visit(*self._queue.popleft())
        self._reads = [probe.read for probe in self._probes]
        self._values = [probe.value for probe in self._probes]
        self._random_states = {path: _generator_state(generator) for path, generator in self._generators.items()}

    def changed(self) -> str | None:
        """The path of a value that is no longer the same."""
        for index, (now, then) in enumerate(zip(map(operator.call, self._reads), self._values, strict=True)):
            if now is not then and not _same(now, then):
                return self._probes[index].path
        return None

    def drawn_from(self) -> str | None:
        """The path of a Python or NumPy random generator that has been used."""
        for path, state in self._random_states.items():
            with np.printoptions(threshold=10_000):
                if repr(_generator_state(self._generators[path])) != repr(state):
                    return path
        return None

    def restore(self) -> None:
        for probe in self._probes:
            if probe.restore and not _same(probe.read(), probe.value):
                probe.restore()
        for path, state in self._random_states.items():
            _set_generator_state(self._generators[path], state)

    def _probe(self, path: str, read: Callable[[], Any], restore: Callable[[], Any] | None = None) -> Any:
        self._probes.append(_Probe(path, read, value := read(), restore))
        return value

    def _follow(self, path: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        value: Any = self._probe(path, read, lambda: write(value))
        self._queue.append((path, value))

    def _follow_keys(self, prefix: str, mapping: Any, keys: Iterable[str]) -> None:
        for key in sorted(keys):
            self._follow(
                prefix + key, functools.partial(mapping.get, key, _MISSING), functools.partial(mapping.__setitem__, key)
            )

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, str) and "getattr" in self._names:
            self._names.add(value)
        if isinstance(value, _SCALARS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self._visit_tensor(path, value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _LARGEST_ARRAY_BYTES:
                self._probe(path, value.tobytes, functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            if not isinstance(value, random.SystemRandom):
                self._generators[path] = value
        elif isinstance(value, torch.Generator):
            self.torch_generators.append(value)
        elif isinstance(value, gymnasium.Space):
            if "sample" in self._names:
                self._queue += [(path, value.np_random), (path, getattr(value, "spaces", None))]
            self._visit_object(path, value)
        elif isinstance(value, TensorDictBase):
            for key, tensor in zip(
                value.keys(),
                self._probe(path, lambda: tuple(value.values()), functools.partial(value.update, dict(value.items()))),
                strict=True,
            ):
                self._queue.append((f"{path}[{key!r}]", tensor))
        elif isinstance(value, dict | list | tuple | set | frozenset | deque):
            self._visit_container(path, value)
            if not is_library(type(value).__module__):
                self._visit_object(path, value)
        elif isinstance(value, UserDict | UserList | ChainMap):
            self._follow_keys(f"{path}.", vars(value), vars(value))
            self._queue.append((path, type(value)))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._queue += [(path, value.__func__), ("self", value.__self__)]
        elif isinstance(value, types.BuiltinMethodType):
            self._queue.append((path, value.__self__))
        elif isinstance(value, functools.partial):
            self._queue += [(path, value.func), (f"{path}.args", value.args), (f"{path}.keywords", value.keywords)]
        elif isinstance(value, property | staticmethod | classmethod):
            self._queue.append((path, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._follow_keys(f"{path}.", vars(value), self._names & vars(value).keys())
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, torch.optim.Optimizer) and optimizers.is_followed(value):
            self._visit_optimizer(path, value)
        else:
            self._visit_object(path, value)

    def _visit_tensor(self, path: str, tensor: torch.Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise LoweringError(f"Cannot lower `{path}`, which has no shape yet. Call its module once first.")
        if tensor.layout == torch.strided:
            self._probe(path, tensor.data_ptr)
        if tensor.is_leaf and tensor.is_floating_point():
            read = functools.partial(getattr, tensor, "requires_grad")
            self._probe(f"{path}.requires_grad", read, functools.partial(tensor.requires_grad_, read()))
        if tensor.requires_grad and tensor.is_leaf:
            self.parameters.append(tensor)
            for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                read = functools.partial(getattr, tensor, hooks)
                self._queue.append((f"a hook of {path}", self._probe(f"a hook of {path}", read)))

    def _visit_container(self, path: str, items: Any) -> None:
        if len(items) > _LARGEST_CONTAINER:
            self._probe(path, items.__len__)
            return
        is_dict = isinstance(items, dict)
        if not isinstance(items, tuple | frozenset):
            before, refill = (dict if is_dict else list)(items), getattr(items, "update", None) or items.extend
            read = (lambda: (*items, *items.values())) if is_dict else functools.partial(tuple, items)
            self._probe(path, read, lambda: (items.clear(), refill(before)))
        attributes = path.endswith(("._modules", "._parameters", "._buffers"))
        for key, item in items.items() if is_dict else enumerate(items):
            label = repr(key) if isinstance(key, _SCALARS) else "..."
            self._queue.append((f"{path.rpartition('.')[0]}.{key}" if attributes else f"{path}[{label}]", item))

    def _visit_function(self, function: types.FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if is_library(function.__globals__.get("__name__")):  # a decorator's wrapper, such as torch.no_grad()'s
            self._queue.append((code.co_name, getattr(function, "__wrapped__", None)))
            return
        self._names |= _names_in(code)
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self._follow(
                name, functools.partial(_cell_contents, cell), functools.partial(setattr, cell, "cell_contents")
            )
        self._follow_keys("", function.__globals__, _globals_in(code) & function.__globals__.keys())
        self._follow_keys(f"{code.co_name}.", vars(function), self._names & vars(function).keys())
        self._queue += [(f"a default of {code.co_name}", d) for d in (function.__defaults__, function.__kwdefaults__)]

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not is_library(base.__module__):
                special = {n for n, v in vars(base).items() if n.startswith("__") and isinstance(v, types.FunctionType)}
                for name in sorted(self._names & vars(base).keys() | special - _NOT_CALLED):
                    read = functools.partial(vars(base).get, name, _MISSING)
                    self._follow(f"{base.__name__}.{name}", read, functools.partial(setattr, base, name))

    def _visit_optimizer(self, path: str, optimizer: torch.optim.Optimizer) -> None:
        self._follow_keys(
            f"{path}.", vars(optimizer), ["state", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]
        )
        self._probe(f"{path}.param_groups", lambda: tuple(optimizer.param_groups))
        for group in optimizer.param_groups:
            self._probe(f"{path}.param_groups", functools.partial(optimizers.structure, group))
            # The lowered step follows hyperparameters by itself; a function that reads them on its own does not.
            named = self._names & group.keys() if "param_groups" in self._names else set()
            self._follow_keys(f"{path}.param_groups.", group, named | {"params"})

    def _visit_object(self, path: str, value: Any) -> None:
        kind = type(value)
        self._queue.append((path, kind))
        slots = getattr(kind, "__slots__", ()) if self._names & _READ_EVERY_ATTRIBUTE else ()
        for name in sorted(self._names.union(slots)):
            if isinstance(getattr(kind, name, None), types.MemberDescriptorType) and not name.startswith("__"):
                self._follow(
                    f"{path}.{name}",
                    functools.partial(getattr, value, name, _MISSING),
                    functools.partial(object.__setattr__, value, name),
                )
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict):
            return
        if _is_ours(kind):
            self._queue.append((path, attributes.get("__wrapped__")))
            self._queue += [(f"{path}.{n}", v) for n, v in attributes.items() if isinstance(v, gymnasium.Space)]
            return
        # Torch's own code is not searched for names, so all attributes of its classes count.
        from_torch = any(base.__module__.startswith("torch.") and base is not nn.Module for base in kind.__mro__)
        if from_torch or self._names & _READ_EVERY_ATTRIBUTE:
            watched = attributes.keys() - _MODULE_PLUMBING
        else:
            watched = attributes.keys() & (self._names | _MODULE_STATE)
        self._follow_keys(f"{path}.", attributes, watched)
        known, names = set(attributes), self._names
        self._probe(
            f"a new attribute of {path}",
            lambda: len(attributes) == len(known) or names.isdisjoint(attributes.keys() - known),
            lambda: [attributes.pop(name) for name in attributes.keys() - known],
        )
