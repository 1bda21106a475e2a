"""What a jitted function does to its arguments: assignments to their containers, and writes to memory they share."""

import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tandemrl.bridge.interop import trees

_Key = tuple[bool, Any]  # whether it is an attribute, and its name, key or index
Edit = tuple[int, list[_Key], dict[_Key, Any]]
"""A container's position among the arguments, the entries that it lost, and those that were assigned."""


class Containers:
    """The containers in a function's arguments, with what each holds now."""

    def __init__(self, arguments: Any, spec: trees.TreeSpec) -> None:
        self._containers = list(_containers(arguments, spec))
        self._entries = [_entries(container) for container in self._containers]

    def edits(self) -> list[Edit]:
        """The assignments that have been made since."""
        edits = []
        for index, (container, before) in enumerate(zip(self._containers, self._entries, strict=True)):
            edit = _edit(index, before, _entries(container))
            if edit is not None:
                edits.append(edit)
        return edits

    def apply(self, edits: list[Edit]) -> None:
        """Makes the assignments that the function made to its own copy of these containers."""
        for index, removed, assigned in edits:
            container = self._containers[index]
            for is_attribute, key in reversed(removed):
                if is_attribute:
                    object.__delattr__(container, key)
                else:
                    del container[key]
            for (is_attribute, key), value in assigned.items():
                if is_attribute:
                    object.__setattr__(container, key, value)
                elif isinstance(container, list) and key == len(container):
                    container.append(value)
                else:
                    container[key] = value

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A context after which the containers hold what they did at first."""
        try:
            yield
        finally:
            for index, (container, before) in enumerate(zip(self._containers, self._entries, strict=True)):
                edit = _edit(index, _entries(container), before)
                if edit is not None and not _makes_its_entries(container):
                    self.apply([edit])


def _containers(tree: Any, spec: trees.TreeSpec) -> Iterator[Any]:
    if isinstance(spec, trees.Branch):
        yield tree
        entries = _entries(tree)
        keys = [*((False, key) for key in spec.keys), *((True, name) for name in spec.attributes)]
        for key, child in zip(keys, spec.children, strict=True):
            yield from _containers(entries.get(key), child)


def _entries(container: Any) -> dict[_Key, Any]:
    items = {(False, key): value for key, value in trees.items_of(container).items()}
    return items | {(True, name): value for name, value in trees.attributes_of(container).items()}


def _edit(index: int, before: dict[_Key, Any], after: dict[_Key, Any]) -> Edit | None:
    removed = [key for key in before if key not in after]
    assigned = {key: value for key, value in after.items() if key not in before or before[key] is not value}
    return (index, removed, assigned) if removed or assigned else None


def _makes_its_entries(container: Any) -> bool:
    """A lazy stack of TensorDicts, say, gives new tensors at each look."""
    return isinstance(container, TensorDictBase) and not isinstance(container, TensorDict)


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have an element in the same memory. Two columns of one matrix have not."""
    if a.device != b.device or not a.numel() or not b.numel():
        return False
    one, other = a.untyped_storage(), b.untyped_storage()
    if one.data_ptr() + one.nbytes() <= other.data_ptr() or other.data_ptr() + other.nbytes() <= one.data_ptr():
        return False
    return np.shares_memory(_addresses(a), _addresses(b))


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of a tensor's elements may lie in the same memory, as after `expand` or `unfold`."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array at the tensor's addresses. It must never be read, since they may be a GPU's."""
    width = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(width * stride for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
