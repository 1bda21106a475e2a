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
    """The number of its storage."""
    layout: Layout
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""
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
    """The name of its rule."""
    args: tuple[Any, ...]
    """Torch's own arguments, with a `Ref` for each tensor."""
    kwargs: dict[str, Any]
    outputs: tuple[Ref | None, ...]
    source: str = field(repr=False)
    """The line of the user's code that caused it."""

    @property
    def operands(self) -> list[Ref]:
        """The tensors among its arguments."""
        arguments = [*self.args, *self.kwargs.values()]
        items = (item for argument in arguments for item in (argument if isinstance(argument, list) else [argument]))
        return [item for item in items if isinstance(item, Ref)]


@dataclass(frozen=True)
class Graph:
    """The ops of one call of a function, in order, with the buffers that enter and leave it.

    It holds no tensors, so recordings of the same work on other tensors share one compiled program.
    """

    nodes: tuple[Node, ...]
    sizes: tuple[int, ...]
    """The number of elements in each buffer."""
    inputs: tuple[Ref, ...]
    """The function's arguments."""
    noise: tuple[Ref, ...]
    """Random numbers, which torch draws before each call."""
    fixed: tuple[Ref, ...]
    """Tensors from outside that the function only reads."""
    mutable: tuple[Ref, ...]
    """Tensors from outside that it writes to."""
    outputs: tuple[Ref, ...]
    precision: str
    """Torch's precision for float32 products: "highest", "high" or "medium"."""

    @cached_property
    def signature(self) -> str:
        """A hash that two graphs share exactly when they compute the same."""
        return hashlib.sha1(repr(self).encode()).hexdigest()
