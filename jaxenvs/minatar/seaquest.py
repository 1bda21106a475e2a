"""Seaquest: shoot fish and submarines, pick up divers, and bring them to the surface before the oxygen runs out.

Things live in a fixed number of slots, oldest first, and a newcomer pushes out the oldest. That one is always gone:

- 2 torpedoes. One is fired every 5 steps at most, and leaves the board within 10.
- 2 divers. One enters every 30 steps, and leaves within 60.
- 32 enemies. At top speed one leaves within 30 steps, and at most one enters a step. A slower one leaves within 60
  steps, in which fewer than 20 enter: they come at least 14 steps apart until top speed is reached, and that gap then
  shrinks by one with each surfacing, which takes two steps.

Enemy bullets pass through everything, so they are planes.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.fusion import materialize
from tandemrl.jaxenvs.minatar import board
from tandemrl.jaxenvs.minatar.game import DOWN, FIRE, LEFT, NOOP, RIGHT, UP, Game, Turn, below, count_down, steer

ENEMY_SLOTS = 32
_GONE = -1  # the row of an empty slot
_OXYGEN = 200
_FULL_LOAD = 6
_RELOAD_STEPS = 5
_ENEMY_RELOAD = 10
_DIVER_EVERY = 30
_DIVER_WAIT = 5
_TOP_LEVEL = 19


class Draws(NamedTuple):
    """The random choices for an enemy and a diver that enter."""

    enemy_dx: jax.Array
    enemy_is_sub: jax.Array
    enemy_y: jax.Array
    diver_dx: jax.Array
    diver_y: jax.Array


class Things(NamedTuple):
    """Torpedoes, divers or enemies, with one entry for each slot."""

    x: Any
    y: Any
    dx: Any
    timer: Any
    """Steps until it moves."""
    gun: Any
    """Steps until it fires, or -1 if it is not a submarine."""

    def pushed(self, enters: jax.Array, *values: Any) -> "Things":
        """These things, with a newcomer of the given field values in the last slot if one `enters`."""
        pairs = zip(self, values, strict=True)
        return Things(*(jnp.where(enters, jnp.append(old[1:], new), old) for old, new in pairs))

    def at(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Which slots hold a thing in this cell."""
        return (self.x == x) & (self.y == y) & (y != _GONE)

    def without(self, removed: jax.Array) -> "Things":
        """These things, with the `removed` slots emptied."""
        return self._replace(y=jnp.where(removed, _GONE, self.y))

    def moved(self, wait: Any) -> "Things":
        """These things a step later. One that moves then waits `wait` steps, and one that leaves is gone."""
        due = self.timer == 0
        x = jnp.where(due & (self.y != _GONE), self.x + self.dx, self.x)
        return self._replace(x=x, timer=jnp.where(due, wait, self.timer - 1)).without(~board.inside(x))


class State(NamedTuple):
    """The player's submarine, all that moves around it, and the timers."""

    x: Any
    y: Any
    dx: Any
    oxygen: Any
    load: Any
    """Divers on board. Delivering a full load leaves -1, from where surfacing costs no life."""
    level: Any
    torpedoes: Things
    divers: Things
    enemies: Things
    bullets: Any
    """One plane: bits 0 to 9 fly left, and bits 16 to 25 right."""
    enemy_timer: Any
    diver_timer: Any
    reload_timer: Any


class Seaquest(Game):
    """The game of Seaquest. Each enemy shot earns 1, and a full load of divers earns by the oxygen left."""

    channels: ClassVar = {
        "bow": drawing.INK,
        "stern": (113, 128, 150),
        "torpedo": drawing.BLUE,
        "trail": drawing.MIST,
        "enemy bullet": drawing.RED,
        "fish": drawing.ORANGE,
        "enemy submarine": (128, 90, 213),
        "oxygen gauge": (144, 205, 244),
        "diver gauge": drawing.GREEN,
        "diver": drawing.GREEN,
    }
    minimal_actions = NOOP, LEFT, UP, RIGHT, DOWN, FIRE

    def draw(self, key: jax.Array) -> Draws:
        bits = jax.random.bits(key, (3,))
        enemy = below(bits[0], 16)
        diver = below(bits[1], 16)
        is_sub = below(bits[2], 3) == 0
        return Draws(2 * (enemy & 1) - 1, is_sub, (enemy >> 1) + 1, 2 * (diver & 1) - 1, (diver >> 1) + 1)

    def start(self, draws: Any) -> State:
        return State(
            x=5,
            y=0,
            dx=-1,
            oxygen=_OXYGEN,
            load=0,
            level=0,
            torpedoes=_empty(2),
            divers=_empty(2),
            enemies=_empty(ENEMY_SLOTS),
            bullets=np.zeros(board.SIZE, np.int32),
            enemy_timer=20,
            diver_timer=_DIVER_EVERY,
            reload_timer=0,
        )

    def advance(self, state: State, action: jax.Array, draws: Draws) -> Turn:
        enemy_wait = jnp.maximum(5 - state.level // 2, 2)
        enemy_due = state.enemy_timer == 0
        diver_due = state.diver_timer == 0
        oncoming = ((state.enemies.y == draws.enemy_y) & (state.enemies.dx != draws.enemy_dx)).any()
        gun = jnp.where(draws.enemy_is_sub, _ENEMY_RELOAD, -1)
        enemies = state.enemies.pushed(enemy_due & ~oncoming, *_entry(draws.enemy_dx, draws.enemy_y), enemy_wait, gun)
        divers = state.divers.pushed(diver_due, *_entry(draws.diver_dx, draws.diver_y), _DIVER_WAIT, -1)

        fires = (action == FIRE) & (state.reload_timer == 0)
        torpedoes = state.torpedoes.pushed(fires, state.x, state.y, state.dx, 0, -1).moved(0)
        x = steer(state.x, action, LEFT, RIGHT)
        y = steer(state.y, action, UP, DOWN, 0, 8)
        x, y, torpedoes, divers, enemies = materialize((x, y, torpedoes, divers, enemies))

        # Of several enemies in its cell, a moving torpedo takes fish before submarines, and the oldest first.
        rank = np.arange(ENEMY_SLOTS, dtype=np.int32) + ENEMY_SLOTS * (enemies.gun >= 0)
        torpedoes, hit, kills = _strike(torpedoes, (1, 0), enemies, 2 * ENEMY_SLOTS - rank)
        enemies = enemies.without(hit)
        # Then enemies move in the opposite order, and the first to reach a torpedo is taken.
        moved = enemies.moved(enemy_wait)
        rammed = (enemies.at(x, y) | moved.at(x, y)).any()
        torpedoes, hit, more_kills = _strike(torpedoes, (0, 1), moved, jnp.where(moved.at(x, y), 0, rank + 1))

        # A submarine that has just run into a torpedo still fires.
        muzzles = jnp.where(moved.gun == 0, board.bit(moved.x) << jnp.where(moved.dx > 0, 16, 0), 0)
        bullets = state.bullets | board.in_rows(moved.y, muzzles)
        flown = (bullets & board.FULL_ROW) >> 1 | (bullets >> 16 << 1 & board.FULL_ROW) << 16
        shot = board.union(_merged(bullets | flown) & board.in_row(y, board.bit(x))) != 0
        guns = jnp.where(moved.gun == 0, _ENEMY_RELOAD, moved.gun - (moved.gun > 0))

        divers, load = _rescue(divers, x, y, state.load)
        arrives = (y == 0) & (state.y > 0)
        refills = arrives & (load != 0)
        delivers = arrives & (load == _FULL_LOAD)
        after = State(
            x=x,
            y=y,
            dx=jnp.where(action == LEFT, -1, jnp.where(action == RIGHT, 1, state.dx)),
            oxygen=jnp.where(refills, _OXYGEN, state.oxygen - (y > 0)),
            load=jnp.where(delivers, 0, load) - refills,
            level=jnp.minimum(state.level + (refills & self.ramping), _TOP_LEVEL),
            torpedoes=torpedoes,
            divers=divers,
            enemies=moved.without(hit)._replace(gun=guns),
            bullets=flown,
            enemy_timer=jnp.where(enemy_due, 20 - state.level, state.enemy_timer) - 1,
            diver_timer=jnp.where(diver_due, _DIVER_EVERY, state.diver_timer) - 1,
            reload_timer=count_down(jnp.where(fires, _RELOAD_STEPS, state.reload_timer)),
        )
        reward = kills + more_kills + jnp.where(delivers, _tenths(state.oxygen), 0)
        return after, reward, rammed | shot | (state.oxygen <= 0) | (arrives & ~refills)

    def planes(self, state: State) -> list[jax.Array]:
        def bodies_and_trails(things: Things) -> jax.Array:
            """Three planes in one: trails, then those without a gun, then submarines."""
            bodies = board.bit(things.x) << jnp.where(things.gun >= 0, 20, 10)
            return board.in_rows(things.y, bodies | board.bit(things.x - things.dx))

        torpedoes, divers, enemies = map(bodies_and_trails, (state.torpedoes, state.divers, state.enemies))
        return [
            board.in_row(state.y, board.bit(state.x)),
            board.in_row(state.y, board.bit(state.x - state.dx)),
            torpedoes >> 10,
            (divers | enemies) & board.FULL_ROW,
            _merged(state.bullets),
            enemies >> 10 & board.FULL_ROW,
            enemies >> 20,
            board.in_row(9, (1 << _tenths(state.oxygen)) - 1),
            board.in_row(9, (1 << 9) - (1 << (9 - jnp.maximum(state.load, 0)))),
            divers >> 10,
        ]


def _empty(slots: int) -> Things:
    one = Things(x=0, y=_GONE, dx=1, timer=0, gun=-1)
    return Things(*(np.full(slots, value, np.int32) for value in one))


def _entry(dx: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    """The x, y and dx of a thing that enters from the side."""
    return jnp.where(dx > 0, 0, 9), y, dx


def _merged(bullets: jax.Array) -> jax.Array:
    """The plane of bullets in either direction."""
    return (bullets | bullets >> 16) & board.FULL_ROW


def _tenths(oxygen: jax.Array) -> jax.Array:
    """The oxygen as its gauge shows it, from 0 to 10."""
    return jnp.maximum(oxygen, 0) * 10 // _OXYGEN


def _strike(
    torpedoes: Things, order: tuple[int, int], enemies: Things, priority: jax.Array
) -> tuple[Things, jax.Array, jax.Array]:
    """Each torpedo in turn takes the enemy in its cell whose priority is highest, and above 0.

    Returns the torpedoes that are left, which enemies were taken, and how many.
    """
    taken = jnp.zeros(ENEMY_SLOTS, bool)
    spent = {}
    for slot in order:
        candidates = jnp.where(enemies.at(torpedoes.x[slot], torpedoes.y[slot]) & ~taken, priority, 0)
        best = candidates.max()
        spent[slot] = best > 0
        taken |= spent[slot] & (candidates == best)
    used = jnp.stack([spent[0], spent[1]])
    return materialize((torpedoes.without(used), taken, used.sum()))


def _rescue(divers: Things, x: jax.Array, y: jax.Array, load: jax.Array) -> tuple[Things, jax.Array]:
    """Picks up the divers that are in the player's cell before or after their move, the newer first."""
    moved = divers.moved(_DIVER_WAIT)
    met = divers.at(x, y) | moved.at(x, y)
    newer = met[1] & (load < _FULL_LOAD)
    older = met[0] & (load + newer < _FULL_LOAD)
    return moved.without(jnp.stack([older, newer])), load + newer + older
