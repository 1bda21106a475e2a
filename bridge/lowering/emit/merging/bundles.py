"""Arrays that travel as one, so that one kernel writes them all."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.interop.packing import WORD, Packing


def join(arrays: Sequence[Any]) -> jax.Array:
    """Arrays of one dtype, end to end."""
    return lax.concatenate([lax.reshape(x, (jnp.size(x),)) for x in arrays], 0)


def split(joined: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """The arrays that `join` was given."""
    bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    parts = (lax.slice(joined, [start], [stop]) for start, stop in bounds)
    return [lax.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


class Bundle:
    """Arrays of any dtypes, of which the small ones share a few. A flag for each env takes 32 bits, to be among them.

    Args:
        types: The arrays' shapes and dtypes.
        small: For each, whether it is small.
    """

    def __init__(self, types: Sequence[Any], small: Sequence[bool]) -> None:
        self._types, self._small = types, small
        self._packed = [
            jax.ShapeDtypeStruct(x.shape, WORD if x.dtype == bool and x.ndim <= 1 else x.dtype)
            for x in itertools.compress(types, small)
        ]
        self._packing = Packing(self._packed)

    def pack(self, arrays: Sequence[Any]) -> list[jax.Array]:
        """The large arrays, and then those that hold the small ones."""
        large = [jnp.asarray(x) for x, small in zip(arrays, self._small, strict=True) if not small]
        pairs = zip(itertools.compress(arrays, self._small), self._packed, strict=True)
        return large + self._packing.pack([jnp.asarray(x, packed.dtype) for x, packed in pairs])

    def unpack(self, packed: Sequence[jax.Array]) -> list[jax.Array]:
        """The arrays that `pack` was given."""
        large = iter(packed)
        held = iter(self._packing.unpack(packed[len(self._types) - len(self._packed) :]))
        return [
            next(held).astype(x.dtype) if small else next(large)
            for x, small in zip(self._types, self._small, strict=True)
        ]
