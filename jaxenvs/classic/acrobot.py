"""Acrobot-v1: swing a two-link arm above a line, with a motor at the elbow only (Sutton, 1996)."""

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
from tandemrl.jaxenvs.parameters import step_limit

GRAVITY = 9.8
DT = 0.2
MAX_SHOULDER_VELOCITY = 4 * math.pi
MAX_ELBOW_VELOCITY = 9 * math.pi


class AcrobotState(NamedTuple):
    """The angles of the two joints, in radians, and their velocities."""

    shoulder: jax.Array  # the first link's angle from hanging straight down
    elbow: jax.Array  # the second link's angle from the first
    shoulder_velocity: jax.Array
    elbow_velocity: jax.Array


class Acrobot(Env):
    """A two-link arm that must swing its tip above a line.

    Actions 0, 1 and 2 are torques of -1, 0 and 1. Each step costs 1, but for the one that reaches the line.
    """

    def __init__(self, *, max_episode_steps: int | None = 500) -> None:
        self.max_episode_steps = step_limit(max_episode_steps)
        high = np.array([1, 1, 1, 1, MAX_SHOULDER_VELOCITY, MAX_ELBOW_VELOCITY], np.float32)
        self.observation_space = spaces.Box(-high, high)
        self.action_space = spaces.Discrete(3)

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL)

    def reset(self, key: jax.Array) -> tuple[AcrobotState, jax.Array]:
        state = materialize(AcrobotState(*jax.random.uniform(key, (4,), jnp.float32, -0.1, 0.1)))
        return state, _observe(state)

    def step(self, key: jax.Array, state: AcrobotState, action: jax.Array) -> Step:
        moved = _runge_kutta(state, jnp.float32(action) - 1)
        state = AcrobotState(
            wrap_angle(moved.shoulder),
            wrap_angle(moved.elbow),
            jnp.clip(moved.shoulder_velocity, -MAX_SHOULDER_VELOCITY, MAX_SHOULDER_VELOCITY),
            jnp.clip(moved.elbow_velocity, -MAX_ELBOW_VELOCITY, MAX_ELBOW_VELOCITY),
        )
        state = materialize(state)
        obs = _observe(state)
        cos1, sin1, cos2, sin2 = obs[:4]
        terminated = -cos1 - (cos1 * cos2 - sin1 * sin2) > 1  # the height of the tip
        return Step(state, obs, jnp.float32(terminated) - 1, terminated)

    def render(self, state: AcrobotState) -> np.ndarray:
        first = float(state.shoulder)
        second = float(state.shoulder + state.elbow)
        elbow = (math.sin(first), -math.cos(first))
        tip = (elbow[0] + math.sin(second), elbow[1] - math.cos(second))
        canvas = drawing.Canvas((256, 256), span=4.6)
        canvas.line((-2.3, 1.0), (2.3, 1.0), 0.03, drawing.GREEN)
        canvas.line((0.0, 0.0), elbow, 0.2, drawing.BLUE)
        canvas.line(elbow, tip, 0.2, drawing.ORANGE)
        for joint in ((0.0, 0.0), elbow):
            canvas.disc(joint, 0.06, drawing.INK)
        return canvas.pixels()


def _observe(state: AcrobotState) -> jax.Array:
    sin1, cos1 = sincos(state.shoulder)
    sin2, cos2 = sincos(state.elbow)
    return jnp.stack([cos1, sin1, cos2, sin2, state.shoulder_velocity, state.elbow_velocity])


def _runge_kutta(state: AcrobotState, torque: jax.Array) -> AcrobotState:
    """The state after `DT`, by one step of the fourth-order Runge-Kutta method."""

    def ahead(rates: AcrobotState, dt: float) -> AcrobotState:
        return jax.tree.map(lambda value, rate: value + dt * rate, state, rates)

    k1 = _rates(state, torque)
    k2 = _rates(ahead(k1, DT / 2), torque)
    k3 = _rates(ahead(k2, DT / 2), torque)
    k4 = _rates(ahead(k3, DT), torque)
    return ahead(jax.tree.map(lambda a, b, c, d: a + 2 * b + 2 * c + d, k1, k2, k3, k4), DT / 6)


@jax.jit
def _rates(state: AcrobotState, torque: jax.Array) -> AcrobotState:
    """The time derivative of the state.

    It solves M(q) q'' = f(q, q') for links of unit mass, length and inertia, with their mass centred halfway.
    """
    sin1, cos1 = sincos(state.shoulder)
    sin2, cos2 = sincos(state.elbow)
    w1, w2 = state.shoulder_velocity, state.elbow_velocity
    m11 = 3.5 + cos2
    m12 = 1.25 + 0.5 * cos2
    m22 = 1.25
    forearm_weight = 0.5 * GRAVITY * (sin1 * cos2 + cos1 * sin2)
    f1 = sin2 * w2 * (0.5 * w2 + w1) - 1.5 * GRAVITY * sin1 - forearm_weight
    f2 = torque - 0.5 * sin2 * w1 * w1 - forearm_weight
    determinant = m11 * m22 - m12 * m12
    return AcrobotState(w1, w2, (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant)
