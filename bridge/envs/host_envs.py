"""Gymnasium's own envs behind the interface of `make_vec`."""

from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from tandemrl.bridge.envs.base import Hooks, VectorEnv, begin_reset
from tandemrl.bridge.envs.numpy_batch import HostSlots
from tandemrl.jaxenvs.spaces import space_structs


class HostVectorEnv(VectorEnv):
    """The envs are Python objects that step one after another, so a collector on them is stepwise."""

    def __init__(self, slots: HostSlots, device: torch.device, hooks: Hooks | None = None) -> None:
        super().__init__(slots.env, slots.count, slots.limit, device, hooks=hooks)
        self._slots, self._structs = slots, space_structs(slots.env.observation_space)
        self._obs: Any = None
        self._episodes = np.zeros(self.num_envs, np.int32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        begin_reset(self, seed, options)
        self._obs = self._slots.reset(seed)
        self._episodes += 1
        return self._observation(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._obs, ended, step = self._slots.step_and_restart(actions)
        self._episodes += ended
        arrays = step.reward, step.terminated, step.truncated, step.episode_return, step.episode_length, ended
        reward, terminated, truncated, returns, lengths, mask = (torch.from_numpy(x).to(self.device) for x in arrays)
        info = {"final_obs": self._tensors(step.obs), "episode": {"r": returns, "l": lengths}, "_episode": mask}
        return self._observation(), reward, terminated, truncated, info

    def render(self) -> tuple[np.ndarray, ...]:
        return tuple(map(self._slots.render, range(self.num_envs)))

    def state_dict(self) -> dict[str, Any]:
        """Gymnasium has no way to save an env, so loading this starts new episodes, from a seed that it fixes."""
        return {"episodes": torch.from_numpy(self._episodes.copy())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        episodes = state["episodes"].cpu().numpy()
        self.reset(seed=int(np.random.SeedSequence(episodes.tolist()).generate_state(1)[0]))
        self._episodes[:] = episodes + 1

    def close_extras(self, **kwargs: Any) -> None:
        self._slots.close()

    def _started(self) -> bool:
        return self._slots.started

    def _observation(self) -> Any:
        return self._tensors(self._obs)

    def _episode_counts(self) -> Tensor:
        return torch.tensor(self._episodes, device=self.device)

    def _tensors(self, obs: Any) -> Any:
        return jax.tree.map(lambda x, like: torch.from_numpy(x.astype(like.dtype)).to(self.device), obs, self._structs)
