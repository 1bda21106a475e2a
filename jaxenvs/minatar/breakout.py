"""Breakout: bounce a ball, which moves diagonally, into three rows of bricks. A cleared wall is built again."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.minatar import board
from tandemrl.jaxenvs.minatar.game import LEFT, NOOP, RIGHT, Game, Turn, below, steer

_WALL = np.where((board.ROWS >= 1) & (board.ROWS <= 3), board.FULL_ROW, 0).astype(np.int32)


class State(NamedTuple):
    """The paddle's column, the ball's cell, direction and last cell, and the plane of bricks."""

    paddle: Any
    x: Any
    y: Any
    dx: Any
    dy: Any
    trail_x: Any
    trail_y: Any
    bricks: Any
    touching: Any
    """Whether the last step met a brick. The ball passes through bricks until it has had one step without."""


class Breakout(Game):
    """The game of Breakout. Each brick earns 1, and missing the ball ends it."""

    channels: ClassVar = {"paddle": drawing.INK, "ball": drawing.ORANGE, "trail": drawing.MIST, "brick": drawing.BLUE}
    minimal_actions = NOOP, LEFT, RIGHT
    random_start: ClassVar = True

    def draw(self, key: jax.Array) -> jax.Array:
        """The side that the ball starts on."""
        return below(jax.random.bits(key), 2)

    def start(self, draws: jax.Array) -> State:
        return State(
            paddle=4,
            x=9 * draws,
            y=3,
            dx=1 - 2 * draws,
            dy=1,
            trail_x=9 * draws,
            trail_y=3,
            bricks=_WALL,
            touching=False,
        )

    def advance(self, state: State, action: jax.Array, draws: Any) -> Turn:
        paddle = steer(state.paddle, action, LEFT, RIGHT)
        x = jnp.clip(state.x + state.dx, 0, 9)
        y = state.y + state.dy
        target = board.in_row(y, board.bit(x))
        touching = board.union(state.bricks & target) != 0
        breaks = touching & ~state.touching
        bricks = jnp.where(breaks, state.bricks & ~target, state.bricks)

        at_floor = y == 9
        on_top = at_floor & (paddle == state.x)
        on_corner = at_floor & ~on_top & (paddle == x)
        turns_x = (x == state.x) ^ on_corner
        turns_y = (y < 0) | breaks | on_top | on_corner
        after = State(
            paddle=paddle,
            x=x,
            y=jnp.where(turns_y, state.y, y),
            dx=jnp.where(turns_x, -state.dx, state.dx),
            dy=jnp.where(turns_y, -state.dy, state.dy),
            trail_x=state.x,
            trail_y=state.y,
            bricks=jnp.where(at_floor & (board.union(state.bricks) == 0), _WALL, bricks),
            touching=touching,
        )
        return after, breaks, at_floor & ~turns_y

    def planes(self, state: State) -> list[jax.Array]:
        cells = (state.paddle, 9), (state.x, state.y), (state.trail_x, state.trail_y)
        return [*(board.in_row(y, board.bit(x)) for x, y in cells), state.bricks]

    def observe(self, state: State) -> jax.Array:
        return board.unpack(board.stack(self.planes(state)))  # These planes cost less to compute than to keep.
