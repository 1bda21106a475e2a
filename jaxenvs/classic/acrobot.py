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
from tandemrl.jaxenvs.parameters import number, positive, step_limit

MAX_SHOULDER_VELOCITY = 4 * math.pi
MAX_ELBOW_VELOCITY = 9 * math.pi


class AcrobotState(NamedTuple):
    """The angles of the two joints, in radians, and their velocities."""

    shoulder: jax.Array  # the first link's angle from hanging straight down
    elbow: jax.Array  # the second link's angle from the first
    shoulder_velocity: jax.Array
    elbow_velocity: jax.Array


class _Arm(NamedTuple):
    """The constants in the arm's equations of motion."""

    inertia: float  # of the whole arm about the shoulder, with the elbow at a right angle
    forearm_inertia: float  # about the elbow
    coupling: float  # how much of either depends on the elbow's angle
    upper_arm_weight: float  # gravity's torque on the level first link, with the second's mass at its end
    forearm_weight: float  # gravity's torque on the level second link


class Acrobot(Env):
    """A two-link arm that must swing its tip above a line.

    Actions 0, 1 and 2 are torques of -1, 0 and 1. Each step costs 1, but for the one that reaches the line.
    The physical parameters have the names of Gymnasium's attributes, in lower case.
    """

    gravity = 9.8
    link_length_1 = 1.0
    link_mass_1 = 1.0
    link_mass_2 = 1.0
    link_com_pos_1 = 0.5  # from the link's joint to its centre of mass
    link_com_pos_2 = 0.5
    link_moi = 1.0  # each link's moment of inertia
    dt = 0.2

    def __init__(
        self,
        *,
        gravity: float = gravity,
        link_length_1: float = link_length_1,
        link_mass_1: float = link_mass_1,
        link_mass_2: float = link_mass_2,
        link_com_pos_1: float = link_com_pos_1,
        link_com_pos_2: float = link_com_pos_2,
        link_moi: float = link_moi,
        dt: float = dt,
        max_episode_steps: int | None = 500,
    ) -> None:
        self.gravity = number("gravity", gravity)
        self.link_length_1 = positive("link_length_1", link_length_1)
        self.link_mass_1 = positive("link_mass_1", link_mass_1)
        self.link_mass_2 = positive("link_mass_2", link_mass_2)
        self.link_com_pos_1 = number("link_com_pos_1", link_com_pos_1)
        self.link_com_pos_2 = number("link_com_pos_2", link_com_pos_2)
        self.link_moi = positive("link_moi", link_moi)
        self.dt = positive("dt", dt)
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
        moved = _runge_kutta(self._arm(), state, jnp.float32(action) - 1, self.dt)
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

    def _arm(self) -> _Arm:
        m1, m2 = self.link_mass_1, self.link_mass_2
        c1, c2 = self.link_com_pos_1, self.link_com_pos_2
        length = self.link_length_1
        return _Arm(
            inertia=m1 * c1**2 + m2 * (length**2 + c2**2) + 2 * self.link_moi,
            forearm_inertia=m2 * c2**2 + self.link_moi,
            coupling=m2 * length * c2,
            upper_arm_weight=(m1 * c1 + m2 * length) * self.gravity,
            forearm_weight=m2 * c2 * self.gravity,
        )


def _observe(state: AcrobotState) -> jax.Array:
    sin1, cos1 = sincos(state.shoulder)
    sin2, cos2 = sincos(state.elbow)
    return jnp.stack([cos1, sin1, cos2, sin2, state.shoulder_velocity, state.elbow_velocity])


def _runge_kutta(arm: _Arm, state: AcrobotState, torque: jax.Array, dt: float) -> AcrobotState:
    """The state after `dt`, by one step of the fourth-order Runge-Kutta method."""

    def ahead(rates: AcrobotState, time: float) -> AcrobotState:
        return jax.tree.map(lambda value, rate: value + time * rate, state, rates)

    k1 = _rates(arm, state, torque)
    k2 = _rates(arm, ahead(k1, dt / 2), torque)
    k3 = _rates(arm, ahead(k2, dt / 2), torque)
    k4 = _rates(arm, ahead(k3, dt), torque)
    return ahead(jax.tree.map(lambda a, b, c, d: a + 2 * b + 2 * c + d, k1, k2, k3, k4), dt / 6)


@jax.jit
def _rates(arm: _Arm, state: AcrobotState, torque: jax.Array) -> AcrobotState:
    """The time derivative of the state. It solves M(q) q'' = f(q, q')."""
    sin1, cos1 = sincos(state.shoulder)
    sin2, cos2 = sincos(state.elbow)
    w1, w2 = state.shoulder_velocity, state.elbow_velocity
    m11 = arm.inertia + 2 * arm.coupling * cos2
    m12 = arm.forearm_inertia + arm.coupling * cos2
    m22 = arm.forearm_inertia
    forearm_weight = arm.forearm_weight * (sin1 * cos2 + cos1 * sin2)
    f1 = sin2 * w2 * (arm.coupling * w2 + 2 * arm.coupling * w1) - arm.upper_arm_weight * sin1 - forearm_weight
    f2 = torque - arm.coupling * sin2 * w1 * w1 - forearm_weight
    determinant = m11 * m22 - m12 * m12
    return AcrobotState(w1, w2, (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant)
