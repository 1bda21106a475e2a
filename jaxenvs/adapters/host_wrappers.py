"""`FrameStack` and `ActionRepeat` for Gymnasium's own envs, with the same spaces and rules as for JAX envs."""

from typing import Any

import gymnasium
import numpy as np

from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.wrappers.frame_stack import map_frames, stacked_space
from tandemrl.jaxenvs.wrappers.legal import LegalActions, legal_actions
from tandemrl.jaxenvs.wrappers.repeat import repeated_limit


class WrappedHostEnv(HostEnv):
    """A `HostEnv` whose instances repeat each action and then stack their observations. A count of 1 does neither."""

    def __init__(self, env: HostEnv, *, repeats: int, frames: int) -> None:
        self._env = env
        self._repeats = repeats
        self._frames = frames
        self.name = env.name
        self.renders = env.renders
        self.mask_space = env.mask_space
        self.observation_space = stacked_space(env.observation_space, frames) if frames > 1 else env.observation_space
        self.action_space = env.action_space
        self.max_episode_steps = repeated_limit(env, repeats)

    def create(self, max_episode_steps: int = -1, **overrides: Any) -> gymnasium.Env:
        """One instance. `max_episode_steps` counts actions, and the env's own limit still counts its own steps."""
        env = self._env.create(**overrides)
        if self._repeats > 1:
            env = _Repeat(env, self._repeats, legal_actions(self._env))
        if self._frames > 1:
            env = _Stack(env, self._frames)
        return env if max_episode_steps == -1 else gymnasium.wrappers.TimeLimit(env, max_episode_steps)


class _Repeat(gymnasium.Wrapper):
    """Plays an action until it has been repeated, the episode ends or the mask forbids it, and sums the rewards."""

    def __init__(self, env: gymnasium.Env, repeats: int, legal: LegalActions | None) -> None:
        super().__init__(env)
        self._repeats = repeats
        self._legal = legal

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._repeats):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated or (self._legal and not self._legal.allows(obs, action)):
                break
        return obs, total, terminated, truncated, info


class _Stack(gymnasium.Wrapper):
    """Stacks observations. Gymnasium's `FrameStackObservation` would stack a mask too, and turn choices into boxes."""

    def __init__(self, env: gymnasium.Env, frames: int) -> None:
        super().__init__(env)
        self._frames = frames
        self.observation_space = stacked_space(env.observation_space, frames)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        first, info = self.env.reset(**arguments)
        self._obs = map_frames(lambda frame: np.stack([frame] * self._frames), first)
        return self._obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._obs = map_frames(lambda frame, old: np.concatenate([old[1:], [frame]]), obs, self._obs)
        return self._obs, reward, terminated, truncated, info
