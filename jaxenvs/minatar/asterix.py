"""Asterix: collect the gold and avoid the enemies that cross eight lanes, ever faster and more often."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.minatar import board
from tandemrl.jaxenvs.minatar.game import DOWN, LEFT, NOOP, RIGHT, UP, Game, Turn, below, steer

_LANES = np.arange(1, 9, dtype=np.int32)
_STEPS_PER_LEVEL = 102
_TOP_LEVEL = 9
_LANE_DRAWS = 840  # divisible by every count of free lanes


class Draws(NamedTuple):
    """The random choices for a thing that enters: its direction, its kind and its lane."""

    rightward: jax.Array
    gold: jax.Array
    lane: jax.Array
    """Modulo the number of free lanes, which of them the newcomer takes."""


class State(NamedTuple):
    """The player's cell, the things in the eight lanes, and the timers."""

    x: Any
    y: Any
    lanes: Any
    """The row mask of each lane, which holds one thing at most."""
    rightward: Any
    gold: Any
    spawn_timer: Any
    move_timer: Any
    ramp_steps: Any


class Asterix(Game):
    """The game of Asterix. Each piece of gold earns 1, and meeting an enemy ends it."""

    channels: ClassVar = {"player": drawing.INK, "enemy": drawing.RED, "trail": drawing.MIST, "gold": drawing.GOLD}
    minimal_actions = NOOP, LEFT, UP, RIGHT, DOWN

    def draw(self, key: jax.Array) -> Draws:
        bits = jax.random.bits(key, (3,))
        return Draws(below(bits[0], 2) == 0, below(bits[1], 3) == 0, below(bits[2], _LANE_DRAWS))

    def start(self, draws: Any) -> State:
        return State(
            x=5,
            y=5,
            lanes=np.zeros(8, np.int32),
            rightward=np.zeros(8, bool),
            gold=np.zeros(8, bool),
            spawn_timer=10,
            move_timer=5,
            ramp_steps=0,
        )

    def advance(self, state: State, action: jax.Array, draws: Draws) -> Turn:
        level = state.ramp_steps // _STEPS_PER_LEVEL
        spawns = state.spawn_timer == 0
        moves = state.move_timer == 0

        free = state.lanes == 0
        free_bits = board.union(jnp.where(free, 1 << _LANES, 0))
        rank = jax.lax.population_count(free_bits & ((1 << _LANES) - 1))
        entered = spawns & free & (rank == draws.lane % jnp.maximum(jax.lax.population_count(free_bits), 1))
        lanes = jnp.where(entered, jnp.where(draws.rightward, board.bit(0), board.bit(9)), state.lanes)
        rightward = jnp.where(entered, draws.rightward, state.rightward)
        gold = jnp.where(entered, draws.gold, state.gold)

        x = steer(state.x, action, LEFT, RIGHT)
        y = steer(state.y, action, UP, DOWN, 1, 8)
        player = jnp.where(y == _LANES, board.bit(x), 0)
        moved = jnp.where(moves, _shifted(lanes, rightward), lanes)
        met = (lanes | moved) & player != 0
        after = State(
            x=x,
            y=y,
            lanes=jnp.where(met & gold, 0, moved),
            rightward=rightward,
            gold=gold,
            spawn_timer=jnp.where(spawns, 10 - level, state.spawn_timer) - 1,
            move_timer=jnp.where(moves, 5 - level // 2, state.move_timer) - 1,
            ramp_steps=jnp.minimum(state.ramp_steps + self.ramping, _TOP_LEVEL * _STEPS_PER_LEVEL),
        )
        return after, (met & gold).any(), (met & ~gold).any()

    def planes(self, state: State) -> list[jax.Array]:
        enemies = jnp.where(state.gold, 0, state.lanes)
        gold = jnp.where(state.gold, state.lanes, 0)
        trails = _shifted(state.lanes, ~state.rightward)
        return [board.in_row(state.y, board.bit(state.x)), *map(board.in_lanes, (enemies, trails, gold))]


def _shifted(lanes: jax.Array, rightward: jax.Array) -> jax.Array:
    """Each lane's thing, one cell further on."""
    return jnp.where(rightward, lanes << 1 & board.FULL_ROW, lanes >> 1)
