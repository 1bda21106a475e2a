"""A recorded function: ATen ops that read and write windows on flat buffers.

Each torch storage is one buffer, and each tensor a `Ref` into it. Views therefore need no ops of their own, and a write
through any alias (`.data`, a slice, a transpose) reaches every other.
"""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage, counted in elements."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor at one point of the recording."""

    buffer: int
    layout: Layout
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def __repr__(self) -> str:
        return f"%{self.buffer}{tuple(self.layout)}{self.dtype}"


@dataclass(frozen=True)
class Constant:
    """Values that were made inside the function from Python data."""

    values: np.ndarray

    def __repr__(self) -> str:
        return hashlib.sha1(self.values.tobytes()).hexdigest()


@dataclass(frozen=True, slots=True)
class Node:
    """One op. An in-place op has the name of its functional twin, and its target as the output."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Ref | None, ...]
    source: str = field(repr=False)


@dataclass(frozen=True)
class Graph:
    """Holds no tensors, so recordings of the same work on other tensors share one compiled program."""

    nodes: tuple[Node, ...]
    sizes: tuple[int, ...]
    """The number of elements in each buffer."""
    inputs: tuple[Ref, ...]
    noise: tuple[Ref, ...]
    fixed: tuple[Ref, ...]
    """Tensors from outside that the function only reads."""
    mutable: tuple[Ref, ...]
    """Tensors from outside that it writes to."""
    outputs: tuple[Ref, ...]
    precision: str
    """`torch.get_float32_matmul_precision()`."""

    @cached_property
    def signature(self) -> str:
        return hashlib.sha1(repr(self).encode()).hexdigest()
