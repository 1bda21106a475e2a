"""Matrix products, pooling and layer norm."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tandemrl.bridge.lowering.emit.rules.table import Array, Out, rule
from tandemrl.bridge.lowering.emit.rules.windows import Ints, per_axis, windows_of
from tandemrl.jaxenvs.fusion import materialize

_WIDE_LAYER = 512


@rule("mm", "bmm", "mv", "dot")
def _matmul(out: Out, x: Array, y: Array) -> Array:
    return jnp.matmul(x, y)


@rule("mm_transposed")
def _transposed_matmul(out: Out, x: Array, y: Array) -> Array:
    """`mm` of a transposed `x`, as in a weight's gradient.

    XLA would fold the transpose into the product, which its fast CPU kernel then declines. Copying the smaller operand
    into that kernel's layout costs less.
    """

    def on_cpu(x: Array, y: Array) -> Array:
        keep = lax.optimization_barrier
        return keep(keep(y.T) @ x.T).T if y.size < x.size else keep(x) @ y

    return lax.platform_dependent(x, y, cpu=on_cpu, default=jnp.matmul)


@rule("addmm", "baddbmm", "addmv")
def _addmm(out: Out, bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    if x.ndim == y.ndim == 2 and len(y) >= _WIDE_LAYER and 4 * len(x) <= y.shape[1]:
        # XLA's CPU kernel repacks its right operand on every call, so that should be the small batch, not the weights.
        product = lax.platform_dependent(x, y, cpu=lambda x, y: materialize(y.T @ x.T).T, default=jnp.matmul)
    else:
        product = _matmul(out, x, y)
    product = product if alpha == 1 else alpha * product
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


def _pool_windows(x: Array, size: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, fill: Any) -> Array:
    """The windows of a 2-D pool, stacked in front. The padding after the end also covers `ceil_mode`."""
    kernel, stride, padding, dilation = (per_axis(v, 2) for v in (kernel, stride or kernel, padding, dilation))
    pads = [(0, 0)] * (x.ndim - 2) + [(p, p + s) for p, s in zip(padding, stride, strict=True)]
    return jnp.stack(windows_of(jnp.pad(x, pads, constant_values=fill), kernel, stride, dilation, size, x.ndim - 2))


@rule("max_pool2d_with_indices")
def _max_pool(
    out: Out,
    x: Array,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    geometry = out.shape[-2:], kernel, stride, padding, dilation
    windows = _pool_windows(x, *geometry, -jnp.inf)
    largest, area = windows.max(0), math.prod(x.shape[-2:])
    places = _pool_windows(jnp.arange(area).reshape((1,) * (x.ndim - 2) + x.shape[-2:]), *geometry, area)
    return largest, jnp.where(windows == largest, places, area).min(0)


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(out: Out, grad: Array, x: Array, *rest: Any) -> Array:
    area = math.prod(x.shape[-2:])
    places, grad = (a.reshape(x.size // area, -1) for a in (rest[-1], grad))
    rows = jnp.arange(len(grad))[:, None]
    return jnp.zeros((len(grad), area), grad.dtype).at[rows, places].add(grad).reshape(x.shape)


def _pool_matrices(shape: Ints, size: Ints, *geometry: Any) -> list[np.ndarray]:
    """Average pooling along each of the two axes as a matrix. Without a geometry, the pool is adaptive."""
    matrices = []
    for axis, (n, m) in enumerate(zip(shape[-2:], size[-2:], strict=True)):
        steps = np.arange(m)[:, None]
        if geometry:
            defaults: tuple[Any, ...] = None, (), 0, False, True, None
            kernel, stride, padding, _, count_padding, divisor = geometry + defaults[len(geometry) :]
            k, s, p = (per_axis(v, 2)[axis] for v in (kernel, stride or kernel, padding))
            start, end = steps * s - p, np.minimum(steps * s - p + k, n + p)
        else:
            start, end, count_padding, divisor = steps * n // m, -(-(steps + 1) * n // m), False, None
        inside = (np.arange(n) >= start) & (np.arange(n) < end)
        count = math.sqrt(divisor) if divisor else end - start if count_padding else inside.sum(1, keepdims=True)
        matrices.append((inside / count).astype(np.float32))
    return matrices


@rule("avg_pool2d")
def _avg_pool(out: Out, x: Array, *geometry: Any) -> Array:
    rows, columns = _pool_matrices(x.shape, out.shape, *geometry)
    return rows @ x @ columns.T


@rule("_adaptive_avg_pool2d")
def _adaptive_avg_pool(out: Out, x: Array, size: Ints) -> Array:
    return _avg_pool(out, x)


@rule("avg_pool2d_backward", "_adaptive_avg_pool2d_backward")
def _avg_pool_backward(out: Out, grad: Array, x: Array, *geometry: Any) -> Array:
    rows, columns = _pool_matrices(x.shape, grad.shape, *geometry)
    return rows.T @ grad @ columns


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
