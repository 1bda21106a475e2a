"""Doors-v0: cross a grid to a goal, through one of the doors in the wall that divides it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.fusion import materialize
from tandemrl.jaxenvs.keys import FAST_IMPL
from tandemrl.jaxenvs.parameters import integer, step_limit

EMPTY, AGENT, WALL, GOAL = range(4)
STAY, RIGHT, DOWN, LEFT, UP = range(5)


class DoorsState(NamedTuple):
    """The agent's cell, and the goal's column."""

    row: jax.Array  # 0 is the top row, where the goal is
    column: jax.Array
    goal_column: jax.Array


class Doors(Env):
    """A square grid, divided by a wall with doors, that the agent must cross to a goal in the top row.

    The agent starts in the bottom row. Each step earns the fall in its Euclidean distance to the goal.

    Actions are stay, right, down, left and up. The observation is the grid, row by row from the top: 0 empty, 1 agent,
    2 wall, 3 goal. `doors` is a count, evenly spaced from column 0, or a list of columns.
    """

    def __init__(self, *, size: int = 15, doors: int | Sequence[int] = 3, max_episode_steps: int | None = 35) -> None:
        self.size = integer("size", size, minimum=3)
        self.doors = _door_columns(doors, self.size)
        self.max_episode_steps = step_limit(max_episode_steps)
        self.observation_space = spaces.MultiDiscrete([4] * self.size**2, dtype=np.uint8)
        self.action_space = spaces.Discrete(5)
        self._grid = np.full((self.size, self.size), EMPTY, np.uint8)
        self._grid[self.size // 2] = WALL
        self._grid[self.size // 2, self.doors] = EMPTY

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL)

    def reset(self, key: jax.Array) -> tuple[DoorsState, jax.Array]:
        # One draw for each column where `randint` makes four. The remainder's bias is below size / 2³².
        column, goal_column = (jax.random.bits(key, (2,), jnp.uint32) % self.size).astype(jnp.int32)
        state = DoorsState(jnp.int32(self.size - 1), *materialize((column, goal_column)))
        return state, self._observe(state)

    def step(self, key: jax.Array, state: DoorsState, action: jax.Array) -> Step:
        row = jnp.clip(state.row + (action == DOWN) - (action == UP), 0, self.size - 1)
        column = jnp.clip(state.column + (action == RIGHT) - (action == LEFT), 0, self.size - 1)
        blocked = jnp.asarray(self._grid)[row, column] == WALL
        row, column = materialize((jnp.where(blocked, state.row, row), jnp.where(blocked, state.column, column)))
        moved = DoorsState(row, column, state.goal_column)
        terminated = (moved.row == 0) & (moved.column == moved.goal_column)
        return Step(moved, self._observe(moved), _distance(state) - _distance(moved), terminated)

    def _observe(self, state: DoorsState) -> jax.Array:
        cells = jnp.arange(self.size**2, dtype=jnp.int32)
        grid = jnp.where(cells == state.goal_column, np.uint8(GOAL), self._grid.ravel())
        return jnp.where(cells == state.row * self.size + state.column, np.uint8(AGENT), grid)

    def render(self, state: DoorsState) -> np.ndarray:
        middle = (self.size - 1) / 2
        canvas = drawing.Canvas((256, 256), span=self.size + 0.2, centre=(middle, -middle))
        for line in np.arange(-0.5, self.size).tolist():
            canvas.box((line, -middle), 0.03, self.size, drawing.MIST)
            canvas.box((middle, -line), self.size, 0.03, drawing.MIST)
        for row, column in np.argwhere(self._grid == WALL).tolist():
            canvas.box((column, -row), 1.0, 1.0, drawing.INK)
        canvas.box((int(state.goal_column), 0), 0.85, 0.85, drawing.GREEN, rounding=0.2)
        canvas.disc((int(state.column), -int(state.row)), 0.4, drawing.ORANGE)
        return canvas.pixels()


def _distance(state: DoorsState) -> jax.Array:
    return jnp.sqrt(jnp.float32(state.row**2 + (state.column - state.goal_column) ** 2))


def _door_columns(doors: int | Sequence[int], size: int) -> list[int]:
    """The columns of the doors, from a count or a list."""
    if isinstance(doors, str) or not isinstance(doors, Sequence | np.ndarray):
        count = integer("doors, unless it is a list of columns,", doors, minimum=1, maximum=size)
        return [door * size // count for door in range(count)]
    if len(doors) == 0:
        raise InputError("doors must list at least one column, or the goal cannot be reached.")
    return sorted({integer("Each column in doors", column, minimum=0, maximum=size - 1) for column in doors})
