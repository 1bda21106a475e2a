"""Expresses ATen ops that have no JAX rule through ops that do. Most of this is torch's own decompositions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture import determinants, torch_compat
from tandemrl.bridge.lowering.capture.strides import repeats_elements, tensors_in
from tandemrl.bridge.lowering.capture.torch_compat import OpOverload, storage_id

aten = torch.ops.aten


def decompose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Computes `op` from other ops, or returns `NotImplemented`."""
    name, schema = op.overloadpacket.__name__, torch_compat.schema(op)
    if op.namespace == "prims":
        return op.impl_aten(*args, **kwargs) if hasattr(op, "impl_aten") else NotImplemented
    if name.startswith("_foreach_"):
        return _foreach(name.removeprefix("_foreach_"), *args, **kwargs)
    if targets := [argument.name for argument in schema.arguments if argument.is_out]:
        return _into_targets(op, targets, args, kwargs)
    if schema.is_mutable and name.endswith("_") and hasattr(aten, name[:-1]):
        return args[0].copy_(getattr(aten, name[:-1])(*args, **kwargs))
    function = _OWN.get(name) or torch_compat.decomposition(op)
    result = NotImplemented if function is None else function(*args, **kwargs)
    if result is NotImplemented or any(value.alias_info for value in schema.returns):
        return result
    return _in_new_memory(result, {storage_id(tensor) for tensor in tensors_in([*args, *kwargs.values()])})


def _in_new_memory(result: Any, taken: set[int]) -> Any:
    """`result`, with copies for the tensors whose storage is `taken`.

    Torch's decompositions assume that nothing is changed in place, so they may return an argument where the op itself
    returns a copy.
    """
    if isinstance(result, list | tuple):
        parts = [_in_new_memory(part, taken) for part in result]
        return parts if isinstance(result, list) else tuple(parts)
    if isinstance(result, Tensor):
        if storage_id(result) in taken or repeats_elements(result):
            result = result.clone()
        taken.add(storage_id(result))
    return result


def _into_targets(op: OpOverload, targets: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An op with `out=` is the plain op, and then a copy."""
    results = op.overloadpacket(*args, **{key: value for key, value in kwargs.items() if key not in targets})
    filled = []
    for key, result in zip(targets, tensors_in(results), strict=True):
        if kwargs[key].shape != result.shape:
            kwargs[key].resize_(result.shape)  # as torch does, and the recorder refuses
        filled.append(kwargs[key].copy_(result))
    return filled[0] if len(filled) == 1 else tuple(filled)


def _foreach(name: str, *args: Any, **kwargs: Any) -> Any:
    """`_foreach_add_([x, ...], [y, ...])` is `x.add_(y)` for each pair."""
    results = []
    for index in range(len(args[0])):
        x, *rest = (arg[index] if isinstance(arg, list | tuple) else arg for arg in args)
        if name == "norm":
            results.append(torch.linalg.vector_norm(x, *rest[:1], **kwargs))
        elif name.startswith("addc") and len(rest) == 3:
            results.append(getattr(x, name)(*rest[:2], value=rest[2]))
        elif hasattr(aten, name):
            results.append(getattr(aten, name)(x, *rest, **kwargs))
        elif name in ("maximum_", "minimum_"):
            results.append(x.clamp_(min=rest[0]) if name == "maximum_" else x.clamp_(max=rest[0]))
        else:
            return NotImplemented
    return None if name.endswith("_") else results


def _scatter_into(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The op that returns a copy of `x` in which one view holds `source`."""

    def scatter(x: Tensor, source: Tensor, *where: Any) -> Tensor:
        result = x.clone()
        view(result, *where).copy_(source)
        return result

    return scatter


def _view_backward(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda grad, shape, *where: _scatter_into(view)(grad.new_zeros(shape), grad, *where)


def _as_strided_scatter(x: Tensor, *rest: Any) -> Any:
    whole = x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes  # the strides count in x's storage
    return _scatter_into(aten.as_strided)(x, *rest) if whole else NotImplemented


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norm = _sum_except(v * v, dim).sqrt()
    return v * (g / norm), norm.reshape(g.shape)


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norm: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    along = _sum_except(grad * v, dim) / norm
    return g / norm * (grad - v * (along / norm)), along.reshape(g.shape)


def _sum_except(x: Tensor, dim: int) -> Tensor:
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    return x.sum(others, keepdim=True) if others else x


def _shrink_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x.abs() > threshold, grad, 0.0)


_VIEWS = ("slice", "select", "diagonal")
_OWN: dict[str, Callable[..., Any]] = {
    **{f"{name}_scatter": _scatter_into(getattr(aten, name)) for name in _VIEWS},
    **{f"{name}_backward": _view_backward(getattr(aten, name)) for name in _VIEWS},
    **determinants.DECOMPOSITIONS,
    "as_strided_scatter": _as_strided_scatter,
    "__lshift__": torch.bitwise_left_shift,
    "__rshift__": torch.bitwise_right_shift,
    "fill": lambda x, value: x.clone().fill_(value),
    "copy": lambda x, source, non_blocking=False: x.clone().copy_(source),
    "_weight_norm_interface": _weight_norm,
    "_weight_norm_interface_backward": _weight_norm_backward,
    "hardshrink_backward": _shrink_backward,
    "softshrink_backward": _shrink_backward,
}
