"""An agent's state, as a checkpoint holds it."""

import copy
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from tensordict import TensorDict
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from tandemrl.agents.replay import ReplayBuffer
from tandemrl.bridge.interop import devices


class _Stateful(Protocol):
    """Something that a checkpoint can save: a module, an optimizer, a collector or a replay memory."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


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
