"""How a compiled program gets its tensors at every call, without importing each of them anew."""

from collections.abc import Hashable

import jax
import torch

from tandemrl.bridge.interop.dlpack import NARROWED, check_fits, fresh, import_tensor, shares_memory, sharing_obstacle


class SharedTensor:
    """A long-lived tensor that compiled programs read at every call, in place where that is possible.

    A call's results must be exported before torch writes to the tensor again: that is what orders the two libraries.
    """

    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self.tensor = self._shared = tensor
        # A CUDA graph's copies fail once an argument moves between torch's memory and JAX's, which cannot be resized.
        foreign = tensor.is_cuda and not tensor.untyped_storage().resizable()
        if foreign or tensor.device != device or not tensor.is_contiguous() or sharing_obstacle(tensor):
            with torch.inference_mode(False):
                self._shared = fresh(tensor).to(device)
        # On CUDA each call imports anew, because the import is what makes JAX wait for torch's earlier writes.
        array = import_tensor(self._shared) if self._shared.is_cpu else None
        self._array = array if array is not None and shares_memory(self._shared, array) else None

    def array(self) -> jax.Array:
        if self._shared is not self.tensor:
            check_fits(self.tensor)
            self._shared.copy_(self.tensor)
        return import_tensor(self._shared) if self._array is None else self._array


class Staging:
    """Takes small inputs into JAX by copying them into mirrors that it keeps, which costs less than importing each.

    A name's array is valid until its next `put`, by when the program that read it must have had its results exported.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._mirrors: dict[Hashable, SharedTensor] = {}

    def reserve(self, name: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> SharedTensor:
        """The mirror for `name`, narrowed to 32 bits, for the caller to fill."""
        dtype, mirror = NARROWED.get(dtype, dtype), self._mirrors.get(name)
        if mirror is None or mirror.tensor.shape != shape or mirror.tensor.dtype != dtype:
            with torch.inference_mode(False):  # later calls may come from outside inference mode
                mirror = self._mirrors[name] = SharedTensor(
                    torch.empty(shape, dtype=dtype, device=self._device), self._device
                )
        return mirror

    def put(self, name: Hashable, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> jax.Array:
        """`dtype` casts without checking that the values fit."""
        if dtype is None:
            check_fits(tensor)
        mirror = self.reserve(name, tensor.shape, dtype or tensor.dtype)
        mirror.tensor.copy_(tensor.detach())
        return mirror.array()
