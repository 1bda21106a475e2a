"""XLand-MiniGrid's environments."""

import dataclasses
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs.adapters.extras import require
from tandemrl.jaxenvs.adapters.lookup import blaming, check_names, spelled
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.keys import FAST_IMPL
from tandemrl.jaxenvs.parameters import integer

_SMALLEST = {"height": 5, "width": 5, "view_size": 3, "max_steps": 1}


def make(name: str, /, **kwargs: Any) -> "XMiniGrid":
    """Builds the env `xminigrid:name`. A keyword sets the field of that name in its `EnvParams`."""
    xminigrid = require("xminigrid", "xminigrid")
    name = spelled("XLand-MiniGrid environment", name, xminigrid.registered_environments())
    id = f"xminigrid:{name}"
    env, params = xminigrid.make(name)
    fields = [field.name for field in dataclasses.fields(params) if field.name != "render_mode"]
    check_names(id, kwargs, fields)
    if "ruleset" in fields and kwargs.get("ruleset") is None:
        raise InputError(
            f"{id} has no goal without a ruleset, and those have to be downloaded. Load one with "
            "xminigrid.load_benchmark and pass it as env_kwargs={'ruleset': ...}, or take one of the MiniGrid-* ids."
        )
    for size in kwargs.keys() & _SMALLEST:
        integer(size, kwargs[size], minimum=_SMALLEST[size])
    if kwargs.get("view_size", 1) % 2 == 0:
        raise InputError(f"view_size must be odd, so that the agent is in the middle, not {kwargs['view_size']}.")
    with blaming(id, kwargs):
        adapted = XMiniGrid(env, params.replace(**kwargs))
        jax.eval_shape(adapted.reset, jax.random.key(0))
    return adapted


class XMiniGrid(Env):
    """An XLand-MiniGrid env. It shows the id of a tile and of a colour for each cell in view.

    The state is the package's own `TimeStep`.
    """

    def __init__(self, env: Any, params: Any) -> None:
        constants = require("xminigrid.core.constants", "xminigrid")
        self.env = env
        self.params = params
        self.max_episode_steps = params.max_steps
        self.action_space = spaces.Discrete(env.num_actions(params))
        ids = np.full(env.observation_shape(params), (constants.NUM_TILES, constants.NUM_COLORS))
        self.observation_space = spaces.MultiDiscrete(ids)

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL, costly_reset=True)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        timestep = self.env.reset(self.params, key)
        return timestep, timestep.observation

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        timestep = self.env.step(self.params, state, action)
        terminated = timestep.last() & (timestep.discount == 0)
        return Step(timestep, timestep.observation, timestep.reward, terminated, timestep.last() & ~terminated)

    def render(self, state: Any) -> np.ndarray:
        return self.env.render(self.params, state)
