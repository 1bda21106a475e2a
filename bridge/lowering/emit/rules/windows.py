"""The geometry that convolution and pooling share."""

import itertools
from collections.abc import Sequence

import numpy as np

from tandemrl.bridge.lowering.emit.rules.table import Array

Ints = Sequence[int]


def per_axis(values: Ints | int, rank: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(values, rank).tolist())


def windows_of(x: Array, kernel: Ints, stride: Ints, dilation: Ints, size: Ints, first_axis: int) -> list[Array]:
    """For each kernel position, what it sees of `x` at every output position."""
    slices = [
        [slice(start, start + (n - 1) * s + 1, s) for start in range(0, k * d, d)]
        for k, d, n, s in zip(kernel, dilation, size, stride, strict=True)
    ]
    return [x[(slice(None),) * first_axis + window] for window in itertools.product(*slices)]
