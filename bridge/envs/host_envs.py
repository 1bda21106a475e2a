"""Gymnasium's own envs, which are Python objects on the host, as a NumPy batch and behind `make_vec`."""

import contextlib
from collections.abc import Iterable
from typing import Any

import gymnasium
import jax
import numpy as np
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.envs.base import Hooks, VectorEnv, begin_reset
from tandemrl.bridge.envs.numpy_batch import NumpyBatch, NumpyStep
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.spaces import space_structs


class HostBatch(NumpyBatch):
    """A `NumpyBatch` of Gymnasium envs, which step one after another.

    With `filmed`, the first env is made able to render.

    Attributes:
        infos: Each env's info from the latest step. They are not batched, since their keys may come and go.
        first_index: Makes a reset seed these envs as it would those from this index on in a larger batch.
    """

    def __init__(self, env: HostEnv, num_envs: int, limit: int | None, filmed: bool = False) -> None:
        super().__init__(env, num_envs, limit)
        camera = {"render_mode": "rgb_array"} if filmed else {}
        self.infos: list[dict[str, Any]] = []
        self.first_index = 0
        self._instances: list[gymnasium.Env] = []
        self._obs: list[Any] = [None] * self.num_envs
        try:
            for index in range(self.num_envs):
                self._instances.append(env.create(max_episode_steps=self.limit or -1, **({} if index else camera)))
        except BaseException as error:
            if opened := len(self._instances):
                error.add_note(f"That was instance {opened + 1}. If the env allows no more, lower num_envs.")
            self.close()
            raise
        self._returns = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, np.int32)

    def render(self, indices: Iterable[int]) -> tuple[np.ndarray, ...]:
        return tuple(_frame(self._instances[index]) for index in indices)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # One that fails to close does not keep the others open.
            while self._instances:
                closing.callback(self._instances.pop().close)

    def _reset(self, stream: np.ndarray | None, mask: np.ndarray | None) -> Any:
        self._check_open()
        count = self.first_index + self.num_envs
        seeds = None if stream is None else np.random.SeedSequence(stream.tolist()).generate_state(count)
        for index in range(self.num_envs) if mask is None else np.flatnonzero(mask):
            seed = None if seeds is None else int(seeds[self.first_index + index])
            self._obs[index], _ = self._instances[index].reset(seed=seed)
            self._returns[index] = self._lengths[index] = 0
        return self._stacked_obs()

    def _step(self, actions: np.ndarray) -> NumpyStep:
        self._check_open()
        reward = np.zeros(self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        actions = actions.astype(self.env.action_space.dtype)
        self.infos = []
        for index, instance in enumerate(self._instances):
            self._obs[index], reward[index], terminated[index], truncated[index], info = instance.step(actions[index])
            self.infos.append(dict(info))  # The env may clear its own dict when it resets.
        self._returns += reward
        self._lengths += 1
        return NumpyStep(
            obs=self._stacked_obs(),
            reward=reward.astype(np.float32),
            terminated=terminated,
            truncated=truncated,
            episode_return=self._returns.astype(np.float32),
            episode_length=self._lengths.copy(),
            info={},
        )

    def _check_open(self) -> None:
        if not self._instances:
            raise InputError("These envs have been closed.")

    def _stacked_obs(self) -> Any:
        space = self.env.observation_space
        empty: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, self._obs, empty)


def _frame(env: gymnasium.Env) -> np.ndarray:
    if env.render_mode != "rgb_array":
        raise InputError("To render Gymnasium's own envs, pass env_kwargs={'render_mode': 'rgb_array'}.")
    try:
        return np.asarray(env.render())
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"This env cannot render: {error}") from None


class HostVectorEnv(VectorEnv):
    """A vector env of Gymnasium's own envs. They cannot be compiled, so a collector on them is stepwise."""

    def __init__(self, batch: HostBatch, device: torch.device, hooks: Hooks | None = None) -> None:
        super().__init__(batch.env, batch.num_envs, batch.limit, device, hooks=hooks)
        self._batch = batch
        self._structs = space_structs(batch.env.observation_space)
        self._obs: Any = None
        self._episode_counts = np.zeros(self.num_envs, np.int32)
        self._has_stepped = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts a new episode in every env."""
        begin_reset(self, seed, options)
        self._obs = self._batch.reset(seed)
        self._episode_counts += 1
        if self.hooks.infos:
            self.hooks.infos.restart()
        return self.observation(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Steps every env by its row of `actions`, and starts a new episode wherever one ends."""
        self._obs, ended, step = self._batch.step_and_restart(actions)
        self._episode_counts += ended
        self._has_stepped = True
        if self.hooks.infos:
            self.hooks.infos.observe(self._batch.infos, torch.from_numpy(ended))
        arrays = step.reward, step.terminated, step.truncated, step.episode_return, step.episode_length, ended
        reward, terminated, truncated, returns, lengths, mask = (torch.from_numpy(x).to(self.device) for x in arrays)
        info = {"final_obs": self._tensors(step.obs), "episode": {"r": returns, "l": lengths}, "_episode": mask}
        return self.observation(), reward, terminated, truncated, info

    def render(self) -> tuple[np.ndarray, ...]:
        """One RGB frame for each env."""
        return self._batch.render(range(self.num_envs))

    def state_dict(self) -> dict[str, Any]:
        """The count of each env's episodes. Gymnasium has no way to save the envs themselves."""
        return {"episodes": torch.from_numpy(self._episode_counts.copy())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Starts new episodes, from a seed that `state` fixes. Envs that are at the start of those episodes stay."""
        counts = state["episodes"].cpu().numpy()
        if self.started and not self._has_stepped and np.array_equal(counts, self._episode_counts):
            return
        self.reset(seed=int(np.random.SeedSequence(counts.tolist()).generate_state(1)[0]))
        self._episode_counts[:] = counts + 1

    def __del__(self) -> None:
        """Leaves the batch open, since it may have other users. Gymnasium 1.1 would close it here."""

    def close_extras(self, **kwargs: Any) -> None:
        self._batch.close()

    @property
    def started(self) -> bool:
        return self._batch.started

    def observation(self) -> Any:
        return self._tensors(self._obs)

    def episode_counts(self) -> Tensor:
        return torch.tensor(self._episode_counts, device=self.device)

    def _tensors(self, obs: Any) -> Any:
        return jax.tree.map(lambda x, like: torch.from_numpy(_narrowed(x, like)).to(self.device), obs, self._structs)


def _narrowed(obs: np.ndarray, like: jax.ShapeDtypeStruct) -> np.ndarray:
    narrow = obs.astype(like.dtype)
    if obs.dtype.kind in "iu" and obs.dtype != narrow.dtype and (wrapped := narrow != obs).any():
        raise InputError(f"The env observes the integer {obs[wrapped][0]}, beyond 32 bits. Observe it as a float.")
    return narrow
