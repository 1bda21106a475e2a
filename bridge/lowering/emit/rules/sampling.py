"""The gradients that `rsample` of Gamma, Beta and Dirichlet needs.

A sample x with distribution function F and density f moves with a parameter α as dx/dα = -(∂F/∂α) / f, which keeps its
quantile fixed (Figurnov, Mohamed and Mnih, "Implicit reparameterization gradients").
"""

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Rule, promoting

_MOST_TERMS = 512
_NEARLY_NORMAL = 1e3  # a gamma concentration


def _gamma_gradient(alpha: Array, x: Array) -> Array:
    """dx/dα for a sample x of Gamma(α, 1)."""
    # XLA's series takes ever more terms, and loses precision, as α grows. There x is close to d·(1 + z/√(9d))³ with
    # d = α - 1/3, for a normal z that stays fixed.
    large = alpha > _NEARLY_NORMAL
    ratio = x / (alpha - 1 / 3)
    series = lax.random_gamma_grad(jnp.where(large, 1, alpha), jnp.where(large, 1, x))
    return jnp.where(large, 1.5 * jnp.cbrt(ratio * ratio) - 0.5 * ratio, series)


def _beta_fraction(a: Array, b: Array, x: Array, terms: Array) -> Array:
    """The continued fraction K in F(x) = K·xᵃ(1 - x)ᵇ / (a·B(a, b)). It converges fast for x below the mean."""

    def enclose(done: Array, tail: Array) -> Array:
        m = (terms - done).astype(x.dtype)
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m - 1) * (a + b + m - 1) * x / ((a + 2 * m - 2) * (a + 2 * m - 1))
        return 1 + odd / (1 + even / tail)

    return 1 / lax.fori_loop(0, terms, enclose, jnp.ones_like(x))


def _dirichlet_gradient(x: Array, alpha: Array, total: Array) -> Array:
    """dx/dα divided by 1 - x, for a sample x of Beta(α, total - α). Torch's backward pass takes it in that form."""
    x, alpha, total = (value.astype(jnp.float32) for value in jnp.broadcast_arrays(x, alpha, total))
    beta = total - alpha
    # Above the mean, F(x; α, β) = 1 - F(1 - x; β, α).
    below = x < (alpha + 1) / (total + 2)
    largest = jnp.where(jnp.isfinite(total), total, 0).max()
    terms = jnp.minimum(6 + jnp.sqrt(largest), _MOST_TERMS).astype(jnp.int32)

    def fraction(alpha: Array) -> Array:
        return _beta_fraction(
            jnp.where(below, alpha, beta), jnp.where(below, beta, alpha), jnp.where(below, x, 1 - x), terms
        )

    value, slope = jax.jvp(fraction, (alpha,), (jnp.ones_like(alpha),))
    log_slope = jnp.log(x) + lax.digamma(total) - lax.digamma(jnp.where(below, alpha + 1, alpha))
    gradient = jnp.where(below, -x / alpha, x / beta) * (value * log_slope + slope)
    return jnp.where(beta == 0, 0, gradient)  # the only component is always 1


GRADIENTS: dict[str, Rule] = {"_standard_gamma_grad": _gamma_gradient, "_dirichlet_grad": _dirichlet_gradient}
RULES.update({name: promoting(function) for name, function in GRADIENTS.items()})
