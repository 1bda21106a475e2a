"""Lays many arrays end to end in a few flat ones, since each array that a program takes or returns has a fixed cost."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch import Tensor

from tandemrl.bridge.interop import devices
from tandemrl.bridge.interop.dlpack import ALIGNMENT, export_array

WORD = np.dtype(np.int32)
"""The dtype of the carrier that holds the bits of all arrays with four bytes an element."""
LARGE_BYTES = 32 << 10
"""From this size on, an array costs less to hand over by itself than to copy."""


class _Place(NamedTuple):
    """Where one array lies: in which carrier, and between which of its elements."""

    carrier: int
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: np.dtype
    alone: bool


class Packing:
    """The layout of some arrays in flat ones, the carriers: one for all 32-bit dtypes, and one for each other dtype.

    Args:
        arrays: Anything with the shapes and dtypes of the arrays. Within a carrier they keep this order.
        alone_from: An array of this many bytes or more is a carrier itself, and so is never copied.
        aligned: Starts each array on a boundary at which JAX can take it back without a copy.

    Attributes:
        carriers: The shape and dtype of each carrier.
    """

    def __init__(self, arrays: Sequence[Any], *, alone_from: float = math.inf, aligned: bool = False) -> None:
        self.carriers: list[jax.ShapeDtypeStruct] = []
        self._places: list[_Place] = []
        by_dtype: dict[np.dtype, int] = {}
        small = [array for array in arrays if math.prod(array.shape) * np.dtype(array.dtype).itemsize < alone_from]
        company = Counter(_carried(np.dtype(array.dtype)) for array in small)
        for array in arrays:
            shape, dtype, size = tuple(array.shape), np.dtype(array.dtype), math.prod(array.shape)
            if size * dtype.itemsize >= alone_from or company[_carried(dtype)] == 1:
                self._places.append(_Place(len(self.carriers), 0, size, shape, dtype, alone=True))
                self.carriers.append(jax.ShapeDtypeStruct(shape, dtype))
                continue
            carried = _carried(dtype)
            if carried not in by_dtype:
                by_dtype[carried] = len(self.carriers)
                self.carriers.append(jax.ShapeDtypeStruct((0,), carried))
            carrier = by_dtype[carried]
            start = self.carriers[carrier].size
            if aligned:
                start += -start % (ALIGNMENT // dtype.itemsize)
            self._places.append(_Place(carrier, start, start + size, shape, dtype, alone=False))
            self.carriers[carrier] = jax.ShapeDtypeStruct((start + size,), carried)
        self._numpy_has_them = all(place.dtype.isbuiltin == 1 for place in self._places)  # it lacks bfloat16

    def pack(self, arrays: Sequence[Any]) -> list[Any]:
        """The carriers of these arrays, which are JAX's inside a program and NumPy's outside."""
        join = np.concatenate if all(isinstance(array, np.ndarray) for array in arrays) else jnp.concatenate
        parts: list[list[Any]] = [[] for _ in self.carriers]
        filled = [0] * len(self.carriers)
        for place, array in zip(self._places, arrays, strict=True):
            carried = self.carriers[place.carrier].dtype
            if place.start > filled[place.carrier]:
                parts[place.carrier].append(np.zeros(place.start - filled[place.carrier], carried))
            parts[place.carrier].append(array if place.alone else _as_bits(array.reshape(-1), carried))
            filled[place.carrier] = place.stop
        return [join(group) if len(group) > 1 else group[0] for group in parts]

    def unpack(self, carriers: Sequence[Any]) -> list[Any]:
        """The arrays in these carriers, which are JAX's inside a program and NumPy's outside."""
        return [self.take(carriers, index) for index in range(len(self._places))]

    def take(self, carriers: Sequence[Any], index: int) -> Any:
        """One of the arrays that `unpack` gives."""
        carrier, start, stop, shape, dtype, alone = self._places[index]
        return carriers[carrier] if alone else _as_bits(carriers[carrier][start:stop], dtype).reshape(shape)

    def take_row(self, carriers: Sequence[jax.Array], index: int, row: jax.Array) -> jax.Array:
        """One row of an array, inside a program. The other rows are not touched."""
        carrier, start, _, shape, dtype, alone = self._places[index]
        if alone:
            return lax.dynamic_index_in_dim(carriers[carrier], row, keepdims=False, allow_negative_indices=False)
        size = math.prod(shape[1:])
        flat = lax.dynamic_slice_in_dim(carriers[carrier], start + row * size, size, allow_negative_indices=False)
        return _as_bits(flat, dtype).reshape(shape[1:])

    def views(self, carriers: Sequence[Tensor]) -> list[Tensor]:
        """The arrays, as views of carriers that are torch tensors."""
        return [
            carriers[carrier] if alone else carriers[carrier][start:stop].view(torch_dtype(dtype)).view(shape)
            for carrier, start, stop, shape, dtype, alone in self._places
        ]

    def export(self, carriers: Sequence[jax.Array], device: torch.device) -> list[Tensor]:
        """The arrays as tensors on the carriers' memory.

        Each has a storage of its own. Views would share autograd's count of writes, and `torch.save` of one would
        write them all.
        """
        tensors = [export_array(carrier) for carrier in carriers]
        if len(tensors) == len(self._places):
            return tensors
        if devices.is_asynchronous(device) or not self._numpy_has_them:
            return [torch.from_dlpack(torch.utils.dlpack.to_dlpack(view)) for view in self.views(tensors)]
        memory = [tensor.numpy() for tensor in tensors]  # NumPy's views take a third of the time
        return [
            tensors[carrier]
            if alone
            else torch.from_numpy(np.ndarray(shape, dtype, memory[carrier], start * dtype.itemsize))
            for carrier, start, _, shape, dtype, alone in self._places
        ]


class TreePacking(Packing):
    """A `Packing` of the leaves of a pytree, which is given like the trees that it will pack."""

    def __init__(self, tree: Any, *, aligned: bool = False) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        super().__init__(leaves, alone_from=LARGE_BYTES, aligned=aligned)

    def pack_tree(self, tree: Any) -> list[Any]:
        """`pack`, for a tree."""
        return self.pack(jax.tree.leaves(tree))

    def unpack_tree(self, carriers: Sequence[Any]) -> Any:
        """`unpack`, as a tree."""
        return jax.tree.unflatten(self._structure, self.unpack(carriers))

    def export_tree(self, carriers: Sequence[jax.Array], device: torch.device) -> Any:
        """`export`, as a tree."""
        return jax.tree.unflatten(self._structure, self.export(carriers, device))


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """Torch's dtype of the same name."""
    return getattr(torch, dtype.name)


def _carried(dtype: np.dtype) -> np.dtype:
    return WORD if dtype.itemsize == WORD.itemsize else dtype


def _as_bits(array: Any, dtype: np.dtype) -> Any:
    """The array's bits, read as another dtype of the same width."""
    if array.dtype == dtype:
        return array
    return array.view(dtype) if isinstance(array, np.ndarray) else lax.bitcast_convert_type(array, dtype)
