"""Handles the torch calls that the recorder would miss, or would see as ops that only one backend has.

The recorder sees ATen ops. By then torch has already read some tensors on the host, such as a 0-d index, so those calls
are caught one level higher, as the Python functions that the user's code names.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.swa_utils import AveragedModel
from torch.overrides import TorchFunctionMode

from tandemrl.bridge.lowering.capture import averaging, loops, preconditions, recurrent, torch_compat
from tandemrl.bridge.lowering.capture.dispatch_mode import READS_VALUE, Recorder
from tandemrl.bridge.lowering.capture.dynamic_views import axes_taken
from tandemrl.bridge.lowering.capture.strides import tensors_in

_EXPORTS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}
# Constructors such as torch.FloatTensor([...]) call these with the recorder switched off.
_CONVERSIONS = {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__, Tensor.__complex__}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_RECURRENT_LAYERS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
# These read the integer tensors among their later arguments straight from memory.
_TAKE_SIZES = {torch.tensor_split, Tensor.tensor_split, torch_compat.pad_packed_sequence}
_QUANTILES = {torch.quantile, torch.nanquantile, Tensor.quantile, Tensor.nanquantile}
_POSITION_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)
_LONGEST_TUPLE_AS_LIST = 31


@contextmanager
def portable_ops(recorder: Recorder) -> Iterator[None]:
    """A context in which torch takes the same, recordable, ops on every device. Enter it before the recorder."""
    with ExitStack() as stack:
        stack.enter_context(_setting(type(constraints.simplex), "check", preconditions.is_on_simplex))
        stack.enter_context(_setting(AveragedModel, "update_parameters", averaging.update_parameters))
        stack.enter_context(_setting(torch.backends.cudnn, "enabled", False))
        stack.enter_context(_setting(torch.backends.mkldnn, "enabled", False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        # A weight that autocast has cast before would enter the graph as that copy, and never change again.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        stack.callback(recorder.rebindings.restore)
        with loops.recording_loops(recorder), _Interceptor(recorder):
            yield
        with recorder:
            recorder.rebindings.settle(recorder.dynamic_views)


class _Interceptor(TorchFunctionMode):
    """Sees each torch function that the user's code calls, but not those that it calls in turn."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._replacements: dict[Any, Callable[..., Any]] = {
            **recurrent.REPLACEMENTS,
            torch_compat.native_foreach_lerp_: _foreach_lerp_,
            F.one_hot: _one_hot,
            F.gaussian_nll_loss: self._gaussian_nll_loss,
            Tensor.__getitem__: self._getitem,
            Tensor.__setitem__: self._setitem,
            Tensor.select: self._select,
            torch.select: self._select,
            Tensor.narrow: self._narrow,
            torch.narrow: self._narrow,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__bool__ and preconditions.is_validating():
            preconditions.require(args[0], preconditions.OUTSIDE_ITS_SUPPORT)
            return True
        self._refuse_hidden_reads(func, [*args, *kwargs.values()])
        if func in _QUANTILES:
            preconditions.require_probabilities(*args[1:2], kwargs.get("q"))
        if getattr(func, "__name__", "") == "__set__" and func.__self__ is Tensor.data:
            return self._recorder.assign_data(*args)
        result = self._replacements.get(func, func)(*args, **kwargs)
        self._recorder.dynamic_views.tell_autograd()
        return result

    def _refuse_hidden_reads(self, func: Any, values: list[Any]) -> None:
        """Refuses the calls that read a tensor's value without any ATen op."""
        recorder = self._recorder
        if func in _EXPORTS or (func in _CONVERSIONS and not recorder.is_constant(values[0])):
            recorder.refuse(f"Tensor.{func.__name__}", READS_VALUE)
        if func in _CONSTRUCTORS and any(map(_holds_tensor, values)):
            recorder.refuse(f"{func.__name__}([tensors])", "it reads their values on the host. Use torch.stack.")
        if func in _RECURRENT_LAYERS and isinstance(values[1], Tensor) and not values[1].is_floating_point():
            recorder.refuse("a packed sequence", "its shapes depend on the data. Pad the sequences, and mask them.")
        if func in _TAKE_SIZES and not all(map(recorder.is_constant, tensors_in(values[1:]))):
            recorder.refuse(func.__name__, "it takes its sizes from a tensor. Give them as Python integers.")

    def _is_position(self, value: Any) -> bool:
        """Whether `value` is a 0-d index that may differ at the next call."""
        return (
            isinstance(value, Tensor)
            and value.ndim == 0
            and value.dtype in _POSITION_DTYPES
            and not self._recorder.is_constant(value)
        )

    def _select(self, input: Tensor, dim: int, index: Any) -> Tensor:
        if not self._is_position(index):
            return input.select(dim, index)
        return self._recorder.dynamic_views.narrow(input, dim, index, 1).squeeze(dim)

    def _narrow(self, input: Tensor, dim: int, start: Any, length: int) -> Tensor:
        if not self._is_position(start):
            return input.narrow(dim, start, length)
        return self._recorder.dynamic_views.narrow(input, dim, start, length)

    def _getitem(self, x: Tensor, subscript: Any) -> Tensor:
        x, subscript = self._apply_positions(x, subscript, escapes=True)
        return x[subscript]

    def _setitem(self, x: Tensor, subscript: Any, value: Any) -> None:
        x, subscript = self._apply_positions(x, subscript, escapes=False)
        if isinstance(value, Tensor) and value.ndim == 0 and not self._recorder.is_constant(value):
            value = value.to(x.device)  # torch would read a CPU value on the host to fill a tensor on a GPU
        x[subscript] = value

    def _apply_positions(self, x: Tensor, subscript: Any, escapes: bool) -> tuple[Tensor, Any]:
        """Selects by the 0-d tensors of a subscript first, as torch does. Returns that view and the other entries."""
        # Torch takes a short list of tensors for a tuple, and reads any other list on the host.
        as_tuple = isinstance(subscript, list) and len(subscript) <= _LONGEST_TUPLE_AS_LIST and _holds_tensor(subscript)
        entries = tuple(subscript) if as_tuple or isinstance(subscript, tuple) else (subscript,)
        if any(map(_holds_tensor, entries)):
            self._recorder.refuse("an index that is a list of tensors", "torch reads it on the host. Use torch.stack.")
        if not any(map(self._is_position, entries)):
            return x, subscript
        in_ellipsis = x.ndim - sum(map(axes_taken, entries))
        if in_ellipsis < 0:
            raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
        dim = 0
        others = []
        for entry in entries:
            if self._is_position(entry):
                x = self._recorder.dynamic_views.narrow(x, dim, entry, 1, escapes=escapes).squeeze(dim)
            else:
                others.append(entry)
                dim += in_ellipsis if entry is Ellipsis else axes_taken(entry)
        return x, tuple(others)

    def _gaussian_nll_loss(self, input: Tensor, target: Tensor, var: Tensor | float, **options: Any) -> Tensor:
        if isinstance(var, Tensor):
            preconditions.require(~(var < 0), "A variance is negative")
        with self._recorder.only_validating():
            return F.gaussian_nll_loss(input, target, var, **options)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's version reads the largest index on the host, even when it is told the number of classes."""
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    preconditions.require_index(tensor, count)
    return (tensor.unsqueeze(-1) == torch.arange(count, device=tensor.device)).long()


def _foreach_lerp_(self: Sequence[Tensor], tensors1: Sequence[Tensor], *weight: Any, **options: Any) -> Any:
    """Torch reads a single 0-d weight on the host, but not a list of them. `AveragedModel` may pass one."""
    weights: list[Any] = [[value] * len(self) if isinstance(value, Tensor) else value for value in weight]
    return torch_compat.native_foreach_lerp_(list(self), list(tensors1), *weights, **options)


def _holds_tensor(data: Any) -> bool:
    """Whether `data` is a sequence with a tensor somewhere in it."""
    if not isinstance(data, Sequence) or isinstance(data, str | bytes | range):
        return False
    return any(isinstance(item, Tensor) or _holds_tensor(item) for item in data)


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
