"""Loss functions and their gradients. A `reduction` is 0 for none, 1 for the mean and 2 for the sum."""

import math

import jax.numpy as jnp

from tandemrl.bridge.lowering.emit.rules.table import Array, Out, rule

_LOWEST_LOG = -100  # where `BCELoss` clamps a log-probability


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


@rule("binary_cross_entropy")
def _binary_cross_entropy(out: Out, p: Array, target: Array, weight: Array | None = None, reduction: int = 1) -> Array:
    """Torch's own decomposition asserts on the values in newer releases, which a program cannot do."""
    log_yes, log_no = (jnp.maximum(log, _LOWEST_LOG) for log in (jnp.log(p), jnp.log1p(-p)))
    loss = -(target * log_yes + (1 - target) * log_no)
    return _reduce_loss(loss if weight is None else weight * loss, reduction)


@rule("multi_margin_loss_backward")
def _multi_margin_loss_backward(
    out: Out,
    grad: Array,
    x: Array,
    target: Array,
    p: int,
    margin: float,
    weight: Array | None = None,
    reduction: int = 1,
) -> Array:
    scores = x.reshape(target.size, -1)
    target = target.reshape(-1, 1)
    is_target = jnp.arange(scores.shape[1]) == target
    violation = margin - jnp.take_along_axis(scores, target, 1) + scores
    slope = jnp.where((violation > 0) & ~is_target, 1 if p == 1 else 2 * violation, 0)
    if weight is not None:
        slope = slope * weight[target]
    slope = jnp.where(is_target, -slope.sum(1, keepdims=True), slope)
    count = scores.size if reduction == 1 else scores.shape[1]
    return (slope * grad.reshape(-1, 1) / count).reshape(x.shape)
