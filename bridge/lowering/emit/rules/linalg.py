"""Matrix factorisations, and solving with them. Every op takes a batch of matrices in its last two axes.

An `info` is 0 on success, as in LAPACK, and `pivots` count from 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.lowering.emit.rules.table import Array, Out, rule

_MOST_SQUARINGS = 64  # in matrix_exp


def _same_batch(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    return [jnp.broadcast_to(matrix, batch + matrix.shape[-2:]) for matrix in matrices]


def _identity_like(matrix: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)


@rule("linalg_solve_triangular")
def _solve_triangular(
    out: Out, matrix: Array, target: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    matrix, target = _same_batch(matrix, target)
    return lax.linalg.triangular_solve(matrix, target, left_side=left, lower=not upper, unit_diagonal=unitriangular)


@rule("triangular_solve")
def _triangular_solve(
    out: Out, target: Array, matrix: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Array, Array]:
    system = matrix.mT if transpose else matrix
    return _solve_triangular(out, system, target, upper != transpose, True, unitriangular), matrix


@rule("cholesky")
def _cholesky(out: Out, matrix: Array, upper: bool = False) -> Array:
    lower = lax.linalg.cholesky(matrix.mT if upper else matrix, symmetrize_input=False)
    return lower.mT if upper else lower


@rule("linalg_cholesky_ex")
def _cholesky_ex(out: Out, matrix: Array, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    factor = _cholesky(out, matrix, upper)
    return factor, jnp.isnan(factor).any((-2, -1))


@rule("cholesky_solve")
def _cholesky_solve(out: Out, target: Array, factor: Array, upper: bool = False) -> Array:
    lower = factor.mT if upper else factor
    return _solve_triangular(out, lower.mT, _solve_triangular(out, lower, target, upper=False), upper=True)


@rule("cholesky_inverse")
def _cholesky_inverse(out: Out, factor: Array, upper: bool = False) -> Array:
    return _cholesky_solve(out, _identity_like(factor), factor, upper)


@rule("linalg_lu_factor_ex")
def _lu_factor(out: Out, matrix: Array, pivot: bool = True, check_errors: bool = False) -> tuple[Array, Array, Any]:
    if not pivot:
        raise ValueError("it has a rule only for pivot=True.")
    if matrix.size == 0:
        return matrix, matrix, 0
    factors, pivots, _ = lax.linalg.lu(matrix)
    singular = jnp.diagonal(factors, 0, -2, -1) == 0
    return factors, pivots + 1, jnp.where(singular.any(-1), singular.argmax(-1) + 1, 0)


def _row_order(pivots: Array, rows: int) -> Array:
    """The row of the matrix that each row of L·U is."""
    return lax.linalg.lu_pivots_to_permutation(pivots - 1, rows)


@rule("lu_unpack")
def _lu_unpack(
    out: Out, factors: Array, pivots: Array, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Any, Array, Array]:
    rows, columns = factors.shape[-2:]
    rank = min(rows, columns)
    permutation = None
    if unpack_pivots:
        order = _row_order(pivots, rows) if rank else jnp.arange(rows)
        permutation = jnp.arange(rows)[:, None] == order[..., None, :]
    return permutation, jnp.tril(factors[..., :rank], -1) + jnp.eye(rows, rank), jnp.triu(factors[..., :rank, :])


@rule("linalg_lu")
def _lu(out: Out, matrix: Array, pivot: bool = True) -> tuple[Array, Array, Array]:
    return _lu_unpack(out, *_lu_factor(out, matrix, pivot)[:2])


@rule("linalg_lu_solve")
def _lu_solve(
    out: Out, factors: Array, pivots: Array, target: Array, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _lu_solve(out, factors, pivots, target.mT, adjoint=not adjoint).mT
    factors, order, target = _same_batch(factors, _row_order(pivots, factors.shape[-1])[..., None], target)
    if adjoint:
        halfway = _solve_triangular(out, factors.mT, target, upper=False)
        shuffled = _solve_triangular(out, factors.mT, halfway, upper=True, unitriangular=True)
        return jnp.take_along_axis(shuffled, jnp.argsort(order, -2), -2)
    halfway = _solve_triangular(out, factors, jnp.take_along_axis(target, order, -2), upper=False, unitriangular=True)
    return _solve_triangular(out, factors, halfway, upper=True)


@rule("linalg_inv_ex")
def _inv(out: Out, matrix: Array, check_errors: bool = False) -> tuple[Array, Any]:
    factors, pivots, info = _lu_factor(out, matrix)
    return _lu_solve(out, factors, pivots, _identity_like(matrix)) if matrix.size else matrix, info


@rule("linalg_qr")
def _qr(out: Out, matrix: Array, mode: str = "reduced") -> tuple[Array, Array]:
    return tuple(lax.linalg.qr(matrix, full_matrices=mode == "complete"))  # type: ignore[return-value]


@rule("linalg_householder_product")
def _householder_product(out: Out, reflectors: Array, scales: Array) -> Array:
    return lax.linalg.householder_product(reflectors, scales)


@rule("_linalg_eigh")
def _eigh(out: Out, matrix: Array, triangle: str = "L", compute_v: bool = True) -> tuple[Array, Array]:
    vectors, values = lax.linalg.eigh(matrix, lower=triangle.upper() == "L", symmetrize_input=False)
    return values, vectors


@rule("_linalg_svd")
def _svd(
    out: Out, matrix: Array, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None
) -> tuple[Any, Array, Any]:
    finite = jnp.isfinite(matrix).all((-2, -1), keepdims=True)
    safe = jnp.where(finite, matrix, 0)  # LAPACK may never return from an infinity
    if not compute_uv:
        return None, jnp.where(finite[..., 0], jnp.linalg.svdvals(safe), jnp.nan), None
    u, values, vh = jnp.linalg.svd(safe, full_matrices=full_matrices)
    return jnp.where(finite, u, jnp.nan), jnp.where(finite[..., 0], values, jnp.nan), jnp.where(finite, vh, jnp.nan)


def _pseudo_inverse(out: Out, matrix: Array, atol: Any, rtol: Any) -> tuple[Array, Array, Array]:
    """The inverse without the singular values up to the tolerance, the rank that is left, and all singular values."""
    u, values, vh = _svd(out, matrix)
    if rtol is None:
        rtol = jnp.where(atol > 0, 0, jnp.finfo(matrix.dtype).eps * max(matrix.shape[-2:]))
    tolerance = jnp.maximum(atol, rtol * values.max(-1, initial=0))
    kept = values > tolerance[..., None]
    return (vh.mT * jnp.where(kept, 1 / values, 0)[..., None, :]) @ u.mT, kept.sum(-1), values


@rule("linalg_pinv")
def _pinv(out: Out, matrix: Array, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Array:
    if hermitian:
        matrix = jnp.tril(matrix) + jnp.tril(matrix, -1).mT
    return _pseudo_inverse(out, matrix, 0 if atol is None else atol, rtol)[0]


@rule("linalg_lstsq")
def _lstsq(
    out: Out, matrix: Array, target: Array, rcond: float | None = None, driver: str | None = None
) -> tuple[Array, ...]:
    if driver in ("gelsd", "gelss") and matrix.shape[-2] > matrix.shape[-1]:
        raise ValueError("with this driver, the shape of the residuals depends on the data. Use the default driver.")
    is_vector = len(out.shape) < matrix.ndim
    columns = target[..., None] if is_vector else target
    inverse, rank, values = _pseudo_inverse(out, matrix, 0, 0 if driver == "gels" else rcond)
    solution = inverse @ columns
    residuals = jnp.square(matrix @ solution - columns).sum(-2)
    return solution.reshape(out.shape), residuals, rank, values


@rule("linalg_matrix_exp")
def _matrix_exp(out: Out, matrix: Array) -> Array:
    return jax.scipy.linalg.expm(matrix, max_squarings=_MOST_SQUARINGS)
