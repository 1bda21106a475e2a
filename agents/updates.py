"""Gradient steps, loops of them, and target networks."""

import copy
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl.agents import ranks
from tandemrl.agents.progress import Mean, Metrics, as_floats
from tandemrl.bridge.jit import jit
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.recording.recording import is_recording
from tandemrl.bridge.nested.count import Count

Losses = dict[str, Tensor]
"""What an update reports: scalars, by the names that they are logged under."""

_Network = TypeVar("_Network", bound=nn.Module)


def updater(update: Callable[[TensorDict], Losses], compiled: bool) -> Callable[..., Metrics]:
    """A function `learn(batches)` that calls `update` on each row in turn, and returns the last call's metrics.

    Those stay tensors, so that the host need not wait for a GPU before the round's end. For batches that were drawn
    for a count from `due`, call `learn(batches, count)`.

    Args:
        update: Learns from one row, and returns scalar tensors by name.
        compiled: Whether the rows run as one `tandemrl.jit` scan instead of a Python loop.
    """
    jitted = jit(update)

    def learn_compiled(batches: TensorDict, count: Count | None = None) -> Metrics:
        losses = jitted.scan_first(count, batches)
        if count is None or not is_recording():
            return {name: values[-1] for name, values in losses.items()}
        made = count.tensor.to(batches.device)
        last = (made - 1).clamp(0, len(batches) - 1).view(1)
        return {name: Mean(values.index_select(0, last), made.clamp(max=1)) for name, values in losses.items()}

    def learn(batches: TensorDict, count: Count | None = None) -> Metrics:
        for batch in batches.unbind(0):
            losses = update(batch)
        return {**losses} if ranks.size == 1 else {**ranks.mean(as_floats(losses))}

    return learn_compiled if compiled else learn


def learner(update: Callable[[TensorDict], Losses], compiled: bool) -> Callable[[TensorDict], dict[str, float]]:
    """An `updater` that returns its metrics as floats."""
    learn = updater(update, compiled)
    return lambda batches: as_floats(learn(batches))


def trainable(module: nn.Module) -> list[nn.Parameter]:
    """The parameters of `module` that are not frozen."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def descend(
    optimizer: torch.optim.Optimizer, loss: Tensor, parameters: list[nn.Parameter], max_grad_norm: float = 0.0
) -> None:
    """Makes one gradient step: `zero_grad`, `backward`, clipping and `step`.

    Args:
        optimizer: The optimizer of `parameters`.
        loss: The scalar to lower.
        parameters: The only tensors that get gradients. Under torchrun, these are averaged over the ranks.
        max_grad_norm: The norm that the gradient is clipped to, or 0 for no clipping.
    """
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=parameters)
    ranks.average_over_ranks([parameter.grad for parameter in parameters if parameter.grad is not None])
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
    optimizer.step()


class Target(nn.Module, Generic[_Network]):
    """A target network: a copy of `online` that takes no gradients, and moves only in `follow`."""

    def __init__(self, online: _Network) -> None:
        super().__init__()
        self.network: _Network = copy.deepcopy(online).requires_grad_(False).eval()
        self._own = _float_tensors(self.network)
        self._online = _float_tensors(online)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    @torch.no_grad()
    def follow(self, tau: float | Tensor) -> None:
        """Moves the copy a share `tau` of the way to the online network: θ' ← (1 - τ) θ' + τ θ."""
        torch_compat.foreach_lerp_(self._own, self._online, tau)


def _float_tensors(network: nn.Module) -> list[Tensor]:
    """What a target network follows. Buffers count, since a batch norm's statistics belong to its weights."""
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
