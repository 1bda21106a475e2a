"""Reductions, scans, sorting and softmax."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Out, Rule, rule

Dims = int | list[int] | None


def _axes(x: Array, dim: Dims) -> tuple[int, ...] | None:
    """Torch reads no dimension, and an empty list of them, as all."""
    if dim is None or dim == [] or x.ndim == 0:
        return None
    return (dim,) if isinstance(dim, int) else tuple(dim)


def _reduction(function: Rule) -> Rule:
    def reduce(out: Out, x: Array, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
        return function(x.astype(out.dtype), axis=_axes(x, dim)).reshape(out.shape)

    return reduce


RULES.update({name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "prod", "amax", "amin", "any", "all")})
RULES["logsumexp"] = _reduction(jax.nn.logsumexp)


def _extreme(value: Rule, position: Rule, pairwise: Rule) -> tuple[Rule, Rule]:
    def arg(out: Out, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        return position(x, axis=dim if x.ndim else None).reshape(out.shape)

    def extreme(out: Out, x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Array):
            return pairwise(x, dim)
        values = value(x, axis=_axes(x, dim)).reshape(out.shape)
        return values if dim is None else (values, arg(out, x, dim))

    return extreme, arg


RULES["max"], RULES["argmax"] = _extreme(jnp.max, jnp.argmax, jnp.maximum)
RULES["min"], RULES["argmin"] = _extreme(jnp.min, jnp.argmin, jnp.minimum)


@rule("var")
def _var(out: Out, x: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Array:
    return jnp.var(x, axis=_axes(x, dim), ddof=1 if correction is None else correction).reshape(out.shape)  # type: ignore[arg-type]


@rule("std")
def _std(out: Out, *args: Any, **kwargs: Any) -> Array:
    return jnp.sqrt(_var(out, *args, **kwargs))


@rule("var_mean")
def _var_mean(out: Out, x: Array, dim: Dims = None, **kwargs: Any) -> tuple[Array, Array]:
    return _var(out, x, dim, **kwargs), RULES["mean"](out, x, dim)


@rule("linalg_vector_norm")
def _norm(out: Out, x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
    axes, size = _axes(x, dim), abs(x.astype(out.dtype))
    if ord == 2:
        norm = jnp.sqrt(jnp.square(x).sum(axes))
    elif math.isinf(ord):
        norm = size.max(axes) if ord > 0 else size.min(axes)
    else:
        norm = (size != 0).sum(axes) if ord == 0 else (size**ord).sum(axes) ** (1 / ord)
    return norm.reshape(out.shape)


@rule("cumsum")
def _cumsum(out: Out, x: Array, dim: int, dtype: Any = None) -> Array:
    return jnp.cumsum(x.astype(out.dtype), dim) if x.ndim else x


@rule("cumprod")
def _cumprod(out: Out, x: Array, dim: int, dtype: Any = None) -> Array:
    return jnp.cumprod(x.astype(out.dtype), dim) if x.ndim else x


@rule("sort")
def _sort(out: Out, x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Array, Array]:
    order = jnp.argsort(x, axis=dim, descending=descending, stable=True)
    return jnp.take_along_axis(x, order, dim), order


@rule("topk")
def _topk(out: Out, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, ...]:
    return tuple(lax.slice_in_dim(part, 0, k, axis=dim % x.ndim) for part in _sort(out, x, dim, largest))


@rule("_softmax")
def _softmax(out: Out, x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(x.astype(out.dtype), dim)


@rule("_safe_softmax")
def _safe_softmax(out: Out, x: Array, dim: int, dtype: Any = None) -> Array:
    return jnp.where(jnp.isneginf(x).all(dim, keepdims=True), 0, jax.nn.softmax(x.astype(out.dtype), dim))


@rule("_log_softmax")
def _log_softmax(out: Out, x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(x.astype(out.dtype), dim)
