"""What `gymnasium.make` and `gymnasium.make_vec` return for the ids under `tandemrl/`: NumPy envs, run on the CPU."""

from operator import itemgetter
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from tandemrl._errors import InputError, unknown
from tandemrl.bridge.envs.forked import open_batch

_METADATA = {"render_modes": ["rgb_array"], "render_fps": 30}


class SingleEnv(gymnasium.Env):
    """One built-in env as a Gymnasium env. It has no time limit of its own: `gymnasium.make` adds that."""

    metadata = _METADATA

    def __init__(self, env_id: str, render_mode: str | None = None, **kwargs: Any) -> None:
        self.render_mode = _checked_mode(render_mode)
        self._batch = open_batch(env_id, kwargs, 1, limit=None)
        self.observation_space, self.action_space = self._batch.spaces()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        _refuse_options(options)
        return _row(self._batch.reset(int(self.np_random.integers(2**63))), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._batch.step(np.asarray(action)[None])
        flags = bool(step.terminated[0]), bool(step.truncated[0])
        return _row(step.obs, 0), float(step.reward[0]), *flags, _row(step.info, 0)

    def render(self) -> Any:
        return self._batch.render([0])[0] if self.render_mode else None

    def close(self) -> None:
        self._batch.close()


class NumpyVectorEnv(gymnasium.vector.VectorEnv):
    """Copies of a built-in env in one compiled step, which behave as a `SyncVectorEnv` in each `autoreset_mode`."""

    def __init__(
        self,
        env_id: str,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        try:
            self._mode = AutoresetMode(autoreset_mode)
        except ValueError:
            raise unknown("autoreset_mode", str(autoreset_mode), (mode.value for mode in AutoresetMode)) from None
        self.metadata = _METADATA | {"autoreset_mode": self._mode}
        self.render_mode = _checked_mode(render_mode)
        self._batch = open_batch(env_id, kwargs, num_envs, None if max_episode_steps == -1 else max_episode_steps)
        self.num_envs = self._batch.num_envs
        self.single_observation_space, self.single_action_space = self._batch.spaces()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._over = np.zeros(self.num_envs, bool)  # episodes that have ended and not yet been reset

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        mask = options.pop("reset_mask", None)
        _refuse_options(options)
        if mask is not None:
            mask = np.asarray(mask)
            if mask.dtype != bool or mask.shape != (self.num_envs,):
                raise InputError(f"reset_mask must be {self.num_envs} booleans, not {mask!r}.")
        if isinstance(seed, list | tuple):  # the envs share one random stream, which the whole list seeds
            seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        obs = self._batch.reset(seed, mask)
        super().reset(seed=None if seed is None else int(seed))
        self._over = np.zeros_like(self._over) if mask is None else self._over & ~mask
        return obs, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        over = self._over
        if self._mode is AutoresetMode.DISABLED and over.any():
            raise gymnasium.error.ResetNeeded(f"Envs {np.flatnonzero(over)} have ended. Reset them with a reset_mask.")
        obs, reward, terminated, truncated, *_, info = self._batch.step(actions)
        if over.any():  # their step is thrown away
            obs = self._batch.reset(mask=over)
            reward[over] = terminated[over] = truncated[over] = 0
        ended = terminated | truncated
        if self._mode is not AutoresetMode.SAME_STEP:
            self._over = ended
            info = _masked(info, ~over)
        elif ended.any():
            final = np.full(self.num_envs, None)
            for index in np.flatnonzero(ended):
                final[index] = _row(obs, index)
            last = {"final_obs": final, "final_info": _masked(info, ended), "_final_obs": ended, "_final_info": ended}
            obs = self._batch.reset(mask=ended)
            info = _masked(info, ~ended) | last
        else:
            info = _masked(info, ~ended)
        return obs, reward.astype(np.float64), terminated, truncated, info

    def render(self) -> Any:
        return self._batch.render(range(self.num_envs)) if self.render_mode else None

    def close_extras(self, **kwargs: Any) -> None:
        self._batch.close()


def _row(tree: Any, index: Any) -> Any:
    return jax.tree.map(itemgetter(index), tree)


def _masked(info: dict[str, Any], valid: np.ndarray) -> dict[str, Any]:
    """`info` in Gymnasium's layout, in which each key `k` has a mask `_k` of the envs that it holds for."""
    return info | {f"_{name}": valid for name in info}


def _checked_mode(render_mode: str | None) -> str | None:
    if render_mode not in (None, "rgb_array"):
        raise unknown("render_mode", str(render_mode), ["rgb_array"])
    return render_mode


def _refuse_options(options: dict[str, Any] | None) -> None:
    if options:
        raise InputError(f"reset does not take the options {list(options)}.")
