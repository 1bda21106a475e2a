"""Splits nested torch data into its tensors and a hashable spec, and puts it together again.

Dicts, lists, tuples, dataclasses and TensorDicts are containers, and so are their subclasses. They are rebuilt with
their own type and attributes but without calling their constructor, which may have work to do only once.
"""

import dataclasses
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from tandemrl._errors import InputError


class Static:
    """A value that is not a tensor. Two are equal if type and value are, or if they hold one unhashable object."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key: tuple[Any, ...]
        if type(value) is float:
            self.key = (float, value.hex())  # tells -0.0 from 0.0, and makes NaN equal to itself
            return
        try:
            self.key = (type(value), hash(value), value)
        except TypeError:
            self.key = (type(value), id(value))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key


class Branch(NamedTuple):
    """A container, without its tensors."""

    kind: type
    keys: tuple[Any, ...]
    """The keys or indices of its items."""
    children: tuple["TreeSpec", ...]
    """The specs of its items, then those of its attributes."""
    attributes: tuple[str, ...] = ()
    details: Hashable = None
    """What else it takes to rebuild a container of this kind."""


TreeSpec = Branch | Static | None  # None stands for a tensor

_ITEMS_ARE_ATTRIBUTES = "items are attributes"  # a dict that has set `self.__dict__ = self`
_DERIVES_ATTRIBUTES = "derives attributes"  # a row of a dataclass whose `__post_init__` adds attributes


def flatten(tree: Any, drop_dims: int = 0) -> tuple[list[torch.Tensor], TreeSpec]:
    """The tensors of `tree` and its spec. With `drop_dims`, the spec is that of a row along so many leading axes."""
    tensors: list[torch.Tensor] = []

    def visit(node: Any) -> TreeSpec:
        kind = type(node)
        if isinstance(node, torch.Tensor):
            tensors.append(node)
            return None
        if kind is dict:
            return Branch(dict, tuple(node), tuple(map(visit, node.values())))
        if kind is tuple or kind is list:
            return Branch(kind, tuple(range(len(node))), tuple(map(visit, node)))
        if isinstance(node, TensorDictBase):
            items = dict(node.items())
            batch = (tuple(node.batch_size[drop_dims:]), tuple(node.names[drop_dims:]), node.device is not None)
            return Branch(TensorDict, tuple(items), tuple(map(visit, items.values())), (), batch)
        is_collection = isinstance(node, dict | list | tuple)
        if not is_collection and (not dataclasses.is_dataclass(kind) or isinstance(node, torch.nn.Module)):
            return Static(node)

        items, attributes = items_of(node), attributes_of(node)
        details: Hashable = None
        if isinstance(node, defaultdict):
            details = node.default_factory
        elif isinstance(node, dict) and instance_dict(node) is node:
            details = _ITEMS_ARE_ATTRIBUTES
        elif drop_dims and not is_collection and hasattr(kind, "__post_init__"):
            given = [field.name for field in dataclasses.fields(kind) if field.init]
            if attributes.keys() > set(given):
                attributes = {name: attributes[name] for name in given}
                details = _DERIVES_ATTRIBUTES
        count = len(tensors)
        children = tuple(map(visit, (*items.values(), *attributes.values())))
        if is_collection or len(tensors) > count:
            return Branch(kind, tuple(items), children, tuple(attributes), details)
        return Static(node)

    return tensors, visit(tree)


def unflatten(spec: TreeSpec, leaves: Iterable[Any], lead: tuple[int, ...] = ()) -> Any:
    """The inverse of `flatten`. `lead` goes in front of TensorDict batch sizes."""
    return _build(spec, iter(leaves), lead)


def statics(spec: TreeSpec) -> list[Any]:
    """The values in a spec that are not tensors."""
    if isinstance(spec, Branch):
        return [value for child in spec.children for value in statics(child)]
    return [] if spec is None else [spec.value]


def kinds(spec: TreeSpec) -> list[type]:
    """The classes of the containers in a spec."""
    return [spec.kind, *(kind for child in spec.children for kind in kinds(child))] if isinstance(spec, Branch) else []


def derives_attributes(spec: TreeSpec) -> bool:
    """Whether rebuilding a row runs a dataclass's constructor, which adds attributes that the spec does not have."""
    if not isinstance(spec, Branch):
        return False
    return spec.details is _DERIVES_ATTRIBUTES or any(map(derives_attributes, spec.children))


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """A copy of `tree` in which each tensor is replaced by `function(tensor)`."""
    tensors, spec = flatten(tree)
    return unflatten(spec, map(function, tensors))


def items_of(container: Any) -> dict[Any, Any]:
    """What a container stores under keys or indices, past any `__getitem__` of a subclass."""
    if isinstance(container, TensorDictBase | OrderedDict):
        return dict(container.items())
    if isinstance(container, dict):
        return dict(dict.items(container))
    return dict(enumerate(container)) if isinstance(container, list | tuple) else {}


def attributes_of(container: Any) -> dict[str, Any]:
    """What a container stores as attributes, in its `__dict__` or in slots."""
    if isinstance(container, TensorDictBase):
        return {}
    stored = instance_dict(container)
    attributes = {} if stored is container else dict(stored)
    for base in type(container).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(container, name):
                    attributes[name] = slot.__get__(container)
    return attributes


def instance_dict(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, past any `__getattr__` of its class. It is empty if the object has none."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _build(spec: TreeSpec, leaves: Iterator[Any], lead: tuple[int, ...]) -> Any:
    if spec is None:
        return next(leaves)
    if isinstance(spec, Static):
        return spec.value
    kind: Any = spec.kind
    values = [_build(child, leaves, lead) for child in spec.children]
    if kind is tuple or kind is list:
        return kind(values)
    items = dict(zip(spec.keys, values, strict=False))
    if kind is dict:
        return items
    if kind is TensorDict:
        return _build_tensordict(items, lead, spec.details)
    attributes = dict(zip(spec.attributes, values[len(items) :], strict=True))
    if spec.details is _DERIVES_ATTRIBUTES:
        return _construct_row(kind, attributes)
    container = _build_subclass(kind, items, spec.details)
    for name, value in attributes.items():
        object.__setattr__(container, name, value)
    return container


def _build_tensordict(items: dict[str, Any], lead: tuple[int, ...], details: Any) -> TensorDict:
    batch_size, names, has_device = details
    devices = (value.device for value in items.values() if isinstance(value, torch.Tensor | TensorDictBase))
    all_names: Any = [None] * len(lead) + list(names)
    return TensorDict(
        items,
        batch_size=lead + batch_size,
        device=next(devices, None) if has_device else None,
        names=all_names if any(names) else None,
    )


def _build_subclass(kind: Any, items: dict[Any, Any], details: Any) -> Any:
    container: Any
    if issubclass(kind, tuple):
        try:
            return tuple.__new__(kind, items.values())
        except TypeError:  # one that is written in C, such as torch.Size or the result of torch.max
            return kind(list(items.values()))
    if issubclass(kind, list):
        container = list.__new__(kind)
        list.extend(container, items.values())
        return container
    if not issubclass(kind, dict):
        return object.__new__(kind)
    base: Any = next(base for base in (OrderedDict, defaultdict, dict) if issubclass(kind, base))
    container = base.__new__(kind)
    for key, value in items.items():
        base.__setitem__(container, key, value)
    if base is defaultdict:
        container.default_factory = details
    elif details is _ITEMS_ARE_ATTRIBUTES:
        object.__setattr__(container, "__dict__", container)
    return container


def _construct_row(kind: type, fields: dict[str, Any]) -> Any:
    """Only the constructor knows what an attribute such as `size = len(obs)` is for one row."""
    row = kind(**fields)
    for name, value in fields.items():
        if isinstance(value, torch.Tensor) and getattr(row, name) is not value:
            raise InputError(
                f"Cannot take a row of {kind.__name__}: its __post_init__ both adds attributes, which each row needs "
                f"anew, and changes `{name}`, which must happen only once. Make those attributes fields or properties."
            )
    return row
