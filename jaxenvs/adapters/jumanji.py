"""Jumanji's environments, with the time limit told apart from a true end."""

import builtins
import copy
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs.adapters.extras import require
from tandemrl.jaxenvs.adapters.jumanji_spaces import Actions, Observations
from tandemrl.jaxenvs.adapters.lookup import blaming, check_call, spelled
from tandemrl.jaxenvs.adapters.pictures import jumanji as pictures
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.keys import FAST_IMPL
from tandemrl.jaxenvs.parameters import integer

_NEVER = 2**31 - 1


def make(name: str, /, **kwargs: Any) -> "Jumanji":
    """Builds the env `jumanji:name`. Keywords go to its constructor."""
    registration = _registration()
    name = spelled("Jumanji environment", name, sorted(registration.registered_environments()))
    id = f"jumanji:{name}"
    if name.startswith("Sokoban") and kwargs.get("generator") is None:
        raise InputError(
            f"{id} downloads its levels, which tandemrl does not do for you. "
            "Build one of Jumanji's Sokoban generators, and pass it as env_kwargs={'generator': ...}."
        )
    entry = registration._REGISTRY[name]  # noqa: SLF001  # Jumanji has no public way from an id to its class.
    check_call(id, registration.load(entry.entry_point), kwargs)
    if "time_limit" in kwargs:
        integer("time_limit", kwargs["time_limit"], minimum=1, maximum=_NEVER)
    with blaming(id, kwargs):
        env = Jumanji(registration.make(name, **kwargs))
        jax.eval_shape(env.reset, jax.random.key(0))
    return env


def _registration() -> ModuleType:
    """Jumanji's registry. Importing it switches matplotlib's backend if it sees IPython, so that is hidden from it."""
    in_ipython = vars(builtins).pop("__IPYTHON__", None)
    try:
        return require("jumanji.registration", "jumanji")
    finally:
        if in_ipython is not None:
            vars(builtins)["__IPYTHON__"] = in_ipython


class Jumanji(Env):
    """A Jumanji env. Where it has several agents, one policy acts for all and earns the sum of their rewards.

    The state is Jumanji's own, and holds the key that its steps draw from.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.max_episode_steps = getattr(env, "time_limit", None)
        # Most of these envs report their time limit as a true end. A copy without one tells which it was.
        self._unlimited = copy.copy(env)
        self._unlimited.time_limit = _NEVER
        self._observations = Observations(env.observation_spec, self.max_episode_steps)
        self._actions = Actions(env.action_spec, env.observation_spec)
        self.action_space = self._actions.space
        mask = {} if self._actions.mask_space is None else {"action_mask": self._actions.mask_space}
        self.observation_space = spaces.Dict(self._observations.spaces | mask)

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL, costly_reset=True)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state, timestep = self.env.reset(key)
        return state, self._observe(timestep, terminated=False)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        action = self._actions.convert(action)
        after, timestep = self.env.step(_copy(state), action)
        ending = timestep if self.max_episode_steps is None else self._unlimited.step(_copy(state), action)[1]
        terminated = ending.last() & jnp.all(ending.discount == 0)
        return Step(
            state=after,
            obs=self._observe(timestep, terminated),
            reward=jnp.sum(timestep.reward),
            terminated=terminated,
            truncated=timestep.last() & ~terminated,
            info=dict(timestep.extras or {}),
        )

    def render(self, state: Any) -> np.ndarray:
        return pictures.draw(self.env, state)

    def _observe(self, timestep: Any, terminated: jax.Array | bool) -> dict[str, jax.Array]:
        return self._observations.convert(timestep.observation) | self._actions.mask(timestep.observation, terminated)


def _copy(state: Any) -> Any:
    """A state in containers of its own, since some of these envs write into the one that they are given."""
    return jax.tree.map(jnp.asarray, state)
