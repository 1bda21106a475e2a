"""CartPoleNoVel-v1 and PendulumNoVel-v1: two classic tasks with their velocities hidden, so that an agent needs memory.

As in the RL Zoo's `MaskVelocityWrapper`, each velocity reads 0, and the observation space stays as it was.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.jaxenvs.classic.cartpole import CartPole, CartPoleState
from tandemrl.jaxenvs.classic.pendulum import Pendulum, PendulumState
from tandemrl.jaxenvs.core import Step


class CartPoleNoVel(CartPole):
    """`CartPole`, observed as [position, 0, angle, 0]."""

    def reset(self, key: jax.Array) -> tuple[CartPoleState, jax.Array]:
        state, obs = super().reset(key)
        return state, _hide(obs, 1, 3)

    def step(self, key: jax.Array, state: CartPoleState, action: jax.Array) -> Step:
        step = super().step(key, state, action)
        return replace(step, obs=_hide(step.obs, 1, 3))


class PendulumNoVel(Pendulum):
    """`Pendulum`, observed as [cos, sin, 0]."""

    def reset(self, key: jax.Array) -> tuple[PendulumState, jax.Array]:
        state, obs = super().reset(key)
        return state, _hide(obs, 2)

    def step(self, key: jax.Array, state: PendulumState, action: jax.Array) -> Step:
        step = super().step(key, state, action)
        return replace(step, obs=_hide(step.obs, 2))


def _hide(obs: jax.Array, *velocities: int) -> jax.Array:
    """`obs` with 0 at the indices `velocities`. A product could give -0.0, which would still tell the direction."""
    return jnp.where(np.isin(np.arange(len(obs)), velocities), 0, obs)
