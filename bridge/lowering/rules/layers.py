"""Matrix products, convolution, pooling and layer norm."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tandemrl.bridge.lowering.rules.table import Array, Out, rule

Ints = Sequence[int]

# Each kernel position is a slice of its own in the program, so beyond this many the compile time outweighs the gain.
_MOST_PATCH_SLICES = 64


@rule("mm", "bmm", "mv", "dot")
def _matmul(out: Out, x: Array, y: Array) -> Array:
    return jnp.matmul(x, y)


@rule("addmm", "baddbmm", "addmv")
def _addmm(out: Out, bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = _matmul(out, x, y)
    product = product if alpha == 1 else alpha * product
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


def _per_axis(values: Ints | int, rank: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(values, rank).tolist())


def _windows(x: Array, kernel: Ints, stride: Ints, dilation: Ints, size: Ints, first_axis: int) -> list[Array]:
    """For each kernel position, what it sees of `x` at every output position."""
    slices = [
        [slice(start, start + (n - 1) * s + 1, s) for start in range(0, k * d, d)]
        for k, d, n, s in zip(kernel, dilation, size, stride, strict=True)
    ]
    return [x[(slice(None),) * first_axis + window] for window in itertools.product(*slices)]


def _convolve(
    x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints, transposed: bool, extra: Ints, groups: int
) -> Array:
    kernel = weight.shape[2:]
    stride, padding, dilation, extra = (_per_axis(v, len(kernel)) for v in (stride, padding, dilation, extra))
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]
    if transposed:
        size = [
            (n - 1) * s - 2 * p + span + e
            for n, s, p, span, e in zip(x.shape[2:], stride, padding, spans, extra, strict=True)
        ]
        image = jnp.zeros((len(x), weight.shape[1] * groups, *size), x.dtype)
        _, pull_back = jax.vjp(lambda y: _convolve(y, weight, stride, padding, dilation, False, [0], groups), image)
        return pull_back(x)[0]

    def native(x: Array, weight: Array) -> Array:
        pads = [(p, p) for p in padding]
        return lax.conv_general_dilated(x, weight, stride, pads, rhs_dilation=dilation, feature_group_count=groups)

    def by_patches(x: Array, weight: Array) -> Array:
        x = jnp.pad(jnp.moveaxis(x, 1, -1), [(0, 0), *((p, p) for p in padding), (0, 0)])
        size = [(n - span) // s + 1 for n, span, s in zip(x.shape[1:-1], spans, stride, strict=True)]
        patches = jnp.concatenate(_windows(x, kernel, stride, dilation, size, 1), -1)
        filters = jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1)
        return jnp.moveaxis((patches.reshape(-1, filters.shape[1]) @ filters.T).reshape(len(x), *size, -1), -1, 1)

    if groups > 1 or math.prod(kernel) > _MOST_PATCH_SLICES:
        return native(x, weight)
    # Inside a loop, XLA's CPU convolution is several times slower than one matrix product over the patches.
    return lax.platform_dependent(x, weight, cpu=by_patches, default=native)


@rule("convolution")
def _convolution(out: Out, x: Array, weight: Array, bias: Array | None, *geometry: Any) -> Array:
    y = _convolve(x, weight, *geometry)
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


@rule("convolution_backward")
def _convolution_backward(
    out: Out, grad: Array, x: Array, weight: Array, bias_shape: Any, *rest: Any
) -> tuple[Array, ...]:
    *geometry, _wanted = rest
    _, pull_back = jax.vjp(lambda x, weight: _convolve(x, weight, *geometry), x, weight)
    return (*pull_back(grad), grad.sum([0, *range(2, grad.ndim)]))


def _pool_windows(x: Array, size: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, fill: Any) -> Array:
    """The windows of a 2-D pool, stacked in front. The padding after the end also covers `ceil_mode`."""
    kernel, stride, padding, dilation = (_per_axis(v, 2) for v in (kernel, stride or kernel, padding, dilation))
    pads = [(0, 0)] * (x.ndim - 2) + [(p, p + s) for p, s in zip(padding, stride, strict=True)]
    return jnp.stack(_windows(jnp.pad(x, pads, constant_values=fill), kernel, stride, dilation, size, x.ndim - 2))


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
            k, s, p = (_per_axis(v, 2)[axis] for v in (kernel, stride or kernel, padding))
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
