"""The torch calls of one step of a scan, written down so that every other step can be compared with them.

Only one step is recorded, since recording is slow. The others still run, and must make the same calls on the same
tensors. So a step that depends on a Python counter, an iterator or a list of layers is found out.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.strides import tensors_in

DIFFERS = "its steps do not all make the same torch calls on the same tensors"
_PLAIN = {int, bool, str, type(None), type(Ellipsis), torch.dtype, torch.device}
_REACH_INTO_AUTOGRAD = {
    *("backward", "grad", "grad_fn", "is_leaf", "requires_grad_", "detach_", "retain_grad"),
    *("register_hook", "register_post_accumulate_grad_hook"),
}

Entry = tuple[Any, ...]


class Transcript(TorchFunctionMode):
    """A context for one step.

    In a recorded step, it also puts a new leaf in place of each tensor that the step closes over and that needs a
    gradient. Autograd's graph of the step then ends at the step's own edge, and can be differentiated alone.

    Args:
        given: The step's carry and row.
        expected: The entries of an earlier step. A call that departs from them is stopped before it runs.
        recorded: Whether the recorder is on.
        unroll: Gives up on the loop, for the reason that it is passed.
    """

    def __init__(
        self, given: Sequence[Tensor], expected: list[Entry] | None, recorded: bool, unroll: Callable[[str], NoReturn]
    ) -> None:
        super().__init__()
        self.recorded = recorded
        self.listening = True
        """It is False inside a call, and inside an inner scan, which counts as one call."""
        self.entries: list[Entry] = []
        self.made: list[Tensor] = []
        """The carry and row, and each call's results."""
        self.closed_over: list[Tensor] = []
        """The other tensors that the step uses, in the order of their first use."""
        self.stand_ins: dict[int, Tensor] = {}
        """The leaves that replace some of those, by the id of the original."""
        self._originals: dict[int, Tensor] = {}
        self._numbers: dict[int, int] = {}  # by id: the place in `made`, or below zero in `closed_over`
        self._expected = expected
        self._unroll = unroll
        self._with_gradients = torch.is_grad_enabled()
        self.add_results(given)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.listening:
            return func(*args, **kwargs)
        modes = torch.is_grad_enabled(), torch_compat.autocast_dtypes()
        self.add_entry((func, modes, tuple(kwargs)), (args, tuple(kwargs.values())) if kwargs else args)
        result = self._run_recorded(func, args, kwargs) if self.recorded else run_unrecorded(func, args, kwargs)
        self.add_results(tensors_in(result))
        return result

    def add_entry(self, call: Entry, arguments: Any) -> None:
        """Writes down a call that is about to be made."""
        entry = (*call, self._describe(arguments))
        if self._expected is not None and entry != self._next_expected():
            self._unroll(DIFFERS)
        self.entries.append(entry)

    def add_results(self, tensors: Iterable[Tensor]) -> None:
        """Numbers the tensors that a call has returned."""
        for tensor in tensors:
            self._numbers.setdefault(id(tensor), len(self.made))
            self.made.append(tensor)

    def add_scan(self, inner: "Transcript", sources: list[Tensor], results: list[Tensor]) -> None:
        """Writes down an inner scan, each of whose steps was like `inner`."""
        self.add_entry(("scan", inner.entries), sources)
        self.add_results(results)

    def expected_of_scan(self) -> list[Entry] | None:
        """The entries that the steps must have of an inner scan which begins now."""
        if self._expected is None:
            return None
        entry = self._next_expected()
        return entry[1] if entry[0] == "scan" else self._unroll(DIFFERS)

    def substituted(self, value: Any) -> Any:
        """Arguments that have been written down, with the stand-ins in place."""
        if type(value) in (list, tuple):
            return type(value)(map(self.substituted, value))
        if not (isinstance(value, Tensor) and self._numbers[id(value)] < 0 and value.requires_grad):
            return value
        if self._with_gradients and id(value) not in self.stand_ins:
            stand_in = self.stand_ins[id(value)] = value.detach().requires_grad_()
            self._originals[id(stand_in)] = value
        return self.stand_ins.get(id(value), value)

    def _run_recorded(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" or (func.__self__.__name__ if name == "__get__" else name) in _REACH_INTO_AUTOGRAD:
            self._unroll("its step uses hooks, takes gradients or sets an attribute of a tensor")
        if torch.is_grad_enabled() and not self._with_gradients and tensors_in(args):
            self._unroll("its step turns gradients on")
        self.listening = False
        try:
            result = func(*self.substituted(args), **{key: self.substituted(value) for key, value in kwargs.items()})
        finally:
            self.listening = True
        # A call such as `weight.float()` returns its argument, and must do so in every step.
        if type(result) in (list, tuple):
            return type(result)(self._originals.get(id(item), item) for item in result)
        return self._originals.get(id(result), result)

    def _next_expected(self) -> Entry:
        assert self._expected is not None
        return self._expected[len(self.entries)] if len(self.entries) < len(self._expected) else (None,)

    def _describe(self, value: Any) -> Any:
        """A value that is equal for two steps exactly when the argument plays the same part in both."""
        kind = type(value)
        if isinstance(value, Tensor):
            if id(value) not in self._numbers:
                self.closed_over.append(value)
                self._numbers[id(value)] = -len(self.closed_over)
            return self._numbers[id(value)]
        if kind in _PLAIN:
            return kind, value
        if kind is tuple or (isinstance(value, Sequence) and not isinstance(value, str)):
            return kind, *map(self._describe, value)
        if kind is slice:
            return kind, self._describe((value.start, value.stop, value.step))
        if isinstance(value, np.ndarray):
            return kind, value.dtype, value.shape, value.tobytes()
        return trees.Static(value)


def run_unrecorded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes a call in plain torch. The audit looks for this function in a traceback."""
    with torch_compat.without_function_modes():
        return func(*args, **kwargs)
