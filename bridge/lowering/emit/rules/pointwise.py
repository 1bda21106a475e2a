"""Elementwise arithmetic, activations and their gradients."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Out, Rule, rule
from tandemrl.bridge.lowering.graph import Constant

_WORTH_SKIPPING = 1 << 16  # elements


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _divide(x: Array, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    if rounding_mode == "trunc":
        return jnp.trunc(x / y) if jnp.issubdtype(x.dtype, jnp.floating) else lax.div(*jnp.broadcast_arrays(x, y))
    return jnp.true_divide(x, y)


def _power(x: Any, y: Any) -> Array:
    if isinstance(y, int | float) and abs(y) <= 8 and y == int(y):
        return lax.integer_pow(x, int(y))
    return jnp.power(x, y)


def _lerp(start: Array, end: Array, weight: Any) -> Array:
    """Torch's formula, which is exact at both ends."""

    def blend(start: Array) -> Array:
        return jnp.where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))

    def unless_idle(start: Array) -> Array:
        # A target network's rate is 0 at most updates. Unlike a branch, a loop of no turns copies nothing.
        return lax.fori_loop(0, (weight != 0).astype(jnp.int32), lambda _, value: blend(value), start)

    if isinstance(weight, Array) and weight.ndim == 0 and start.shape == end.shape and start.size > _WORTH_SKIPPING:
        return lax.platform_dependent(start, cpu=unless_idle, default=blend)
    return blend(start)


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jnp.log1p(jnp.exp(x * beta)) / beta)


def _softplus_backward(grad: Array, x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, grad, grad * lax.logistic(x * beta))


def _promoting(function: Rule) -> Rule:
    """Torch computes in the dtype of the result, so `int / int` and `float * bool` work on floats."""

    def promoted(out: Out, *args: Any, **kwargs: Any) -> Array:
        return function(*(x.astype(out.dtype) if isinstance(x, Array) else x for x in args), **kwargs)

    return promoted


_NAMED_ALIKE = (
    "abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil copysign cos cosh "
    "exp exp2 expm1 floor floor_divide fmax fmin fmod hypot log log10 log1p log2 logaddexp maximum minimum nextafter "
    "reciprocal remainder round sign sin sinh sqrt tan tanh trunc"
)
_ARITHMETIC: dict[str, Rule] = {
    **{name: getattr(jnp, name) for name in _NAMED_ALIKE.split()},
    **{name: getattr(lax, name) for name in ("digamma", "erf", "erfc", "lgamma", "neg", "rsqrt")},
    "erfinv": lax.erf_inv,
    "polygamma": lambda order, x: lax.polygamma(jnp.asarray(order, x.dtype), x),
    "sgn": jnp.sign,
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": operator.mul,
    "div": _divide,
    "pow": _power,
    "lerp": _lerp,
    "addcmul": lambda x, y, z, value=1: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "clamp": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
    "relu": lambda x: jnp.maximum(x, 0),
    "threshold_backward": lambda grad, x, threshold: jnp.where(x <= threshold, 0, grad),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid": lax.logistic,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "silu": lambda x: x * lax.logistic(x),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
}
RULES.update({name: _promoting(function) for name, function in _ARITHMETIC.items()})


def _comparing(function: Rule) -> Rule:
    def compare(out: Out, *args: Any) -> Array:
        if isinstance(args[-1], int) and args[0].dtype.kind in "iu" and args[0].dtype.itemsize < 4:
            args = args[0], np.array(args[-1]).astype(args[0].dtype)  # as in torch, uint8(44) == 300
        return function(*args)

    return compare


_PREDICATES: dict[str, Rule] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(jnp, name) for name in ("isnan", "isinf", "isneginf", "isposinf", "signbit")},
    **{name: getattr(jnp, name) for name in ("logical_and", "logical_or", "logical_xor", "logical_not")},
}
RULES.update({name: _comparing(function) for name, function in _PREDICATES.items()})


@rule("where")
def _where(out: Out, condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, x, y)


@rule("masked_fill")
def _masked_fill(out: Out, x: Array, mask: Array, value: Any) -> Array:
    return jnp.where(mask, jnp.asarray(value, out.dtype), x)


@rule("clone", "_to_copy", "lift_fresh_copy")
def _identity(out: Out, x: Array, **placement: Any) -> Array:
    return x


@rule("assign")
def _assign(out: Out, value: Any) -> Any:
    return value.values if isinstance(value, Constant) else value


def _reduce_loss(loss: Array, reduction: int) -> Array:
    return loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()


def _loss_scale(x: Array, target: Array, reduction: int) -> float:
    return 1 / math.prod(jnp.broadcast_shapes(x.shape, target.shape)) if reduction == 1 else 1.0


@rule("mse_loss")
def _mse_loss(out: Out, x: Array, target: Array, reduction: int = 1) -> Array:
    return _reduce_loss(jnp.square(x - target), reduction)


@rule("mse_loss_backward")
def _mse_loss_backward(out: Out, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    return 2 * _loss_scale(x, target, reduction) * (x - target) * grad


@rule("huber_loss")
def _huber_loss(out: Out, x: Array, target: Array, reduction: int = 1, delta: float = 1.0) -> Array:
    error = abs(x - target)
    return _reduce_loss(jnp.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)), reduction)


@rule("huber_loss_backward")
def _huber_loss_backward(out: Out, grad: Array, x: Array, target: Array, reduction: int, delta: float) -> Array:
    return _loss_scale(x, target, reduction) * jnp.clip(x - target, -delta, delta) * grad
