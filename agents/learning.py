"""What the agents' loops share: when updates fall due, how they run, and saving it all."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl.agents import ranks
from tandemrl.agents.replay import ReplayBuffer
from tandemrl.bridge.interop.devices import default_generator, restore_stream
from tandemrl.bridge.jit import jit

Losses = dict[str, Tensor]


def updates_due(config: Any, step: int) -> int:
    """How many updates belong to the first `step` transitions, however many envs made them."""
    rounds = (
        min(step, config.total_timesteps) // config.train_frequency - config.learning_starts // config.train_frequency
    )
    return max(0, rounds) * config.gradient_steps


def horizon(config: Any) -> int:
    """The step at which the schedules end. A run that is extended keeps it."""
    return config.schedule_timesteps or config.total_timesteps


def share_left(config: Any, step: int) -> float:
    """Falls linearly from 1 to 0 at the horizon."""
    return max(1 - step / horizon(config), 0.0)


def epsilon_at(config: Any, step: int) -> float:
    """The share of random actions: `start_e`, falling linearly to `end_e`."""
    span = config.exploration_fraction * horizon(config)
    return config.end_e if step >= span else config.start_e + (config.end_e - config.start_e) * step / span


def draw_batches(replay: ReplayBuffer, shape: tuple[int, ...], gamma: float) -> TensorDict:
    """Samples for many updates in one gather. `discount` is what multiplies the next state's value: 0 if terminal."""
    batches = replay.sample(shape)
    batches["discount"] = batches.get("discount", gamma) * ~batches["terminated"]
    del batches["terminated"], batches["truncated"]
    batches.batch_size = torch.Size(shape[:-1])
    return batches


def shuffled_batches(rollout: TensorDict, epochs: int, minibatches: int) -> TensorDict:
    """One row for each update: `epochs` passes over the rollout, each in a new order and cut into `minibatches`."""
    count, rows = rollout.numel(), epochs * minibatches
    order = torch.cat([torch.randperm(count, device=rollout.device) for _ in range(epochs)])
    batches = rollout.apply(
        lambda t: t.flatten(0, 1).index_select(0, order).unflatten(0, (rows, -1)), batch_size=[rows]
    )
    assert batches is not None
    return batches


def transitions(rollout: TensorDict) -> TensorDict:
    """What a replay memory needs of a rollout."""
    return rollout.select("obs", "action", "reward", "next_obs", "terminated", "truncated")


def learner(update: Callable[[Any], Losses], compiled: bool) -> Callable[[TensorDict], dict[str, float]]:
    """Returns a function that calls `update` on each row of its batches, and reports the last row's losses."""
    if compiled:
        scan = jit(update).scan
        return lambda batches: {name: float(values[-1]) for name, values in scan(batches).items()}

    def learn(batches: TensorDict) -> dict[str, float]:
        for batch in batches.unbind(0):
            losses = update(batch)
        return ranks.mean({name: float(value) for name, value in losses.items()})

    return learn


def descend(
    optimizer: torch.optim.Optimizer, loss: Tensor, parameters: list[nn.Parameter], max_grad_norm: float = 0.0
) -> None:
    """One optimizer step on `loss`. Gradients are computed for `parameters` alone, and averaged over any ranks."""
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=parameters)
    ranks.average([parameter.grad for parameter in parameters if parameter.grad is not None])
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
    optimizer.step()


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class Target(nn.Module):
    """A copy of a network that trails it, and takes no gradients."""

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.network: Any = copy.deepcopy(online).requires_grad_(False).eval()
        # Buffers trail too, since a batch norm's statistics belong to its weights. Constants stay what they are.
        self._own, self._online = (
            [t for t in (*net.parameters(), *net.buffers()) if t.is_floating_point()] for net in (self.network, online)
        )

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    @torch.no_grad()
    def follow(self, tau: float | Tensor) -> None:
        """θ' ← (1 - τ) θ' + τ θ"""
        torch._foreach_lerp_(self._own, self._online, [tau] * len(self._own))  # type: ignore[list-item]


def set_learning_rate(optimizer: torch.optim.Optimizer, value: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = value


def save_parts(parts: dict[str, Any], device: torch.device, **counters: int) -> dict[str, Any]:
    """A copy of each part's state, the counters, and torch's random stream on `device`."""
    state = {name: part.state_dict() for name, part in parts.items()}
    live = [name for name, part in parts.items() if isinstance(part, nn.Module | torch.optim.Optimizer)]
    stream = default_generator(device).get_state()
    return state | {name: copy.deepcopy(state[name]) for name in live} | counters | {"random": stream}


def load_parts(parts: dict[str, Any], device: torch.device, state: dict[str, Any]) -> None:
    for name, part in parts.items():
        saved = state[name]
        if isinstance(part, torch.optim.Optimizer):
            # It would adopt the saved tensors and go on to change them, and the saved learning rate over the config's.
            saved = part.state_dict() | {"state": copy.deepcopy(saved["state"])}
        elif isinstance(part, ReplayBuffer):  # It lives where its transitions are, and a checkpoint is read to the CPU.
            saved = saved | {"transitions": TensorDict(saved["transitions"], device=device).to_dict()}
        part.load_state_dict(saved)
    restore_stream(default_generator(device), state["random"])
