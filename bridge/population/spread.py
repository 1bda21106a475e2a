"""How a population's members are dealt out to JAX's devices: one device for each CPU core, or all the GPUs."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import xla_client
from torch import Tensor

from tandemrl.bridge.interop import devices
from tandemrl.bridge.interop.dlpack import to_jax, to_torch

AXIS = "members"


class Spread:
    """The place of each of `size` members. Every device gets as many, so the last places may be spare.

    Attributes:
        split: The sharding of an array whose first axis is the places.
        whole: That of an array which every device has in full.
    """

    def __init__(self, device: torch.device, size: int) -> None:
        available = devices_like(device)
        self.device = device
        self.size = size
        self.per_device = math.ceil(size / len(available))
        used = available[: math.ceil(size / self.per_device)]
        self.places = self.per_device * len(used)
        self.mesh = Mesh(np.array(used), (AXIS,))
        self.split = NamedSharding(self.mesh, PartitionSpec(AXIS))
        self.whole = NamedSharding(self.mesh, PartitionSpec())

    def put(self, values: Tensor | np.ndarray) -> jax.Array:
        """A copy of values with one row for each member, in JAX's own memory. The spare places repeat the last row."""
        rows = values if self.places == self.size else values[np.arange(self.places).clip(max=self.size - 1)]
        return self._copy(rows, self.split)

    def put_whole(self, values: Tensor | np.ndarray) -> jax.Array:
        """A copy, on every device, of values that the members share."""
        return self._copy(values, self.whole)

    def get(self, array: jax.Array) -> Tensor:
        """The members' rows of an array, as a new tensor."""
        return torch.cat([part.to(self.device) for part in self._parts(array)])[: self.size]

    def rows(self, array: jax.Array, members: Sequence[int]) -> list[Tensor]:
        """Some members' rows, on the array's own memory. Drop them before the array is next given to a program."""
        parts = self._parts(array)
        return [parts[member // self.per_device][member % self.per_device] for member in members]

    def _parts(self, array: jax.Array) -> list[Tensor]:
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return [to_torch(shard.data) for shard in shards]

    def _copy(self, values: Tensor | np.ndarray, sharding: NamedSharding) -> jax.Array:
        devices.wait_for_torch(self.device)  # It may still be reading memory that JAX is about to use again.
        if isinstance(values, np.ndarray):
            return jax.device_put(values.copy(), sharding, may_alias=False)
        array: Any = to_jax(values, copy=True)
        if array.platform() == "cpu":  # NumPy's views are dealt out with no program to slice them
            array = np.asarray(array)
        return jax.device_put(array, sharding, may_alias=False)


def devices_like(device: torch.device) -> list[jax.Device]:
    """The devices for a population whose tensors are on `device`, with that one first."""
    first = devices.jax_device(device)
    others = [other for other in jax.local_devices(backend=first.platform) if other != first]
    if others or device.type != "cpu":
        return [first, *others]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _cpu_devices(cores) if cores > 1 else [first]


@functools.cache
def _cpu_devices(count: int) -> list[jax.Device]:
    """JAX fixes the number of its own CPU devices when it starts, and changing that would affect the user's code."""
    client: Any = xla_client.make_cpu_client(num_devices=count)
    return list(client.local_devices())
