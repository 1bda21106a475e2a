"""Resizing, padding and warping images, with the gradients that image augmentation needs."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Out, rule
from tandemrl.bridge.lowering.emit.rules.windows import Ints, mix_last_axes
from tandemrl.jaxenvs.fusion import materialize

_LINEAR, _NEAREST, _CUBIC = range(3)  # torch's codes for grid_sample's modes
_ZEROS, _BORDER, _REFLECTION = range(3)  # and for its padding modes


def _resize_matrices(name: str, image: Ints, resized: Ints, options: tuple[Any, ...]) -> list[np.ndarray]:
    """What torch's resizing op `name` does along each axis, as a [new length, old length] matrix.

    Resizing is linear, so torch's own op gives the matrix when it is applied to the identity. That spares repeating
    how each mode rounds. `options` are `align_corners`, if the op has it, and then a scale for each axis.
    """
    align_corners = [option for option in options if isinstance(option, bool)]
    scales = dict(enumerate(options[len(align_corners) :]))
    matrices = []
    for axis, (old, new) in enumerate(zip(image, resized, strict=True)):
        axes = range(len(image))
        # The other axes are two pixels long and stay so. Torch's antialiasing goes wrong on an axis of one pixel.
        identity = torch.eye(old, dtype=torch.float32, device="cpu").reshape(1, old, old, *[1] * (len(image) - 1))
        identity = identity.expand(1, old, old, *[2] * (len(image) - 1)).movedim(2, 2 + axis).contiguous()
        columns = getattr(torch.ops.aten, name).default(
            identity,
            [new if other == axis else 2 for other in axes],
            *align_corners,
            *(scales.get(axis) if other == axis else None for other in axes),
        )
        matrices.append(columns.movedim(2 + axis, 2).reshape(old, new, -1)[..., 0].T.numpy())
    return matrices


def _resize(name: str, out: Out, x: Array, size: Ints, *options: Any) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError("it has a rule only for floating-point images.")
    return mix_last_axes(x, _resize_matrices(name, x.shape[2:], size, options))


def _resize_backward(name: str, out: Out, grad: Array, size: Ints, input_shape: Ints, *options: Any) -> Array:
    return mix_last_axes(grad, [matrix.T for matrix in _resize_matrices(name, input_shape[2:], size, options)])


_ANTIALIASED = ["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]
_DECOMPOSED_BY_TORCH = [
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]
RULES.update({name: functools.partial(_resize, name) for name in _ANTIALIASED})
RULES.update(
    {f"{name}_backward": functools.partial(_resize_backward, name) for name in _ANTIALIASED + _DECOMPOSED_BY_TORCH}
)


@rule("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def _replication_pad_backward(out: Out, grad: Array, x: Array, padding: Ints) -> Array:
    matrices = []
    for axis in range(-len(padding) // 2, 0):
        before = padding[-2 * axis - 2]  # torch lists the last axis first
        sources = np.clip(np.arange(grad.shape[axis]) - before, 0, x.shape[axis] - 1)
        matrices.append(np.arange(x.shape[axis])[:, None] == sources)
    return mix_last_axes(grad, matrices)


def _into_image(position: Array, length: int, padding: int, align_corners: bool) -> Array:
    """Moves pixel positions that lie outside an axis as the padding mode says."""
    if padding == _ZEROS:
        return position
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding == _REFLECTION and span > 0:
        distance = jnp.where(position < low, low - position, position - low) % (2 * span)
        position = low + jnp.where(distance < span, distance, 2 * span - distance)
    return jnp.where(position > 0, jnp.where(position < length - 1, position, length - 1), 0)  # no gradient on the edge


def _taps(coordinate: Array, length: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Array, Any]]:
    """The pixels along one axis that a coordinate in [-1, 1] reads, each with its weight."""
    position = (coordinate + 1) * ((length - 1) / 2) if align_corners else (coordinate + 1) * (length / 2) - 0.5
    # Computed twice, a position on a pixel's centre may round up for the index and down for the weight.
    position = materialize(position)
    if mode == _CUBIC:
        left = jnp.floor(position)
        t = position - left
        near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]  # Keys' kernel with a = -0.75
        far = [((-0.75 * d + 3.75) * d - 6) * d + 3 for d in (1 + t, 2 - t)]
        weights = {-1: far[0], 0: near[0], 1: near[1], 2: far[1]}
        return [(_into_image(left + step, length, padding, align_corners), weight) for step, weight in weights.items()]
    position = _into_image(position, length, padding, align_corners)
    if mode == _NEAREST:
        return [(jnp.round(position), 1)]
    left = jnp.floor(position)
    return [(left, left + 1 - position), (left + 1, position - left)]


@rule("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(out: Out, x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    """Reads [batch, channels, *image] at the points of [batch, *size, len(image)], whose last axis comes first."""
    image = x.shape[2:]
    pixels = jnp.moveaxis(x, 1, -1)
    batch = jnp.arange(len(x)).reshape(-1, *[1] * len(image))
    axes = [_taps(grid[..., -1 - axis], length, mode, padding, align_corners) for axis, length in enumerate(image)]
    result = jnp.zeros((), x.dtype)
    for corner in itertools.product(*axes):
        places, weights = zip(*corner, strict=True)
        inside = [(place >= 0) & (place < length) for place, length in zip(places, image, strict=True)]
        values = pixels.at[batch, *(place.astype(jnp.int32) for place in places)].get(mode="clip")
        values = jnp.where(functools.reduce(jnp.logical_and, inside)[..., None], values, 0)
        result += values * jnp.asarray(math.prod(weights))[..., None]
    return jnp.moveaxis(result, -1, 1)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(out: Out, grad: Array, x: Array, grid: Array, *rest: Any) -> tuple[Array, Array]:
    *options, _wanted = rest
    _, pull_back = jax.vjp(lambda x, grid: _grid_sample(out, x, grid, *options), x, grid)
    return pull_back(grad)
