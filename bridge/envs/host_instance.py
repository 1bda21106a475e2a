"""One of Gymnasium's own envs, which can be closed in the middle of an episode and go on later."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

_LONGEST_REPLAY = 100_000

HostStep = tuple[Any, Any, bool, bool, dict[str, Any]]


class HostInstance:
    """A Gymnasium env that opens again by itself after `close`.

    Gymnasium has no way to save an env. So the new one gets the generator that the episode began with, and is given
    the same actions again. If that does not lead to the same observation, the episode is cut short instead.

    Attributes:
        obs: The latest observation.
    """

    def __init__(self, create: Callable[[], gymnasium.Env]) -> None:
        self.obs: Any = None
        self._create = create
        self._env: gymnasium.Env | None = create()
        self._seed: int | None = None
        self._generator_at_reset: Any = None
        self._generator_at_close: np.random.Generator | None = None
        self._actions: list[Any] | None = None
        """Those of this episode, or None if they cannot be played again."""
        self._repeatable = True
        self._in_step = True
        """Whether the open env is where `obs` says."""

    @property
    def env(self) -> gymnasium.Env:
        """The env itself, opened if need be."""
        if self._env is None:
            self._env = self._create()
            if self._generator_at_close is not None:
                self._env.np_random = self._generator_at_close
        return self._env

    def reset(self, seed: int | None) -> None:
        """Starts an episode."""
        env = self.env
        self._seed = seed
        generator = env.np_random if seed is None else None
        self._generator_at_reset = generator.bit_generator.state if isinstance(generator, np.random.Generator) else None
        self._actions = [] if self._repeatable else None
        self._in_step = True
        self.obs, _ = env.reset(seed=seed)

    def step(self, action: Any) -> HostStep:
        """Gymnasium's `step`. The episode of an env that could not be brought back ends here, as truncated."""
        if not self._in_step and not self._catch_up():
            return self.obs, 0.0, False, True, {}
        if self._actions is not None:
            self._actions.append(copy.copy(action))
            if len(self._actions) > _LONGEST_REPLAY:
                self._actions = None
        step = self.env.step(action)
        self.obs = step[0]
        return step

    def close(self) -> None:
        """Closes the env, if it is open."""
        env, self._env = self._env, None
        if env is None:
            return
        try:
            if self.obs is not None:
                self._in_step = False
                self.obs = copy.deepcopy(self.obs)  # It may lie in the simulator's own memory.
                self._generator_at_close = env.np_random
        finally:
            env.close()

    def _catch_up(self) -> bool:
        """Plays the episode so far in the new env, and returns whether that led to where the closed one was."""
        env = self.env
        if self._actions is not None:
            if self._generator_at_reset is not None:
                env.np_random.bit_generator.state = self._generator_at_reset
            obs, _ = env.reset(seed=self._seed)
            ended = False
            for action in self._actions:
                obs, _, terminated, truncated, _ = env.step(copy.copy(action))
                if ended := terminated or truncated:
                    break
            self._in_step = self._repeatable = not ended and data_equivalence(obs, self.obs, exact=True)
        if not self._in_step:
            warnings.warn(
                "The training envs were closed to make room for an evaluation, and their episodes could not be played "
                "again to where they were. So each evaluation cuts them short. An env can be brought back if it draws "
                "only from its np_random, and keeps nothing from one episode to the next.",
                stacklevel=1,
            )
        return self._in_step
