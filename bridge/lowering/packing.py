"""Brings the tensors that a program updates back as one array for each dtype, since each hand-over has a fixed cost."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from tandemrl.bridge.interop.dlpack import export_array
from tandemrl.bridge.lowering.graph import Graph


class Packing:
    """The layout of a graph's mutable tensors in flat arrays, one for each dtype."""

    def __init__(self, graph: Graph) -> None:
        groups: dict[torch.dtype, list[int]] = {}
        for index, ref in enumerate(graph.mutable):
            groups.setdefault(ref.dtype, []).append(index)
        self._groups = list(groups.values())
        self._sizes = [[math.prod(graph.mutable[index].shape) for index in group] for group in self._groups]

    def pack(self, mutable: Sequence[jax.Array]) -> list[jax.Array]:
        """Joins the new values of `graph.mutable`. It runs inside the program."""
        return [jnp.concatenate([mutable[index].reshape(-1) for index in group]) for group in self._groups]

    def unpack(self, packed: Sequence[jax.Array]) -> list[Tensor]:
        """The values that were packed, as flat tensors in the order of `targets`."""
        pairs = zip(packed, self._sizes, strict=True)
        return [part for array, sizes in pairs for part in export_array(array).split_with_sizes(sizes)]

    def targets(self, mutable: Sequence[Tensor]) -> list[Tensor]:
        """Flat views of torch's own mutable tensors, into which the unpacked values are copied."""
        return [mutable[index].view(-1) for group in self._groups for index in group]
