"""Handles the torch calls that the recorder would miss, or would see as ops that only one backend has."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table
from torch.distributions import Distribution
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture.dispatch_mode import READS_VALUE, Recorder

_LEAKS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's version reads the largest index on the host."""
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return (tensor.unsqueeze(-1) == torch.arange(count, device=tensor.device)).long()


def _lstm_cell(x: Tensor, state: Any, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
    enter, keep, candidate, show = (F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h)).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru_cell(x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Tensor:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
        F.linear(x, w_x, b_x).chunk(3, -1),
        F.linear(h, w_h, b_h).chunk(3, -1),
    )
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return candidate + (x_keep + h_keep).sigmoid() * (h - candidate)


def _layer_by_layer(native: Callable[..., Any], decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's decompositions of LSTM and GRU leave out the dropout between layers."""

    def run(x: Tensor, state: Any, weights: Any, *options: Any) -> Any:
        if not isinstance(options[0], bool):  # a packed sequence, whose arguments are others
            return native(x, state, weights, *options)
        biased, layers, dropout, training, both_ways, batch_first = options
        x, each, finals = x.transpose(0, 1) if batch_first else x, len(weights) // layers, []
        for layer in range(layers):
            start = trees.map_tensors(lambda tensor, layer=layer: tensor.chunk(layers)[layer], state)  # type: ignore[misc]
            x = F.dropout(x, dropout, training) if layer else x
            own = weights[layer * each : (layer + 1) * each]
            x, *final = decomposition(x, start, own, biased, 1, 0.0, training, both_ways, False)
            finals.append([tensor.flatten(0, -3) for tensor in final])  # torch 2.11 gives an LSTM's one axis too many
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))

    return run


def _getitem(x: Tensor, index: Any) -> Tensor:
    """Torch reads a 0-d index on the host."""
    if isinstance(index, Tensor) and index.ndim == 0 and index.dtype in (torch.int32, torch.int64):
        return x[index[None]][0]
    return x[index]


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.one_hot: _one_hot,
    Tensor.__getitem__: _getitem,
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.lstm: _layer_by_layer(torch.lstm, decomposition_table[torch.ops.aten.lstm.input]),
    torch.gru: _layer_by_layer(torch.gru, decomposition_table[torch.ops.aten.gru.input]),
}


def _holds_tensor(data: Any) -> bool:
    return isinstance(data, list | tuple) and any(isinstance(item, Tensor) or _holds_tensor(item) for item in data)


class _Interceptor(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAKS:
            self._recorder.refuse(f"Tensor.{func.__name__}", READS_VALUE)
        if func in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor) and any(map(_holds_tensor, args)):
            self._recorder.refuse(f"{func.__name__}([tensors])", "it reads their values on the host. Use torch.stack.")
        if getattr(func, "__name__", "") == "__set__" and func.__self__ is Tensor.data:
            return self._assign_data(*args)
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))

    def _assign_data(self, target: Tensor, value: Tensor) -> None:
        """`p.data = value` would move `p` to new memory; it gets the same values in the memory it has."""
        if (value.shape, value.dtype, value.device) != (target.shape, target.dtype, target.device):
            self._recorder.refuse("an assignment to Tensor.data", "it changes the tensor's shape, dtype or device.")
        target.detach().copy_(value.detach())


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def portable_ops(recorder: Recorder) -> Iterator[None]:
    """Makes torch take the same, recordable, ops on every device."""
    with ExitStack() as stack:
        stack.enter_context(_setting(Distribution, "_validate_args", False))  # validation branches on the data
        stack.enter_context(_setting(torch.backends.cudnn, "enabled", False))
        stack.enter_context(_setting(torch.backends.mkldnn, "enabled", False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(_Interceptor(recorder))
        yield
