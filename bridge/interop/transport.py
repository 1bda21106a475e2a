"""How tensors reach a compiled program: through a few flat ones, however many they are.

On a GPU the imports are also what orders the two libraries. JAX waits for torch's stream only when it imports, so every
program takes a staging tensor that is imported anew for the call. Torch waits for JAX only when it exports, so every
call exports a result before torch writes to that staging tensor again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from tandemrl.bridge.interop import devices
from tandemrl.bridge.interop.dlpack import check_fits, import_tensor, jax_dtype, sharing_obstacle
from tandemrl.bridge.interop.packing import WORD, Packing, torch_dtype

# From these sizes on, in bytes, a hand-over of its own costs less than a copy. A CPU imports a tensor only once.
_LARGE_ON_A_CPU = 32 << 10
_LARGE_ON_A_GPU = 4 << 20
_TOO_LARGE_TO_DOUBLE = 256 << 20  # a staged copy of a replay memory, say, might not fit
# This leads every staging tensor of 32 bits. So there always is one to import, and it is the first.
_SPARE = jax.ShapeDtypeStruct((2,), WORD)


class SharedTensor:
    """A long-lived tensor that compiled programs read in place. It must have no `sharing_obstacle`."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._array = None if devices.is_asynchronous(tensor.device) else import_tensor(tensor)

    def array(self) -> jax.Array:
        """The tensor as the argument of one call."""
        return import_tensor(self._tensor) if self._array is None else self._array


def is_worth_sharing(tensor: Tensor, device: torch.device, written: bool, at_any_size: bool = False) -> bool:
    """Whether a program on `device` should get a tensor as a `SharedTensor`, and not through its `Staging`."""
    if tensor.device != device or not tensor.is_contiguous() or sharing_obstacle(tensor):
        return False
    if not devices.is_asynchronous(device):
        return at_any_size or tensor.nbytes >= _LARGE_ON_A_CPU
    large = tensor.nbytes >= (_TOO_LARGE_TO_DOUBLE if written else _LARGE_ON_A_GPU)
    # A CUDA graph's copies fail once an argument moves between torch's memory and JAX's, which cannot be resized.
    return at_any_size or (large and tensor.untyped_storage().resizable())


class Slot(NamedTuple):
    """Room for one tensor in a `Staging`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool = False
    """Whether its values come from the host's memory, wherever the program runs."""

    def struct(self) -> jax.ShapeDtypeStruct:
        """Its shape and dtype in the staging tensor. Host values all take 32 bits, so that they lie side by side."""
        dtype = jax_dtype(self.dtype)
        if self.on_host and dtype.itemsize != WORD.itemsize:
            dtype = jnp.dtype(jnp.float32) if self.dtype.is_floating_point else WORD
        return jax.ShapeDtypeStruct(self.shape, dtype)


class Staging:
    """The flat tensors through which one program gets its arguments. Torch fills `tensors`, then calls `send`.

    Args:
        device: Where the program runs.
        **sections: The slots, in named lists.

    Attributes:
        tensors: For each section, a tensor to fill for each slot. 64-bit dtypes are narrowed.
        structs: The shapes and dtypes of what `send` returns.
    """

    def __init__(self, device: torch.device, **sections: Sequence[Slot]) -> None:
        self._device = device
        self._sections = sections
        slots = {(name, number): slot for name, section in sections.items() for number, slot in enumerate(section)}
        order = sorted(slots, key=lambda key: not slots[key].on_host)
        structs = [_SPARE, *(slots[key].struct() for key in order)]
        self._indices = {key: index for index, key in enumerate(order, 1)}
        self._packing = Packing(structs)
        self.structs = self._packing.carriers

        with torch.inference_mode(False):  # later calls may come from outside inference mode
            carriers = [torch.empty(s.shape, dtype=torch_dtype(s.dtype), device=device) for s in self.structs]
            views = self._packing.views(carriers)
            self._host_values = None
            on_host = Packing(structs[: 1 + sum(slot.on_host for slot in slots.values())])
            if devices.is_asynchronous(device) and on_host.carriers != [_SPARE]:
                self._host_values = torch.zeros(on_host.carriers[0].shape, dtype=torch.int32, device="cpu")
                self._their_place = carriers[0][: len(self._host_values)]
                host_views = on_host.views([self._host_values])
                views[: len(host_views)] = host_views
        self.tensors = {name: [views[index] for index in self._section(name)] for name in sections}
        self._carriers = [SharedTensor(carrier) for carrier in carriers]

    def send(self) -> list[jax.Array]:
        """What has been filled in, as the argument of one call."""
        if self._host_values is not None:
            # A copy from pinned memory does not wait for the GPU. Each gets a block that torch keeps until it is done.
            source = self._host_values.pin_memory() if self._device.type == "cuda" else self._host_values
            self._their_place.copy_(source, non_blocking=True)
        return [carrier.array() for carrier in self._carriers]

    def read(self, sent: Sequence[jax.Array], section: str, row: jax.Array | None = None) -> list[jax.Array]:
        """Inside the program, the arrays of one section, or one row of each."""
        indices = self._section(section)
        if row is None:
            arrays = [self._packing.take(sent, index) for index in indices]
        else:
            arrays = [self._packing.take_row(sent, index, row) for index in indices]
        return [x.astype(jax_dtype(slot.dtype)) for x, slot in zip(arrays, self._sections[section], strict=True)]

    def _section(self, name: str) -> list[int]:
        return [self._indices[name, number] for number in range(len(self._sections[name]))]


def copy_in(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies tensors into their places in a `Staging`. An integer that does not fit in 32 bits raises."""
    for target, source in zip(targets, sources, strict=True):
        if source.dtype is not target.dtype:
            check_fits(source)
        target.copy_(source)
