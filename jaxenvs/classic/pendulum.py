"""Pendulum-v1: swing a rod upright with a weak motor, and hold it there."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.classic.trig import sincos, wrap_angle
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.fusion import materialize
from tandemrl.jaxenvs.keys import FAST_IMPL
from tandemrl.jaxenvs.parameters import number, positive, step_limit

MAX_SPEED = 8.0
MAX_TORQUE = 2.0


class PendulumState(NamedTuple):
    """The rod's angle, in radians, and its velocity."""

    angle: jax.Array  # anticlockwise from upright; wrapped, so that spinning loses no precision
    angular_velocity: jax.Array


class Pendulum(Env):
    """A rod that a weak motor must swing upright and hold there.

    The action is a torque from -2 to 2. Each step costs angle² + 0.1 velocity² + 0.001 torque².
    The physical parameters have the names of Gymnasium's attributes.
    """

    g = 10.0
    m = 1.0  # the rod's mass
    l = 1.0  # its length  # noqa: E741
    dt = 0.05

    def __init__(
        self,
        *,
        g: float = g,
        m: float = m,
        l: float = l,  # noqa: E741
        dt: float = dt,
        max_episode_steps: int | None = 200,
    ) -> None:
        self.g = number("g", g)
        self.m = positive("m", m)
        self.l = positive("l", l)
        self.dt = positive("dt", dt)
        self.max_episode_steps = step_limit(max_episode_steps)
        high = np.array([1, 1, MAX_SPEED], np.float32)
        self.observation_space = spaces.Box(-high, high)
        self.action_space = spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,), np.float32)

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL)

    def reset(self, key: jax.Array) -> tuple[PendulumState, jax.Array]:
        half_turns, velocity = jax.random.uniform(key, (2,), jnp.float32, -1.0, 1.0)
        state = materialize(PendulumState(math.pi * half_turns, velocity))
        return state, _observe(state)

    def step(self, key: jax.Array, state: PendulumState, action: jax.Array) -> Step:
        torque = jnp.clip(jnp.float32(action[0]), -MAX_TORQUE, MAX_TORQUE)
        cost = wrap_angle(state.angle) ** 2 + 0.1 * state.angular_velocity**2 + 0.001 * torque**2
        sin, _ = sincos(state.angle)
        acceleration = 1.5 * self.g / self.l * sin + 3 / (self.m * self.l**2) * torque  # a uniform rod
        velocity = jnp.clip(state.angular_velocity + self.dt * acceleration, -MAX_SPEED, MAX_SPEED)
        state = materialize(PendulumState(wrap_angle(state.angle + self.dt * velocity), velocity))
        return Step(state, _observe(state), -cost, jnp.bool_(False))

    def render(self, state: PendulumState) -> np.ndarray:
        angle = float(state.angle)
        canvas = drawing.Canvas((256, 256), span=2.7)
        canvas.disc((0.0, 0.0), 1.01, drawing.MIST)
        canvas.disc((0.0, 0.0), 0.99, drawing.PAPER)
        canvas.polygon([(0.0, 1.14), (-0.06, 1.26), (0.06, 1.26)], drawing.GREEN)
        canvas.line((0.0, 0.0), (-math.sin(angle), math.cos(angle)), 0.18, drawing.ORANGE)
        canvas.disc((0.0, 0.0), 0.05, drawing.INK)
        return canvas.pixels()


def _observe(state: PendulumState) -> jax.Array:
    sin, cos = sincos(state.angle)
    return jnp.stack([cos, sin, state.angular_velocity])
