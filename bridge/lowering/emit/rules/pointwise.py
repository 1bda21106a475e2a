"""Elementwise arithmetic, activations and their gradients."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Out, Rule, promoting, rule
from tandemrl.bridge.lowering.graph import Constant

_WORTH_SKIPPING = 1 << 16  # elements
_ANGLE_OF_MINUS_ZERO = torch.tensor(-0.0, device="cpu").angle().item()  # 0 in torch 2.13, and pi in 2.16


def _scaled(x: Any, alpha: Any) -> Any:
    return x if not isinstance(alpha, Array) and alpha == 1 else x * alpha


def exact_quotient(x: Any, y: Any) -> Array:
    """`x / y`, correctly rounded. Left to itself, XLA multiplies by `1 / y` when `y` is a constant or is broadcast."""
    x, y = lax.optimization_barrier(jnp.broadcast_arrays(x, y))
    return lax.optimization_barrier(x / y)


def rounded(x: Array) -> Array:
    """`x` unchanged. If it is a product, it cannot become part of a fused multiply-add, which would not round it."""
    # A barrier would not do, since it is gone by the time that XLA picks instructions.
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def _exact_product(x: Array, y: Any) -> Array:
    """`x * y`, correctly rounded. The barriers stop XLA from multiplying constant factors first."""
    return lax.optimization_barrier(rounded(lax.optimization_barrier(x) * y))


def _divide_as_torch(x: Array, y: Any, rounding_mode: None = None) -> Array:
    if isinstance(y, Array):
        return exact_quotient(x, y)
    # On a GPU, torch itself multiplies by the reciprocal of a Python number.
    return lax.platform_dependent(x, cpu=lambda x: exact_quotient(x, y), default=lambda x: x / y)


def _divide(x: Array, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    if rounding_mode == "trunc":
        if jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.trunc(_divide_as_torch(x, y))
        return lax.div(*jnp.broadcast_arrays(x, jnp.asarray(y, x.dtype)))
    return jnp.true_divide(x, y)


def _power(x: Any, y: Any) -> Array:
    if isinstance(y, int | float) and abs(y) <= 8 and y == int(y):
        return lax.integer_pow(x, int(y))
    return jnp.power(x, y)


def _sign(x: Array) -> Array:
    return x if x.dtype == jnp.bool_ else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def _round(x: Array, decimals: int = 0) -> Array:
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return jnp.round(x)
    if decimals > 0:
        return exact_quotient(jnp.round(x * scale), scale)
    return jnp.round(exact_quotient(x, scale)) * scale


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


def _angle(x: Array) -> Array:
    negative = jnp.signbit(x) if _ANGLE_OF_MINUS_ZERO else x < 0
    return jnp.where(jnp.isnan(x), x, jnp.where(negative, np.pi, 0))


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jnp.log1p(jnp.exp(x * beta)) / beta)


def _softplus_backward(grad: Array, x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, grad, grad * lax.logistic(x * beta))


_NAMED_ALIKE = (
    "abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil copysign cos cosh "
    "exp exp2 expm1 floor floor_divide fmax fmin fmod hypot log log10 log1p log2 logaddexp maximum minimum nextafter "
    "reciprocal remainder sin sinh sqrt tan tanh trunc"
)
_ARITHMETIC: dict[str, Rule] = {
    **{name: getattr(jnp, name) for name in _NAMED_ALIKE.split()},
    "neg": lax.neg,
    "rsqrt": lax.rsqrt,
    "sign": _sign,
    "sgn": _sign,
    "bitwise_left_shift": jnp.left_shift,
    "bitwise_right_shift": jnp.right_shift,
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": operator.mul,
    "mul_exact": _exact_product,
    "div": _divide,
    "div_exact": _divide_as_torch,
    "round": _round,
    "angle": _angle,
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
RULES.update({name: promoting(function) for name, function in _ARITHMETIC.items()})


def _comparing(function: Rule) -> Rule:
    """The rule for a predicate, whose operands keep their dtype."""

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


@rule("frexp")
def _frexp(out: Out, x: Array) -> tuple[Array, Array]:
    return jnp.frexp(x)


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
    """What `copy_`, `fill_`, `zero_` and constants are recorded as."""
    return value.values if isinstance(value, Constant) else value
