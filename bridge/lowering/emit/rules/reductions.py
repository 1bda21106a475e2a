"""Reductions, and scans along an axis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.rules.pointwise import rounded
from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Out, Rule, rule

Dims = int | list[int] | None


def _axes(x: Array, dim: Dims) -> tuple[int, ...] | None:
    """The axes that torch's `dim` names. It reads no dimension, and an empty list of them, as all."""
    if dim is None or dim == [] or x.ndim == 0:
        return None
    return (dim,) if isinstance(dim, int) else tuple(dim)


def _reduction(function: Rule) -> Rule:
    def reduce(out: Out, x: Array, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
        return function(x.astype(out.dtype), axis=_axes(x, dim)).reshape(out.shape)

    return reduce


def _keeping_nan(extreme: Rule) -> Rule:
    """On a CPU, XLA's `max` and `min` of a few thousand elements or more skip NaN, where torch's return it."""

    def reduce(x: Array, axis: int | tuple[int, ...] | None) -> Array:
        values = extreme(x, axis=axis)
        return jnp.where(jnp.isnan(x).any(axis), jnp.nan, values) if jnp.issubdtype(x.dtype, jnp.floating) else values

    return reduce


amax, amin = _keeping_nan(jnp.max), _keeping_nan(jnp.min)
RULES.update({name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "prod", "any", "all")})
RULES["_is_all_true"] = RULES["all"]
RULES["amax"], RULES["amin"] = _reduction(amax), _reduction(amin)
RULES["logsumexp"] = _reduction(lambda x, axis: jax.nn.logsumexp(rounded(x), axis))


def _extreme(value: Rule, position: Rule, pairwise: Rule) -> tuple[Rule, Rule]:
    """The rules for `max` and `argmax`, or for `min` and `argmin`. The first also serves `max(x, y)`."""

    def arg(out: Out, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        return position(x, axis=dim if x.ndim else None).reshape(out.shape)

    def extreme(out: Out, x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Array):
            return pairwise(x, dim)
        values = value(x, axis=_axes(x, dim)).reshape(out.shape)
        return values if dim is None else (values, arg(out, x, dim))

    return extreme, arg


RULES["max"], RULES["argmax"] = _extreme(amax, jnp.argmax, jnp.maximum)
RULES["min"], RULES["argmin"] = _extreme(amin, jnp.argmin, jnp.minimum)


@rule("var")
def _var(out: Out, x: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Array:
    return jnp.var(x, axis=_axes(x, dim), ddof=1 if correction is None else correction).reshape(out.shape)  # type: ignore[arg-type]


@rule("std")
def _std(out: Out, *args: Any, **kwargs: Any) -> Array:
    return jnp.sqrt(_var(out, *args, **kwargs))


@rule("var_mean")
def _var_mean(out: Out, x: Array, dim: Dims = None, **kwargs: Any) -> tuple[Array, Array]:
    return _var(out, x, dim, **kwargs), RULES["mean"](out, x, dim)


def vector_norm(x: Array, order: float, axes: int | tuple[int, ...] | None) -> Array:
    """Torch's norm of any order, along some axes."""
    if order == 2:
        return jnp.sqrt(jnp.square(x).sum(axes))
    if math.isinf(order):
        return (amax if order > 0 else amin)(abs(x), axes)
    if order == 0:
        return (x != 0).sum(axes)
    return (abs(x) ** order).sum(axes) ** (1 / order)


@rule("linalg_vector_norm")
def _norm(out: Out, x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
    return vector_norm(x.astype(out.dtype), ord, _axes(x, dim)).reshape(out.shape)


@rule("norm_of_all")
def _norm_of_all(out: Out, parts: list[Array]) -> Array:
    """See `merging/norms.py`."""
    return vector_norm(jnp.concatenate([part.reshape(-1) for part in parts]), 2, None)


@rule("cumsum")
def _cumsum(out: Out, x: Array, dim: int, dtype: Any = None) -> Array:
    return jnp.cumsum(x.astype(out.dtype), dim) if x.ndim else x


@rule("cumprod")
def _cumprod(out: Out, x: Array, dim: int, dtype: Any = None) -> Array:
    return jnp.cumprod(x.astype(out.dtype), dim) if x.ndim else x


@rule("logcumsumexp")
def _logcumsumexp(out: Out, x: Array, dim: int) -> Array:
    return lax.associative_scan(jnp.logaddexp, x, axis=dim % x.ndim) if x.ndim else x


def _running_extreme(scan: Rule) -> Rule:
    """The rule for `cummax` or `cummin`. Of equal values, and of NaNs, torch names the latest."""

    def running(out: Out, x: Array, dim: int) -> tuple[Array, Any]:
        if x.ndim == 0:
            return x, 0
        axis = dim % x.ndim
        values = scan(x.astype(jnp.int8) if x.dtype == bool else x, axis)
        places = jnp.where((x == values) | jnp.isnan(x), lax.broadcasted_iota(jnp.int32, x.shape, axis), 0)
        return values, lax.cummax(places, axis)

    return running


RULES["cummax"] = _running_extreme(lax.cummax)
RULES["cummin"] = _running_extreme(lax.cummin)
