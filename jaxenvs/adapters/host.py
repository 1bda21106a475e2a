"""Any Gymnasium environment. It is ordinary Python, so the bridge steps it on the host."""

from typing import Any, NoReturn

import gymnasium

from tandemrl._errors import InputError
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.spaces import space_structs


class HostEnv(Env):
    """A description of `gymnasium.make(name, **kwargs)`: its spaces and limit, and the means to make instances."""

    def __init__(self, name: str, /, **kwargs: Any) -> None:
        self.name = next((known for known in gymnasium.registry if known.lower() == name.lower()), name)
        self._kwargs = kwargs
        with self.create() as env:
            self.observation_space = env.observation_space
            self.action_space = env.action_space
            self.max_episode_steps = env.spec.max_episode_steps if env.spec else None
            self.renders = "rgb_array" in env.metadata.get("render_modes", ())

    def create(self, **overrides: Any) -> gymnasium.Env:
        """One instance. Observations that fit no array or dict of arrays, such as tuples, are flattened."""
        try:
            env = gymnasium.make(self.name, **self._kwargs | overrides)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise InputError(f"Cannot make gymnasium:{self.name}: {error}") from None
        try:
            space_structs(env.observation_space)
        except InputError:
            if not env.observation_space.is_np_flattenable:
                env.close()
                raise
            return gymnasium.wrappers.FlattenObservation(env)
        return env

    def reset(self, key: Any) -> NoReturn:
        raise InputError(
            f"gymnasium:{self.name} is not written in JAX. Step it through tandemrl.make_vec, without a "
            "tandemrl.Wrapper around it. A run's --frame-stack and --action-repeat do work on it."
        )

    def step(self, key: Any, state: Any, action: Any) -> NoReturn:
        self.reset(key)
