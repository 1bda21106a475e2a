"""Indexing and the shape ops that copy. Views need no rules.

An index that is out of range fails an assertion ahead of the op, so here it only has to stay inside the memory.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.rules.table import Array, Out, rule

# Along an axis this short, comparing with every position is faster: it fuses with other ops, where a gather does not.
_SHORT_AXIS = 32
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}


def _grid(index: Array, dim: int) -> tuple[Array, ...]:
    """The full coordinates that `gather` and `scatter` mean by `index`."""
    return tuple(
        index if axis == dim % index.ndim else lax.broadcasted_iota(jnp.int32, index.shape, axis)
        for axis in range(index.ndim)
    )


def _picks_one(x: Array, dim: int, index: Array) -> bool:
    """Whether `index` names one position on a short axis for each row of `x`, as an action does in Q-values."""
    return x.ndim > 0 and x.shape[dim] <= _SHORT_AXIS and index.shape == (*x.shape[:dim], 1, *x.shape[dim:][1:])


def _chosen(x: Array, dim: int, index: Array) -> Array:
    """A mask of the elements of `x` that such an `index` picks."""
    return lax.broadcasted_iota(index.dtype, x.shape, dim % x.ndim) == index


@rule("gather")
def _gather(out: Out, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if _picks_one(x, dim, index) and jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.where(_chosen(x, dim, index), x, 0).sum(dim, keepdims=True)
    x, index = jnp.atleast_1d(x, index)
    return x.at[_grid(index, dim)].get(mode="clip").reshape(out.shape)


def _scatter(x: Array, dim: int, index: Array, source: Any, how: str) -> Array:
    """Combines `source` into `x` with the method `how` of JAX's indexed updates."""
    if index.size == 0:
        return x
    if x.ndim == 0 or index.ndim == 0:
        return _scatter(jnp.atleast_1d(x), dim, jnp.atleast_1d(index), source, how).reshape(x.shape)
    source = jnp.asarray(source, x.dtype)
    if source.ndim:
        source = source[tuple(map(slice, index.shape))]
    if _picks_one(x, dim, index) and how in ("set", "add"):
        return jnp.where(_chosen(x, dim, index), source if how == "set" else x + source, x)
    return getattr(x.at[_grid(index, dim)], how)(source, mode="drop")


@rule("scatter")
def _scatter_set(out: Out, x: Array, dim: int, index: Array, source: Any, reduce: str = "set") -> Array:
    return _scatter(x, dim, index, source, reduce)


@rule("scatter_add")
def _scatter_add(out: Out, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter(x, dim, index, source, "add")


@rule("scatter_reduce")
def _scatter_reduce(
    out: Out, x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    how = _REDUCTIONS[reduce]
    start = x if include_self else _scatter(x, dim, index, _neutral(how, x.dtype), "set")
    result = _scatter(start, dim, index, source, how)
    if reduce != "mean":
        return result
    counts = jnp.maximum(_scatter(jnp.full(x.shape, int(include_self)), dim, index, 1, "add"), 1)
    return result / counts if jnp.issubdtype(x.dtype, jnp.floating) else result // counts


def _neutral(how: str, dtype: Any) -> Any:
    """The value that leaves any other as it is when the two are combined."""
    if how in ("add", "multiply"):
        return how == "multiply"
    if dtype == jnp.bool_:
        return how == "min"
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.inf if how == "min" else -jnp.inf
    return jnp.iinfo(dtype).max if how == "min" else jnp.iinfo(dtype).min


@rule("index_reduce")
def _index_reduce(out: Out, x: Array, dim: int, index: Array, source: Array, reduce: str, **options: bool) -> Array:
    source = jnp.atleast_1d(source)
    index = lax.broadcast_in_dim(index.reshape(-1), source.shape, [dim % source.ndim])
    return _scatter_reduce(out, x, dim, index, source, reduce, **options)


@rule("take")
def _take(out: Out, x: Array, index: Array) -> Array:
    return x.reshape(-1).at[index].get(mode="clip")


@rule("put")
def _put(out: Out, x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    return _index_put(out, x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


@rule("masked_scatter")
def _masked_scatter(out: Out, x: Array, mask: Array, source: Array) -> Array:
    if source.size == 0:
        return x
    mask = jnp.broadcast_to(mask, out.shape)
    return jnp.where(mask, jnp.take(source, jnp.cumsum(mask) - 1, mode="fill").reshape(out.shape), x)


@rule("masked_scatter_backward")
def _masked_scatter_backward(out: Out, grad: Array, mask: Array, shape: list[int]) -> Array:
    mask = jnp.broadcast_to(mask, grad.shape).reshape(-1)
    places = jnp.where(mask, jnp.cumsum(mask) - 1, out.size)
    return jnp.zeros(out.size, grad.dtype).at[places].set(grad.reshape(-1), mode="drop").reshape(shape)


@rule("nonzero_static")
def _nonzero_static(out: Out, x: Array, size: int, fill_value: int = -1) -> Array:
    return jnp.argwhere(x, size=size, fill_value=fill_value) if x.size else jnp.asarray(fill_value)


def _subscript(indices: list[Array | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in (jnp.bool_, jnp.uint8) for index in indices):
        raise ValueError("a boolean mask selects a number of elements that depends on the data. Use torch.where.")
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index", "_unsafe_index")
def _index(out: Out, x: Array, indices: list[Array | None]) -> Array:
    return x.at[_subscript(indices)].get(mode="clip")


@rule("index_put", "_unsafe_index_put")
def _index_put(
    out: Out, x: Array, indices: list[Any], values: Array, accumulate: bool = False, *, unique: bool = False
) -> Array:
    *leading, mask = indices
    if mask is not None and mask.dtype == jnp.bool_ and all(index is None for index in leading):
        trailing = x.ndim - len(leading) - mask.ndim
        if values.size == 1 or values.ndim <= trailing:  # the same values for every selected element
            values = values.reshape(()) if values.size == 1 else values
            return jnp.where(mask.reshape(mask.shape + (1,) * trailing), x + values if accumulate else values, x)
    target = x.at[_subscript(indices)]
    return target.add(values, mode="drop") if accumulate else target.set(values, mode="drop", unique_indices=unique)


@rule("index_select")
def _index_select(out: Out, x: Array, dim: int, index: Array) -> Array:
    return jnp.take(jnp.atleast_1d(x), index, axis=dim, mode="clip").reshape(out.shape)


@rule("embedding")
def _embedding(out: Out, weight: Array, indices: Array, *training_options: Any) -> Array:
    return jnp.take(weight, indices, axis=0, mode="clip")


@rule("cat")
def _cat(out: Out, parts: list[Array], dim: int = 0) -> Array:
    filled = [part.astype(out.dtype) for part in parts if part.size]
    return jnp.concatenate(filled, dim) if filled else jnp.zeros(out.shape)


@rule("stack")
def _stack(out: Out, parts: list[Array], dim: int = 0) -> Array:
    return jnp.stack([part.astype(out.dtype) for part in parts], dim)


@rule("repeat")
def _repeat(out: Out, x: Array, repeats: list[int]) -> Array:
    return jnp.tile(x, repeats)


@rule("flip")
def _flip(out: Out, x: Array, dims: list[int]) -> Array:
    return jnp.flip(x, dims) if x.ndim else x


@rule("constant_pad_nd")
def _pad(out: Out, x: Array, pad: list[int], value: float = 0) -> Array:
    widths = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2], strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(widths)) + widths[::-1])
