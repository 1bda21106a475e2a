"""LSTM and GRU in plain ops. Torch runs them as fused kernels, which differ from backend to backend."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tandemrl.bridge.lowering.capture import torch_compat


def _lstm_cell(
    x: Tensor, state: list[Tensor], w_x: Tensor, w_h: Tensor, b_x: Tensor | None = None, b_h: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    hidden, cell = state
    input_gate, forget_gate, candidate, output_gate = (F.linear(x, w_x, b_x) + F.linear(hidden, w_h, b_h)).chunk(4, -1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru_cell(
    x: Tensor, hidden: Tensor, w_x: Tensor, w_h: Tensor, b_x: Tensor | None = None, b_h: Tensor | None = None
) -> Tensor:
    x_reset, x_update, x_new = F.linear(x, w_x, b_x).chunk(3, -1)
    h_reset, h_update, h_new = F.linear(hidden, w_h, b_h).chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return candidate + (x_update + h_update).sigmoid() * (hidden - candidate)


def _layer_by_layer(op: torch_compat.OpOverload) -> Callable[..., tuple[Tensor, ...]]:
    """A stack of layers from torch's decomposition of `op`, which by itself leaves out the dropout between them."""
    one_layer = torch_compat.decomposition(op)
    assert one_layer is not None

    def run(x: Tensor, state: Tensor | list[Tensor], weights: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
        biased, layers, dropout, training, bidirectional, batch_first = options
        per_layer = len(weights) // layers
        if batch_first:
            x = x.transpose(0, 1)
        finals = []
        for layer in range(layers):
            start = state.chunk(layers)[layer] if isinstance(state, Tensor) else [s.chunk(layers)[layer] for s in state]
            if layer > 0:
                x = F.dropout(x, dropout, training)
            own = weights[layer * per_layer : (layer + 1) * per_layer]
            x, *final = one_layer(x, start, own, biased, 1, 0.0, training, bidirectional, False)
            finals.append([tensor.flatten(0, -3) for tensor in final])  # torch 2.11 gives an LSTM's one axis too many
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))

    return run


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.lstm: _layer_by_layer(torch.ops.aten.lstm.input),
    torch.gru: _layer_by_layer(torch.ops.aten.gru.input),
}
"""What to call in place of each of torch's functions. They take no packed sequences."""
