"""Sine, cosine and angle wrapping in plain arithmetic.

On a CPU, XLA calls the C library once for each element of `sin`, `cos` and `%`, which also keeps the loop around them
from being vectorised. These are within 3e-7 of the true values for angles up to 1,000.
"""

import math

import jax
import jax.numpy as jnp

# π in two parts. The first has 8 significant bits, so its product with a whole number of turns is exact in float32.
_PI_HIGH = 3.140625
_PI_LOW = math.pi - _PI_HIGH
_SIN_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]
_COS_SERIES = [(-1) ** n / math.factorial(2 * n) for n in range(7)]


@jax.jit
def sincos(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sine and cosine of `angle`, by their Taylor series about the nearest multiple of π."""
    half_turns = jnp.rint(angle * (1 / math.pi))
    rest = angle - half_turns * _PI_HIGH - half_turns * _PI_LOW
    sign = 1 - 2 * (half_turns - 2 * jnp.floor(half_turns * 0.5))
    square = rest * rest
    sin = jax.lax.clamp(-jnp.ones_like(rest), rest * _horner(_SIN_SERIES, square), jnp.ones_like(rest))
    return sign * sin, sign * _horner(_COS_SERIES, square)


def wrap_angle(angle: jax.Array) -> jax.Array:
    """The same direction as `angle`, between -π and π."""
    turns = jnp.rint(angle * (0.5 / math.pi))
    return angle - turns * (2 * _PI_HIGH) - turns * (2 * _PI_LOW)


def _horner(coefficients: list[float], x: jax.Array) -> jax.Array:
    """The polynomial with these coefficients, lowest power first, at `x`."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]
