"""The only module that touches torch's private APIs.

Torch may change any of them in a release, so each has one plainly named wrapper here, and this is the file to check
when a new torch comes out. It imports nothing of ours, so any module may import it.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload as OpOverload
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

MODULE_STATE = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
"""The attributes in which an `nn.Module` keeps its tensors, its children and the hooks that a call runs."""
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""The attributes in which a tensor keeps the hooks that a backward pass runs."""
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
"""The attributes in which an optimizer keeps the hooks that its step runs."""
VALIDATES_ARGUMENTS = "_validate_args"
"""The attribute that says whether a `Distribution` checks its parameters and samples."""

pad_packed_sequence = torch._pad_packed_sequence
"""The function behind `nn.utils.rnn.pad_packed_sequence`."""
native_foreach_lerp_ = torch._foreach_lerp_
"""Torch's own function, for recognising a call of it."""


def aten_op(name: str) -> Callable[..., Any]:
    """An ATen op by its name, which may be a private one."""
    return getattr(torch.ops.aten, name)


def foreach_add_(targets: Sequence[Tensor], numbers: Sequence[int]) -> None:
    """`target.add_(number)` for each pair, in one call."""
    torch._foreach_add_(list(targets), list(numbers))


def foreach_copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`target.copy_(source)` for each pair, in one call."""
    torch._foreach_copy_(list(targets), list(sources))


def foreach_clone(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """A copy of each float tensor, in one call."""
    return torch._foreach_mul(list(tensors), 1)


def foreach_zero_(targets: Sequence[Tensor]) -> None:
    """`target.zero_()` for each, in one call."""
    torch._foreach_zero_(list(targets))


def foreach_lerp_(targets: Sequence[Tensor], ends: Sequence[Tensor], weight: float | Tensor) -> None:
    """`target.lerp_(end, weight)` for each pair, in one call."""
    torch._foreach_lerp_(list(targets), list(ends), [weight] * len(targets))  # type: ignore[list-item]


def storage_id(tensor: Tensor) -> int:
    """A number that two living tensors share exactly when they share a storage."""
    return tensor.untyped_storage()._cdata


def generator_id(generator: torch.Generator) -> int:
    """A generator's identity. `id` will not do, since the dispatcher hands it over in a new Python object."""
    return generator._cdata  # type: ignore[attr-defined]


class DispatchMode(TorchDispatchMode):
    """A context in which `__torch_dispatch__` is called for every ATen op, below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saying yes would import torch._dynamo, which takes seconds


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """A context in which no `DispatchMode` sees the ops that run."""
    return _disable_current_modes()


def has_dispatch_mode() -> bool:
    """Whether a `DispatchMode` sees the ops that run now."""
    return torch._C._len_torch_dispatch_stack() > 0


def assert_all(valid: Tensor, message: str) -> None:
    """Runs the ops that assert that all of a tensor is true. They work under `torch.func.vmap` too."""
    torch._assert_async(torch._is_all_true(valid), message)


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """How many writes to each tensor autograd has counted. It counts none for a tensor from inference mode."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def has_storage(tensor: Tensor) -> bool:
    """Whether a tensor lies in one storage, as a sparse one or one under `torch.func.vmap` does not."""
    return torch._C._has_storage(tensor)


def storage_users(tensor: Tensor) -> int:
    """A count that rises with each tensor that lies on this one's storage."""
    return torch._C._storage_Use_Count(storage_id(tensor))


def without_function_modes() -> AbstractContextManager[Any]:
    """A context in which no `__torch_function__` is called."""
    return torch._C.DisableTorchFunction()


def function_modes() -> tuple[list[Any], Any]:
    """The modes of `__torch_function__` that are in force, and the one that `set_default_device` has made."""
    return torch.overrides._get_current_function_mode_stack(), getattr(
        torch._GLOBAL_DEVICE_CONTEXT, "device_context", None
    )


def set_function_modes(modes: tuple[list[Any], Any]) -> None:
    """Puts back what `function_modes` gave."""
    stack, torch._GLOBAL_DEVICE_CONTEXT.device_context = modes
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in stack:
        torch._C._push_on_torch_function_stack(mode)


def autocast_dtypes() -> tuple[torch.dtype | None, ...]:
    """What autocast converts to on a CPU and on a GPU. It is empty, and quick, if autocast is off."""
    if not torch._C._is_any_autocast_enabled():
        return ()
    return tuple(
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")
    )


def transforms_are_active() -> bool:
    """Whether this code runs under a transform of `torch.func`, or with forward-mode gradients."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def schema(op: OpOverload) -> torch.FunctionSchema:
    """An op's signature: its arguments, its results, and which of them it writes to."""
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether torch itself computes the op by calling other ops."""
    return op._can_decompose() and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "CompositeImplicitAutograd"
    )


def call_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite op as the ops that it consists of."""
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """The function with which torch's compiler expresses an op through simpler ones, if it has one."""
    return decomposition_table.get(op)


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether hooks are registered on this optimizer's step."""
    return any(getattr(optimizer, name) for name in OPTIMIZER_HOOKS)


def mark_stepped(optimizer: Optimizer) -> None:
    """Tells the optimizer's schedulers that it has stepped. They warn if they step first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def matmul_precision() -> str:
    """The precision of float32 products ("highest", "high" or "medium"), whichever of two switches has set it."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it refuses to answer once the newer switch, `fp32_precision`, is in use
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
