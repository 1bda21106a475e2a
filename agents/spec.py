"""What an agent takes: the checks on its options and its env, and what it declares as `SPEC = AgentSpec(...)`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
from torch import nn

from tandemrl.agents.checks import (
    bounded_actions,
    check_minibatches,
    check_options,
    check_order,
    check_sequences,
    discrete_actions,
)
from tandemrl.bridge.vector import VectorEnv

__all__ = [
    "AgentSpec",
    "EnvSpaces",
    "Sizes",
    "VectorEnv",
    "bounded_actions",
    "check_minibatches",
    "check_options",
    "check_order",
    "check_sequences",
    "discrete_actions",
]


@dataclass(frozen=True)
class EnvSpaces:
    """One env's spaces, under the names that a vector env has for them. It stands in where there are no envs."""

    single_observation_space: gymnasium.Space
    single_action_space: gymnasium.Space


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How many transitions an agent handles at a time. A run is checked against these before it starts."""

    rollout: int
    """Transitions that one collection gathers, summed over envs."""
    batch: int = 256
    """Transitions in one update, roughly."""
    drawn: int = 0
    """Transitions in all the updates that follow one rollout, if they are gathered at once."""
    replay: int = 0
    """Transitions that the replay memory holds."""
    warmup: int = 0
    """Transitions before the first update."""


@dataclass(frozen=True, kw_only=True)
class AgentSpec:
    """What tandemrl can know of an agent without running its `train`."""

    action_spaces: tuple[type[gymnasium.Space], ...]
    """The kinds of action space that the agent takes."""
    # Both functions take the agent file's own `Config`, which has no base class.
    build_policy: Callable[[Any, EnvSpaces], nn.Module]
    """`build_policy(config, spaces)` makes the module that `Progress.policy` is, untrained and on the CPU."""
    sizes: Callable[[Any], Sizes]
    """`sizes(config)` says how many transitions the agent handles at a time."""
    self_play: bool = False
    """Whether the agent can learn a game with turns, since it takes all its discounts from `learning.discounts`."""
