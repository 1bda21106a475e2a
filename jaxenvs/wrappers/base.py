"""The base class of envs that are made from another env."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import gymnasium
import jax
import numpy as np

from tandemrl._errors import InputError
from tandemrl.jaxenvs.core import Env, Hints, Step, overrides


class Wrapper(Env):
    """An env that behaves as `env` does, except where a subclass overrides something.

    It forwards all of an `Env`'s methods and attributes. Set a space or the time limit on the subclass or on `self` to
    replace it. A subclass that keeps state of its own also overrides `inner_state`.

    Args:
        env: The env to wrap, kept as `self.env`.
    """

    def __init__(self, env: Env) -> None:
        if not isinstance(env, Env):
            raise InputError(f"{type(self).__name__} wraps an instance of tandemrl.Env, not {env!r}.")
        self.env = env

    # Unlike a plain property, a cached one gives way to an attribute of the instance as well as of a subclass.
    @cached_property
    def env(self) -> Env:
        """The wrapped env, which `__init__` sets."""
        raise InputError(f"{type(self).__name__} has no env to wrap. Call super().__init__(env) first in its __init__.")

    @cached_property
    def observation_space(self) -> gymnasium.Space:  # type: ignore[override]
        """The wrapped env's observation space."""
        return self.env.observation_space

    @cached_property
    def action_space(self) -> gymnasium.Space:  # type: ignore[override]
        """The wrapped env's action space."""
        return self.env.action_space

    @cached_property
    def max_episode_steps(self) -> int | None:  # type: ignore[override]
        """The wrapped env's time limit."""
        return self.env.max_episode_steps

    @cached_property
    def num_agents(self) -> int:  # type: ignore[override]
        """The wrapped env's number of agents."""
        return self.env.num_agents

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Starts an episode of the wrapped env."""
        return self.env.reset(key)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        """Steps the wrapped env."""
        with self._explaining_state(state, "Override step too, and pass self.env.step only its own part."):
            return self.env.step(key, state, action)

    def render(self, state: Any) -> np.ndarray:
        """The wrapped env's picture of its part of `state`."""
        inner = self.inner_state(state)
        with self._explaining_state(inner, "Override inner_state(state) to return the wrapped env's part."):
            return self._env_to_draw(state).render(inner)

    def player_to_move(self, state: Any) -> Any:
        """Whose turn it is in the wrapped game."""
        return self.env.player_to_move(self.inner_state(state))

    def inner_state(self, state: Any) -> Any:
        """The wrapped env's part of this env's state. By default, that is all of it."""
        return state

    def __tandemrl_hints__(self) -> Hints:
        hints = self.env.__tandemrl_hints__()
        observe = hints.observe
        if observe is None or not self._keeps_observations():
            return replace(hints, observe=None)
        return replace(hints, observe=lambda state: observe(self.inner_state(state)))

    @contextmanager
    def _explaining_state(self, state: Any, advice: str) -> Iterator[None]:
        """Adds `advice` to an error of the wrapped env, if the `state` that it got is not of its own form."""
        try:
            yield
        except Exception as error:
            own, _ = jax.eval_shape(self.env.reset, jax.random.key(0))
            if _form(own) == _form(state):
                raise
            name = type(self).__name__
            problem = f"{name} keeps a state of its own, which {type(self.env).__name__} cannot read"
            raise InputError(f"{problem} ({type(error).__name__}: {error}). {advice}") from error

    def _env_to_draw(self, state: Any) -> Env:
        """The env whose `render` draws `state`."""
        return self.env

    def _keeps_observations(self) -> bool:
        """Whether this env is known to return the wrapped env's observations unchanged."""
        return not overrides(self, Wrapper, "reset", "step")


def defines(env: Env, method: str) -> bool:
    """Whether a JAX env has one of `Env`'s optional methods, itself or in the env that it forwards that to."""
    if isinstance(env, Wrapper) and not overrides(env, Wrapper, method):
        return defines(env.env, method)
    return overrides(env, Env, method)


def can_render(env: Env) -> bool:
    """Whether a JAX env can draw its states."""
    return defines(env, "render")


def has_own_render(env: Env) -> bool:
    """Whether a wrapper, or one inside it, draws in its own way, and so may read any part of the state."""
    return isinstance(env, Wrapper) and (overrides(env, Wrapper, "render") or has_own_render(env.env))


def _form(state: Any) -> tuple[object, list[tuple[int, ...]]]:
    """A state's structure, and the shapes of its leaves."""
    leaves, structure = jax.tree.flatten(state)
    return structure, [np.shape(leaf) for leaf in leaves]
