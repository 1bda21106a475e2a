"""gymnax's environments, without their auto-reset, and with the time limit told apart from a true end."""

import contextlib
import dataclasses
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError, unknown
from tandemrl.jaxenvs.adapters.extras import require
from tandemrl.jaxenvs.core import Env, Step
from tandemrl.jaxenvs.spaces import unbounded

_NEVER = 2**31 - 1


def make(name: str, /, **kwargs: Any) -> "Gymnax":
    """Builds the env `gymnax:name`.

    A keyword sets the field of that name in the env's `EnvParams`, or else goes to its constructor.
    """
    registration = require("gymnax.registration", "gymnax")
    known = {env_id.lower(): env_id for env_id in registration.registered_envs}
    if name.lower() not in known:
        raise unknown("gymnax environment", name, known.values())
    name = known[name.lower()]
    env, params = registration.make(name)
    fields = {field.name for field in dataclasses.fields(params)}
    arguments = {key: value for key, value in kwargs.items() if key not in fields}
    if arguments:
        try:
            env, params = registration.make(name, **arguments)
        except TypeError as error:
            raise InputError(
                f"Cannot make gymnax:{name}: {error}. Its params are {', '.join(sorted(fields))}."
            ) from None
    return Gymnax(env, params.replace(**{key: kwargs[key] for key in kwargs.keys() & fields}))


class Gymnax(Env):
    """A gymnax env, with fixed `params`."""

    def __init__(self, env: Any, params: Any) -> None:
        self.env = env
        self.params = params
        self.max_episode_steps = int(params.max_steps_in_episode)
        self._unlimited = params.replace(max_steps_in_episode=_NEVER)
        self.action_space = _space(env.action_space(params))
        _, obs = jax.eval_shape(self.reset, jax.random.key(0))
        self.observation_space = _observation_space(env.observation_space(params), obs)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.env.reset_env(key, self.params)
        return state, obs

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        obs, after, reward, terminated, info = self.env.step_env(key, state, action, self.params)
        if hasattr(self.env, "is_truncated"):  # the releases whose `step` returns six values
            truncated = self.env.is_truncated(after, self._unlimited)
        else:  # `done` includes the limit. Some observations depend on it, so it is lifted for the flag alone.
            terminated = self.env.step_env(key, state, action, self._unlimited)[3]
            truncated = False
        reward, terminated, truncated = (jnp.reshape(value, ()) for value in (reward, terminated, truncated))
        info = {name: value for name, value in info.items() if name != "discount"}  # it may be 0 at the limit
        return Step(after, obs, reward, terminated, truncated, info)


def _space(space: Any) -> gymnasium.Space:
    """The Gymnasium space for one of gymnax's."""
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if not hasattr(space, "low"):
        raise InputError(f"gymnax's space {space!r} is not supported.")
    low, high = (np.broadcast_to(bound, space.shape).astype(np.float32) for bound in (space.low, space.high))
    return spaces.Box(low, high)


def _observation_space(space: Any, obs: Any) -> gymnasium.Space:
    """The declared observation space if `obs` fits it, and otherwise an unbounded one.

    Some envs declare integers and return floats, or declare another shape. A cast would lose data.
    """
    with contextlib.suppress(ValueError):
        declared = _space(space)
        if declared.shape == obs.shape and (isinstance(declared, spaces.Box) or obs.dtype.kind == "i"):
            return declared
    return unbounded(obs)
