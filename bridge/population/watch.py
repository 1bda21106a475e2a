"""Sees which tensors plain torch code uses, so that a population can hand a member's state back just in time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.strides import tensors_in

_READS_WITHOUT_AN_OP = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__reduce_ex__)


class Watch(ExitStack):
    """A context in which `on_use(tensor, is_written)` is called before each of this thread's torch ops."""

    def __init__(self, on_use: Callable[[Tensor, bool], None]) -> None:
        super().__init__()
        self._on_use = on_use
        self.is_paused = False

    def __enter__(self) -> "Watch":
        self.enter_context(_Conversions(self))
        self.enter_context(_Ops(self))
        return self

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A context for the population's own ops."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def see(self, argument: Any, is_written: bool) -> None:
        """Reports the tensors in one argument of an op."""
        with self.paused():
            for tensor in tensors_in([argument]):
                if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                    self._on_use(tensor, is_written)


class _Ops(torch_compat.DispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._watch.is_paused:
            for place, formal in enumerate(torch_compat.schema(func).arguments):
                argument = args[place] if place < len(args) else kwargs.get(formal.name)
                if isinstance(argument, Tensor | list | tuple):
                    self._watch.see(argument, formal.alias_info is not None and formal.alias_info.is_write)
        return func(*args, **kwargs)


class _Conversions(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_WITHOUT_AN_OP and not self._watch.is_paused:
            self._watch.see(args[0], is_written=False)
        return func(*args, **(kwargs or {}))
