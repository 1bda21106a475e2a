"""What the games share: their actions, parameters and pictures."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.core import Env, Hints, Step, overrides
from tandemrl.jaxenvs.fusion import materialize
from tandemrl.jaxenvs.keys import FAST_IMPL
from tandemrl.jaxenvs.minatar import board
from tandemrl.jaxenvs.parameters import flag, probability, step_limit
from tandemrl.jaxenvs.wrappers.sticky import StickyActions

NOOP, LEFT, UP, RIGHT, DOWN, FIRE = range(6)
Turn = tuple[Any, jax.Array, jax.Array]
"""The next state, the reward, and whether the game is over."""

_CELL_PIXELS = 24


class Game(Env):
    """A MinAtar game: a deterministic core, `start` and `advance`, fed with random numbers by `draw`.

    That split lets tests give the original game the same draws.

    Args:
        minimal: Whether the actions are only `minimal_actions`, and not all six.
        ramping: Whether the game gets harder as it goes on.
        max_episode_steps: The time limit.
    """

    channels: ClassVar[dict[str, drawing.Color]]
    """The observation's channels, in order. A picture shows a cell in the colour of the last one that is set."""
    minimal_actions: ClassVar[tuple[int, ...]]
    """The actions that have an effect in this game."""
    random_start: ClassVar = False
    """Whether starts differ. If not, the first observation is a constant, which auto-reset need not compute."""

    def __init__(self, *, minimal: bool = False, ramping: bool = True, max_episode_steps: int | None = None) -> None:
        self.actions = self.minimal_actions if minimal else tuple(range(6))
        self.ramping = ramping
        self.max_episode_steps = max_episode_steps
        self.observation_space = spaces.Box(0, 1, (board.SIZE, board.SIZE, len(self.channels)), bool)
        self.action_space = spaces.Discrete(len(self.actions))

    def draw(self, key: jax.Array) -> Any:
        """All the random numbers that one start or one step may need."""
        return ()

    def start(self, draws: Any) -> Any:
        """The first state of an episode."""
        raise NotImplementedError

    def advance(self, state: Any, action: jax.Array, draws: Any) -> Turn:
        """Plays one step. `action` is one of the full six."""
        raise NotImplementedError

    def planes(self, state: Any) -> list[jax.Array]:
        """The board as one plane for each channel; see `board.py`."""
        raise NotImplementedError

    def observe(self, state: Any) -> jax.Array:
        """The observation: booleans of shape [10, 10, channels]."""
        return board.unpack(materialize(board.stack(self.planes(state))))

    def __tandemrl_hints__(self) -> Hints:
        observes_state = self.random_start and not overrides(self, Game, "reset", "step")
        return Hints(key_impl=FAST_IMPL, observe=self.observe if observes_state else None, film_every_step=True)

    def reset(self, key: jax.Array) -> tuple[Any, jax.Array]:
        state = jax.tree.map(jnp.asarray, self.start(materialize(self.draw(key))))
        return state, self.observe(state)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        inputs = materialize((jnp.asarray(self.actions)[action], self.draw(key)))
        state, reward, over = materialize(self.advance(state, *inputs))
        return Step(state, self.observe(state), reward, over)

    def render(self, state: Any) -> np.ndarray:
        cells = np.full((board.SIZE, board.SIZE, 3), drawing.PAPER, np.uint8)
        obs = np.asarray(_observe(self, state))
        for channel, colour in enumerate(self.channels.values()):
            cells[obs[..., channel]] = colour
        return cells.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)

    @classmethod
    def v0(
        cls, *, sticky_action_prob: float = 0.1, difficulty_ramping: bool = True, max_episode_steps: int | None = None
    ) -> Env:
        """The game with all six actions."""
        return cls._build(False, sticky_action_prob, difficulty_ramping, max_episode_steps)

    @classmethod
    def v1(
        cls, *, sticky_action_prob: float = 0.1, difficulty_ramping: bool = True, max_episode_steps: int | None = None
    ) -> Env:
        """The game with only the actions that have an effect in it."""
        return cls._build(True, sticky_action_prob, difficulty_ramping, max_episode_steps)

    @classmethod
    def _build(cls, minimal: bool, sticky: float, ramping: bool, limit: int | None) -> Env:
        game = cls(minimal=minimal, ramping=flag("difficulty_ramping", ramping), max_episode_steps=step_limit(limit))
        return StickyActions(game, sticky) if probability("sticky_action_prob", sticky) else game


@functools.partial(jax.jit, static_argnums=0)
def _observe(game: Game, state: Any) -> jax.Array:
    return game.observe(state)


def below(bits: jax.Array, limit: int) -> jax.Array:
    """Uniform integers in [0, limit) from random uint32 values, with a bias under limit / 2³²."""
    return (bits % limit).astype(jnp.int32)


def steer(position: jax.Array, action: jax.Array, back: int, forward: int, low: int = 0, high: int = 9) -> jax.Array:
    """`position`, moved by one if `action` is `back` or `forward`, and kept from `low` to `high`."""
    return jnp.clip(position + (action == forward) - (action == back), low, high)


def count_down(timer: jax.Array) -> jax.Array:
    """`timer` one step later. It stops at 0."""
    return jnp.maximum(timer - 1, 0)
