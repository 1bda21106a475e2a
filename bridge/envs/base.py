"""What JAX envs and host envs have in common as vector envs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium
import torch
from gymnasium.vector.utils import batch_space
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.envs.actions import Actions
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.parameters import integer


def begin_reset(envs: gymnasium.vector.VectorEnv, seed: int | None, options: dict[str, Any] | None) -> None:
    """Checks the arguments of `reset`, and seeds the action spaces."""
    if options:
        raise InputError(f"reset takes no options, but got {options}.")
    if seed is not None:
        envs.action_space.seed(integer("seed", seed, minimum=0))
        envs.single_action_space.seed(int(seed))


def _accept(rollout: Mapping[str, Any]) -> None:
    """The default `check_rollout`, which finds fault with nothing."""


Infos = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""The infos of all the envs: nested tensors from JAX envs, or a list of the dicts that Gymnasium's own gave."""


class InfoObserver(Protocol):
    """Something that sees the info of every step that a vector env takes, whoever asks for the step."""

    def observe(self, infos: Infos, ended: Tensor) -> None:
        """Takes one step or a rollout. `ended` marks the last steps of episodes, as `[envs]` or `[steps, envs]`."""

    def restart(self) -> None:
        """The envs have been reset, and their unfinished episodes are void."""


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """What the owner of a vector env asks of every collector that runs on it."""

    check_rollout: Callable[[Mapping[str, Any]], None] = _accept
    """Sees each rollout before an invalid action in it is reported, so that it can raise for the cause instead.

    Of the rollouts inside a jitted function, it sees only those with such an action or a value that is not finite.
    """
    infos: InfoObserver | None = None
    """Sees the envs' infos. An env that is written in JAX and has none costs it nothing."""
    seed_offset: int = 0
    """Is added to the collector's seed, so that the ranks of one run play different episodes."""

    @property
    def checks_rollouts(self) -> bool:
        """Whether there is a `check_rollout`."""
        return self.check_rollout is not _accept


class VectorEnv(gymnasium.vector.VectorEnv):
    """A Gymnasium vector env with torch tensors in and out, as `make_vec` returns it.

    An env resets in the step that ends its episode.

    Attributes:
        env: The env that is copied.
        num_envs: The rows of a batch: one for each copy, or in a team for each agent of each copy.
        num_agents: How many neighbouring rows belong to one copy.
        marks: The entries that a team or a game adds to each step's info, and to a rollout.
        max_episode_steps: The time limit, or `None` for no limit.
        device: Where the tensors lie.
    """

    marks: tuple[str, ...] = ()

    def __init__(
        self,
        env: Env,
        num_envs: int,
        max_episode_steps: int | None,
        device: torch.device,
        *,
        hooks: Hooks | None = None,
    ) -> None:
        self.env = env
        self.num_envs = num_envs
        self.num_agents = env.num_agents
        self.max_episode_steps = max_episode_steps
        self.device = device
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP, "render_modes": ["rgb_array"]}
        self.render_mode = "rgb_array"
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.actions = Actions(self.single_action_space, num_envs)
        self.hooks = hooks or Hooks()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the envs' state, for a checkpoint."""
        raise NotImplementedError

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues from a `state_dict`."""
        raise NotImplementedError

    @property
    def started(self) -> bool:
        """Whether the envs have been reset, or given a saved state."""
        raise NotImplementedError

    def observation(self) -> Any:
        """A copy of the latest observations."""
        raise NotImplementedError

    def episode_counts(self) -> Tensor:
        """How many episodes each env has begun. By this a collector sees that one ended between its rollouts."""
        raise NotImplementedError

    def check_actions(self) -> None:
        """Raises for an invalid action that `step` has not reported yet, as happens on a GPU."""
