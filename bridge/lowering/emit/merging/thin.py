"""Spells out the products and reductions that have a very short axis, so that XLA fuses them with their neighbours.

A call of cuBLAS is a kernel of its own, and so are the ops on either side of it. A layer with a few inputs or outputs
gains nothing from one, since it does only a few operations for each number that it reads or writes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.merging import limits

PAIRWISE: dict[str, Callable[..., jax.Array]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
"""Each reduction, and the op that combines two of its terms."""


def spelled_out(name: str, params: dict[str, Any], operands: Sequence[Any], members: int) -> Any:
    """The jaxpr to put in the place of an op on operands of these shapes and dtypes, or None."""
    if name == "dot_general" and all(x.ndim == 2 and x.dtype == jnp.float32 and x.size for x in operands):
        (left, right), (contracted, batched) = operands, params["dimension_numbers"]
        if len(contracted[0]) == 1 and not batched[0] and min(*left.shape, *right.shape) <= limits.SHORT_AXIS:
            axes, length = (*contracted[0], *contracted[1]), left.shape[contracted[0][0]]
            if length <= limits.SHORT_AXIS:
                return _traced(_outer_products, axes, left, right)
            if members * left.size * right.size // length <= limits.TERMS:
                return _traced(_summed_products, axes, left, right)
    elif name in (*PAIRWISE, "argmax", "argmin"):
        [x], axes = operands, tuple(params["axes"])
        if x.size and math.prod(x.shape[axis] for axis in axes) <= limits.SHORT_AXIS and x.dtype.itemsize != 2:
            if name in PAIRWISE:
                return _traced(_reduction, (name, axes), x)
            return _traced(_position, (name, axes, params["index_dtype"]), x)
    return None


@functools.lru_cache(1024)
def _traced(function: Callable[..., jax.Array], options: tuple[Any, ...], *operands: Any) -> Any:
    return jax.make_jaxpr(functools.partial(function, *options))(*operands)


def _outer_products(left_axis: int, right_axis: int, left: jax.Array, right: jax.Array) -> jax.Array:
    """A product along short axes, such as a first layer's."""
    pairs = zip(_along((left_axis,), left), _along((right_axis,), right), strict=True)
    return functools.reduce(lax.add, (x[:, None] * y[None] for x, y in pairs))


def _summed_products(left_axis: int, right_axis: int, left: jax.Array, right: jax.Array) -> jax.Array:
    """A product with few rows or columns. The larger matrix is read in the order in which it lies in memory."""
    axis = left_axis if left.size >= right.size else right_axis
    left, right = (x if own == axis else _transposed(x) for x, own in ((left, left_axis), (right, right_axis)))
    return (left[:, None] * right[None]).sum(2) if axis else (left[:, :, None] * right[:, None]).sum(0)


def _transposed(x: jax.Array) -> jax.Array:
    """`x.T` for a thin matrix, which XLA would give a kernel of its own."""
    axis = x.shape.index(min(x.shape))
    return jnp.stack(_along((axis,), x), 1 - axis)


def _along(axes: tuple[int, ...], x: jax.Array) -> list[jax.Array]:
    """The parts of `x` that a reduction over these axes combines."""
    parts = [x]
    for axis in sorted(axes, reverse=True):
        parts = [lax.index_in_dim(part, at, axis, keepdims=False) for part in parts for at in range(x.shape[axis])]
    return parts


def _reduction(name: str, axes: tuple[int, ...], x: jax.Array) -> jax.Array:
    return functools.reduce(PAIRWISE[name], _along(axes, x))


def _position(name: str, axes: tuple[int, ...], dtype: Any, x: jax.Array) -> jax.Array:
    """Of equal values the first wins, and NaN beats any number."""
    best, *others = _along(axes, x)
    position = jnp.zeros(best.shape, dtype)
    for at, value in enumerate(others, 1):
        wins = (value > best if name == "argmax" else value < best) | (jnp.isnan(value) & ~jnp.isnan(best))
        best, position = jnp.where(wins, value, best), jnp.where(wins, jnp.asarray(at, dtype), position)
    return position
