"""How a compiled program gets its tensors at every call, without importing each of them anew."""

from collections.abc import Hashable

import jax
import torch

from tandemrl.bridge.interop.dlpack import NARROWED, check_fits, fresh, import_tensor, shares_memory, sharing_obstacle


class SharedTensor:
    """A long-lived tensor that compiled programs read at every call: in place if JAX can, or else through a copy.

    A call's results must be exported before torch writes to the tensor again: that is what orders the two libraries.
    """

    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self.tensor = tensor
        self._shared = tensor
        # A CUDA graph's copies fail once an argument moves between torch's memory and JAX's, which cannot be resized.
        owned_by_jax = tensor.is_cuda and not tensor.untyped_storage().resizable()
        if owned_by_jax or tensor.device != device or not tensor.is_contiguous() or sharing_obstacle(tensor):
            with torch.inference_mode(False):
                self._shared = fresh(tensor).to(device)
        # On CUDA each call imports anew, because the import is what makes JAX wait for torch's earlier writes.
        array = import_tensor(self._shared) if self._shared.is_cpu else None
        self._array = array if array is not None and shares_memory(self._shared, array) else None

    def array(self) -> jax.Array:
        """The tensor's present values, as a JAX array."""
        if self._shared is not self.tensor:
            check_fits(self.tensor)
            self._shared.copy_(self.tensor)
        return import_tensor(self._shared) if self._array is None else self._array


class Staging:
    """Named buffers that torch and JAX share. Copying a small input into one costs less than importing it.

    A name's array is valid until its next `put`, by when the program that read it must have had its results exported.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[Hashable, SharedTensor] = {}

    def reserve(self, name: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> SharedTensor:
        """The buffer for `name`, narrowed to 32 bits, for the caller to fill."""
        dtype = NARROWED.get(dtype, dtype)
        buffer = self._buffers.get(name)
        if buffer is None or buffer.tensor.shape != shape or buffer.tensor.dtype != dtype:
            with torch.inference_mode(False):  # later calls may come from outside inference mode
                buffer = SharedTensor(torch.empty(shape, dtype=dtype, device=self._device), self._device)
            self._buffers[name] = buffer
        return buffer

    def put(self, name: Hashable, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> jax.Array:
        """Copies `tensor` into the buffer for `name`, and returns its array. `dtype` casts without a range check."""
        if dtype is None:
            check_fits(tensor)
        buffer = self.reserve(name, tensor.shape, dtype or tensor.dtype)
        buffer.tensor.copy_(tensor.detach())
        return buffer.array()
