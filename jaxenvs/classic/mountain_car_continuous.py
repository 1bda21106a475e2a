"""MountainCarContinuous-v0: the mountain car with a throttle, and a charge for using it."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl.jaxenvs.classic.mountain_car import MountainCar, MountainCarState
from tandemrl.jaxenvs.core import Step
from tandemrl.jaxenvs.parameters import number


class MountainCarContinuous(MountainCar):
    """The mountain car with a throttle.

    The action is a force from -1 to 1. Each step costs a tenth of its square, and the goal earns 100.
    """

    goal_position = 0.45
    power = 0.0015

    def __init__(
        self,
        *,
        gravity: float = MountainCar.gravity,
        power: float = power,
        goal_velocity: float = 0.0,
        max_episode_steps: int | None = 999,
    ) -> None:
        super().__init__(gravity=gravity, goal_velocity=goal_velocity, max_episode_steps=max_episode_steps)
        self.power = number("power", power)
        self.action_space = spaces.Box(-1.0, 1.0, (1,), np.float32)

    def step(self, key: jax.Array, state: MountainCarState, action: jax.Array) -> Step:
        throttle = jnp.float32(action[0])
        state, terminated = self._drive(state, jnp.clip(throttle, -1, 1) * self.power)
        reward = 100 * jnp.float32(terminated) - 0.1 * throttle**2  # as in Gymnasium, charged before clipping
        return Step(state, jnp.stack(state), reward, terminated)
