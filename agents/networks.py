"""Networks that follow the observation space, for the agents to put their heads on."""

import importlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tandemrl._errors import InputError, unknown
from tandemrl.jaxenvs.spaces import space_structs

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU}
_UNBOUNDED = 1e6  # envs write "no bound" as a huge number as often as infinity


def mlp(
    inputs: int, hidden_sizes: Sequence[int], outputs: int, activation: str, layer_norm: bool = False
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((inputs, *hidden_sizes)):
        layers += [nn.Linear(before, after), *([nn.LayerNorm(after)] if layer_norm else []), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, nn.Linear((inputs, *hidden_sizes)[-1], outputs))


def encoder(space: gymnasium.Space, network: Any = None, scale: bool = False) -> tuple[nn.Module, int]:
    """A module from a batch of observations to a batch of feature vectors, and their length.

    `network` is the user's class or its "module:Class", built as `Class(space)`. Without one, the space decides.
    """
    if isinstance(space, spaces.Dict) and "action_mask" in space.spaces:
        raise InputError('The env has an "action_mask", which this agent would ignore.')
    module = _default_encoder(space, scale) if network is None else _user_class(network)(space)
    if not isinstance(module, nn.Module):
        raise InputError(f"The network {network} must be an nn.Module, but it built a {type(module).__name__}.")
    with torch.no_grad():
        features = module.eval()(_blank(space_structs(space)))
    if not isinstance(features, Tensor) or features.ndim != 2 or not features.is_floating_point():
        found = (
            f"{features.dtype} of shape {tuple(features.shape)}"
            if isinstance(features, Tensor)
            else type(features).__name__
        )
        raise InputError(
            f"The network {network} must return floats of shape [batch, features]; for a batch of 2 it gave {found}."
        )
    return module.train(), features.shape[1]


def _blank(structs: Any) -> Any:
    if isinstance(structs, dict):
        return {name: _blank(part) for name, part in structs.items()}
    return torch.from_numpy(np.zeros((2, *structs.shape), structs.dtype))


def _user_class(network: Any) -> Any:
    if not isinstance(network, str):
        return network
    module_name, _, class_name = network.partition(":")
    if not module_name or not class_name:
        raise InputError(f'The network must be given as "module:Class", not {network!r}.')
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import the network {network!r}: {error}.") from None
    if not hasattr(module, class_name):
        raise unknown(
            f"class in {module_name}", class_name, (n for n, v in vars(module).items() if isinstance(v, type))
        )
    return getattr(module, class_name)


def _default_encoder(space: gymnasium.Space, scale: bool) -> nn.Module:
    if isinstance(space, spaces.Dict):
        return Joined({name: _default_encoder(part, scale) for name, part in space.spaces.items()})
    if isinstance(space, spaces.Discrete):
        return OneHot(np.array([space.n]), np.array([space.start]))
    if isinstance(space, spaces.MultiDiscrete):
        return OneHot(space.nvec, space.start)
    shape = space.shape or ()
    if len(shape) == 3 and sorted(shape)[1] >= 3:
        return Image(shape, space.dtype == np.uint8 and np.max(getattr(space, "high", 1)) > 1)
    return Vector(space if scale and isinstance(space, spaces.Box) else None)


class Vector(nn.Module):
    """Flattens. Given a Box, it also maps each bounded value to [-1, 1]."""

    gain: Tensor | None
    shift: Tensor | None

    def __init__(self, box: spaces.Box | None) -> None:
        super().__init__()
        gain = shift = None
        if box is not None:
            low, high = (torch.tensor(bound, dtype=torch.float32).flatten() for bound in (box.low, box.high))
            bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED) & (high > low)
            gain = torch.where(bounded, 2 / (high - low), 1.0)
            shift = torch.where(bounded, -(high + low) / (high - low), 0.0)
        self.register_buffer("gain", gain)
        self.register_buffer("shift", shift)

    def forward(self, obs: Tensor) -> Tensor:
        obs = (obs if obs.ndim == 2 else obs.unsqueeze(-1).flatten(1)).float()
        return obs if self.gain is None or self.shift is None else torch.addcmul(self.shift, obs, self.gain)


class OneHot(nn.Module):
    """One feature for each value of each entry, but none for its first value, which stands for "empty" in grids."""

    values: Tensor

    def __init__(self, counts: np.ndarray, starts: np.ndarray) -> None:
        super().__init__()
        values = np.arange(1, max(2, counts.max()))[:, None] + starts.reshape(-1)
        self.register_buffer("values", torch.tensor(values, dtype=torch.int32))

    def forward(self, obs: Tensor) -> Tensor:
        return (obs.unsqueeze(-1).flatten(1).unsqueeze(1) == self.values).flatten(1).float()


class Image(nn.Module):
    """MinAtar's convolution for small grids, and the Atari DQN's three from 36 pixels up.

    Images are height × width × channels, unless the first axis is the shortest and at most 4 long.
    """

    def __init__(self, shape: Sequence[int], is_bytes: bool) -> None:
        super().__init__()
        self.channels_first = shape[0] <= 4 and shape[0] < min(shape[1:])
        self.gain = 1 / 255 if is_bytes else 1.0
        channels, *sides = shape if self.channels_first else (shape[2], *shape[:2])
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(sides) >= 36 else [(16, min(3, *sides), 1)]
        self.layers = nn.Sequential()
        for filters, kernel, stride in plan:
            self.layers.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()])
            channels = filters

    def forward(self, obs: Tensor) -> Tensor:
        obs = obs.float() * self.gain
        if self.channels_first:
            return self.layers(obs).flatten(1)
        return self.layers(obs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)  # neither permute moves memory


class Joined(nn.Module):
    """The features of a dict's parts, side by side."""

    def __init__(self, parts: dict[str, nn.Module]) -> None:
        super().__init__()
        self.keys, self.parts = tuple(parts), nn.ModuleList(parts.values())

    def forward(self, obs: Any) -> Tensor:
        return torch.cat([part(obs[key]) for key, part in zip(self.keys, self.parts, strict=True)], 1)


class Greedy(nn.Module):
    """The action with the highest value."""

    def __init__(self, q: nn.Module, first_action: int) -> None:
        super().__init__()
        self.q, self.first_action = q, first_action

    def forward(self, obs: Any) -> Tensor:
        return self.q(obs).argmax(1) + self.first_action


class ActionRange(nn.Module):
    """Maps flat actions in [-1, 1] to a Box and back."""

    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self.register_buffer("centre", torch.tensor((space.high + space.low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((space.high - space.low) / 2, dtype=torch.float32))

    def forward(self, unit: Tensor) -> Tensor:
        return torch.addcmul(self.centre, unit.reshape(-1, *self.centre.shape), self.radius)


class Critic(nn.Module):
    """Q(s, a) for continuous actions, sized by an agent's `network`, `scale_obs`, `hidden_sizes` and `activation`."""

    def __init__(self, config: Any, space: gymnasium.Space, action_size: int) -> None:
        super().__init__()
        self.encoder, features = encoder(space, config.network, config.scale_obs)
        self.head = mlp(features + action_size, config.hidden_sizes, 1, config.activation)

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        return self.head(torch.cat([self.encoder(obs), action.flatten(1)], 1)).squeeze(1)


class TwinCritics(nn.Module):
    def __init__(self, config: Any, space: gymnasium.Space, action_size: int) -> None:
        super().__init__()
        self.first, self.second = (Critic(config, space, action_size) for _ in range(2))

    def forward(self, obs: Any, action: Tensor) -> tuple[Tensor, Tensor]:
        return self.first(obs, action), self.second(obs, action)
