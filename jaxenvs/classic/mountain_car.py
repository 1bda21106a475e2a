"""MountainCar-v0: rock a weak car out of a valley (Moore, 1990)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.classic.trig import sincos
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.fusion import materialize
from tandemrl.jaxenvs.keys import FAST_IMPL
from tandemrl.jaxenvs.parameters import number, step_limit

MIN_POSITION = -1.2
MAX_POSITION = 0.6
MAX_SPEED = 0.07


class MountainCarState(NamedTuple):
    """The car's position along the x axis, and its velocity."""

    position: jax.Array
    velocity: jax.Array


class MountainCar(Env):
    """A weak car that must rock itself out of a valley.

    Actions push left (0), coast (1) or push right (2). Each step costs 1.
    """

    goal_position = 0.5
    gravity = 0.0025
    force = 0.001

    def __init__(
        self,
        *,
        gravity: float = gravity,
        force: float = force,
        goal_velocity: float = 0.0,
        max_episode_steps: int | None = 200,
    ) -> None:
        self.gravity = number("gravity", gravity)
        self.force = number("force", force)
        self.goal_velocity = number("goal_velocity", goal_velocity)
        self.max_episode_steps = step_limit(max_episode_steps)
        self.observation_space = spaces.Box(
            np.array([MIN_POSITION, -MAX_SPEED], np.float32), np.array([MAX_POSITION, MAX_SPEED], np.float32)
        )
        self.action_space = spaces.Discrete(3)

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL)

    def reset(self, key: jax.Array) -> tuple[MountainCarState, jax.Array]:
        position = materialize(jax.random.uniform(key, (), jnp.float32, -0.6, -0.4))
        state = MountainCarState(position, jnp.zeros((), jnp.float32))
        return state, jnp.stack(state)

    def step(self, key: jax.Array, state: MountainCarState, action: jax.Array) -> Step:
        state, terminated = self._drive(state, (jnp.float32(action) - 1) * self.force)
        return Step(state, jnp.stack(state), jnp.float32(-1), terminated)

    def _drive(self, state: MountainCarState, force: jax.Array) -> tuple[MountainCarState, jax.Array]:
        """The next state, and whether it is at the goal."""
        _, slope = sincos(3 * state.position)
        velocity = jnp.clip(state.velocity + (force - self.gravity * slope), -MAX_SPEED, MAX_SPEED)
        position = jnp.clip(state.position + velocity, MIN_POSITION, MAX_POSITION)
        velocity = jnp.where((position <= MIN_POSITION) & (velocity < 0), 0, velocity)
        state = materialize(MountainCarState(position, velocity))
        return state, (state.position >= self.goal_position) & (state.velocity >= self.goal_velocity)

    def render(self, state: MountainCarState) -> np.ndarray:
        canvas = drawing.Canvas((320, 240), span=2.0, centre=(-0.3, 0.65))
        hill = [(x, _height(x)) for x in np.linspace(-1.3, 0.7, 80).tolist()]
        canvas.polygon([(-1.3, -0.2), *hill, (0.7, -0.2)], drawing.MIST)
        goal = self.goal_position
        top = _height(goal) + 0.2
        canvas.polygon([(goal, top), (goal + 0.11, top - 0.04), (goal, top - 0.08)], drawing.GREEN)
        canvas.line((goal, top - 0.2), (goal, top), 0.012, drawing.INK)

        x = float(state.position)
        tilt = math.atan(1.35 * math.cos(3 * x))
        cos, sin = math.cos(tilt), math.sin(tilt)

        def on_car(along: float, up: float) -> drawing.Point:
            return x + along * cos - up * sin, _height(x) + along * sin + up * cos

        canvas.line(on_car(-0.025, 0.095), on_car(0.01, 0.095), 0.06, drawing.BLUE)
        canvas.line(on_car(-0.06, 0.06), on_car(0.06, 0.06), 0.06, drawing.BLUE)
        for wheel in (-0.05, 0.05):
            canvas.disc(on_car(wheel, 0.025), 0.025, drawing.INK)
        return canvas.pixels()


def _height(position: float) -> float:
    return 0.55 + 0.45 * math.sin(3 * position)
