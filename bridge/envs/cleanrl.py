"""The vector env that CleanRL's scripts were written for: NumPy, same-step resets, and Gymnasium 0.29's infos."""

from typing import Any

import gymnasium
import jax
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import RunningMeanStd

from tandemrl._errors import InputError
from tandemrl.bridge.envs.base import begin_reset
from tandemrl.bridge.envs.host_envs import HostBatch
from tandemrl.bridge.envs.numpy_batch import JaxBatch, NumpyBatch
from tandemrl.bridge.interop.devices import resolve_device
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.parameters import limit_for, probability
from tandemrl.jaxenvs.registry import as_env
from tandemrl.jaxenvs.spaces import space_structs

_CLIP = 10.0
_EPSILON = 1e-8


def make_cleanrl_vec(
    env: str | Env,
    num_envs: int = 1,
    *,
    clip_action: bool = False,
    normalize_obs: bool = False,
    normalize_reward: bool = False,
    gamma: float = 0.99,
    max_episode_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    device: str | torch.device = "cpu",
) -> "CleanRLEnvs":
    """Makes a NumPy vector env that stands in for the `envs = gym.vector.SyncVectorEnv(...)` of a CleanRL script.

    Args:
        env: An id, an `Env`, or one of Gymnasium's `FuncEnv`s.
        num_envs: How many copies to make.
        clip_action: Clip continuous actions to their bounds.
        normalize_obs: Standardise observations by running statistics, and clip them to ±10.
        normalize_reward: Divide rewards by the running deviation of the discounted return, and clip them to ±10. The
            episodes' returns in the infos stay in the env's own units.
        gamma: The discount of that return.
        max_episode_steps: The time limit. `None` takes the env's own.
        env_kwargs: The env's parameters, if `env` is an id.
        device: Where a JAX env runs. The arrays are NumPy's either way.
    """
    env = as_env(env, env_kwargs)
    if clip_action and not isinstance(env.action_space, spaces.Box):
        raise InputError(f"clip_action needs a Box action space, but the env's is {env.action_space}.")
    limit = limit_for(env, max_episode_steps)
    if isinstance(env, HostEnv):
        batch: NumpyBatch = HostBatch(env.without_its_mask(), num_envs, limit)
    else:
        batch = JaxBatch(env, num_envs, limit, resolve_device(device))
    return CleanRLEnvs(batch, clip_action, normalize_obs, probability("gamma", gamma) if normalize_reward else None)


class CleanRLEnvs(gymnasium.vector.VectorEnv):
    """The vector env that `make_cleanrl_vec` returns. Dict observations are flattened.

    Attributes:
        obs_rms: The running `mean` and `var` of the observations of all the envs, or `None` without `normalize_obs`.
        return_rms: The same of their discounted returns, or `None` without `normalize_reward`.
    """

    def __init__(self, batch: NumpyBatch, clip_action: bool, normalize_obs: bool, gamma: float | None) -> None:
        self._batch = batch
        self._clip_action = clip_action
        self._gamma = gamma
        self.num_envs = batch.num_envs
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP, "render_modes": ["rgb_array"]}
        space, self.single_action_space = batch.spaces()
        if isinstance(space, spaces.Dict):
            size = sum(part.size for part in jax.tree.leaves(space_structs(space)))
            space = spaces.Box(-np.inf, np.inf, (size,))
        self.single_observation_space = spaces.Box(-_CLIP, _CLIP, space.shape) if normalize_obs else space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.obs_rms = RunningMeanStd(shape=space.shape) if normalize_obs else None
        self.return_rms = None if gamma is None else RunningMeanStd()
        self._discounted = np.zeros(self.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        begin_reset(self, seed, options)
        obs = self._batch.reset(seed)
        self._discounted[:] = 0
        return self._processed_obs(obs, update_statistics=True), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._clip_action:
            space: Any = self.single_action_space
            actions = self._batch.actions.to_numpy(actions).clip(space.low, space.high)
        obs, ended, step = self._batch.step_and_restart(actions)
        restarted = obs is not step.obs
        obs = self._processed_obs(obs, update_statistics=True)
        infos = step.info
        if restarted:
            last = self._processed_obs(step.obs, update_statistics=False)
            final_obs, final_info = np.full((2, self.num_envs), None)
            for i in np.flatnonzero(ended):
                final_obs[i] = last[i]
                final_info[i] = {"episode": {"r": step.episode_return[i], "l": step.episode_length[i]}}
            infos |= {"final_observation": final_obs, "final_info": final_info}
            infos |= {"_final_observation": ended, "_final_info": ended}
        reward = self._scaled_reward(step.reward.astype(np.float64), ended)
        return obs, reward, step.terminated, step.truncated, infos

    def render(self) -> Any:
        return self._batch.render(range(self.num_envs))

    def close_extras(self, **kwargs: Any) -> None:
        self._batch.close()

    def _processed_obs(self, obs: Any, update_statistics: bool) -> np.ndarray:
        """`obs` as the agent gets it: flattened if it is a dict, and standardised if that was asked for."""
        if isinstance(obs, dict):
            obs = np.concatenate([x.reshape(self.num_envs, -1) for x in jax.tree.leaves(obs)], 1, dtype=np.float32)
        if self.obs_rms is None:
            return obs
        if update_statistics:
            self.obs_rms.update(obs)
        standard = (obs - self.obs_rms.mean) / np.sqrt(self.obs_rms.var + _EPSILON)
        return standard.clip(-_CLIP, _CLIP).astype(np.float32)

    def _scaled_reward(self, reward: np.ndarray, ended: np.ndarray) -> np.ndarray:
        if self.return_rms is None or self._gamma is None:
            return reward
        self._discounted = self._gamma * self._discounted + reward
        self.return_rms.update(self._discounted)
        self._discounted[ended] = 0
        return (reward / np.sqrt(self.return_rms.var + _EPSILON)).clip(-_CLIP, _CLIP)
