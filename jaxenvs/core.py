"""The interface that every environment implements."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import jax
import numpy as np

from tandemrl.jaxenvs.keys import DEFAULT_IMPL


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """The result of one step of one environment.

    Attributes:
        state: The next state, a pytree. Parameters that vary by env or episode live here.
        obs: The next observation: an array, or a dict of arrays.
        reward: A scalar. In a team, each agent has one. In a game with turns, it is that of the player who has moved.
        terminated: Whether the episode reached a true end, after which nothing more can be earned. A team may give a
            flag for each agent, and has ended once all are true.
        truncated: For envs with a cut-off of their own. The time limit is applied outside.
        info: Arrays to pass on in the vector env's info and the batch's "info".
    """

    state: Any
    obs: Any
    reward: jax.Array | float
    terminated: jax.Array | bool
    truncated: jax.Array | bool = False
    info: dict[str, jax.Array] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Facts about an env that let it run faster or film better. The defaults suit any env.

    Attributes:
        key_impl: The generator of its random keys; see `keys.py`.
        costly_reset: Whether a reset costs so much that the starts of episodes are made ahead, as many as are used.
            Otherwise auto-reset computes a fresh start for every env on every step.
        scratch: Takes the path of a leaf of the state, and says whether `render` can do without it. Such a leaf is
            kept only if a later step depends on it.
        observe: The observation as a function of the state, for an env whose state is much the smaller of the two.
            Auto-reset then chooses between two states, and observes only the one that it keeps.
        film_every_step: Whether things move so far in a step that an animation which skips steps cannot be followed.
    """

    key_impl: str = DEFAULT_IMPL
    costly_reset: bool = False
    scratch: Callable[[tuple[Any, ...]], bool] | None = None
    observe: Callable[[Any], Any] | None = None
    film_every_step: bool = False


class Env:
    """One instance of an environment, as pure functions that `jax.jit` and `jax.vmap` can transform.

    Batching, the time limit, auto-reset and episode statistics are added outside.

    Attributes:
        observation_space: A `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary`, or a `Dict` of them.
        action_space: One of the same, but not a `Dict`.
        max_episode_steps: The time limit, or `None` for no limit.
        num_agents: Above 1, the env is a team, whose agents move at once. Observations, actions and rewards then have
            a leading axis of agents, and the spaces describe one agent.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    max_episode_steps: int | None = None
    num_agents: int = 1

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Starts an episode, and returns its first state and observation."""
        raise NotImplementedError(f"{type(self).__name__} must define reset(key) -> (state, obs).")

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        """Advances `state` by one action."""
        raise NotImplementedError(f"{type(self).__name__} must define step(key, state, action) -> Step.")

    def render(self, state: Any) -> np.ndarray:
        """Draws one state as an RGB uint8 image. Optional, and never traced: it gets NumPy arrays and typed keys."""
        raise NotImplementedError(f"{type(self).__name__} does not define render(state).")

    def player_to_move(self, state: Any) -> Any:
        """Whose turn it is, 0 or 1. Optional: defining it makes the env a game of two players.

        One player's gain is then the other's loss, and each observation is from the side of the player to move.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define player_to_move(state).")

    def __tandemrl_hints__(self) -> Hints:
        """How this env is best run. The name is one that no attribute of a user's subclass can clash with."""
        return Hints()


def overrides(env: Env, base: type[Env], *methods: str) -> bool:
    """Whether `env` has replaced any of `base`'s `methods`, in a subclass or on the instance."""
    return any(getattr(getattr(env, name), "__func__", None) is not getattr(base, name) for name in methods)
