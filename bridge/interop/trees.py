"""Splits nested torch data into its tensors and a hashable spec, and puts it together again."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase


class Static:
    """A value that is not a tensor. Two are equal if type and value are, or if they hold one unhashable object."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._key = (type(value), hash(value), value)
        except TypeError:
            self._key = (type(value), id(value), None)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...]
    children: tuple["TreeSpec", ...]
    batch_size: tuple[int, ...] = ()


TreeSpec = Branch | Static | None  # None stands for a tensor


def flatten(tree: Any, drop_dims: int = 0) -> tuple[list[torch.Tensor], TreeSpec]:
    """The tensors of `tree` and its spec. `drop_dims` leading dimensions are left out of TensorDict batch sizes."""
    tensors: list[torch.Tensor] = []

    def visit(node: Any) -> TreeSpec:
        if isinstance(node, torch.Tensor):
            tensors.append(node)
            return None
        if isinstance(node, TensorDictBase):
            keys, values = zip(*node.items(), strict=True) if len(node.keys()) else ((), ())
            return Branch(TensorDict, keys, tuple(map(visit, values)), tuple(node.batch_size[drop_dims:]))
        if isinstance(node, dict):
            return Branch(dict, tuple(node), tuple(map(visit, node.values())))
        if isinstance(node, list | tuple):
            return Branch(type(node), tuple(range(len(node))), tuple(map(visit, node)))
        if dataclasses.is_dataclass(node) and not isinstance(node, type | torch.nn.Module):
            before, names = len(tensors), tuple(field.name for field in dataclasses.fields(node))
            branch = Branch(type(node), names, tuple(visit(getattr(node, name)) for name in names))
            if len(tensors) > before:
                return branch
        return Static(node)

    return tensors, visit(tree)


def unflatten(spec: TreeSpec, leaves: Iterable[Any], lead: tuple[int, ...] = ()) -> Any:
    """The inverse of `flatten`. `lead` goes in front of TensorDict batch sizes."""
    return _build(spec, iter(leaves), lead)


def _build(spec: TreeSpec, leaves: Iterator[Any], lead: tuple[int, ...]) -> Any:
    if spec is None:
        return next(leaves)
    if isinstance(spec, Static):
        return spec.value
    kind: Any = spec.kind
    values = [_build(child, leaves, lead) for child in spec.children]
    if issubclass(kind, list | tuple):
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    items = dict(zip(spec.keys, values, strict=True))
    if kind is TensorDict:
        return TensorDict(items, batch_size=lead + spec.batch_size)
    return items if kind is dict else kind(**items)


def statics(spec: TreeSpec) -> list[Any]:
    """The values in an spec that are not tensors."""
    if isinstance(spec, Branch):
        return [value for child in spec.children for value in statics(child)]
    return [] if spec is None else [spec.value]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    tensors, spec = flatten(tree)
    return unflatten(spec, map(function, tensors))
