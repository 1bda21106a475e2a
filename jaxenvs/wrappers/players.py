"""Envs with several players: teams, whose agents move at once, and games, whose two players take turns."""

from collections.abc import Callable
from typing import Any

import gymnasium
import jax

from tandemrl._errors import InputError
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.parameters import integer
from tandemrl.jaxenvs.spaces import space_structs
from tandemrl.jaxenvs.wrappers.base import defines

IN_PLAY = "in_play"
"""The entry of a team's transitions that is false for an agent whose episode has ended before its teammates'."""
TURN_SIGN = "turn_sign"
"""The entry of a game's transitions that is -1 where the other player moves next, and otherwise 1."""


def agent_axes(env: Env) -> tuple[int, ...]:
    """The leading axis that a team's observations, actions and rewards have. A single agent's have none."""
    agents = integer(f"{type(env).__name__}.num_agents", env.num_agents, minimum=1)
    return (agents,) if agents > 1 else ()


def env_structs(env: Env, space: gymnasium.Space) -> Any:
    """The shapes and dtypes of one env's values from `space`, which describes one agent's."""
    return jax.tree.map(lambda one: jax.ShapeDtypeStruct(agent_axes(env) + one.shape, one.dtype), space_structs(space))


def for_each_agent(env: Env, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of one agent's values, as a function of the env's."""
    return jax.vmap(function) if agent_axes(env) else function


def has_turns(env: Env) -> bool:
    """Whether the env is a game whose two players take turns."""
    return defines(env, "player_to_move")


def refuse_turns(env: Env, wrapper: str) -> None:
    """Raises if the env is a game, for a wrapper that carries something over from one step to the next."""
    if has_turns(env):
        raise InputError(f"{wrapper} does not take a game with turns, since it would mix the two players' moves.")
