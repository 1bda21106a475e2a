"""The networks that the agents are built from: encoders for each observation space, an MLP, and critics."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

import gymnasium
import jax
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tandemrl._errors import InputError, unknown
from tandemrl.jaxenvs.spaces import space_structs

Observation: TypeAlias = Tensor | Mapping[str, "Observation"]
"""A batch of observations: a tensor, or for a `Dict` space a dict or TensorDict of them."""

_EncoderClass: TypeAlias = Callable[[gymnasium.Space], nn.Module]

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU}
_UNBOUNDED = 1e6  # envs write "no bound" as a huge number as often as infinity
_ATARI_CONVOLUTIONS = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # filters, kernel size, stride
_SMALLEST_ATARI_SIDE = 36  # those three convolutions leave one pixel of it


def mlp(
    inputs: int, hidden_sizes: Sequence[int], outputs: int, activation: str, layer_norm: bool = False
) -> nn.Sequential:
    """A multilayer perceptron whose last layer is linear.

    Args:
        inputs: The width of the input.
        hidden_sizes: The width of each hidden layer.
        outputs: The width of the output.
        activation: The hidden layers' activation: "relu", "tanh" or "silu".
        layer_norm: Whether a LayerNorm comes before each activation.
    """
    layers = nn.Sequential()
    width = inputs
    for size in hidden_sizes:
        layers.append(nn.Linear(width, size))
        if layer_norm:
            layers.append(nn.LayerNorm(size))
        layers.append(_ACTIVATIONS[activation]())
        width = size
    layers.append(nn.Linear(width, outputs))
    return layers


def encoder(
    space: gymnasium.Space, network: str | _EncoderClass | None = None, scale: bool = False
) -> tuple[nn.Module, int]:
    """A module that maps observations to floats of shape [batch, features], and that number of features.

    Args:
        space: One env's observation space.
        network: The user's class, or its "module:Class", which is built as `Class(space)`. Without one, the space
            decides which encoder is built.
        scale: Whether the default encoder of a vector maps each bounded value to [-1, 1].
    """
    if isinstance(space, spaces.Dict) and "action_mask" in space.spaces:
        raise InputError('The env has an "action_mask", which this agent would ignore.')
    if network is None:
        module = _default_encoder(space, scale)
    elif isinstance(network, str):
        module = _import_class(network)(space)
    else:
        module = network(space)
    if not isinstance(module, nn.Module):
        raise InputError(f"The network {network} must be an nn.Module, but it built a {type(module).__name__}.")

    with torch.no_grad():
        features = module.eval()(_two_blank_observations(space_structs(space)))
    if isinstance(features, Tensor) and features.ndim == 2 and features.is_floating_point():
        return module.train(), features.shape[1]
    found = type(features).__name__
    if isinstance(features, Tensor):
        found = f"{features.dtype} of shape {tuple(features.shape)}"
    raise InputError(
        f"The network {network} must return floats of shape [batch, features]; for a batch of 2 it gave {found}."
    )


def _two_blank_observations(structs: jax.ShapeDtypeStruct | dict) -> Observation:
    if isinstance(structs, dict):
        return {name: _two_blank_observations(part) for name, part in structs.items()}
    return torch.from_numpy(np.zeros((2, *structs.shape), structs.dtype))


def _import_class(network: str) -> _EncoderClass:
    module_name, _, class_name = network.partition(":")
    if not module_name or not class_name:
        raise InputError(f'The network must be given as "module:Class", not {network!r}.')
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import the network {network!r}: {error}.") from None
    if not hasattr(module, class_name):
        classes = [name for name, value in vars(module).items() if isinstance(value, type)]
        raise unknown(f"class in {module_name}", class_name, classes)
    return getattr(module, class_name)


def _default_encoder(space: gymnasium.Space, scale: bool) -> nn.Module:
    if isinstance(space, spaces.Dict):
        return Joined({name: _default_encoder(part, scale) for name, part in space.spaces.items()})
    if isinstance(space, spaces.Discrete):
        return OneHot(np.array([space.n]), np.array([space.start]))
    if isinstance(space, spaces.MultiDiscrete):
        return OneHot(space.nvec, space.start)
    shape = space.shape or ()
    if len(shape) == 3 and sorted(shape)[1] >= 3:  # Two of its three axes have room for a 3×3 kernel.
        is_bytes = space.dtype == np.uint8 and np.max(getattr(space, "high", 1)) > 1
        return Image(shape, is_bytes)
    return Vector(space if scale and isinstance(space, spaces.Box) else None)


class Vector(nn.Module):
    """The encoder of a vector, which flattens it. Given a Box, it also maps each bounded value to [-1, 1]."""

    gain: Tensor | None
    shift: Tensor | None

    def __init__(self, box: spaces.Box | None) -> None:
        super().__init__()
        gain = None
        shift = None
        if box is not None:
            low = torch.tensor(box.low, dtype=torch.float32).flatten()
            high = torch.tensor(box.high, dtype=torch.float32).flatten()
            bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED) & (high > low)
            gain = torch.where(bounded, 2 / (high - low), 1.0)
            shift = torch.where(bounded, -(high + low) / (high - low), 0.0)
        self.register_buffer("gain", gain)
        self.register_buffer("shift", shift)

    def forward(self, obs: Tensor) -> Tensor:
        if obs.ndim != 2:
            obs = obs.unsqueeze(-1).flatten(1)  # the new axis lets a batch of scalars flatten too
        if self.gain is None or self.shift is None:
            return obs.float()
        return torch.addcmul(self.shift, obs.float(), self.gain)


class OneHot(nn.Module):
    """The encoder of discrete observations, with one feature for each value of each entry.

    An entry's first value, which stands for "empty" in grids, gets no feature.

    Args:
        counts: The number of values that each entry can take.
        starts: The first value of each entry.
    """

    values: Tensor
    """The value that turns each feature on, of shape [most values - 1, entries]."""

    def __init__(self, counts: np.ndarray, starts: np.ndarray) -> None:
        super().__init__()
        values = np.arange(1, max(2, counts.max()))[:, None] + starts.reshape(-1)
        self.register_buffer("values", torch.tensor(values, dtype=torch.int32))

    def forward(self, obs: Tensor) -> Tensor:
        entries = obs.unsqueeze(-1).flatten(1)
        return (entries.unsqueeze(1) == self.values).flatten(1).float()


class Image(nn.Module):
    """The encoder of an image: MinAtar's one convolution, or the Atari DQN's three for sides of 36 pixels or more.

    Args:
        shape: Height × width × channels, unless the first axis is the shortest and at most 4 long. Then that axis
            holds the channels.
        is_bytes: Whether the values run to 255, and are divided by it.
    """

    def __init__(self, shape: Sequence[int], is_bytes: bool) -> None:
        super().__init__()
        self.channels_first = shape[0] <= 4 and shape[0] < min(shape[1:])
        self.gain = 1 / 255 if is_bytes else 1.0
        channels, *sides = shape if self.channels_first else (shape[2], *shape[:2])
        convolutions = _ATARI_CONVOLUTIONS if min(sides) >= _SMALLEST_ATARI_SIDE else [(16, min(3, *sides), 1)]
        self.layers = nn.Sequential()
        for filters, kernel, stride in convolutions:
            self.layers.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()])
            channels = filters

    def forward(self, obs: Tensor) -> Tensor:
        obs = obs.float() * self.gain
        if self.channels_first:
            return self.layers(obs).flatten(1)
        return self.layers(obs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)  # neither permute moves memory


class Joined(nn.Module):
    """The encoder of a `Dict` observation, which puts the features of its parts side by side."""

    def __init__(self, parts: dict[str, nn.Module]) -> None:
        super().__init__()
        self.keys = tuple(parts)
        self.parts = nn.ModuleList(parts.values())

    def forward(self, obs: Mapping[str, Observation]) -> Tensor:
        return torch.cat([part(obs[key]) for key, part in zip(self.keys, self.parts, strict=True)], 1)


class Greedy(nn.Module):
    """The policy that takes the action with the highest Q-value.

    Args:
        q: Maps observations to values of shape [batch, actions].
        first_action: The env's action for the first of those columns, which is its `Discrete` space's `start`.
    """

    def __init__(self, q: nn.Module, first_action: int) -> None:
        super().__init__()
        self.q = q
        self.first_action = first_action

    def forward(self, obs: Observation) -> Tensor:
        return self.q(obs).argmax(1) + self.first_action


class ActionRange(nn.Module):
    """Maps actions in [-1, 1], of shape [batch, size], to the bounds and the shape of a Box."""

    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self.register_buffer("centre", torch.tensor((space.high + space.low) / 2, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor((space.high - space.low) / 2, dtype=torch.float32))

    def forward(self, unit: Tensor) -> Tensor:
        return torch.addcmul(self.centre, unit.reshape(-1, *self.centre.shape), self.radius)


class _NetworkOptions(Protocol):
    """The options of a `Config` that describe its networks."""

    @property
    def network(self) -> str | None: ...
    @property
    def scale_obs(self) -> bool: ...
    @property
    def hidden_sizes(self) -> Sequence[int]: ...
    @property
    def activation(self) -> str: ...


class Critic(nn.Module):
    """Q(s, a) for continuous actions: observations and actions in, values of shape [batch] out.

    Args:
        config: Gives `network`, `scale_obs`, `hidden_sizes` and `activation`.
        space: One env's observation space.
        action_size: The number of values in one action.
    """

    def __init__(self, config: _NetworkOptions, space: gymnasium.Space, action_size: int) -> None:
        super().__init__()
        self.encoder, features = encoder(space, config.network, config.scale_obs)
        self.head = mlp(features + action_size, config.hidden_sizes, 1, config.activation)

    def forward(self, obs: Observation, action: Tensor) -> Tensor:
        return self.head(torch.cat([self.encoder(obs), action.flatten(1)], 1)).squeeze(1)


class TwinCritics(nn.Module):
    """Two independent `Critic`s. Calling it gives the values of both."""

    def __init__(self, config: _NetworkOptions, space: gymnasium.Space, action_size: int) -> None:
        super().__init__()
        self.first = Critic(config, space, action_size)
        self.second = Critic(config, space, action_size)

    def forward(self, obs: Observation, action: Tensor) -> tuple[Tensor, Tensor]:
        return self.first(obs, action), self.second(obs, action)
