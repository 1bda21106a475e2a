"""RNN, GRU and LSTM in plain ops and loops. Torch runs them as fused kernels, which differ from backend to backend."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tandemrl.bridge.lowering.capture.loops import scan_rows
from tandemrl.bridge.lowering.capture.rows import Rows

_State = tuple[Tensor, ...]
"""The hidden state, and for an LSTM the cell state."""
_Gates = Callable[[Tensor, Tensor, _State], _State]
"""Gives the next state from the linear maps of the input and of the hidden state."""


def _lstm(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    x_reset, x_update, x_new = from_input.chunk(3, -1)
    h_reset, h_update, h_new = from_hidden.chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (candidate + (x_update + h_update).sigmoid() * (state[0] - candidate),)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    return ((from_input + from_hidden).relu(),)


def _lstm_cell(
    x: Tensor, state: list[Tensor], w_x: Tensor, w_h: Tensor, b_x: Tensor | None = None, b_h: Tensor | None = None
) -> _State:
    return _lstm(F.linear(x, w_x, b_x), F.linear(state[0], w_h, b_h), tuple(state))


def _gru_cell(
    x: Tensor, hidden: Tensor, w_x: Tensor, w_h: Tensor, b_x: Tensor | None = None, b_h: Tensor | None = None
) -> Tensor:
    return _gru(F.linear(x, w_x, b_x), F.linear(hidden, w_h, b_h), (hidden,))[0]


def _one_direction(
    gates: _Gates, x: Tensor, state: _State, weights: Sequence[Tensor], has_biases: bool
) -> tuple[_State, Tensor]:
    """One layer over a sequence. The input's linear map is one product, ahead of the loop."""
    w_x, w_h, *others = weights
    b_x, b_h = others[:2] if has_biases else (None, None)
    projection = others[-1] if len(others) % 2 else None

    def step(state: _State, from_input: Tensor) -> tuple[_State, Tensor]:
        hidden, *cell = gates(from_input, F.linear(state[0], w_h, b_h), state)
        if projection is not None:
            hidden = F.linear(hidden, projection)
        return (hidden, *cell), hidden

    return scan_rows(step, state, Rows.of(F.linear(x, w_x, b_x)))


def _layers(
    gates: _Gates,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """A stack of layers, with the arguments of `torch.lstm` and its like. Returns the outputs and the last states."""
    x = input.transpose(0, 1) if batch_first else input
    initial = [hx] if isinstance(hx, Tensor) else hx
    directions = 2 if bidirectional else 1
    count = len(params) // (num_layers * directions)
    finals = []
    for layer in range(num_layers):
        if layer > 0:
            x = F.dropout(x, dropout, train)
        outputs = []
        for backwards in range(directions):
            index = layer * directions + backwards
            state = tuple(part[index] for part in initial)
            weights = params[index * count : (index + 1) * count]
            final, output = _one_direction(gates, x.flip(0) if backwards else x, state, weights, has_biases)
            finals.append(final)
            outputs.append(output.flip(0) if backwards else output)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.lstm: functools.partial(_layers, _lstm),
    torch.gru: functools.partial(_layers, _gru),
    torch.rnn_tanh: functools.partial(_layers, _tanh),
    torch.rnn_relu: functools.partial(_layers, _relu),
}
"""What to call in place of each of torch's functions. They take no packed sequences."""
