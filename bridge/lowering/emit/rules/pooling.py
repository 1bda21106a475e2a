"""Max and average pooling over the last two or three axes. Torch pools over one axis as over two."""

import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from tandemrl.bridge.lowering.emit.rules.reductions import amax
from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Out
from tandemrl.bridge.lowering.emit.rules.windows import Ints, mix_last_axes, per_axis, windows_of


def _places(x: Array, rank: int) -> Array:
    """The flat position of each element within its image, which is how torch's pools name one."""
    image = x.shape[-rank:]
    return jnp.arange(math.prod(image)).reshape((1,) * (x.ndim - rank) + image)


def _largest(values: Array, places: Array, area: int) -> tuple[Array, Array]:
    """The maximum along the first axis, and its place: the first of equal values, or the last NaN."""
    largest = amax(values, 0)
    first = jnp.where(values == largest, places, area).min(0)
    return largest, jnp.where(jnp.isnan(largest), jnp.where(jnp.isnan(values), places, 0).max(0), first)


def _max_pool(
    rank: int,
    out: Out,
    x: Array,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    kernel, stride, padding, dilation = (per_axis(v, rank) for v in (kernel, stride or kernel, padding, dilation))
    # The padding after the end also covers `ceil_mode`.
    pads = [(0, 0)] * (x.ndim - rank) + [(p, p + s) for p, s in zip(padding, stride, strict=True)]

    def windows(image: Array, fill: Any) -> Array:
        padded = jnp.pad(image, pads, constant_values=fill)
        return jnp.stack(windows_of(padded, kernel, stride, dilation, out.shape[-rank:], x.ndim - rank))

    lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    area = math.prod(x.shape[-rank:])
    return _largest(windows(x, lowest), windows(_places(x, rank), area), area)


def _adaptive_bounds(length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each of `count` adaptive windows on an axis starts and ends, as two columns."""
    steps = np.arange(count)[:, None]
    return steps * length // count, -(-(steps + 1) * length // count)


def _adaptive_max_pool(rank: int, out: Out, x: Array, size: Ints) -> tuple[Array, Array]:
    image = x.shape[-rank:]
    taps = []  # for each axis, [window position, output position]. A short window repeats its last element.
    for start, end in map(_adaptive_bounds, image, out.shape[-rank:]):
        taps.append(np.minimum(start + np.arange((end - start).max()), end - 1).T)
    places = np.stack([np.ravel_multi_index(np.ix_(*rows), image) for rows in itertools.product(*taps)])
    values = jnp.moveaxis(x.reshape(*x.shape[:-rank], -1)[..., places], x.ndim - rank, 0)
    return _largest(values, jnp.expand_dims(places, range(1, x.ndim - rank + 1)), math.prod(image))


def _max_pool_backward(rank: int, out: Out, grad: Array, x: Array, *rest: Any) -> Array:
    area = math.prod(x.shape[-rank:])
    images = x.size // area
    places = rest[-1].reshape(images, -1)
    rows = jnp.arange(images)[:, None]
    return jnp.zeros((images, area), grad.dtype).at[rows, places].add(grad.reshape(images, -1)).reshape(x.shape)


def _averages(
    image: Ints,
    pooled: Ints,
    kernel: Ints | None = None,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> list[np.ndarray]:
    """Average pooling along each axis as a matrix. Without a kernel, the pool is adaptive."""
    matrices = []
    for axis, (length, count) in enumerate(zip(image, pooled, strict=True)):
        if kernel is None:
            start, end = _adaptive_bounds(length, count)
        else:
            width, step, pad = (per_axis(v, len(image))[axis] for v in (kernel, stride or kernel, padding))
            start = np.arange(count)[:, None] * step - pad
            end = np.minimum(start + width, length + pad)
        inside = (np.arange(length) >= start) & (np.arange(length) < end)
        if divisor:
            matrices.append(inside / (divisor if axis == 0 else 1))
        else:
            matrices.append(inside / (end - start if count_padding else inside.sum(1, keepdims=True)))
    return matrices


def _avg_pool(rank: int, out: Out, x: Array, *geometry: Any) -> Array:
    return mix_last_axes(x, _averages(x.shape[-rank:], out.shape[-rank:], *geometry))


def _adaptive_avg_pool(rank: int, out: Out, x: Array, size: Ints) -> Array:
    return _avg_pool(rank, out, x)


def _avg_pool_backward(rank: int, out: Out, grad: Array, x: Array, *geometry: Any) -> Array:
    return mix_last_axes(grad, [matrix.T for matrix in _averages(x.shape[-rank:], grad.shape[-rank:], *geometry)])


_POOLS: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _avg_pool_backward,
}
RULES.update({name.format(rank): functools.partial(pool, rank) for name, pool in _POOLS.items() for rank in (2, 3)})
