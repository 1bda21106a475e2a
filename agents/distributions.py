"""The action distributions of a stochastic policy, for each kind of action space."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from tandemrl._errors import ActionSpaceError, InputError
from tandemrl.agents.action_ranges import ActionRange, Rescaling, real_bounds, rescaling
from tandemrl.agents.checks import bounded_actions
from tandemrl.agents.masks import Choices, only_legal
from tandemrl.agents.observations import MASK, Observation, has_part
from tandemrl.agents.spec import EnvSpaces
from tandemrl.bridge.vector import VectorEnv
from tandemrl.jaxenvs.wrappers.legal import CHOICE_SPACES


class BeforeTanh(Independent):
    """A Gaussian whose samples u stand for the actions tanh(u).

    Densities are those of u, since the slope of tanh cancels in any ratio of two. The entropy is that of tanh(u).
    """

    def entropy(self) -> Tensor:
        """An estimate from one sample for each state."""
        u = self.rsample()
        return super().entropy() + 2 * (math.log(2) - u - F.softplus(-2 * u)).sum(1)  # log(1 - tanh(u)²)


class StochasticActor(Rescaling):
    """The base of an actor whose network gives `size` numbers, from which this class makes π(·|s).

    - `Discrete`: a softmax over the legal actions.
    - `MultiDiscrete` and `MultiBinary`: an independent softmax over the legal choices of each part.
    - `Box`: a Gaussian whose deviation does not depend on the state, in the units of `action_ranges.rescaling`.

    Args:
        agent: The agent's name, for an error.
        spaces: The env's spaces.
        squash: Whether the Gaussian's samples go through tanh, and from there to the bounds of the `Box`.
    """

    low: Tensor
    high: Tensor
    log_std: nn.Parameter | None
    choices: Choices | None
    squashes = False

    def __init__(self, agent: str, spaces: EnvSpaces | VectorEnv, squash: bool = False) -> None:
        super().__init__()
        space = spaces.single_action_space
        self.squashes = squash
        if squash:
            bounded_actions(f"{agent} with --squash-actions", space)
        self.log_std = self.range = self.choices = None
        self.has_parts = self.ignores_bounds = False
        if isinstance(space, CHOICE_SPACES):
            self.choices = Choices(spaces.single_observation_space, space)
            self.size = self.choices.size
            if isinstance(space, Discrete):
                self.first_action = int(space.start)
            else:
                self.has_parts = True
        elif isinstance(space, Box) and space.low.dtype.kind == "f":
            if has_part(spaces.single_observation_space, MASK):
                raise InputError(f'The env has an "{MASK}", which cannot apply to the continuous actions {space}.')
            self.size = math.prod(space.shape)
            self.log_std = nn.Parameter(torch.zeros(self.size))
            self.range = ActionRange(space) if squash else rescaling(space)
            self.ignores_bounds = not np.array_equal(real_bounds(space), (space.low, space.high))
            self.register_buffer("low", torch.tensor(space.low, dtype=torch.float32))
            self.register_buffer("high", torch.tensor(space.high, dtype=torch.float32))
        else:
            raise ActionSpaceError(
                f"{agent} needs a Discrete, MultiDiscrete, MultiBinary or continuous (Box) action space, but the "
                f"env's is {space}. Declare whole numbers as MultiDiscrete."
            )

    def distribution_from(self, output: Tensor, obs: Observation) -> Distribution:
        """π(·|s), from the network's output of shape [batch, size] and the observations that it was given."""
        if self.log_std is not None:
            kind = BeforeTanh if self.squashes else Independent
            return kind(Normal(output, self.log_std.exp(), validate_args=False), 1, validate_args=False)
        softmax = Categorical(logits=self._logits(output, obs), validate_args=False)
        return Independent(softmax, 1, validate_args=False) if self.has_parts else softmax

    def most_likely(self, output: Tensor, obs: Observation) -> Tensor:
        """The env's action for the mode of `distribution_from`."""
        return self.playable(self._logits(output, obs).argmax(-1) if self.log_std is None else output)

    def playable(self, sample: Tensor) -> Tensor:
        """The env's action for a sample of π. A Box action is clipped, but its probability stays the sample's."""
        if self.log_std is not None:
            sample = sample.tanh() if self.squashes else sample
            action = sample.reshape(-1, *self.low.shape) if self.range is None else self.range(sample)
            return action.clamp(self.low, self.high)
        if self.choices is not None and self.has_parts:
            return self.choices.action(sample)
        return sample + self.first_action

    def check(self, rollout: TensorDict) -> None:
        """Raises if the env's action mask allowed nothing in a state of the rollout that is not terminal."""
        if self.choices is not None:
            self.choices.check(rollout)

    def _logits(self, output: Tensor, obs: Observation) -> Tensor:
        if self.choices is not None and self.has_parts:
            return self.choices.only_legal(output, obs)
        return only_legal(output, obs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fills in what the pickles of format version 1 lack."""
        lacking = {} if "has_parts" in state else {"has_parts": False, "range": None, "choices": None}
        super().__setstate__(state | lacking)
