"""Expresses ATen ops that have no JAX rule through ops that do. Most of this is torch's own decompositions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

aten = torch.ops.aten


def _scatter_into(view: Any) -> Callable[..., Tensor]:
    def scatter(x: Tensor, source: Tensor, *where: Any) -> Tensor:
        result = x.clone()
        view(result, *where).copy_(source)
        return result

    return scatter


def _view_backward(view: Any) -> Callable[..., Tensor]:
    return lambda grad, shape, *where: _scatter_into(view)(grad.new_zeros(shape), grad, *where)


_OWN: dict[str, Callable[..., Any]] = {
    **{f"{name}_scatter": _scatter_into(getattr(aten, name)) for name in ("slice", "select", "diagonal")},
    **{f"{name}_backward": _view_backward(getattr(aten, name)) for name in ("slice", "select", "diagonal")},
    "fill": lambda x, value: x.clone().fill_(value),
}


def _foreach(name: str, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    """`_foreach_add_([x, ...], [y, ...])` is `x.add_(y)` for each pair."""
    results = []
    for index in range(len(args[0])):
        x, *rest = (arg[index] if isinstance(arg, list | tuple) else arg for arg in args)
        if name == "norm":
            results.append(torch.linalg.vector_norm(x, *rest[:1], **kwargs))
        elif name.startswith("addc") and len(rest) == 3:
            results.append(getattr(x, name)(*rest[:2], value=rest[2]))
        else:
            results.append(getattr(x, name)(*rest, **kwargs))
    return None if name.endswith("_") else results


def decompose(op: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Computes `op` from other ops, or returns `NotImplemented`."""
    if op.namespace == "prims":
        return op.impl_aten(*args, **kwargs) if hasattr(op, "impl_aten") else NotImplemented
    if name.startswith("_foreach_"):
        return _foreach(name.removeprefix("_foreach_"), *args, **kwargs)
    if name in _OWN:
        return _OWN[name](*args, **kwargs)
    if op._schema.is_mutable:
        targets = [arg.name for arg in op._schema.arguments if arg.is_out]
        if targets:
            results = op.overloadpacket(*args, **{key: value for key, value in kwargs.items() if key not in targets})
            results = results if isinstance(results, tuple) else (results,)
            filled = [kwargs[key].copy_(result) for key, result in zip(targets, results, strict=True)]
            return filled[0] if len(filled) == 1 else tuple(filled)
        if name.endswith("_") and hasattr(aten, name[:-1]):
            return args[0].copy_(getattr(aten, name[:-1])(*args, **kwargs))
    return decomposition_table[op](*args, **kwargs) if op in decomposition_table else NotImplemented
