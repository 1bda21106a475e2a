"""Space Invaders: shoot a block of aliens before it lands. It speeds up as it thins, and with each new wave."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.fusion import materialize
from tandemrl.jaxenvs.minatar import board
from tandemrl.jaxenvs.minatar.game import FIRE, LEFT, NOOP, RIGHT, Game, Turn, count_down, steer

_WAVE = np.where(board.ROWS < 4, 0b0011111100, 0).astype(np.int32)
_RELOAD_STEPS = 5
_BOMB_STEPS = 10
_SLOWEST_MARCH = 12
_FASTEST_MARCH = 6


class State(NamedTuple):
    """The cannon's column, the planes of aliens, shots and bombs, and the timers."""

    cannon: Any
    aliens: Any
    shots: Any
    bombs: Any
    rightward: Any
    march_steps: Any
    march_timer: Any
    bomb_timer: Any
    reload_timer: Any


class SpaceInvaders(Game):
    """The game of Space Invaders. Each alien earns 1, and being hit or landed on ends it."""

    channels: ClassVar = {
        "cannon": drawing.INK,
        "alien": drawing.GREEN,
        "alien moving left": drawing.GREEN,
        "alien moving right": drawing.GREEN,
        "shot": drawing.BLUE,
        "bomb": drawing.RED,
    }
    minimal_actions = NOOP, LEFT, RIGHT, FIRE

    def start(self, draws: Any) -> State:
        empty = np.zeros(board.SIZE, np.int32)
        return State(
            cannon=5,
            aliens=_WAVE,
            shots=empty,
            bombs=empty,
            rightward=False,
            march_steps=_SLOWEST_MARCH,
            march_timer=_SLOWEST_MARCH,
            bomb_timer=_BOMB_STEPS,
            reload_timer=0,
        )

    def advance(self, state: State, action: jax.Array, draws: Any) -> Turn:
        cannon = steer(state.cannon, action, LEFT, RIGHT)
        fires = (action == FIRE) & (state.reload_timer == 0)
        shots = jnp.pad(state.shots[1:], (0, 1)) | board.in_row(8, jnp.where(fires, board.bit(cannon), 0))
        bombs = jnp.pad(state.bombs[:-1], (1, 0))

        marches = state.march_timer == 0
        edge = jnp.where(state.rightward, board.bit(9), board.bit(0))
        descends = marches & (board.union(state.aliens) & edge != 0)
        sideways = jnp.where(state.rightward, state.aliens << 1, state.aliens >> 1)
        # A block that descends from the last row has landed. The final observation shows that row at the top.
        aliens = materialize(jnp.where(descends, jnp.roll(state.aliens, 1), jnp.where(marches, sideways, state.aliens)))
        landed = descends & (state.aliens[9] != 0)
        struck = (bombs[9] | state.aliens[9] | aliens[9]) & board.bit(cannon) != 0

        drops = state.bomb_timer == 0
        bombs |= jnp.where(drops, _bomber(aliens, cannon), 0)
        killed = aliens & shots
        cleared = board.union(aliens & ~shots) == 0
        after = State(
            cannon=cannon,
            aliens=jnp.where(cleared, _WAVE, aliens & ~shots),
            shots=shots & ~aliens,
            bombs=bombs,
            rightward=state.rightward ^ descends,
            march_steps=jnp.maximum(state.march_steps - (cleared & self.ramping), _FASTEST_MARCH),
            march_timer=jnp.where(marches, jnp.minimum(_count(state.aliens), state.march_steps), state.march_timer) - 1,
            bomb_timer=jnp.where(drops, _BOMB_STEPS, state.bomb_timer) - 1,
            reload_timer=count_down(jnp.where(fires, _RELOAD_STEPS, state.reload_timer)),
        )
        return after, _count(killed), landed | struck

    def planes(self, state: State) -> list[jax.Array]:
        headings = jnp.where(state.rightward, 0, state.aliens), jnp.where(state.rightward, state.aliens, 0)
        return [board.in_row(9, board.bit(state.cannon)), state.aliens, *headings, state.shots, state.bombs]


def _count(plane: jax.Array) -> jax.Array:
    return lax.population_count(plane).sum()


def _bomber(aliens: jax.Array, cannon: jax.Array) -> jax.Array:
    """The plane of the lowest alien in the column nearest the cannon. Of two as near, the left one is taken."""
    columns = board.ROWS
    occupied = board.union(aliens) >> columns & 1 == 1
    column = jnp.where(occupied, 16 * abs(columns - cannon) + columns, 255).min() & 15
    return board.in_row(jnp.where(aliens >> column & 1 == 1, board.ROWS, 0).max(), 1 << column)
