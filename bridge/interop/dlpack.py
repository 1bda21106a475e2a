"""Hands arrays between torch and JAX without a copy.

Neither library's `copy=` flag is reliable, so copies are made here and sharing is checked by pointer.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxlib import _jax as jaxlib_extension
from tensordict import TensorDictBase

from tandemrl._errors import InputError
from tandemrl.bridge.interop import devices, reads

NARROWED = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}
"""The dtype in which JAX holds each of torch's 64-bit dtypes."""
ALIGNMENT = 64
"""XLA copies (CPU) or refuses (CUDA) a buffer that does not start at a multiple of this many bytes."""
# `Array.__dlpack__` spends five sixths of its time in Python, before it calls this private function of jaxlib's.
_capsule = getattr(jaxlib_extension, "buffer_to_dlpack_managed_tensor", operator.methodcaller("__dlpack__"))


def to_torch(tree: Any, *, copy: bool | None = None) -> Any:
    """Turns each JAX array in `tree` into a tensor on the same device.

    `copy=None` shares memory where it can, `True` always copies, and `False` shares or raises. JAX takes its arrays to
    be immutable, so do not write into a shared tensor while JAX still uses the array. PRNG keys become their raw data.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            raise InputError("to_torch got a JAX tracer. Call it outside jax.jit, jax.vmap and jax.lax.scan.")
        if isinstance(leaf, np.ndarray):
            shareable = leaf.flags.writeable and min(leaf.strides, default=0) >= 0
            if copy is False and not shareable:
                raise InputError("copy=False, but torch cannot share a read-only or reversed NumPy array.")
            return torch.from_numpy(leaf if shareable and not copy else leaf.copy())
        if isinstance(leaf, torch.Tensor | TensorDictBase):
            return leaf.clone() if copy else leaf
        if not isinstance(leaf, jax.Array):
            return leaf
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if len(leaf.devices()) > 1:
            raise InputError("to_torch got an array that spans several devices. Move it to one with jax.device_put.")
        device = leaf.device
        if device.platform != "cpu":
            devices.resolve_device(
                f"{'cuda' if device.platform == 'gpu' else device.platform}:{device.local_hardware_id}"
            )
        tensor = torch.from_dlpack(leaf)
        if copy is False and not shares_memory(tensor, leaf):
            raise InputError(f"copy=False, but torch copied the {leaf.dtype} array of shape {leaf.shape}.")
        return tensor.clone() if copy else tensor

    return _map(convert, tree)


def to_jax(tree: Any, *, copy: bool | None = None) -> Any:
    """Turns each tensor in `tree` into a JAX array on the same device. A TensorDict becomes a dict.

    `copy=None` shares memory where it can, `True` always copies, and `False` shares or raises. 64-bit values are
    narrowed by a copy, and an integer that does not fit raises. JAX runs asynchronously: do not write into a shared
    tensor until the results computed from it are ready. On a GPU, do not drop it before then either.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, TensorDictBase):
            return _map(convert, leaf.to_dict())
        if isinstance(leaf, np.ndarray):
            leaf = to_torch(leaf, copy=False if copy is False else None)
        if isinstance(leaf, jax.Array):
            return leaf.copy() if copy else leaf
        if not isinstance(leaf, torch.Tensor):
            return leaf
        obstacle = sharing_obstacle(leaf)
        if obstacle and copy is False:
            raise InputError(f"copy=False, but the tensor of shape {tuple(leaf.shape)} {obstacle}.")
        array = import_copy(leaf) if obstacle or copy else import_tensor(leaf.detach())
        if copy is False and not shares_memory(leaf, array):
            raise InputError(f"copy=False, but JAX copied the tensor of shape {tuple(leaf.shape)}.")
        return array

    return _map(convert, tree)


def _map(convert: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, but dicts keep the order of their keys."""
    if type(tree) is dict:
        return {key: _map(convert, value) for key, value in tree.items()}
    return jax.tree.map(
        lambda leaf: _map(convert, leaf) if type(leaf) is dict else convert(leaf),
        tree,
        is_leaf=lambda node: type(node) is dict,
    )


def shares_memory(tensor: torch.Tensor, array: jax.Array) -> bool:
    """Whether both start at one address. Empty arrays have no memory, and count as shared."""
    return tensor.numel() == 0 or tensor.data_ptr() == array.unsafe_buffer_pointer()


def sharing_obstacle(tensor: torch.Tensor) -> str | None:
    """Why JAX cannot use the tensor's memory as it is, or `None` if it can."""
    if tensor.dtype in NARROWED:
        return f"is {tensor.dtype}, which JAX narrows to 32 bits"
    if tensor.numel() and tensor.data_ptr() % ALIGNMENT:
        return f"does not start on a {ALIGNMENT}-byte boundary"
    if not tensor.is_contiguous():
        by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        if not tensor.permute(by_stride).is_contiguous():
            return "is strided or expanded"
    return None


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The dtype in which JAX holds one of torch's."""
    return jnp.dtype(str(NARROWED.get(dtype, dtype)).removeprefix("torch."))


def check_fits(tensor: torch.Tensor) -> None:
    """Raises if narrowing would change one of the tensor's integers. Inside `reads.one_round`, it raises later."""
    if tensor.dtype is torch.int64 and tensor.numel():
        reads.check(torch.aminmax(tensor), _check_signed)
    elif tensor.dtype is torch.uint64 and tensor.numel():
        reads.check(torch.aminmax(tensor.view(torch.int64)), _check_unsigned)


def _check_range(limits: torch.iinfo, lowest: float, highest: float) -> None:
    if lowest < limits.min or highest > limits.max:
        extreme = lowest if lowest < limits.min else highest
        raise InputError(f"The integer {int(extreme)} does not fit in JAX's {limits.dtype}.")


_check_signed = functools.partial(_check_range, torch.iinfo(torch.int32))
_check_unsigned = functools.partial(_check_range, torch.iinfo(torch.uint32))


def fresh(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy of at most 32 bits, which JAX can share and nobody else writes to."""
    check_fits(tensor)
    dtype = NARROWED.get(tensor.dtype, tensor.dtype)
    return tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)


def import_tensor(tensor: torch.Tensor) -> jax.Array:
    """A JAX array on the memory of a detached tensor that has no `sharing_obstacle`.

    On CUDA, JAX then waits for torch's current stream.
    """
    if tensor.is_cpu:
        return jax.dlpack.from_dlpack(tensor)
    devices.jax_device(tensor.device)
    with torch.cuda.device(tensor.device):  # torch exports from the current device only
        return jax.dlpack.from_dlpack(tensor)


def import_copy(tensor: torch.Tensor) -> jax.Array:
    """A JAX array with the tensor's present values. The tensor may be overwritten or dropped at once."""
    temporary = fresh(tensor)
    if not devices.is_asynchronous(tensor.device):
        return import_tensor(temporary)
    # On a GPU, XLA lets go of imported memory without waiting for the reads that it has queued. So the values move into
    # JAX's own memory, and the export keeps torch from using the temporary's again before they have.
    array = import_tensor(temporary).copy()
    export_array(array)
    return array


def export_array(array: jax.Array) -> torch.Tensor:
    """A tensor on a JAX array's memory.

    On the CPU this waits for the array's value; on CUDA, torch's current stream does the waiting.
    """
    # The CPU has no streams to agree on, and a bare capsule skips that exchange.
    return torch.from_dlpack(_capsule(array) if array.platform() == "cpu" else array)


def export_tree(value: Any) -> Any:
    """`export_array` over a pytree. Dicts, which are the usual case, take a quicker way."""
    if isinstance(value, dict):
        return {key: export_tree(part) for key, part in value.items()}
    return export_array(value) if isinstance(value, jax.Array) else jax.tree.map(export_array, value)
