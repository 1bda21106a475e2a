"""Determinants and `linalg.solve`, from an LU factorisation.

These ops also return their factors, for the backward pass. Torch factors either the matrix or its transpose, depending
on the strides and on torch's version, and its gradient formulas expect the same choice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture import torch_compat


def _factors_transpose(name: str, matrix: Tensor, **options: bool) -> bool:
    """Asks torch's own op, on a small triangular matrix that is as contiguous as `matrix`."""
    with torch_compat.without_dispatch_modes():
        probe = torch.tensor([[2.0, 1.0], [0.0, 1.0]], device=matrix.device)
        if not matrix.is_contiguous():
            probe = probe.T.contiguous().T
        arguments = (probe, probe) if name == "_linalg_solve_ex" else (probe,)
        results = torch_compat.aten_op(name)(*arguments, **options)
        factors = results[2 if name == "_linalg_slogdet" else 1]
        return bool(factors[0, 1] == 0)


def _signed_diagonal(name: str, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sign of the row exchanges and the diagonal of U, whose product is the determinant, and then the factors."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix.mT if _factors_transpose(name, matrix) else matrix)
    exchanges = (pivots != torch.arange(1, matrix.shape[-1] + 1, device=matrix.device)).sum(-1)
    return 1 - 2 * (exchanges % 2), factors.diagonal(0, -2, -1), factors, pivots


def _det(matrix: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, factors, pivots = _signed_diagonal("_linalg_det", matrix)
    return sign * diagonal.prod(-1), factors, pivots


def _slogdet(matrix: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, factors, pivots = _signed_diagonal("_linalg_slogdet", matrix)
    return sign * diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), factors, pivots


def _solve(matrix: Tensor, target: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    transposed = _factors_transpose("_linalg_solve_ex", matrix, left=left)
    factors, pivots, info = torch.linalg.lu_factor_ex(matrix.mT if transposed else matrix)
    is_vector = target.ndim == 1 or target.shape == matrix.shape[:-1]
    columns = target.unsqueeze(-1) if is_vector else target
    solution = torch.linalg.lu_solve(factors, pivots, columns, left=left, adjoint=transposed)
    return solution.squeeze(-1) if is_vector else solution, factors, pivots, info


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_linalg_det": _det,
    "_linalg_slogdet": _slogdet,
    "_linalg_solve_ex": _solve,
}
