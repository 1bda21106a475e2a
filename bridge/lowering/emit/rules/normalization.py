"""Softmax and layer norm. The other norms come from torch's decompositions.

Softmax subtracts the largest logit. Logits are `rounded` first, or a huge one minus itself may overflow `exp`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.rules.pointwise import rounded
from tandemrl.bridge.lowering.emit.rules.table import Array, Out, rule
from tandemrl.bridge.lowering.emit.rules.windows import Ints


@rule("_softmax")
def _softmax(out: Out, x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(rounded(x.astype(out.dtype)), dim if x.ndim else None)


@rule("_safe_softmax")
def _safe_softmax(out: Out, x: Array, dim: int, dtype: Any = None) -> Array:
    return jnp.where(jnp.isneginf(x).all(dim if x.ndim else None, keepdims=True), 0, _softmax(out, x, dim, False))


@rule("_log_softmax")
def _log_softmax(out: Out, x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(rounded(x.astype(out.dtype)), dim if x.ndim else None)


@rule("native_layer_norm")
def _layer_norm(
    out: Out, x: Array, shape: Ints, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, ...]:
    axes = tuple(range(-len(shape), 0))
    mean = x.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + eps)
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale
