"""Questions about where tensors lie in memory."""

import math
from typing import Any

from torch import Tensor

from tandemrl.bridge.lowering.capture.torch_compat import storage_id

_OWN = "_of_a_program"


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors among an op's arguments or results, which may lie in nested lists."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def whole_storage(tensor: Tensor, size: int) -> Tensor:
    """A contiguous tensor over all `size` elements of `tensor`'s storage, in `tensor`'s shape where possible."""
    shape = whole_shape(tensor, size)
    return as_own(tensor.detach().as_strided((size,), (1,), 0).view(shape))


def whole_shape(tensor: Tensor, size: int) -> tuple[int, ...]:
    """The shape of `whole_storage`: the axes of `tensor` in the order of its memory, if it fills the storage."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    shape = tuple(tensor.shape[axis] for axis in axes)
    steps = (tensor.stride(axis) == math.prod(shape[at + 1 :]) or shape[at] == 1 for at, axis in enumerate(axes))
    return shape if math.prod(shape) == size and (all(steps) or not size) else (size,)


def as_own(view: Tensor) -> Tensor:
    """A tensor on the same memory, for a program's lasting use. `is_own` tells it from the user's tensors."""
    own = view.data
    vars(own)[_OWN] = True
    return own


def is_own(tensor: Tensor) -> bool:
    """Whether `as_own` has made the tensor."""
    return _OWN in vars(tensor)


def repeats_elements(tensor: Tensor) -> bool:
    """Whether two of the tensor's elements may have one address, as after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


def same_window(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same elements of the same storage."""
    return storage_id(a) == storage_id(b) and (_addresses(a), a.shape, a.stride()) == (
        _addresses(b),
        b.shape,
        b.stride(),
    )


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors lie in stretches of one storage that intersect."""
    first, second = _addresses(a), _addresses(b)
    return storage_id(a) == storage_id(b) and max(first.start, second.start) < min(first.stop, second.stop)


def _addresses(tensor: Tensor) -> range:
    """The stretch of its storage from a tensor's first element to its last."""
    start = int(tensor.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + last + 1 if tensor.numel() else start)
