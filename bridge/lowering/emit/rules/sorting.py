"""Sorting, order statistics and searching. As in torch, NaN sorts after every number."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.rules.pointwise import exact_quotient
from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Out, rule

# Up to this many values, comparing with all of them is faster than sorting and searching them.
_FEW_VALUES = 128


@rule("sort")
def _sort(out: Out, x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Array, Array]:
    if x.ndim == 0:
        return x, jnp.zeros((), jnp.int32)
    order = jnp.argsort(x, axis=dim, descending=descending, stable=True)
    return jnp.take_along_axis(x, order, dim), order


@rule("topk")
def _topk(out: Out, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, ...]:
    parts = _sort(out, x, dim, largest)
    return tuple(lax.slice_in_dim(part, 0, k, axis=dim % x.ndim) for part in parts) if x.ndim else parts


def _sorted_rows(out: Out, x: Array, dim: int) -> tuple[Array, Array]:
    """The sorted values and their places, with the axis `dim` moved to the end."""
    return _sort(out, jnp.moveaxis(jnp.atleast_1d(x), dim, -1))


def _at_rank(out: Out, rows: tuple[Array, Array], rank: Any) -> tuple[Array, ...]:
    """The value and the place that have a given rank in each of the sorted rows."""
    ranks = jnp.broadcast_to(rank, rows[0].shape[:-1])[..., None]
    return tuple(jnp.take_along_axis(part, ranks, -1).reshape(out.shape) for part in rows)


@rule("kthvalue")
def _kthvalue(out: Out, x: Array, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Array, ...]:
    return _at_rank(out, _sorted_rows(out, x, dim), k - 1)


def _median(skip_nan: bool, out: Out, x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values. Unless NaNs are skipped, it is the first NaN if there is one."""
    if dim is None:
        return _median(skip_nan, out, x.reshape(-1), 0)[0] if x.size else jnp.nan
    rows = _sorted_rows(out, x, dim)
    numbers = (~jnp.isnan(rows[0])).sum(-1)
    middle = jnp.maximum(numbers - 1, 0) // 2
    return _at_rank(out, rows, middle if skip_nan else jnp.where(numbers < rows[0].shape[-1], numbers, middle))


RULES["median"] = functools.partial(_median, False)
RULES["nanmedian"] = functools.partial(_median, True)


@rule("mode")
def _mode(out: Out, x: Array, dim: int = -1, keepdim: bool = False) -> tuple[Array, ...]:
    """The smallest of the most frequent values, with its last place."""
    values, _ = rows = _sorted_rows(out, x, dim)
    ranks = jnp.arange(values.shape[-1])
    run_starts = lax.cummax(jnp.where(values != jnp.roll(values, 1, -1), ranks, 0), values.ndim - 1)
    return _at_rank(out, rows, (ranks - run_starts).argmax(-1))


@rule("searchsorted")
def _searchsorted(
    out: Out,
    boundaries: Array,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if sorter is not None:
        boundaries = jnp.take_along_axis(boundaries, sorter, -1)
    count = boundaries.shape[-1]
    low, high = jnp.zeros(out.shape, jnp.int32), jnp.full(out.shape, count)
    for _ in range(count.bit_length()):  # a binary search, which unlike JAX's own places NaN as torch does
        middle = (low + high) // 2
        probe = boundaries[middle] if boundaries.ndim == 1 else jnp.take_along_axis(boundaries, middle, -1, mode="clip")
        beyond = probe > values if right or side == "right" else probe >= values
        low = jnp.where(beyond | (low == high), low, middle + 1)
        high = jnp.where(beyond, middle, high)
    return low


@rule("bucketize")
def _bucketize(out: Out, values: Any, boundaries: Array, **options: bool) -> Array:
    return _searchsorted(out, boundaries, values, right=options.get("right", False))


@rule("isin")
def _isin(out: Out, elements: Any, tests: Any, assume_unique: bool = False, invert: bool = False) -> Array:
    tests = jnp.ravel(tests)
    if tests.size <= _FEW_VALUES:
        return (jnp.asarray(elements)[..., None] == tests).any(-1) != invert
    tests = jnp.sort(tests)
    return (jnp.take(tests, jnp.searchsorted(tests, elements), mode="clip") == elements) != invert


@rule("histc")
def _histc(out: Out, x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    """Counts in equal bins from `min` to `max`. If those two are equal, the bins span the data."""
    x = x.reshape(-1).astype(jnp.float32)
    low, high = (x.min(), x.max()) if min == max and x.size else (jnp.float32(min), jnp.float32(max))
    margin = jnp.where(low == high, 1, 0)
    low, high = low - margin, high + margin
    places = jnp.minimum(exact_quotient((x - low) * bins, high - low).astype(jnp.int32), bins - 1)
    return jnp.zeros(bins, jnp.int32).at[jnp.where((x >= low) & (x <= high), places, bins)].add(1, mode="drop")
