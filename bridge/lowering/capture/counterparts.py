"""Which object of one function stands where another object stands in a second function."""

import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture.torch_compat import generator_id, storage_id

Value = TypeVar("Value")


class MismatchError(Exception):
    """Two functions are not known to do the same work, so each needs a recording of its own."""


class Counterparts:
    """A one-to-one map from the objects of a recorded function to another function's. An object may be its own.

    Attributes:
        objects: Each counterpart, by the id of the recorded function's object.
    """

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}  # by the counterpart's id
        self._generators: dict[int, torch.Generator] = {}
        self._storages: dict[int, int] = {}
        self._original_storages: dict[int, int] = {}
        self._on_storage: dict[tuple[int, Any], Tensor] = {}

    def __contains__(self, original: Any) -> bool:
        return id(original) in self.objects

    def pair(self, original: Any, counterpart: Any) -> bool:
        """Notes a pair, and returns whether it is new. Tensors must be laid out alike, and share memory alike."""
        if id(original) in self.objects or id(counterpart) in self._originals:
            if self._originals.get(id(counterpart)) is not original:
                raise MismatchError
            return False
        self.objects[id(original)], self._originals[id(counterpart)] = counterpart, original
        if isinstance(original, torch.Generator):
            self._generators[generator_id(original)] = counterpart
        elif isinstance(original, Tensor):
            if type(counterpart) is not type(original) or _form(original) != _form(counterpart):
                raise MismatchError
            ours, theirs = storage_id(original), storage_id(counterpart)
            if self._storages.setdefault(ours, theirs) != theirs:
                raise MismatchError
            if self._original_storages.setdefault(theirs, ours) != ours:
                raise MismatchError
            self._on_storage[ours, original.dtype] = counterpart
        return True

    def pair_all(self, originals: Iterable[Tensor], counterparts: Iterable[Tensor]) -> None:
        """`pair`, for each place of two lists."""
        for original, counterpart in itertools.zip_longest(originals, counterparts):
            self.pair(original, counterpart)

    def of(self, original: Value) -> Value:
        """An object's counterpart."""
        return self.by_id(id(original))

    def by_id(self, number: int) -> Any:
        """The counterpart of the object with this id."""
        if number not in self.objects:
            raise MismatchError
        return self.objects[number]

    def generator(self, original: torch.Generator | None) -> torch.Generator | None:
        """A draw's generator, which may be another Python object than the one that was paired."""
        if original is None:
            return None
        return self._generators.get(generator_id(original), original)

    def or_copy(self, tensor: Tensor) -> Tensor:
        """A tensor's counterpart. For one that the recording itself has made, that is a new copy."""
        if tensor not in self:
            self.pair(tensor, tensor.clone())
        return self.of(tensor)

    def view(self, tensor: Tensor) -> Tensor:
        """The same window on the counterpart of a tensor's memory."""
        base = self._on_storage.get((storage_id(tensor), tensor.dtype))
        if base is None:
            raise MismatchError
        return base.data.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _form(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout != torch.strided:
        raise MismatchError
    window = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return window, tensor.dtype, tensor.device, tensor.requires_grad
