"""What the agents' loops share: schedules, batches, gradient steps, target networks, and saving it all.

A schedule takes one step, or the array of steps that `Round.plan` gives, and returns a value for each.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from tandemrl.agents import ranks
from tandemrl.agents.progress import Mean, Metrics, as_floats
from tandemrl.agents.replay import ReplayBuffer
from tandemrl.bridge.interop import devices, trees
from tandemrl.bridge.jit import jit
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.recording.recording import is_recording
from tandemrl.bridge.nested.count import Count

Losses = dict[str, Tensor]
"""What an update reports: scalars, by the names that they are logged under."""

_Network = TypeVar("_Network", bound=nn.Module)


class _RunLength(Protocol):
    """The options of a `Config` that say how long its run and its schedules are."""

    @property
    def total_timesteps(self) -> int: ...
    @property
    def schedule_timesteps(self) -> int | None: ...


class _UpdateSchedule(_RunLength, Protocol):
    """The options of a `Config` that say when an agent with a replay memory makes its updates."""

    @property
    def learning_starts(self) -> int: ...
    @property
    def train_frequency(self) -> int: ...
    @property
    def gradient_steps(self) -> int: ...


class _EpsilonSchedule(_RunLength, Protocol):
    """The options of a `Config` that say how ε-greedy exploration falls."""

    @property
    def start_e(self) -> float: ...
    @property
    def end_e(self) -> float: ...
    @property
    def exploration_fraction(self) -> float: ...


class _Stateful(Protocol):
    """Something that a checkpoint can save: a module, an optimizer, a collector or a replay memory."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


def updates_due(config: _UpdateSchedule, step: Any) -> Any:
    """The number of updates that belong to a run's first `step` transitions, however many envs made them.

    A round of `gradient_steps` updates falls due at each multiple of `train_frequency` after `learning_starts`.
    """
    last_round = _least(step, config.total_timesteps) // config.train_frequency
    warmup_rounds = config.learning_starts // config.train_frequency
    return (last_round - _least(last_round, warmup_rounds)) * config.gradient_steps


def updates_in_a_round(config: _UpdateSchedule, rollout: int) -> int:
    """The most updates that can fall due during one rollout of this many transitions."""
    rounds = -(-rollout // config.train_frequency)
    return min(rounds * config.gradient_steps, updates_due(config, config.total_timesteps))


def due(config: _UpdateSchedule, step: Any, updates: int, rollout: int, group: int = 1) -> Count:
    """How many updates a round has to make. Its `value` is for `train`, and its `rows` for the round itself.

    Args:
        step: The transitions so far, with the round's own.
        updates: The updates before the round, or before the block's first round.
        rollout: The transitions of one round.
        group: Counts whole groups of so many updates. A part of a group waits for the next round.
    """
    most = updates_in_a_round(config, rollout)
    groups = (updates_due(config, step) - _least(updates_due(config, step), updates)) // group
    if isinstance(groups, np.ndarray):  # The earlier rounds of the block have made theirs.
        groups[1:] = groups[1:] - groups[:-1]
    return Count(groups, most=-(-most // group))


def made_before(due: Count, updates: int, group: int = 1) -> np.ndarray:
    """The number of updates before each round of a block, if there were `updates` before its first."""
    return updates + (np.cumsum(due.value) - due.value) * group


def horizon(config: _RunLength) -> int:
    """The step at which the schedules end. A run that is extended keeps it."""
    return config.schedule_timesteps or config.total_timesteps


def share_left(config: _RunLength, step: Any) -> Any:
    """The share of the schedule that lies after `step`. It falls linearly from 1 to 0, and stays there."""
    return 1 - _least(step / horizon(config), 1.0)


def epsilon_at(config: _EpsilonSchedule, step: Any) -> Any:
    """ε, the chance of a random action. It falls linearly from `start_e` to `end_e`, and stays there."""
    duration = config.exploration_fraction * horizon(config)
    falling = config.start_e + (config.end_e - config.start_e) * step / (duration or 1)
    epsilon = np.where(step >= duration, config.end_e, falling)
    return epsilon if epsilon.ndim else float(epsilon)


def _least(numbers: Any, limit: float) -> Any:
    return np.minimum(numbers, limit) if isinstance(numbers, np.ndarray) else min(numbers, limit)


def set_learning_rate(optimizer: torch.optim.Optimizer, value: float) -> None:
    """Sets the learning rate of every parameter group. A compiled update follows it without compiling again."""
    for group in optimizer.param_groups:
        group["lr"] = value


def transitions(rollout: TensorDict) -> TensorDict:
    """The entries of a rollout that a replay memory has to keep."""
    return rollout.select("obs", "action", "reward", "next_obs", "terminated", "truncated")


def draw_batches(replay: ReplayBuffer, shape: tuple[int | Count, ...], gamma: float) -> TensorDict:
    """The batches for many updates, sampled in one gather.

    Args:
        replay: The memory to sample from.
        shape: The batches' layout and then their size, such as `(updates, batch_size)`. The first may be `due`'s.
        gamma: The discount for one step. An n-step memory gives its own.

    Returns:
        A TensorDict of batch size `shape[:-1]`. In place of "terminated" and "truncated" it has "discount", the factor
        on the next state's value, which is 0 after a terminal state.
    """
    batches = replay.sample(shape)
    batches["discount"] = batches.get("discount", gamma) * ~batches["terminated"]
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
    ranks.average([parameter.grad for parameter in parameters if parameter.grad is not None])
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


def save_parts(parts: Mapping[str, _Stateful], device: torch.device, **counters: int) -> dict[str, Any]:
    """A run's state: a copy of each part's under its name, the counters, and torch's random stream on `device`."""
    state = {}
    for name, part in parts.items():
        state[name] = part.state_dict()
        if isinstance(part, nn.Module | torch.optim.Optimizer):  # These hand out their live tensors.
            state[name] = copy.deepcopy(state[name])
    return {**state, **counters, "random": devices.default_generator(device).get_state()}


def load_parts(parts: Mapping[str, _Stateful], device: torch.device, state: dict[str, Any]) -> None:
    """Restores each part, and torch's random stream, from what `save_parts` returned. The caller reads the counters."""
    scheduled = {id(part.optimizer) for part in parts.values() if isinstance(part, LRScheduler)}
    for name, part in parts.items():
        saved = state[name]
        if isinstance(part, torch.optim.Optimizer):
            # An optimizer adopts the tensors that it loads, so it gets copies. Its hyperparameters stay the config's,
            # unless a scheduler has been setting them.
            groups = saved["param_groups"] if id(part) in scheduled else part.state_dict()["param_groups"]
            saved = copy.deepcopy({"state": saved["state"], "param_groups": groups})
        elif isinstance(part, ReplayBuffer):
            # A replay memory takes the device of its transitions, and a checkpoint is read onto the CPU.
            saved = saved | {"transitions": TensorDict(saved["transitions"], device=device).to_dict()}
        part.load_state_dict(saved)
    devices.restore_stream(devices.default_generator(device), state["random"])
