"""The geometry that convolution, pooling and resampling share."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from tandemrl.bridge.lowering.emit.rules.table import Array

Ints = Sequence[int]


def per_axis(values: Ints | int, rank: int) -> tuple[int, ...]:
    """One value for each of `rank` axes, where torch lets a single value stand for all."""
    return tuple(np.broadcast_to(values, rank).tolist())


def windows_of(x: Array, kernel: Ints, stride: Ints, dilation: Ints, size: Ints, first_axis: int) -> list[Array]:
    """For each kernel position, what it sees of `x` at every output position."""
    slices = [
        [slice(start, start + (n - 1) * s + 1, s) for start in range(0, k * d, d)]
        for k, d, n, s in zip(kernel, dilation, size, stride, strict=True)
    ]
    return [x[(slice(None),) * first_axis + window] for window in itertools.product(*slices)]


def mix_last_axes(x: Array, matrices: Sequence[np.ndarray]) -> Array:
    """Applies a sparse [new length, old length] matrix along each of the last axes of `x`.

    Unlike a matrix product, it reads only the elements that count, so an infinity spoils only the results it is in.
    """
    for axis, matrix in enumerate(matrices, x.ndim - len(matrices)):
        width = max(1, np.count_nonzero(matrix, axis=1).max())
        sources = np.argsort(matrix == 0, axis=1, kind="stable")[:, :width]
        weights = np.take_along_axis(matrix, sources, 1).reshape(*sources.shape, *[1] * (x.ndim - axis - 1))
        terms = jnp.take(x, sources, axis, mode="clip") * weights.astype(x.dtype)
        x = jnp.where(weights != 0, terms, 0).sum(axis + 1)
    return x
