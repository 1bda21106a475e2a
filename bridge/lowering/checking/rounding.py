"""Runs torch code with its rounding errors made different, to measure how much they matter to each result.

JAX sums in another order than torch and has its own `exp` and `tanh`. Mostly that moves a result by a few units in the
last place. But Adam turns a gradient that is only rounding error into a whole step, a near tie flips an `argmax`, and
a long recurrence amplifies anything. No fixed tolerance allows for those and still catches a fault.
"""

from typing import Any

import torch
from torch import Tag, Tensor

from tandemrl.bridge.lowering.capture import torch_compat

# These move, choose or compare values, and give the same bits everywhere.
_EXACT = {
    *("_to_copy", "clone", "copy", "cat", "stack", "repeat", "flip", "roll", "tril", "triu", "constant_pad_nd"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "fill", "zero", "masked_fill", "where"),
    *("index", "index_select", "index_put", "gather", "scatter", "embedding", "select_backward", "slice_backward"),
    *("abs", "neg", "sign", "sgn", "floor", "ceil", "round", "trunc", "relu", "threshold_backward", "hardtanh"),
    *("clamp", "clamp_min", "clamp_max", "max", "min", "amax", "amin", "maximum", "minimum", "argmax", "argmin"),
    *("eq", "ne", "lt", "le", "gt", "ge", "_local_scalar_dense", "max_pool2d_with_indices", "searchsorted"),
}
# These round once, so JAX differs at most by fusing two of them.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "addcmul", "addcdiv", "lerp", "sqrt", "reciprocal"}
# Torch does not promise which of several equal elements these pick.
_UNORDERED_TIES = {"topk", "sort", "kthvalue", "median", "nanmedian", "mode"}


class OtherRounding(torch_compat.DispatchMode):
    """A context in which each inexact op is off by a random relative error. Zeros and float64 values stay exact.

    Args:
        unit: The relative error of one rounding.
        size: That of a sum of many terms or of a function such as `exp`, on its inputs and on its result.
        seed: Seeds the errors. No generator of torch's is used.
        sign: 1 or -1. Two runs that differ only in this have opposite errors, so one of them tips a near tie.
    """

    def __init__(self, unit: float, size: float, seed: int, sign: int) -> None:
        super().__init__()
        self._unit = sign * unit
        self._size = sign * size
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
        is_factory = name.endswith("_like") or name.startswith("new_") or not _holds_tensor(args)
        is_view = func.is_view or Tag.inplace_view in func.tags
        if name in _EXACT or is_factory or is_view or Tag.nondeterministic_seeded in func.tags:
            return func(*args, **kwargs)
        if torch_compat.schema(func).is_mutable:
            result = func(*args, **kwargs)
            targets = kwargs.get("out", args[0])
            for target in targets if isinstance(targets, list | tuple) else [targets]:
                if _is_inexact(target):
                    target.copy_(self._moved(target, self._unit))
            return result
        if name in _ARITHMETIC:
            return self._moved(func(*args, **kwargs), 2 * self._unit)
        if name in _UNORDERED_TIES and args[0].is_floating_point() and not kwargs.get("stable"):
            apart = args[0] + torch.finfo(args[0].dtype).tiny * 1e3 * self._errors(args[0])
            return func(self._moved(apart, self._size), *args[1:], **kwargs)
        if "batch_norm" in name:  # it updates its running statistics without declaring so
            return self._moved(func(self._moved(args[0], self._size), *args[1:], **kwargs), self._size)
        return self._moved(func(*self._moved(args, self._size), **kwargs), self._size)

    def _errors(self, like: Tensor) -> Tensor:
        return (2 * torch.rand(like.shape, generator=self._generator, device="cpu") - 1).to(like.device, like.dtype)

    def _moved(self, value: Any, size: float) -> Any:
        if isinstance(value, list | tuple):
            moved = [self._moved(item, size) for item in value]
            return moved if isinstance(value, list) else tuple(moved)
        if not _is_inexact(value):
            return value
        moved = value * (1 + size * self._errors(value).float())
        # Probabilities, tanh and cosines never pass 1, and code relies on it.
        leaves_range = (value.abs() <= 1) & (moved.to(value.dtype).abs() >= 1)
        return torch.empty_like(value).copy_(torch.where(leaves_range, value, moved))


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _holds_tensor(values: Any) -> bool:
    return isinstance(values, Tensor) or (isinstance(values, list | tuple) and any(map(_holds_tensor, values)))
