"""Torch's strided storages, played by immutable JAX arrays.

Reads and writes become reshapes, slices and transposes wherever the strides allow it, since XLA folds those into their
neighbours. Any other window is gathered or scattered.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.lowering.graph import Layout, Ref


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
    """Each element's position in its buffer."""
    steps = (lax.broadcasted_iota(np.int32, layout.shape, axis) * stride for axis, stride in enumerate(layout.stride))
    return jnp.asarray(sum(steps, layout.offset))


def _in_memory_order(value: jax.Array, layout: Layout) -> jax.Array:
    """`value` with its axes in the order that they have in memory."""
    axes = _axes(layout)
    return lax.transpose(value, axes + [axis for axis in range(value.ndim) if axis not in axes])


def _footprint(layout: Layout) -> tuple[int, list[tuple[int, int]]]:
    """What two layouts share exactly when they differ only in the order of their axes, or in axes that stand still."""
    return layout.offset, [(layout.shape[axis], layout.stride[axis]) for axis in _axes(layout)]


def _arranged(value: jax.Array, layout: Layout) -> jax.Array:
    """The tensor with `layout`, from its elements in the order of memory."""
    axes = _axes(layout)
    if axes != sorted(axes):
        value = lax.transpose(_reshape(value, [layout.shape[axis] for axis in axes]), np.argsort(axes).tolist())
    value = _reshape(value, [size if axis in axes else 1 for axis, size in enumerate(layout.shape)])
    return value if value.shape == layout.shape else lax.broadcast_in_dim(value, layout.shape, range(value.ndim))


def _overwritten(whole: jax.Array, layout: Layout, value: jax.Array) -> jax.Array:
    """A buffer's elements, flat, after `value` is written to the window `layout`."""
    box = _box(layout, whole.size)
    if box is None:
        return whole.reshape(-1).at[_addresses(layout)].set(value)
    shape, corner, extent = box
    part = _reshape(_in_memory_order(value, layout), extent)
    return lax.dynamic_update_slice(_reshape(whole, shape), part, corner).reshape(-1)


def _reshape(value: jax.Array, shape: list[int] | tuple[int, ...]) -> jax.Array:
    return lax.reshape(value, tuple(shape))


class Memory:
    """The current value of every buffer, kept in the shape of the tensor that last filled it.

    Args:
        sizes: The number of elements in each buffer.
    """

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._sizes = sizes
        self._values: dict[int, tuple[jax.Array, Layout]] = {}

    def copy(self) -> "Memory":
        """A memory with the same values, whose writes do not reach this one."""
        other = Memory(self._sizes)
        other._values.update(self._values)
        return other

    def read(self, ref: Ref) -> jax.Array:
        """The present value of a tensor."""
        layout = ref.layout
        if 0 in layout.shape:
            return jnp.zeros(layout.shape, jax_dtype(ref.dtype))
        value, stored = self._values[ref.buffer]
        if stored == layout:
            return value
        if value.size < self._sizes[ref.buffer] and _footprint(stored) == _footprint(layout):
            return _arranged(_in_memory_order(value, stored), layout)
        value = self._whole(ref.buffer)
        box = _box(layout, value.size)
        if box is None:
            return value.reshape(-1)[_addresses(layout)]
        shape, corner, extent = box
        if extent != shape:
            value = lax.slice(_reshape(value, shape), corner, np.add(corner, extent).tolist())
        return _arranged(value, layout)

    def as_given(self, ref: Ref) -> Any:
        """What was last written to all of a buffer, whatever its form."""
        return self._values[ref.buffer][0]

    def write(self, ref: Ref, value: jax.Array) -> None:
        """Gives a tensor a new value, and so every tensor that shares memory with it."""
        layout, size = ref.layout, self._sizes[ref.buffer]
        if 0 in layout.shape:
            return
        # A tensor with gaps between its elements is kept without them, for as long as nothing else is in its buffer.
        previous = self._values.get(ref.buffer)
        if math.prod(layout.shape) == size or previous is None or previous[1] == layout:
            self._values[ref.buffer] = value, layout
        else:
            self._values[ref.buffer] = _overwritten(self._whole(ref.buffer), layout, value), Layout((size,), (1,), 0)

    def _whole(self, buffer: int) -> jax.Array:
        """All of a buffer's elements, in the order of memory."""
        value, stored = self._values[buffer]
        if value.size == self._sizes[buffer]:
            return _in_memory_order(value, stored)
        return _overwritten(jnp.zeros(self._sizes[buffer], value.dtype), stored, value)
