"""The kinds of object that hold a function's values: how each is read, guarded and put back."""

import contextlib
import ctypes
import functools
import inspect
import threading
import types
import warnings
import weakref
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.guarding.guards import MISSING, SCALARS, Guard, Role, with_recipe
from tandemrl.bridge.lowering.source import Origin, origin_of_class

BUFFERS: tuple[type, ...] = (bytearray, array, memoryview, ctypes.Array, ctypes.Structure, ctypes.c_int.__mro__[1])
"""The types that hold raw bytes. The last is the base of C's numbers, as in a `multiprocessing.Value`."""
WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType),
    *(functools.partial, property, staticmethod, classmethod, weakref.ref),
)
"""Python's own types that only hold a function or an object."""
LARGEST_CONTAINER = 10_000
LARGEST_ARRAY_BYTES = 1 << 20

_UNREADABLE = object()


@dataclass(eq=False)
class Scope:
    """Values under names: an object's attributes, or a class's or a module's variables."""

    prefix: str
    holder: Any
    """Their dict, or the class."""
    role: Role
    """That of a value which only libraries name."""
    owner: Origin = Origin.USER
    """Whose class or module it is. A library's functions are taken to stay as they are."""
    followed: set[str] = field(default_factory=set)

    @functools.cached_property
    def values(self) -> Mapping[str, Any]:
        """The values as they are now, by name."""
        return _variables(self.holder)


def _variables(holder: Any) -> Any:
    return vars(holder) if isinstance(holder, type) else holder


def _assign(holder: Any, name: str, value: Any) -> None:
    """Sets one value of a scope, or removes it if it is `MISSING`."""
    if isinstance(holder, type):
        type.__delattr__(holder, name) if value is MISSING else type.__setattr__(holder, name, value)
    elif value is MISSING:
        holder.pop(name, None)
    else:
        holder[name] = value


@with_recipe
def variable_guard(path: str, role: Role, holder: Any, name: str) -> Guard:
    """A guard on one value of a scope."""
    read = functools.partial(_variables(holder).get, name, MISSING)
    return Guard(path, role, read, functools.partial(_assign, holder, name))


@with_recipe
def new_names_guard(path: str, role: Role, holder: Any, known: frozenset[str], names: set[str]) -> Guard:
    """A guard against a scope's getting one of `names`, besides those that it is known to have."""
    values = _variables(holder)

    def added() -> tuple[str, ...]:
        return tuple(sorted((values.keys() - known) & names))

    def remove(kept: tuple[str, ...]) -> None:
        for name in set(added()) - set(kept):
            _assign(holder, name, MISSING)

    return Guard(path, role, added, remove, sized=values)


@with_recipe
def result_guard(path: str, role: Role, owner: Any, function: Callable[..., Any], *arguments: Any) -> Guard:
    """A guard on `function(owner, *arguments)`."""
    return Guard(path, role, functools.partial(function, owner, *arguments))


@with_recipe
def measure_guard(path: str, role: Role, owner: Any, method: str) -> Guard:
    """A guard on the number or shape that one of the owner's methods gives."""
    return Guard(path, role, getattr(owner, method), by_equality=True)


@with_recipe
def attribute_guard(path: str, role: Role, owner: Any, name: str, *default: Any) -> Guard:
    """A guard on an attribute that `setattr` can put back."""
    return Guard(path, role, functools.partial(getattr, owner, name, *default), functools.partial(setattr, owner, name))


def is_plain_data(value: Any) -> bool:
    """Whether a value is a number, a tensor or an array, or a flat container of those."""
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return all(issubclass(type(item), (*SCALARS, torch.Tensor, np.ndarray)) for item in items)


def wrapped_parts(path: str, wrapper: Any) -> dict[str, Any]:
    """What one of `WRAPPERS` holds, by path."""
    if isinstance(wrapper, types.MethodType):
        return {path: wrapper.__func__, "self": wrapper.__self__}
    if isinstance(wrapper, functools.partial):
        return {path: wrapper.func, f"{path}.args": wrapper.args, f"{path}.keywords": wrapper.keywords}
    if isinstance(wrapper, property):
        return {path: wrapper.fget, f"{path}.setter": wrapper.fset}
    if isinstance(wrapper, staticmethod | classmethod):
        return {path: wrapper.__func__}
    if isinstance(wrapper, weakref.ref):
        return {path: wrapper()}
    return {} if isinstance(wrapper.__self__, types.ModuleType) else {path: wrapper.__self__}


@with_recipe
def cell_guard(name: str, role: Role, cell: types.CellType) -> Guard:
    """A guard on one variable of a closure."""

    def read() -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # not assigned yet
            return MISSING

    def write(value: Any) -> None:
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    return Guard(name, role, read, write)


@with_recipe
def container_guard(path: str, role: Role, container: Any) -> Guard:
    """A guard on which objects a dict, list, set or deque holds, and in what order."""
    bases = (OrderedDict, dict, types.MappingProxyType)
    base: Any = next((base for base in bases if isinstance(container, base)), None)
    if base is not None:
        keys = base.keys(container)  # a subclass's own views might run its code at every call
        values = base.values(container)

        def write_items(flat: tuple[Any, ...]) -> None:
            container.clear()
            container.update(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True))

        writable = base is not types.MappingProxyType
        return Guard(
            path, role, lambda: (*keys, *values), write_items if writable else None, sized=keys, views=(keys, values)
        )

    def write(items: tuple[Any, ...]) -> None:
        container.clear()
        if isinstance(container, list | deque):
            container.extend(items)
        else:
            container.update(items)

    return Guard(path, role, functools.partial(tuple, container), write, sized=container, views=(container,))


@with_recipe
def tensordict_guard(path: str, role: Role, batch: TensorDictBase) -> Guard:
    """A guard on which tensors a TensorDict holds."""
    before = dict(batch.items())

    def write(_: Any) -> None:
        for key in set(batch.keys()) - before.keys():
            del batch[key]
        batch.update(before)

    return Guard(path, role, lambda: tuple(batch.values()), write)


def is_too_large(path: str, size: int, limit: int) -> bool:
    """Whether a value is left to the audit. An argument never is, since it is likely to change from call to call."""
    return size > limit and not path.startswith("<argument")


@with_recipe
def bytes_guard(path: str, role: Role, data: Any) -> Guard | None:
    """A guard on the contents of a NumPy array or one of `BUFFERS`, unless it is too large to read at every call."""
    if isinstance(data, np.ndarray):
        if is_too_large(path, data.nbytes, LARGEST_ARRAY_BYTES):
            return None
        before = data.copy()
        return Guard(path, role, data.tobytes, lambda _: np.copyto(data, before), by_equality=True)
    if is_too_large(path, memoryview(data).nbytes, LARGEST_ARRAY_BYTES):
        return None

    def write(value: bytes) -> None:
        if isinstance(data, bytearray | array):  # its length may have changed
            data[:] = value if isinstance(data, bytearray) else array(data.typecode, value)  # type: ignore[assignment]
        else:
            memoryview(data).cast("B")[:] = value

    return Guard(path, role, functools.partial(bytes, data), write, by_equality=True)


def tensor_guards(path: str, role: Role, tensor: Tensor, only_memory: bool) -> Iterator[Guard]:
    """Guards on which memory a tensor has, and on its shape and `requires_grad`. The program reads its contents."""
    if tensor.layout == torch.strided:
        yield measure_guard(path, role, tensor, "data_ptr")
        if not only_memory and not isinstance(tensor, torch.nn.Parameter):
            yield measure_guard(f"{path}.shape", role, tensor, "size")
    if not only_memory and tensor.is_leaf and tensor.is_floating_point():
        yield attribute_guard(f"{path}.requires_grad", role, tensor, "requires_grad")


def script_guards(path: str, role: Role, module: torch.jit.ScriptModule) -> Iterator[Guard]:
    """Guards on a TorchScript module's attributes. They live in C++, and its methods run there, unseen."""
    for name, part in module.named_modules():
        attributes = {"training"}
        for method in dir(part):
            graph = getattr(getattr(part, method, None), "inlined_graph", None) if method[:2] != "__" else None
            if graph is not None:
                attributes.update(node.s("name") for node in graph.findAllNodes("prim::GetAttr"))
        for attribute in sorted(attributes):
            if isinstance(getattr(part, attribute, MISSING), (*SCALARS, Tensor)):
                yield attribute_guard(".".join(filter(None, (path, name, attribute))), role, part, attribute, MISSING)


@with_recipe
def descriptor_guard(path: str, role: Role, owner: Any, name: str, is_slot: bool) -> Guard | None:
    """A guard on a slot or a C-level attribute, unless it cannot be read or C code makes it anew at each read."""
    value = _read_quietly(owner, name)
    read = functools.partial(getattr, owner, name, MISSING)
    if value is _UNREADABLE or not (is_slot or isinstance(value, SCALARS) or read() is value):
        return None

    def write(value: Any) -> None:
        assign = setattr if isinstance(owner, threading.local) else object.__setattr__
        with contextlib.suppress(AttributeError, TypeError):  # a C-level attribute may be read-only
            if value is MISSING:
                delattr(owner, name)
            else:
                assign(owner, name, value)

    return Guard(path, role, read, write)


def _read_quietly(owner: Any, name: str) -> Any:
    """An attribute's value. One that raises or is deprecated is `_UNREADABLE`: the function has not read it."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            value = getattr(owner, name, MISSING)
        except Exception:
            return _UNREADABLE
    return _UNREADABLE if caught else value


def stored_outside_dict(kind: type) -> dict[str, bool]:
    """The names of a class's slots and C-level attributes, each with whether it is a slot."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__[:-1]):
        found |= vars(base)
    return {
        name: type(descriptor) is types.MemberDescriptorType
        for name, descriptor in found.items()
        if type(descriptor) in (types.MemberDescriptorType, types.GetSetDescriptorType)
        and name not in ("__dict__", "__weakref__")
    }


def arrays_read_by_c(value: Any) -> list[str]:
    """The attributes through which an object that is partly written in C leads to arrays.

    No trace shows what C code reads, such as that of pandas, so these are guarded whether or not they are named.
    """
    descriptors = _descriptors_in_c(type(value))  # type: ignore[arg-type]
    if not descriptors:
        return []
    parts = dict(trees.instance_dict(value))
    for name, descriptor in descriptors.items():
        if type(descriptor) is types.GetSetDescriptorType:
            parts[name] = _read_quietly(value, name)
    kinds: dict[str, Any] = {name: type(part) for name, part in parts.items()}
    return [name for name, kind in kinds.items() if kind in (np.ndarray, tuple) or _descriptors_in_c(kind)]


@functools.lru_cache(maxsize=1024)
def _descriptors_in_c(kind: type) -> dict[str, Any]:
    """A class's attributes whose values a package computes in C."""

    def is_in_c(descriptor: Any) -> bool:
        if type(descriptor) is types.GetSetDescriptorType:
            return True
        getter = inspect.getattr_static(type(descriptor), "__get__", None)
        is_packages = origin_of_class(type(descriptor)) is Origin.PACKAGE
        return is_packages and type(getter) is types.WrapperDescriptorType and not callable(descriptor)

    bases = [base for base in kind.__mro__ if origin_of_class(base) is Origin.PACKAGE]
    return {name: item for base in bases for name, item in vars(base).items() if name[:2] != "__" and is_in_c(item)}
