"""Frame stacking: the last few observations as one. Mnih et al., "Human-level control through deep RL", 2015."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl.jaxenvs.core import Env, Hints, Step, overrides
from tandemrl.jaxenvs.parameters import integer
from tandemrl.jaxenvs.spaces import conform, space_structs
from tandemrl.jaxenvs.wrappers.base import Wrapper
from tandemrl.jaxenvs.wrappers.legal import MASK
from tandemrl.jaxenvs.wrappers.players import env_structs, for_each_agent, refuse_turns

_FRAME_AXES = "frame_axes"


class StackState(NamedTuple):
    """The wrapped env's state, and the latest stacked observation."""

    inner: Any
    obs: Any


class FrameStack(Wrapper):
    """An env that observes the wrapped env's last few observations, oldest first, along a new leading axis.

    An episode starts with copies of its first observation. Each part of a `Dict` is stacked by itself, except for
    `action_mask`, which stays the latest one.

    Args:
        env: The env to wrap.
        frames: How many observations to stack.
    """

    def __init__(self, env: Env, frames: int) -> None:
        super().__init__(env)
        refuse_turns(env, "FrameStack")
        self.frames = integer("frames", frames, minimum=1)
        self.observation_space = stacked_space(env.observation_space, self.frames)

    def reset(self, key: jax.Array) -> tuple[StackState, Any]:
        """Starts an episode of the wrapped env, and fills the stack with its first observation."""
        state, first = self.env.reset(key)
        fill = for_each_agent(self, lambda frame: jnp.repeat(frame[None], self.frames, 0))
        obs = map_frames(fill, self._conformed(first))
        return StackState(state, obs), obs

    def step(self, key: jax.Array, state: StackState, action: Any) -> Step:
        """Steps the wrapped env. Its observation joins the stack, and the oldest leaves."""
        step = self.env.step(key, state.inner, action)
        push = for_each_agent(self, lambda frame, old: jnp.concatenate([old[1:], frame[None]]))
        obs = map_frames(push, self._conformed(step.obs), state.obs)
        return replace(step, state=StackState(step.state, obs), obs=obs)

    def inner_state(self, state: StackState) -> Any:
        """The wrapped env's state."""
        return state.inner

    def __tandemrl_hints__(self) -> Hints:
        observe = None if overrides(self, FrameStack, "reset", "step") else lambda state: state.obs
        return replace(self.env.__tandemrl_hints__(), observe=observe)

    def _conformed(self, obs: Any) -> Any:
        name = f"The observation of {type(self.env).__name__}"
        return conform(obs, env_structs(self, self.env.observation_space), name)


def map_frames(function: Callable[..., Any], obs: Any, *others: Any) -> Any:
    """`function` of each array in `obs` and its counterparts in `others`. The mask in `obs` is passed on as it is."""
    if not isinstance(obs, dict):
        return function(obs, *others)
    return {
        name: part if name == MASK else jax.tree.map(function, part, *(other[name] for other in others))
        for name, part in obs.items()
    }


def stacked_space(space: gymnasium.Space, frames: int) -> gymnasium.Space:
    """The space of `frames` observations from `space`."""
    space_structs(space)  # refuses the kinds that are not supported
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, part if name == MASK else _stacked(part, frames)) for name, part in space.items()])
    return _stacked(space, frames)


def frame_axes(space: gymnasium.Space) -> int:
    """How many of a space's leading axes are known to count stacked frames."""
    return getattr(space, _FRAME_AXES, 0)


def note_frames(space: gymnasium.Space, axes: int) -> None:
    """Notes `frame_axes` on a space, or on each part of a `Dict`."""
    setattr(space, _FRAME_AXES, axes)
    for part in space.values() if isinstance(space, spaces.Dict) else ():
        note_frames(part, axes)


def _stacked(space: Any, frames: int) -> gymnasium.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _stacked(part, frames)) for name, part in space.items()])
    stack = _copies_of(space, frames)
    note_frames(stack, 1 + frame_axes(space))
    return stack


def _copies_of(space: Any, frames: int) -> gymnasium.Space:
    def copies(value: Any) -> np.ndarray:
        return np.stack([value] * frames)

    if isinstance(space, spaces.Box):
        return spaces.Box(copies(space.low), copies(space.high), dtype=space.low.dtype.type)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary((frames, *space.shape))
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return spaces.MultiDiscrete(copies(counts), space.dtype, start=copies(space.start))
