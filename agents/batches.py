"""From rollouts and replay memories to the batches of a round's updates."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from tandemrl.agents.replay import ReplayBuffer
from tandemrl.bridge.interop import devices, trees
from tandemrl.bridge.jit import jit
from tandemrl.bridge.lowering.recording.recording import is_recording
from tandemrl.bridge.nested.count import Count
from tandemrl.jaxenvs.wrappers.players import TURN_SIGN


def transitions(rollout: TensorDict) -> TensorDict:
    """The entries of a rollout that a replay memory has to keep."""
    signs = [] if rollout.get(TURN_SIGN, None) is None else [TURN_SIGN]
    return rollout.select("obs", "action", "reward", "next_obs", "terminated", "truncated", *signs)


def discounts(batch: TensorDict, gamma: float) -> Tensor:
    """The factor on the value of each transition's next state.

    It is γ, or an n-step sample's own "discount", and 0 after a terminal state. In self-play it is negative where the
    other player moves next, since that value is theirs.
    """
    discount = batch.get("discount", gamma) * ~batch["terminated"]
    sign = batch.get(TURN_SIGN, None)
    return discount if sign is None else discount * sign


def draw_batches(replay: ReplayBuffer, shape: tuple[int | Count, ...], gamma: float) -> TensorDict:
    """The batches for many updates, sampled in one gather.

    Args:
        replay: The memory to sample from.
        shape: The batches' layout and then their size, such as `(updates, batch_size)`. The first may be `due`'s.
        gamma: The discount for one step. An n-step memory gives its own.

    Returns:
        A TensorDict of batch size `shape[:-1]`. In place of "terminated" and "truncated" it has "discount", which is
        their `discounts`.
    """
    batches = replay.sample(shape)
    batches["discount"] = discounts(batches, gamma)
    del batches["terminated"], batches["truncated"]
    batches.batch_size = batches.batch_size[:-1]
    return batches


def shuffled_batches(rollout: TensorDict, epochs: int, minibatches: int) -> TensorDict:
    """The minibatches for several passes over a rollout, with one row for each update.

    Args:
        rollout: Transitions of shape [steps, envs].
        epochs: The number of passes. Each takes every transition once, in a new order.
        minibatches: The number of equal parts that each pass is cut into.

    Returns:
        A TensorDict of batch size `[epochs * minibatches]`.
    """
    rows = epochs * minibatches
    order = torch.cat([torch.randperm(rollout.numel(), device=rollout.device) for _ in range(epochs)])

    def shuffle(entry: Tensor) -> Tensor:
        return entry.flatten(0, 1).index_select(0, order).unflatten(0, (rows, -1))

    batches = rollout.apply(shuffle, batch_size=[rows])
    assert batches is not None
    return batches


def shuffled_sequences(rollout: TensorDict, epochs: int, minibatches: int) -> TensorDict:
    """`shuffled_batches` for an agent with memory: each minibatch holds all the steps of some of the envs.

    Returns:
        A TensorDict of batch size `[epochs * minibatches]`. In each row, an entry's first axis is [steps, envs]
        flattened. Of "carry" only the first step is kept, so its first axis is the envs.
    """
    steps, envs = rollout.shape
    rows = epochs * minibatches
    chosen = torch.cat([torch.randperm(envs, device=rollout.device) for _ in range(epochs)])
    order = chosen.view(rows, 1, -1) + envs * torch.arange(steps, device=rollout.device).unsqueeze(1)

    def gather(entry: Tensor, index: Tensor) -> Tensor:
        return entry.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, (rows, -1))

    def shuffle(key: str | tuple[str, ...], entry: Tensor) -> Tensor:
        return gather(entry, chosen if "carry" in (key, key[0]) else order)

    batches = rollout.named_apply(shuffle, nested_keys=True, batch_size=[rows])
    assert batches is not None
    return batches


def replace_where(mask: Tensor, values: Tensor, function: Callable[[Any], Tensor], obs: Any) -> Tensor:
    """`values`, but `function(obs)` where `mask` is true. All three have the leading axes [steps, envs].

    A CPU computes only those rows, or in a compiled function, whose shapes are fixed, the steps that have one. A GPU
    computes all of them, since the host would have to wait to pick them.
    """
    if devices.is_asynchronous(mask.device):
        return torch.where(mask, function(obs.flatten(0, 1)).view(mask.shape), values)
    if not is_recording():
        return values.index_put((mask,), function(obs[mask]))
    needed = mask.any(1)
    order = (~needed).int().argsort(stable=True)
    computed = jit(function).scan_first(needed.sum(), trees.map_tensors(lambda x: x.index_select(0, order), obs))
    return torch.where(mask, computed[order.argsort()], values)
