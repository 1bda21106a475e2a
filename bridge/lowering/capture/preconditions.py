"""What torch checks of an op's values before it runs it, written as assertions that a graph can hold.

The indices of the ops that have rules, and the integers, are left to `emit/assertions.py`.
"""

import math
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.emit.assertions import BAD_INDEX, NO_FACTORS

OUTSIDE_ITS_SUPPORT = "A distribution has a parameter, or is given a value, that is NaN or outside its range"
_VALIDATORS = {
    f"torch.distributions.{name}" for name in ("distribution", "constraints", "geometric", "continuous_bernoulli")
}
_PASS_CALLS_ON = "tandemrl.bridge.", "torch.overrides", "torch.utils."
_SIMPLEX_TOLERANCE = 1e-4  # Torch's is 1e-6, which a long sum in another order can miss.


def require(valid: Tensor, message: str) -> None:
    """If the recorder is on, makes the program raise unless all of `valid` is true."""
    if torch_compat.has_dispatch_mode():
        torch_compat.assert_all(valid, message)


def check_values(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Requires what torch requires of the arguments of the ATen op `name`."""
    if check := _PRECONDITIONS.get(name) or _PRECONDITIONS.get(name.removesuffix("_")):
        check(*args, **kwargs)
    elif kwargs.get("check_errors"):
        options = {key: value for key, value in kwargs.items() if not isinstance(value, Tensor)}  # without any `out`
        require_factors(torch_compat.aten_op(name)(*args, **options | {"check_errors": False})[-1])


def require_index(index: Tensor, size: int, first: int = 0) -> None:
    """Requires indices that count so many places from `first` on."""
    require((index >= first) & (index < first + size), f"{BAD_INDEX} for a size of {size}")


def is_validating() -> bool:
    """Whether the torch call that is being intercepted comes from where `torch.distributions` validates values."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))  # noqa: SLF001
    return next(name for name in modules if not name.startswith(_PASS_CALLS_ON)) in _VALIDATORS


def is_on_simplex(constraint: object, value: Tensor) -> Tensor:
    """Stands in for `constraints.simplex.check`."""
    return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < _SIMPLEX_TOLERANCE)


def require_factors(info: Tensor) -> None:
    """Requires that a factorisation has succeeded, by its `info`."""
    require(info == 0, NO_FACTORS)


def _finite_matrix(matrix: Tensor, *_: Any, **__: Any) -> None:
    require(matrix.isfinite(), NO_FACTORS)


def _least_squares(matrix: Tensor, target: Tensor, rcond: Any = None, driver: str | None = None, **_: Any) -> None:
    _finite_matrix(matrix)
    if driver == "gels" and matrix.numel():  # It needs a full rank, unless the matrix is all zeros.
        factor = torch.linalg.qr(matrix.detach().mT if matrix.shape[-2] < matrix.shape[-1] else matrix.detach()).R
        require((factor.diagonal(0, -2, -1) != 0).all(-1) | (matrix == 0).flatten(-2).all(-1), NO_FACTORS)


def _finite_triangle(matrix: Tensor, triangle: str = "L", *_: Any, **__: Any) -> None:
    _finite_matrix(matrix.tril() if triangle.upper() == "L" else matrix.triu())


def require_probabilities(*tensors: Any) -> None:
    """Requires values from 0 to 1 in those arguments that are tensors."""
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            require((tensor >= 0) & (tensor <= 1), "A probability is NaN or is not between 0 and 1")


def _weights(weights: Tensor, *_: Any, **__: Any) -> None:
    total = weights.float().sqrt().sum(-1)  # The root of a negative weight is NaN.
    require((total > 0) & (total < math.inf), "The probabilities to sample from are NaN, infinite, negative or all 0")


def _deviation(mean: Any, std: Any = None, *_: Any, **__: Any) -> None:
    if isinstance(std, Tensor):
        require(std >= 0, "A standard deviation is NaN or negative")


def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0, **_: Any) -> None:
    if low == high:
        require(x.isfinite(), "A histogram has no bounds, and its values are not finite")


def _position(x: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> None:
    """Torch's decompositions would let a negative index count from the end."""
    require_index(index, x.shape[dim] if x.ndim else 1)


def _sorter(boundaries: Tensor, *_: Any, sorter: Tensor | None = None, **__: Any) -> None:
    if sorter is not None:
        require_index(sorter, boundaries.shape[-1])


def _enough_values(x: Tensor, mask: Tensor, source: Tensor, **_: Any) -> None:
    picked = torch.broadcast_tensors(x, mask)[1].sum()
    require(picked <= source.numel(), "A mask picks more elements than there are values for")


def _fits(x: Tensor, value: Any) -> None:
    """Torch reads a tensor to fill with as a number, which has to fit a narrow dtype."""
    if isinstance(value, Tensor) and value.dtype != x.dtype and x.dtype.itemsize < 4 and x.dtype is not torch.bool:
        limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
        number = value.float()
        fits = (number >= min(limits.min, -limits.max)) & (number <= limits.max)
        require(fits | ~number.isfinite() if x.is_floating_point() else fits, f"A value does not fit in {x.dtype}")


def _unpooled(x: Tensor, indices: Tensor, size: list[int], *_: Any, **__: Any) -> None:
    require_index(indices, math.prod(size))


def _pivots(factors: Tensor, pivots: Tensor, *_: Any, **__: Any) -> None:
    require_index(pivots, factors.shape[-2], first=1)


_PRECONDITIONS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("_linalg_svd", "linalg_pinv"), _finite_matrix),
    **dict.fromkeys(("index_add", "index_copy"), _position),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpooled),
    **dict.fromkeys(("linalg_lu_solve", "lu_unpack"), _pivots),
    "linalg_lstsq": _least_squares,
    "_linalg_eigh": _finite_triangle,
    "cholesky": lambda matrix, upper=False, **_: require_factors(torch.linalg.cholesky_ex(matrix, upper=upper).info),
    "cholesky_inverse": lambda factor, *_, **__: require(factor.diagonal(0, -2, -1) != 0, NO_FACTORS),
    "binary_cross_entropy": lambda p, target, *_, **__: require_probabilities(p, target),
    "bernoulli": lambda *args, **_: require_probabilities(args[-1]),
    "bernoulli_": lambda x, p=0.5, **_: require_probabilities(p),
    "multinomial": _weights,
    "normal": _deviation,
    "histc": _histogram,
    "searchsorted": _sorter,
    "masked_fill": lambda x, mask, value, **_: _fits(x, value),
    "index_fill": lambda x, dim, index, value, **_: _fits(x, value),
    "masked_scatter": _enough_values,
}
"""By the name of the ATen op. Each takes that op's arguments, and serves its in-place form too."""
