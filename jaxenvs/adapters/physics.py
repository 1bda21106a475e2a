"""Brax and MuJoCo Playground, whose envs share one interface.

Their own auto-reset goes back to the same first state and loses the last observation, so the bare envs are used.
"""

import importlib.metadata
import math
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces

from tandemrl._errors import InputError, unknown
from tandemrl.jaxenvs.adapters.extras import install_command, require
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.parameters import integer
from tandemrl.jaxenvs.spaces import unbounded
from tandemrl.jaxenvs.wrappers.strict import full_precision


def brax(name: str, /, episode_length: int = 1000, action_repeat: int = 1, **kwargs: Any) -> "Physics":
    """Builds the env `brax:name`. Other keywords go to its constructor."""
    envs = require("brax.envs", "brax")
    version = importlib.metadata.version("mujoco")
    if int(version.split(".")[0]) >= 4:
        raise InputError(f"Brax's physics needs mujoco below 4, not {version}. Run: {install_command('brax')}")
    known = envs._envs  # noqa: SLF001  # Brax has no public list of its envs.
    if name.lower() not in known:
        raise unknown("Brax environment", name, known)
    try:
        env = envs.get_environment(name.lower(), **kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot make brax:{name}: {error}") from None
    return Physics(env, episode_length, action_repeat)


def playground(name: str, /, **kwargs: Any) -> "Physics":
    """Builds the env `playground:name`. Keywords override its config.

    The physics is JAX's, since the default, Warp, keeps state that is not one row for each env.
    """
    registry = require("mujoco_playground", "playground").registry
    known = {env_name.lower(): env_name for env_name in registry.ALL_ENVS}
    if name.lower() not in known:
        raise unknown("Playground environment", name, known.values())
    name = known[name.lower()]
    config = registry.get_default_config(name)
    for key in kwargs:
        if key.partition(".")[0] not in config:
            raise unknown(f"playground:{name} parameter", key, config.keys())
    config.update_from_flattened_dict(({"impl": "jax"} if "impl" in config else {}) | kwargs)
    return Physics(registry.load(name, config), config.episode_length, config.action_repeat)


class Physics(Env):
    """An env of Brax or Playground. `episode_length` counts the inner env's steps, as in both packages."""

    def __init__(self, env: Any, episode_length: int, action_repeat: int) -> None:
        self.env = env
        self.action_repeat = integer("action_repeat", action_repeat, minimum=1)
        self.max_episode_steps = math.ceil(integer("episode_length", episode_length, minimum=1) / self.action_repeat)
        self.action_space = spaces.Box(-1.0, 1.0, (env.action_size,))
        self._reset = jax.jit(env.reset, inline=True)  # tracing it takes seconds, so the trace is shared
        with full_precision():  # as it will be when stepped, or the trace could not be shared
            self.observation_space = unbounded(self._reset.eval_shape(jax.random.key(0)).obs)

    def __tandemrl_hints__(self) -> Hints:
        return Hints(costly_reset=True)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state = self._reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        state = jax.tree.map(jnp.asarray, state)  # a copy, since these envs write into the state's dicts
        reward = jnp.zeros(())
        terminated = jnp.zeros((), bool)
        for _ in range(self.action_repeat):
            state = self.env.step(state, action)
            reward += jnp.where(terminated, 0, state.reward)
            terminated |= state.done > 0
        return Step(state, state.obs, reward, terminated, info=dict(state.metrics))
