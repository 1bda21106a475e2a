"""Splits nested torch data into its tensors and a hashable outline, and puts it together again."""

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
    children: tuple["Outline", ...]
    batch_size: tuple[int, ...] = ()


Outline = Branch | Static | None  # None stands for a tensor


def flatten(tree: Any, drop_dims: int = 0) -> tuple[list[torch.Tensor], Outline]:
    """The tensors of `tree` and its outline. `drop_dims` leading dimensions are left out of TensorDict batch sizes."""
    tensors: list[torch.Tensor] = []

    def visit(node: Any) -> Outline:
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


def unflatten(outline: Outline, leaves: Iterable[Any], lead: tuple[int, ...] = ()) -> Any:
    """The inverse of `flatten`. `lead` goes in front of TensorDict batch sizes."""
    return _build(outline, iter(leaves), lead)


def _build(outline: Outline, leaves: Iterator[Any], lead: tuple[int, ...]) -> Any:
    if outline is None:
        return next(leaves)
    if isinstance(outline, Static):
        return outline.value
    kind: Any = outline.kind
    values = [_build(child, leaves, lead) for child in outline.children]
    if issubclass(kind, list | tuple):
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    items = dict(zip(outline.keys, values, strict=True))
    if kind is TensorDict:
        return TensorDict(items, batch_size=lead + outline.batch_size)
    return items if kind is dict else kind(**items)


def statics(outline: Outline) -> list[Any]:
    """The values in an outline that are not tensors."""
    if isinstance(outline, Branch):
        return [value for child in outline.children for value in statics(child)]
    return [] if outline is None else [outline.value]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    tensors, outline = flatten(tree)
    return unflatten(outline, map(function, tensors))
