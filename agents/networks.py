"""What an agent's networks are built from: encoders, an MLP, policies, critics, action masks and normalisers."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import gymnasium
import torch
from torch import Tensor, nn

from tandemrl.agents.action_ranges import ActionRange, Rescaling, rescaling
from tandemrl.agents.atoms import Atoms
from tandemrl.agents.distributions import StochasticActor

# Stored pickles name these four by this module.
from tandemrl.agents.encoders import Image, Joined, OneHot, Vector, encoder  # noqa: F401
from tandemrl.agents.masks import Choices, only_legal, random_legal
from tandemrl.agents.normalizers import ObservationNormalizer, RewardScaler, observe_all
from tandemrl.agents.observations import Observation

__all__ = [
    "ActionRange",
    "Atoms",
    "Choices",
    "Critic",
    "Greedy",
    "Observation",
    "ObservationNormalizer",
    "RewardScaler",
    "StochasticActor",
    "TwinCritics",
    "encoder",
    "mlp",
    "observe_all",
    "only_legal",
    "random_legal",
]

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU}


def mlp(
    inputs: int,
    hidden_sizes: Sequence[int],
    outputs: int,
    activation: str,
    layer_norm: bool = False,
    linear: Callable[[int, int], nn.Module] = nn.Linear,
) -> nn.Sequential:
    """A multilayer perceptron whose last layer is linear.

    Args:
        inputs: The width of the input.
        hidden_sizes: The width of each hidden layer.
        outputs: The width of the output.
        activation: The hidden layers' activation: "relu", "tanh" or "silu".
        layer_norm: Whether a LayerNorm comes before each activation.
        linear: Makes each linear layer from its numbers of inputs and outputs.
    """
    layers = nn.Sequential()
    width = inputs
    for size in hidden_sizes:
        layers.append(linear(width, size))
        if layer_norm:
            layers.append(nn.LayerNorm(size))
        layers.append(_ACTIVATIONS[activation]())
        width = size
    layers.append(linear(width, outputs))
    return layers


class Greedy(nn.Module):
    """The policy that takes the legal action with the highest Q-value.

    Args:
        q: Maps observations to values of shape [batch, actions].
        first_action: The env's action for the first of those columns, which is its `Discrete` space's `start`.
    """

    def __init__(self, q: nn.Module, first_action: int) -> None:
        super().__init__()
        self.q = q
        self.first_action = first_action

    def forward(self, obs: Observation) -> Tensor:
        return only_legal(self.q(obs), obs).argmax(1) + self.first_action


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


class Critic(Rescaling):
    """Q(s, a) for continuous actions: observations and actions in, values of shape [batch] out.

    Args:
        config: Gives `network`, `scale_obs`, `hidden_sizes` and `activation`.
        space: One env's observation space.
        action_size: The number of values in one action.
        normalize: Whether it standardises observations, as `encoder` describes.
        actions: The action space. If it is given, actions in awkward units are rescaled to [-1, 1].
        hidden_sizes: Takes the place of the config's.
        layer_norm: Whether a LayerNorm comes before each activation.
        outputs: With more than one, the result has the shape [batch, outputs].
    """

    def __init__(
        self,
        config: _NetworkOptions,
        space: gymnasium.Space,
        action_size: int,
        *,
        normalize: bool = False,
        actions: gymnasium.Space | None = None,
        hidden_sizes: Sequence[int] | None = None,
        layer_norm: bool = False,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        self.range = rescaling(actions) if isinstance(actions, gymnasium.spaces.Box) else None
        self.encoder, features = encoder(space, config.network, config.scale_obs, normalize=normalize)
        widths = config.hidden_sizes if hidden_sizes is None else hidden_sizes
        self.head = mlp(features + action_size, widths, outputs, config.activation, layer_norm)

    def forward(self, obs: Observation, action: Tensor) -> Tensor:
        if units := getattr(self, "range", None):  # a pickle of format version 1 has none
            action = units.to_unit(action.reshape(-1, *units.centre.shape))
        return self.head(torch.cat([self.encoder(obs), action.flatten(1)], 1)).squeeze(1)


class TwinCritics(nn.Module):
    """Two independent `Critic`s, each made from these arguments. Calling it gives the values of both."""

    def __init__(self, config: _NetworkOptions, space: gymnasium.Space, action_size: int, **options: Any) -> None:
        super().__init__()
        self.first = Critic(config, space, action_size, **options)
        self.second = Critic(config, space, action_size, **options)

    def forward(self, obs: Observation, action: Tensor) -> tuple[Tensor, Tensor]:
        return self.first(obs, action), self.second(obs, action)
