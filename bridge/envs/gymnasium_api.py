"""What `gymnasium.make` and `gymnasium.make_vec` return for the ids under `tandemrl/`: NumPy envs, run on the CPU."""

from operator import itemgetter
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from tandemrl._errors import InputError, unknown
from tandemrl.bridge.envs.numpy_batch import JaxSlots
from tandemrl.jaxenvs.registry import make

_METADATA = {"render_modes": ["rgb_array"], "render_fps": 30}


class SingleEnv(gymnasium.Env):
    """It has no time limit of its own: `gymnasium.make` adds that."""

    metadata = _METADATA

    def __init__(self, env_id: str, render_mode: str | None = None, **kwargs: Any) -> None:
        self.render_mode = _checked_mode(render_mode)
        self._slots = JaxSlots(make(env_id, **kwargs), 1, limit=None)
        self.observation_space, self.action_space = self._slots.spaces()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        _refuse(options)
        return _row(self._slots.reset(int(self.np_random.integers(2**63))), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._slots.step(np.asarray(action)[None])
        flags = bool(step.terminated[0]), bool(step.truncated[0])
        return _row(step.obs, 0), float(step.reward[0]), *flags, _row(step.info, 0)

    def render(self) -> Any:
        return self._slots.render(0) if self.render_mode else None


class NumpyVectorEnv(gymnasium.vector.VectorEnv):
    """Behaves as `SyncVectorEnv` does in each `autoreset_mode`, with all its envs in one compiled step."""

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
        self.metadata, self.render_mode = _METADATA | {"autoreset_mode": self._mode}, _checked_mode(render_mode)
        self._slots = JaxSlots(make(env_id, **kwargs), num_envs, None if max_episode_steps == -1 else max_episode_steps)
        self.num_envs = self._slots.count
        self.single_observation_space, self.single_action_space = self._slots.spaces()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._over = np.zeros(self.num_envs, bool)  # episodes that have ended and not yet been reset

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        where = options.pop("reset_mask", None)
        _refuse(options)
        if where is not None and ((where := np.asarray(where)).dtype != bool or where.shape != (self.num_envs,)):
            raise InputError(f"reset_mask must be {self.num_envs} booleans, not {where!r}.")
        if isinstance(seed, list | tuple):  # the envs share one random stream, which the whole list seeds
            seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        obs = self._slots.reset(seed, where)
        super().reset(seed=None if seed is None else int(seed))
        self._over = np.zeros_like(self._over) if where is None else self._over & ~where
        return obs, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        over = self._over
        if self._mode is AutoresetMode.DISABLED and over.any():
            raise gymnasium.error.ResetNeeded(f"Envs {np.flatnonzero(over)} have ended. Reset them with a reset_mask.")
        obs, reward, terminated, truncated, *_, info = self._slots.step(actions)
        if over.any():  # their step is thrown away
            obs = self._slots.reset(where=over)
            reward[over] = terminated[over] = truncated[over] = 0
        ended = terminated | truncated
        if self._mode is not AutoresetMode.SAME_STEP:
            self._over, info = ended, _masked(info, ~over)
        elif ended.any():
            final = np.full(self.num_envs, None)
            for index in np.flatnonzero(ended):
                final[index] = _row(obs, index)
            last = {"final_obs": final, "final_info": _masked(info, ended), "_final_obs": ended, "_final_info": ended}
            obs, info = self._slots.reset(where=ended), _masked(info, ~ended) | last
        else:
            info = _masked(info, ~ended)
        return obs, reward.astype(np.float64), terminated, truncated, info

    def render(self) -> Any:
        return tuple(map(self._slots.render, range(self.num_envs))) if self.render_mode else None


def _row(tree: Any, index: Any) -> Any:
    return jax.tree.map(itemgetter(index), tree)


def _masked(info: dict[str, Any], valid: np.ndarray) -> dict[str, Any]:
    return info | {f"_{name}": valid for name in info}


def _checked_mode(render_mode: str | None) -> str | None:
    if render_mode not in (None, "rgb_array"):
        raise unknown("render_mode", str(render_mode), ["rgb_array"])
    return render_mode


def _refuse(options: dict[str, Any] | None) -> None:
    if options:
        raise InputError(f"reset does not take the options {list(options)}.")
