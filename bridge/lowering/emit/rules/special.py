"""Special functions: those of the normal and gamma distributions, Bessel's, and orthogonal polynomials."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from numpy.polynomial import Polynomial

from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Rule, promoting


def _erfcx(x: Array) -> Array:
    """exp(x²)·erfc(x). For a large x the factors overflow and underflow, so there it is an asymptotic series."""
    t = 1 / (2 * x * x)
    series = (1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t * (1 - 9 * t))))) / (x * jnp.sqrt(jnp.pi))
    return jnp.where(x > 5, series, jnp.exp(x * x) * lax.erfc(x))


def _log_ndtr(x: Array) -> Array:
    t = x / jnp.sqrt(2.0)
    return jnp.where(x < -1, jnp.log(_erfcx(-t) / 2) - t * t, jnp.log1p(-lax.erfc(t) / 2))


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, -1 / x, lax.digamma(x))


def _polygamma(order: int, x: Array) -> Array:
    """A derivative of digamma. Below 0, where XLA's is wrong, it uses ψ(x) = ψ(1 - x) - π·cot(πx)."""
    if order == 0:
        return _digamma(x)
    derivative = Polynomial([0, 1])  # of cot(πx), as a polynomial in cot(πx)
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    cotangent = 1 / jnp.tan(math.pi * (x - jnp.round(x)))
    pole = functools.reduce(lambda total, term: total * cotangent + term, reversed(derivative.coef.tolist()))
    value = lax.polygamma(jnp.asarray(order, x.dtype), jnp.where(x < 0, 1 - x, x))
    return jnp.where(x < 0, (-1) ** order * value - math.pi * pole, value)


def _on_equal_shapes(function: Rule) -> Rule:
    return lambda x, y: function(*jnp.broadcast_arrays(*(jnp.asarray(v, jnp.result_type(x, y)) for v in (x, y))))


def _polynomial(first: Callable[[Array], Array], following: Callable[..., Array], x: Any, degree: Any) -> Array:
    """P(degree), given P(0) = 1, P(1) = `first(x)` and P(k + 1) = `following(x, k, P(k), P(k - 1))`."""
    degree = jnp.where(jnp.isfinite(degree), degree, -1).astype(jnp.int32)  # as in torch, the result is then 0
    x, degree = jnp.broadcast_arrays(jnp.asarray(x, jnp.float32), degree)

    def raise_degree(k: Array, last_two: tuple[Array, Array]) -> tuple[Array, Array]:
        current, previous = last_two
        return jnp.where(k < degree, following(x, k, current, previous), current), current

    value, _ = lax.fori_loop(1, degree.max(), raise_degree, (first(x), jnp.ones_like(x)))
    return jnp.where(degree > 0, value, degree == 0)


_RECURRENCES: dict[str, tuple[Rule, Rule]] = {
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)),
}
# The four kinds of Chebyshev polynomial differ only in the slope and the offset of P(1).
_CHEBYSHEV_KINDS = {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}


def _chebyshev(kind: str, shifted: bool, x: Any, degree: Any) -> Array:
    slope, offset = _CHEBYSHEV_KINDS[kind]
    x = 2 * x - 1 if shifted else x
    return _polynomial(lambda x: slope * x + offset, lambda x, k, p, q: 2 * x * p - q, x, degree)


_FUNCTIONS: dict[str, Rule] = {
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "special_erfcx": _erfcx,
    "special_ndtri": lambda p: jnp.where((p >= 0) & (p <= 1), special.ndtri(p.astype(jnp.float32)), jnp.nan),
    "special_log_ndtr": _log_ndtr,
    "lgamma": lax.lgamma,
    "digamma": _digamma,
    "polygamma": _polygamma,
    "igamma": _on_equal_shapes(lambda a, x: jnp.where((a == 0) & (x > 0), 1, lax.igamma(a, x))),
    "igammac": _on_equal_shapes(lambda a, x: jnp.where((a == 0) & (x > 0), 0, lax.igammac(a, x))),
    "special_zeta": _on_equal_shapes(lax.zeta),
    **dict.fromkeys(("i0", "special_modified_bessel_i0"), special.i0),
    **dict.fromkeys(("special_i1", "special_modified_bessel_i1"), special.i1),
    "special_i0e": lax.bessel_i0e,
    "special_i1e": lax.bessel_i1e,
    "special_spherical_bessel_j0": lambda x: jnp.where(x == 0, 1, jnp.where(jnp.isinf(x), 0, jnp.sin(x) / x)),
    **{f"special_{name}": functools.partial(_polynomial, *steps) for name, steps in _RECURRENCES.items()},
    **{f"special_chebyshev_polynomial_{k}": functools.partial(_chebyshev, k, False) for k in _CHEBYSHEV_KINDS},
    **{f"special_shifted_chebyshev_polynomial_{k}": functools.partial(_chebyshev, k, True) for k in _CHEBYSHEV_KINDS},
}
RULES.update({name: promoting(function) for name, function in _FUNCTIONS.items()})
