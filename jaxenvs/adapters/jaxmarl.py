"""JaxMARL's cooperative envs, as teams."""

import importlib
import io
import sys
import warnings
from collections.abc import Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs.adapters import gymnax_spaces
from tandemrl.jaxenvs.adapters.extras import require
from tandemrl.jaxenvs.adapters.lookup import blaming, spelled
from tandemrl.jaxenvs.adapters.pictures import jaxmarl as pictures
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.keys import FAST_IMPL
from tandemrl.jaxenvs.parameters import number

_OPPOSED = "its agents have opposed goals, which one shared policy should not learn"
_UNLIKE = "its agents have unlike spaces, so they cannot share a policy"
_REFUSED = {
    **dict.fromkeys(("MPE_simple_tag", "MPE_simple_world_comm", "MPE_simple_crypto", "MPE_simple_push"), _OPPOSED),
    **dict.fromkeys(("MPE_simple_adversary", "MPE_simple_facmac", "coin_game", "storm"), _OPPOSED),
    "SMAX": f"{_OPPOSED}. In jaxmarl:HeuristicEnemySMAX, the policy plays only one side",
    "MPE_simple_speaker_listener": _UNLIKE,
    "hanabi": "its players take turns, and a team's agents move at once",
}
"""Why an env is refused, by the start of its name."""


def make(name: str, /, privileged_state: bool | None = None, **kwargs: Any) -> "Team":
    """Builds the env `jaxmarl:name`. Other keywords go to its constructor.

    Args:
        privileged_state: Whether critics see the world's state. By default they do if JaxMARL has one. For the other
            envs it is all the agents' observations.
    """
    # Its import prints, and sets both streams to the process's first ones, which a notebook's are not.
    with mock.patch.multiple(sys, stdout=io.StringIO(), __stdout__=io.StringIO(), stderr=sys.stderr):
        jaxmarl = require("jaxmarl", "jaxmarl")
    name = spelled("JaxMARL env", name, jaxmarl.registered_envs)
    id = f"jaxmarl:{name}"
    if name not in _TEAMS:
        reasons = (reason for start, reason in _REFUSED.items() if name.startswith(start))
        reason = next(reasons, "its ends are not told apart from its time limit")
        raise InputError(f"{id} is not supported: {reason}. These are: {', '.join(_TEAMS)}.")
    with blaming(id, kwargs), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The first Overcooked recommends the second.
        return _TEAMS[name](name, privileged_state, **kwargs)


class Team(Env):
    """A JaxMARL env that ends only at its time limit. The state is JaxMARL's own."""

    _steps_past_limit = 1  # MPE and SMAX test their `max_steps` before they count the step.

    def __init__(self, name: str, privileged_state: bool | None, **kwargs: Any) -> None:
        self.env = env = importlib.import_module("jaxmarl").make(name, **kwargs)
        self.num_agents = len(env.agents)
        self.max_episode_steps = env.max_steps + self._steps_past_limit
        self.action_space = gymnax_spaces.converted(env.action_space(env.agents[0]))
        # The shapes that JaxMARL declares are not always those that it gives.
        obs, state = jax.eval_shape(env.reset, jax.random.key(0))
        self._is_privileged = "world_state" in obs if privileged_state is None else privileged_state
        example = jax.eval_shape(lambda *given: self._observation(env.agents[0], *given), obs, state)
        self.observation_space = gymnax_spaces.observation_space(None, example)

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL, film_every_step=True)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.env.reset(key)
        return state, self._observations(obs, state)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        actions = dict(zip(self.env.agents, action if self.num_agents > 1 else [action], strict=True))
        obs, state, rewards, dones, info = self.env.step_env(key, state, actions)  # `step` would also reset
        reward, terminated, info = self._outcome(state, self._stacked(rewards), info)
        truncated = dones["__all__"] & ~jnp.all(terminated)
        return Step(state, self._observations(obs, state), reward, terminated, truncated, info)

    def _outcome(self, state: Any, reward: jax.Array, info: dict[str, Any]) -> tuple[jax.Array, Any, dict[str, Any]]:
        """A step's rewards, its `terminated` and its info."""
        return reward, jnp.bool_(False), {}

    def _mask(self, agent: str, state: Any) -> jax.Array | None:
        """The agent's legal actions, unless all always are."""
        return None

    def _observation(self, agent: str, obs: Mapping[str, jax.Array], state: Any) -> Any:
        parts = {"observation": obs[agent]}
        if (mask := self._mask(agent, state)) is not None:
            parts["action_mask"] = mask
        if self._is_privileged:
            everyones = jnp.concatenate([obs[each].ravel() for each in self.env.agents])
            parts["privileged_state"] = obs.get("world_state", everyones)
        return parts if len(parts) > 1 else obs[agent]

    def _observations(self, obs: Mapping[str, jax.Array], state: Any) -> Any:
        return self._stacked({agent: self._observation(agent, obs, state) for agent in self.env.agents})

    def _stacked(self, by_agent: Mapping[str, Any]) -> Any:
        values = [by_agent[agent] for agent in self.env.agents]
        return jax.tree.map(lambda *each: jnp.stack(each), *values) if self.num_agents > 1 else values[0]


class Particles(Team):
    """One of the multi-particle envs, MPE."""

    def render(self, state: Any) -> np.ndarray:
        return pictures.particles(state.p_pos, np.asarray(self.env.rad), self.num_agents)


class Battle(Team):
    """SMAX against its scripted enemy. A unit's episode ends when it dies, or when all the enemies have.

    Args:
        scenario: A map's name, such as "3m".
    """

    def __init__(self, name: str, privileged_state: bool | None, scenario: Any = None, **kwargs: Any) -> None:
        if isinstance(scenario, str):
            maps = importlib.import_module("jaxmarl.environments.smax.smax_env").MAP_NAME_TO_SCENARIO
            scenario = maps[spelled("SMAX scenario", scenario, maps)]
        super().__init__(name, privileged_state, scenario=scenario, **kwargs)

    def render(self, state: Any) -> np.ndarray:
        units = state.state
        health = units.unit_health / np.asarray(self.env.unit_type_health)[units.unit_types]
        return pictures.battle(units.unit_positions, health, self.num_agents, self.env.map_width)

    def _outcome(self, state: Any, reward: jax.Array, info: dict[str, Any]) -> tuple[jax.Array, Any, dict[str, Any]]:
        allies, enemies = jnp.split(state.state.unit_alive, [self.num_agents])
        return reward, ~allies | ~enemies.any(), {"won": allies.any() & ~enemies.any()}

    def _mask(self, agent: str, state: Any) -> jax.Array | None:
        return self.env.get_avail_actions(state)[agent] if isinstance(self.action_space, spaces.Discrete) else None


class Kitchen(Team):
    """Overcooked, in either version.

    Args:
        shaping: The weight with which JaxMARL's rewards for the steps of a recipe are added to those for a dish.
    """

    _steps_past_limit = 0

    def __init__(self, name: str, privileged_state: bool | None, shaping: float = 0.0, **kwargs: Any) -> None:
        if isinstance(layout := kwargs.get("layout"), str):
            layouts = getattr(importlib.import_module("jaxmarl.environments"), f"{name}_layouts")
            kwargs["layout"] = layouts[spelled("Overcooked layout", layout, layouts)]
        super().__init__(name, privileged_state, **kwargs)
        self.shaping = number("shaping", shaping)

    def render(self, state: Any) -> np.ndarray:
        return pictures.kitchen(self.env, state)

    def _outcome(self, state: Any, reward: jax.Array, info: dict[str, Any]) -> tuple[jax.Array, Any, dict[str, Any]]:
        shaped = self._stacked(info["shaped_reward"])
        return reward + self.shaping * shaped, jnp.bool_(False), {"shaped_reward": shaped}


_TEAMS: dict[str, type[Team]] = {
    **dict.fromkeys(("MPE_simple_v3", "MPE_simple_spread_v3", "MPE_simple_reference_v3"), Particles),
    "HeuristicEnemySMAX": Battle,
    **dict.fromkeys(("overcooked", "overcooked_v2"), Kitchen),
}
