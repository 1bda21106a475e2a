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

SHORT = 8

_PAIRWISE: dict[str, Callable[..., jax.Array]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


def spelled_out(name: str, params: dict[str, Any], operands: Sequence[Any]) -> Any:
    """The jaxpr to put in the place of an op on operands of these shapes and dtypes, or None."""
    if name == "dot_general":
        contracted, batched = params["dimension_numbers"]
        are_matrices = all(x.ndim == 2 and x.dtype == jnp.float32 and x.size for x in operands)
        if are_matrices and len(contracted[0]) == 1 and not batched[0] and min(*operands[0].shape, *operands[1].shape) <= SHORT:
            return _traced(_product, (*contracted[0], *contracted[1]), *operands)
    elif name in _PAIRWISE or name in ("argmax", "argmin"):
        [x], axes = operands, tuple(params["axes"])
        if 0 < math.prod(x.shape[axis] for axis in axes) <= SHORT and x.size and x.dtype.itemsize != 2:
            if name in _PAIRWISE:
                return _traced(_reduction, (name, axes), x)
            return _traced(_position, (name, axes, params["index_dtype"]), x)
    return None


@functools.lru_cache(1024)
def _traced(function: Callable[..., jax.Array], options: tuple[Any, ...], *operands: Any) -> Any:
    return jax.make_jaxpr(functools.partial(function, *options))(*operands)


def _product(left_axis: int, right_axis: int, left: jax.Array, right: jax.Array) -> jax.Array:
    rows, length, columns = left.shape[1 - left_axis], left.shape[left_axis], right.shape[1 - right_axis]
    if length <= SHORT:
        pairs = zip(jnp.unstack(left, axis=left_axis), jnp.unstack(right, axis=right_axis), strict=True)
        return functools.reduce(lax.add, (x[:, None] * y[None] for x, y in pairs))
    # The sum runs along the larger matrix as that lies in memory, so that neighbouring threads read neighbours.
    if (left_axis if rows >= columns else right_axis) == 0:
        return (_turned(left, left_axis == 1)[:, :, None] * _turned(right, right_axis == 1)[:, None]).sum(0)
    return (_turned(left, left_axis == 0)[:, None] * _turned(right, right_axis == 0)[None]).sum(2)


def _turned(x: jax.Array, transposed: bool) -> jax.Array:
    """XLA would give a transpose a kernel of its own."""
    if not transposed:
        return x
    axis = x.shape.index(min(x.shape))
    return jnp.stack(jnp.unstack(x, axis=axis), 1 - axis)


def _along(axes: tuple[int, ...], x: jax.Array) -> list[jax.Array]:
    """The parts of `x` that a reduction over these axes combines."""
    parts = [x]
    for axis in sorted(axes, reverse=True):
        parts = [lax.index_in_dim(part, at, axis, keepdims=False) for part in parts for at in range(x.shape[axis])]
    return parts


def _reduction(name: str, axes: tuple[int, ...], x: jax.Array) -> jax.Array:
    return functools.reduce(_PAIRWISE[name], _along(axes, x))


def _position(name: str, axes: tuple[int, ...], dtype: Any, x: jax.Array) -> jax.Array:
    """Of equal values the first wins, and NaN beats any number."""
    best, *others = _along(axes, x)
    position = jnp.zeros(best.shape, dtype)
    for at, value in enumerate(others, 1):
        wins = (value > best if name == "argmax" else value < best) | (jnp.isnan(value) & ~jnp.isnan(best))
        best, position = jnp.where(wins, value, best), jnp.where(wins, jnp.asarray(at, dtype), position)
    return position
