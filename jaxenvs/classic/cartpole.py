"""CartPole-v1: keep a pole upright by pushing the cart under it (Barto, Sutton and Anderson, 1983)."""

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
from tandemrl.jaxenvs.parameters import flag, number, positive, step_limit

MAX_POSITION = 2.4
MAX_ANGLE = math.radians(12)


class CartPoleState(NamedTuple):
    """The cart's position and the pole's angle, in radians, and their velocities."""

    position: jax.Array
    velocity: jax.Array
    angle: jax.Array  # clockwise from upright
    angular_velocity: jax.Array


class CartPole(Env):
    """A cart that must keep a pole upright.

    Actions push left (0) or right (1). Each step earns 1; with `sutton_barto_reward`, 0, and -1 for the fall.
    The physical parameters have the names of Gymnasium's attributes.
    """

    gravity = 9.8
    masscart = 1.0
    masspole = 0.1
    length = 0.5  # half of the pole's
    force_mag = 10.0
    tau = 0.02  # the seconds in a step

    def __init__(
        self,
        *,
        gravity: float = gravity,
        masscart: float = masscart,
        masspole: float = masspole,
        length: float = length,
        force_mag: float = force_mag,
        tau: float = tau,
        sutton_barto_reward: bool = False,
        max_episode_steps: int | None = 500,
    ) -> None:
        self.gravity = number("gravity", gravity)
        self.masscart = positive("masscart", masscart)
        self.masspole = positive("masspole", masspole)
        self.length = positive("length", length)
        self.force_mag = number("force_mag", force_mag)
        self.tau = positive("tau", tau)
        self.sutton_barto_reward = flag("sutton_barto_reward", sutton_barto_reward)
        self.max_episode_steps = step_limit(max_episode_steps)
        high = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)
        self.observation_space = spaces.Box(-high, high)
        self.action_space = spaces.Discrete(2)

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL)

    def reset(self, key: jax.Array) -> tuple[CartPoleState, jax.Array]:
        state = materialize(CartPoleState(*jax.random.uniform(key, (4,), jnp.float32, -0.05, 0.05)))
        return state, jnp.stack(state)

    def step(self, key: jax.Array, state: CartPoleState, action: jax.Array) -> Step:
        sin, cos = sincos(state.angle)
        force = jnp.where(action == 1, self.force_mag, -self.force_mag)
        total_mass = self.masscart + self.masspole
        push = (force + self.masspole * self.length * state.angular_velocity**2 * sin) / total_mass
        effective_length = self.length * (4 / 3 - self.masspole / total_mass * cos**2)
        angular_acceleration = (self.gravity * sin - cos * push) / effective_length
        acceleration = push - self.masspole * self.length / total_mass * angular_acceleration * cos
        state = CartPoleState(
            state.position + self.tau * state.velocity,
            state.velocity + self.tau * acceleration,
            state.angle + self.tau * state.angular_velocity,
            state.angular_velocity + self.tau * angular_acceleration,
        )
        state = materialize(state)
        terminated = (jnp.abs(state.position) > MAX_POSITION) | (jnp.abs(state.angle) > MAX_ANGLE)
        reward = jnp.where(terminated, -1.0, 0.0) if self.sutton_barto_reward else 1.0
        return Step(state, jnp.stack(state), jnp.float32(reward), terminated)

    def render(self, state: CartPoleState) -> np.ndarray:
        x = float(state.position)
        angle = float(state.angle)
        canvas = drawing.Canvas((320, 240), span=5.6, centre=(0.0, 0.6))
        canvas.box((0.0, -1.3), 6.0, 2.0, drawing.MIST)
        for edge in (-MAX_POSITION, MAX_POSITION):
            canvas.line((edge, -0.34), (edge, -0.55), 0.04, drawing.INK)
        canvas.box((x, 0.0), 0.8, 0.36, drawing.BLUE, rounding=0.08)
        for wheel in (x - 0.24, x + 0.24):
            canvas.disc((wheel, -0.2), 0.1, drawing.INK)
        pole = 3.2 * self.length
        canvas.line((x, 0.14), (x + pole * math.sin(angle), 0.14 + pole * math.cos(angle)), 0.12, drawing.ORANGE)
        canvas.disc((x, 0.14), 0.05, drawing.INK)
        return canvas.pixels()
