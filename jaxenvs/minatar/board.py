"""The 10×10 board as bit masks. A plane is ten integers, one for each row from the top, whose bit x is column x."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIZE = 10
FULL_ROW = 2**SIZE - 1
ROWS = np.arange(SIZE, dtype=np.int32)


def inside(x: jax.Array) -> jax.Array:
    """Whether column `x` is on the board."""
    return (x >= 0) & (x < SIZE)


def bit(x: Any) -> jax.Array:
    """The row that holds only column `x`, and is empty one step off either edge."""
    return (1 << (x + 1)) >> 1 & FULL_ROW


def in_row(y: Any, mask: Any) -> jax.Array:
    """The plane that has `mask` in row `y`."""
    return jnp.where(y == ROWS, mask, 0)


def union(masks: jax.Array, axis: int = 0) -> jax.Array:
    """The bitwise or of `masks` along `axis`."""
    return lax.reduce(masks, np.int32(0), lax.bitwise_or, [axis])


def in_rows(y: jax.Array, masks: jax.Array) -> jax.Array:
    """The plane that has each of `masks` in its row of `y`."""
    return union(jnp.where(y == ROWS[:, None], masks, 0), 1)


def in_lanes(masks: jax.Array) -> jax.Array:
    """The plane that has eight `masks` between an empty top and bottom row."""
    return jnp.pad(masks, 1)


def stack(planes: Sequence[jax.Array]) -> jax.Array:
    """Planes as the channels of one array, of shape [10, C]."""
    return jnp.stack(planes, axis=-1)


def unpack(planes: jax.Array) -> jax.Array:
    """Booleans of shape [10, 10, C] from stacked planes."""
    return planes[:, None, :] & (1 << ROWS)[:, None] != 0
