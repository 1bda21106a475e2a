"""Torch's strided storages, played by immutable JAX arrays.

Reads and writes become reshapes, slices and transposes wherever the strides allow it, since XLA folds those into their
neighbours. Any other window is gathered or scattered.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from tandemrl.bridge.interop.dlpack import NARROWED
from tandemrl.bridge.lowering.graph import Layout, Ref


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(NARROWED.get(dtype, dtype)).removeprefix("torch."))


def _axes(layout: Layout) -> list[int]:
    """The axes that move through memory, outermost first."""
    moving = [axis for axis, size in enumerate(layout.shape) if size > 1 and layout.stride[axis]]
    return sorted(moving, key=lambda axis: -layout.stride[axis])


def _box(layout: Layout, size: int) -> tuple[list[int], list[int], list[int]] | None:
    """A shape for the whole buffer in which the window is a box, with that box's corner and extent."""
    axes = _axes(layout)
    strides = [layout.stride[axis] for axis in axes] + [1]
    extent = [layout.shape[axis] for axis in axes] + [1]
    shape, corner, outer = [], [], size
    for stride, length in zip(strides, extent, strict=True):
        start = layout.offset % outer // stride
        if outer % stride or start + length > outer // stride:
            return None
        shape.append(outer // stride)
        corner.append(start)
        outer = stride
    return shape, corner, extent


def _addresses(layout: Layout) -> jax.Array:
    steps = (lax.broadcasted_iota(np.int32, layout.shape, axis) * stride for axis, stride in enumerate(layout.stride))
    return jnp.asarray(sum(steps, layout.offset))


def _in_memory_order(value: jax.Array, layout: Layout) -> jax.Array:
    axes = _axes(layout)
    return lax.transpose(value, axes + [axis for axis in range(value.ndim) if axis not in axes])


def _reshape(value: jax.Array, shape: list[int] | tuple[int, ...]) -> jax.Array:
    return lax.reshape(value, tuple(shape))


class Memory:
    """The current value of every buffer, kept in the shape of the tensor that last filled it."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._sizes = sizes
        self._values: dict[int, tuple[jax.Array, Layout]] = {}

    def read(self, ref: Ref) -> jax.Array:
        layout = ref.layout
        if 0 in layout.shape:
            return jnp.zeros(layout.shape, jax_dtype(ref.dtype))
        value, stored = self._values[ref.buffer]
        if stored == layout:
            return value
        value = _in_memory_order(value, stored)
        box = _box(layout, value.size)
        if box is None:
            return value.reshape(-1)[_addresses(layout)]
        shape, corner, extent = box
        if extent != shape:
            value = lax.slice(_reshape(value, shape), corner, np.add(corner, extent).tolist())
        axes = _axes(layout)
        if axes != sorted(axes):
            value = lax.transpose(_reshape(value, extent[:-1]), np.argsort(axes).tolist())
        value = _reshape(value, [size if axis in axes else 1 for axis, size in enumerate(layout.shape)])
        return value if value.shape == layout.shape else lax.broadcast_in_dim(value, layout.shape, range(value.ndim))

    def write(self, ref: Ref, value: jax.Array) -> None:
        layout, size = ref.layout, self._sizes[ref.buffer]
        if 0 in layout.shape:
            return
        if math.prod(layout.shape) == size:
            self._values[ref.buffer] = value, layout
            return
        flat = Layout((size,), (1,), 0)
        old = _in_memory_order(*self._values.get(ref.buffer) or (jnp.zeros(size, value.dtype), flat))
        if box := _box(layout, size):
            shape, corner, extent = box
            new = lax.dynamic_update_slice(
                _reshape(old, shape), _reshape(_in_memory_order(value, layout), extent), corner
            )
        else:
            new = old.reshape(-1).at[_addresses(layout)].set(value)
        self._values[ref.buffer] = new.reshape(-1), flat
