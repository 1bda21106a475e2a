"""Freeway: lead a chicken across eight lanes of traffic, as often as time allows. A hit sends it back to the start."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.minatar import board
from tandemrl.jaxenvs.minatar.game import DOWN, NOOP, UP, Game, Turn, below, count_down, steer

_LANES = np.arange(1, 9, dtype=np.int32)
_COLUMN = 4
_HOP_STEPS = 3
_GAME_STEPS = 2501


class Traffic(NamedTuple):
    """The speed and direction of each lane's car."""

    wait: jax.Array
    """The steps that each car stands between moves: 1 to 5."""
    dx: jax.Array


class State(NamedTuple):
    """The chicken's row, each car's column, and the timers."""

    y: Any
    hop_timer: Any
    cars: Any
    car_timers: Any
    traffic: Traffic
    steps: Any


class Freeway(Game):
    """The game of Freeway. Each crossing earns 1, and it ends after a fixed number of steps."""

    channels: ClassVar = {
        "chicken": drawing.ORANGE,
        "car": drawing.INK,
        **{f"trail of wait {wait}": (90 + 26 * wait, 140 + 18 * wait, 200 + 8 * wait) for wait in range(1, 6)},
    }
    minimal_actions = NOOP, UP, DOWN
    random_start: ClassVar = True

    def draw(self, key: jax.Array) -> Traffic:
        kinds = below(jax.random.bits(key, (8,)), 10)
        return Traffic((kinds >> 1) + 1, 2 * (kinds & 1) - 1)

    def start(self, draws: Traffic) -> State:
        return State(
            y=9, hop_timer=_HOP_STEPS, cars=np.zeros(8, np.int32), car_timers=draws.wait, traffic=draws, steps=0
        )

    def advance(self, state: State, action: jax.Array, draws: Traffic) -> Turn:
        hops = (state.hop_timer == 0) & ((action == UP) | (action == DOWN))
        y = jnp.where(hops, steer(state.y, action, UP, DOWN), state.y)
        crossed = y == 0
        traffic = jax.tree.map(lambda new, old: jnp.where(crossed, new, old), draws, state.traffic)
        timers = jnp.where(crossed, traffic.wait, state.car_timers)
        cars = jnp.where(timers == 0, _wrapped(state.cars + traffic.dx), state.cars)
        hit = ((y == _LANES) & ((state.cars == _COLUMN) | (cars == _COLUMN))).any()
        after = State(
            y=jnp.where(crossed | hit, 9, y),
            hop_timer=count_down(jnp.where(hops, _HOP_STEPS, state.hop_timer)),
            cars=cars,
            car_timers=jnp.where(timers == 0, traffic.wait, timers - 1),
            traffic=traffic,
            steps=state.steps + 1,
        )
        return after, crossed, after.steps >= _GAME_STEPS

    def planes(self, state: State) -> list[jax.Array]:
        behind = board.bit(_wrapped(state.cars - state.traffic.dx))
        trails = (jnp.where(state.traffic.wait == wait, behind, 0) for wait in range(1, 6))
        return [board.in_row(state.y, board.bit(_COLUMN)), *map(board.in_lanes, (board.bit(state.cars), *trails))]


def _wrapped(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, 9, jnp.where(x > 9, 0, x))
