"""The interface that every environment implements."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """What one step of one environment gives.

    Attributes:
        state: The next state, a pytree. Parameters that vary by env or episode live here.
        obs: The next observation: an array, or a dict of arrays.
        reward: A scalar.
        terminated: Whether the episode reached a true end, after which nothing more can be earned.
        truncated: For envs with a cut-off of their own. The time limit is applied outside.
        info: Arrays to pass on in the vector env's info and the batch's "info".
    """

    state: Any
    obs: Any
    reward: jax.Array | float
    terminated: jax.Array | bool
    truncated: jax.Array | bool = False
    info: dict[str, jax.Array] = field(default_factory=dict)


class Env:
    """One instance of an environment, as pure functions that `jax.jit` and `jax.vmap` can transform.

    Batching, the time limit, auto-reset and episode statistics are added outside.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    max_episode_steps: int | None = None

    # An env that is known not to need Threefry keys may name a faster generator; see `keys.py`.
    _key_impl: str = "threefry2x32"
    # Where things move a whole cell in a step, an animation that skips steps cannot be followed.
    _film_every_step: bool = False
    # Auto-reset computes a fresh start on every step, unless that costs more than asking whether any env needs one.
    _costly_reset: bool = False

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Starts an episode, and returns its first state and observation."""
        raise NotImplementedError(f"{type(self).__name__} must define reset(key) -> (state, obs).")

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        """Advances `state` by one action."""
        raise NotImplementedError(f"{type(self).__name__} must define step(key, state, action) -> Step.")

    def render(self, state: Any) -> np.ndarray:
        """Draws one state as an RGB uint8 image. Optional, and never traced."""
        raise NotImplementedError(f"{type(self).__name__} does not define render(state).")

    def _observer(self) -> Callable[[Any], Any] | None:
        """The observation as a function of the state, for envs whose state is much the smaller of the two."""
        return None
