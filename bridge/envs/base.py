"""What JAX envs and host envs have in common as vector envs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """What the owner of a vector env asks of every collector that runs on it."""

    check_rollout: Callable[[Mapping[str, Any]], None] = lambda rollout: None
    """Sees each rollout before an invalid action in it is reported, so that it can raise for the cause instead."""
    seed_offset: int = 0
    """Is added to the collector's seed, so that the ranks of one run play different episodes."""


class VectorEnv(gymnasium.vector.VectorEnv):
    """What `make_vec` returns: torch tensors in and out, and a reset in the step that ends an episode."""

    def __init__(
        self,
        env: Env,
        num_envs: int,
        max_episode_steps: int | None,
        device: torch.device,
        *,
        hooks: Hooks | None = None,
    ) -> None:
        self.env, self.num_envs, self.max_episode_steps, self.device = env, num_envs, max_episode_steps, device
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP, "render_modes": ["rgb_array"]}
        self.render_mode = "rgb_array"
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._actions = Actions(self.single_action_space, num_envs)
        self.hooks = hooks or Hooks()

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _started(self) -> bool:
        raise NotImplementedError

    def _observation(self) -> Any:
        """A copy of the latest observations."""
        raise NotImplementedError

    def _episode_counts(self) -> Tensor:
        """How many episodes each env has left behind, by which a collector sees that one ended while it was away."""
        raise NotImplementedError

    def _raise_fault(self) -> None:
        """Reports an invalid action, if the step that took it has not."""
