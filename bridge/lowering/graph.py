"""A recorded function: ATen ops that read and write windows on flat buffers.

Each torch storage is one buffer, and each tensor a `Ref` into it. Views therefore need no ops of their own, and a write
through any alias (`.data`, a slice, a transpose) reaches every other.
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

CHECKED_ROWS = 2
"""The rows of each `Repeat` on which a program is compared with plain torch."""
_PRODUCTS = "mm", "addmm", "bmm", "convolution", "convolution_backward", "foreign"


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

    @classmethod
    def contiguous(cls, buffer: int, shape: tuple[int, ...], dtype: torch.dtype) -> "Ref":
        """The tensor of this shape that is all of a buffer."""
        return cls(buffer, Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), 0), dtype)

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


@dataclass(frozen=True)
class Foreign:
    """A pure JAX function that serves as an op, such as the step of a batch of envs."""

    name: str
    function: Callable[..., Sequence[Any]] = field(repr=False)
    identity: Hashable = field(repr=False)
    """Is equal for two functions of this name that are known to compute the same."""
    costly: bool = field(repr=False)
    """Whether it has as many ops as a physics engine, which XLA compiles with other options."""
    owner: object = field(repr=False)
    """Is equal for two functions of this name exactly when they compute the same, which may take time to find out."""
    stand_in: Callable[..., Sequence[Any]] = field(repr=False)
    """Takes its place in a check, on both sides. It works on JAX's arrays and on NumPy's, and gives both the same bits.

    The function itself is not lowered, and may round differently in each program that it is compiled into.
    """
    takes: int = 0
    """The most items that a call takes from a stock, which it then gets as `shelf`. An operand counts them."""


@dataclass(frozen=True)
class Varied:
    """In a population's graph, an argument in which the members differ."""

    number: int
    """Its place among each member's values."""
    choices: tuple[Foreign, ...] = ()
    """If there are any, the member's value says which of them is meant."""


@dataclass(frozen=True, slots=True)
class Node:
    """One op. An in-place op has the name of its functional twin, and its target as the output."""

    op: str
    """The name of its rule, or one of these:

    - "scan": a loop. Its arguments are a `Scan` and the tensors that it reads.
    - "assert": its arguments are a tensor that must be true, and what to say otherwise. It has no outputs.
    - "foreign": its arguments are a `Foreign` and the tensors that it is called on.
    - "take_rows": `index_select` on the first axis of a table, which is a tensor that no other op reads.
    """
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


class Link(NamedTuple):
    """A tensor outside a loop, and the tensor of one step that goes with it."""

    outer: Ref
    inner: Ref


class Carry(NamedTuple):
    """A tensor that each step of a loop hands to the next."""

    initial: Ref
    before: Ref
    """What a step gets."""
    after: Ref
    """What it hands on."""
    final: Ref


@dataclass(frozen=True)
class Scan:
    """A loop with a fixed number of steps. A step may read any buffer of the graph, but writes only to its own."""

    nodes: tuple[Node, ...]
    """The ops of one step."""
    length: int
    carries: tuple[Carry, ...]
    rows: tuple[Link, ...]
    """Each step gets one row of these."""
    stacks: list[Link]
    """Each step gives one row of these. A backward pass adds those that it needs."""
    sums: tuple[Link, ...] = ()
    """Each step adds a term to these."""
    reverse: bool = False

    @property
    def step_operands(self) -> list[Ref]:
        """Every use of a tensor in a step, by an op or as a result."""
        results = [*(carry.after for carry in self.carries), *(link.inner for link in (*self.stacks, *self.sums))]
        return [*(ref for node in self.nodes for ref in node.operands), *results]


@dataclass(frozen=True)
class Repeat(Scan):
    """A loop whose step writes to buffers outside it. Each of those is a carry, with one `Ref` in all four places."""

    count: Ref | None = None
    """How many of the rows it takes, if not all. A GPU runs every step, and drops the effects of the others."""


def every_node(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, with those of each loop's step ahead of the loop's own."""
    for node in nodes:
        if node.op == "scan":
            yield from every_node(node.args[0].nodes)
        yield node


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
    def repeats(self) -> list[Repeat]:
        """Its loops that change state."""
        return [node.args[0] for node in every_node(self.nodes) if node.args and isinstance(node.args[0], Repeat)]

    @cached_property
    def foreign(self) -> list[Foreign]:
        """The JAX functions among its ops."""
        called = [node.args[0] for node in every_node(self.nodes) if node.op == "foreign"]
        return [function for arg in called for function in (arg.choices if isinstance(arg, Varied) else [arg])]

    @cached_property
    def tables(self) -> set[int]:
        """The buffers that "take_rows" reads."""
        return {node.args[0].buffer for node in every_node(self.nodes) if node.op == "take_rows"}

    @property
    def busy_sizes(self) -> list[int]:
        """The sizes of the buffers that most of the time goes to: those of the products in its `repeats`, if any."""
        if not self.repeats:
            return [size for buffer, size in enumerate(self.sizes) if buffer not in self.tables]
        ops = [node for loop in self.repeats for node in every_node(loop.nodes) if node.op in _PRODUCTS]
        return [self.sizes[ref.buffer] for node in ops for ref in (*node.operands, *node.outputs) if ref]

    @cached_property
    def signature(self) -> Hashable:
        """What two graphs share exactly when they compute the same."""
        return self.digest, *(function.identity for function in self.foreign)

    @cached_property
    def digest(self) -> bytes:
        """A hash of all but its foreign functions."""
        return hashlib.sha1(repr(self).encode()).digest()
