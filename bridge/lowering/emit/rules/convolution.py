"""Convolution: XLA's own on a GPU, and a matrix product on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.rules.table import Array, Out, rule
from tandemrl.bridge.lowering.emit.rules.windows import Ints, per_axis, windows_of
from tandemrl.jaxenvs.fusion import materialize

# Each kernel position is a slice of its own in the program, so beyond this many the compile time outweighs the gain.
_MOST_PATCH_SLICES = 64
_TILE = 4
_TILED_WIDTHS = range(_TILE, 4 * _TILE + 1, _TILE)
_FEW_FILTERS = 16


def _convolve(
    x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints, transposed: bool, extra: Ints, groups: int
) -> Array:
    """Torch's convolution of a [batch, channels, *image] `x`, without the bias. `extra` is its `output_padding`."""
    kernel = weight.shape[2:]
    stride, padding, dilation, extra = (per_axis(v, len(kernel)) for v in (stride, padding, dilation, extra))
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]
    if transposed:
        size = [
            (n - 1) * s - 2 * p + span + e
            for n, s, p, span, e in zip(x.shape[2:], stride, padding, spans, extra, strict=True)
        ]
        image = jnp.zeros((len(x), weight.shape[1] * groups, *size), x.dtype)
        seen, pull_back = jax.vjp(lambda y: _convolve(y, weight, stride, padding, dilation, False, [0], groups), image)
        if seen.shape != x.shape:  # `extra` is a whole stride or more
            x = jnp.pad(x, [(0, long - short) for long, short in zip(seen.shape, x.shape, strict=True)])
        return pull_back(x)[0]

    def native(x: Array, weight: Array) -> Array:
        pads = [(p, p) for p in padding]
        return lax.conv_general_dilated(x, weight, stride, pads, rhs_dilation=dilation, feature_group_count=groups)

    def by_product(x: Array, weight: Array) -> Array:
        x = jnp.pad(jnp.moveaxis(x, 1, -1), [(0, 0), *((p, p) for p in padding), (0, 0)])
        size = [(n - span) // s + 1 for n, span, s in zip(x.shape[1:-1], spans, stride, strict=True)]
        narrow = len(kernel) == 2 and len(weight) <= _FEW_FILTERS and size[1] in _TILED_WIDTHS
        if narrow and kernel[1] > 1 and max(*stride, *dilation) == 1:
            y = _by_tiles(x, weight, size)
        else:
            patches = jnp.concatenate(windows_of(x, kernel, stride, dilation, size, 1), -1)
            filters = jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1)
            y = patches.reshape(-1, filters.shape[1]) @ filters.T
        return jnp.moveaxis(y.reshape(len(x), *size, -1), -1, 1)

    if groups > 1 or math.prod(kernel) > _MOST_PATCH_SLICES:
        return native(x, weight)
    # Inside a loop, XLA's CPU convolution is several times slower than one matrix product over the patches.
    return lax.platform_dependent(x, weight, cpu=by_product, default=native)


def _by_tiles(x: Array, weight: Array, size: Ints) -> Array:
    """A 2-D convolution of a small channels-last image, as one product in which `_TILE` outputs share a patch.

    The filters are shifted and padded with zeros to match the wider patch. That is more arithmetic, but half the
    copying, and the product's result is wide enough for its kernel to run fast.
    """
    rows, columns = weight.shape[2:]
    channels = x.shape[-1]
    lines = x.reshape(*x.shape[:2], -1)
    patches = [
        lines[:, row : row + size[0], start * channels : (start + _TILE + columns - 1) * channels]
        for start in range(0, size[1], _TILE)
        for row in range(rows)
    ]
    filters = jnp.transpose(weight, (2, 3, 1, 0))
    shifted = [jnp.pad(filters, ((0, 0), (i, _TILE - 1 - i), (0, 0), (0, 0))) for i in range(_TILE)]
    matrix = jnp.stack(shifted, 3).reshape(-1, _TILE * len(weight))
    return jnp.concatenate(patches, -1).reshape(-1, len(matrix)) @ matrix


@rule("convolution")
def _convolution(out: Out, x: Array, weight: Array, bias: Array | None, *geometry: Any) -> Array:
    y = _convolve(x, weight, *geometry)
    if bias is None:
        return y

    def over_whole_images(y: Array, bias: Array) -> Array:
        # XLA does not vectorise a loop whose innermost axis is a few channels long.
        y = jnp.moveaxis(y, 1, -1)
        flat = y.reshape(len(y), -1) + materialize(jnp.tile(bias, math.prod(y.shape[1:-1])))
        return jnp.moveaxis(flat.reshape(y.shape), -1, 1)

    return lax.platform_dependent(
        y, bias, cpu=over_whole_images, default=lambda y, bias: y + bias.reshape(-1, *[1] * (y.ndim - 2))
    )


@rule("convolution_backward")
def _convolution_backward(
    out: Out, grad: Array, x: Array, weight: Array, bias_shape: Any, *rest: Any
) -> tuple[Array, ...]:
    *geometry, _wanted = rest
    _, pull_back = jax.vjp(lambda x, weight: _convolve(x, weight, *geometry), x, weight)
    return (*pull_back(grad), grad.sum([0, *range(2, grad.ndim)]))
