"""Views whose position is a tensor, such as `buffer[pointer]` with a 0-d `pointer`.

Torch reads such an index on the host and returns a true view. A recording would keep that one position for ever, so
here the view is a gathered copy that is kept in step with its base. A write to the copy is scattered back at once, and
after a write to the base the copy is gathered again before its next use.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture.preconditions import require
from tandemrl.bridge.lowering.capture.strides import repeats_elements, same_window
from tandemrl.bridge.lowering.capture.torch_compat import storage_id
from tandemrl.bridge.lowering.emit.assertions import BAD_INDEX

_NAME = "a view taken with a 0-d tensor index"


@dataclass
class _View:
    """`copy` stands for `base[index]`."""

    base: Tensor
    memory: Tensor
    """`base.data`, which stays where it is if `base` is moved to other memory."""
    index: tuple[Any, ...]
    copy: Tensor
    base_writes: int = 0
    """How often the base's storage had been written to when the two were last equal."""
    base_history: Any = None
    copy_history: Any = None
    """The `grad_fn` of each when autograd last knew them to be equal."""
    updating: bool = False


class DynamicViews:
    """The views of one recording whose position is a tensor. The recorder must be on while its methods run."""

    def __init__(self, refuse: Callable[[str, str], NoReturn]) -> None:
        self._refuse = refuse
        self._views: dict[int, _View] = {}
        self._writes: Counter[int] = Counter()
        self._written: list[_View] = []

    def __len__(self) -> int:
        return len(self._views)

    def __contains__(self, tensor: Any) -> bool:
        return bool(self._views) and storage_id(tensor) in self._views

    def narrow(self, base: Tensor, dim: int, start: Tensor, length: int, *, escapes: bool = True) -> Tensor:
        """`base.narrow(dim, start, length)`. `escapes=False` promises that the user's code never sees the result."""
        like = base.narrow(dim, 0, length)
        positions = start.to(base.device, torch.int64).reshape(1).clone()  # the caller may go on to change `start`
        if length != 1:
            require((positions >= 0) | (positions <= -length), f"{BAD_INDEX} for a size of {base.shape[dim]}")
            positions = positions + torch.arange(length, device=base.device)
        index: tuple[Any, ...] = (*[slice(None)] * (dim % base.ndim), positions)
        copy = base[index]
        if escapes and copy.stride() != like.stride() and not repeats_elements(like):
            # The strides decide whether `reshape` and `contiguous` return another view or a copy.
            copy = base.new_empty_strided(like.shape, like.stride()).copy_(copy)
        view = self._views[storage_id(copy)] = _View(base, base.data, index, copy)
        self._mark_equal(view)
        return copy.view(copy.shape)  # so that an op like `squeeze_` cannot reshape the copy itself

    def before_use(self, tensor: Tensor) -> None:
        """Brings the view that `tensor` is part of up to date with its base."""
        view = self._views.get(storage_id(tensor))
        if view is None or view.updating:
            return
        self.before_use(view.memory)
        if view.base_writes != self._writes[storage_id(view.memory)]:
            if view.base.grad_fn is not view.base_history:
                self._refuse(_NAME, "its base needs gradients and has been changed in place since. Index it again.")
            with self._updating(view):
                view.copy.data.copy_(view.memory[view.index])

    def after_write(self, tensor: Tensor) -> None:
        """Passes a write to `tensor` on to the base, if it is part of a view. Autograd only counts it."""
        self._writes[storage_id(tensor)] += 1
        view = self._views.get(storage_id(tensor))
        if view is not None and not view.updating:
            with self._updating(view):
                view.memory[view.index] = view.copy.data
            torch.autograd.graph.increment_version(view.base)
            self._written.append(view)

    def tell_autograd(self) -> None:
        """Repeats, where autograd sees it, each write to a base whose view was changed by a differentiable op."""
        while self._written:
            view = self._written.pop()
            if view.copy.grad_fn is not view.copy_history:
                if not same_window(view.base, view.memory):
                    self._refuse(_NAME, "its base needs gradients and has been moved or reshaped. Index it again.")
                with self._updating(view), torch.enable_grad():
                    view.base[view.index] = view.copy
                self._mark_equal(view)

    def _mark_equal(self, view: _View) -> None:
        view.base_writes = self._writes[storage_id(view.memory)]
        view.base_history = view.base.grad_fn
        view.copy_history = view.copy.grad_fn

    @contextmanager
    def _updating(self, view: _View) -> Iterator[None]:
        view.updating = True
        try:
            yield
        finally:
            view.updating = False
        view.base_writes = self._writes[storage_id(view.memory)]


def axes_taken(entry: Any) -> int:
    """How many of a tensor's axes one entry of a subscript stands for. An ellipsis counts as none."""
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    if isinstance(entry, int | slice):
        return 1
    index = torch.as_tensor(entry)
    return index.ndim if index.dtype in (torch.bool, torch.uint8) else 1
