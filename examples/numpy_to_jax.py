"""One env written twice: for Gymnasium in NumPy, and for tandemrl in JAX.

Train on it from this folder with: tandemrl train sac --env-id numpy_to_jax:Homing --jit --total-timesteps 20000
"""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import tandemrl


class NumpyHoming(gymnasium.Env):
    """Steer a point to the origin against a random wind."""

    observation_space = spaces.Box(-1.0, 1.0, (2,))
    action_space = spaces.Box(-1.0, 1.0, (2,))

    def __init__(self, wind: float = 0.01) -> None:
        self.wind = wind

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1.0, 1.0, 2)
        self.steps = 0
        return self.position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position += 0.1 * action + self.wind * self.np_random.normal(size=2)
        self.position = np.clip(self.position, -1.0, 1.0)
        self.steps += 1
        distance = float(np.linalg.norm(self.position))
        if distance < 0.1:
            return self.position.astype(np.float32), 1.0, True, False, {}
        return self.position.astype(np.float32), -distance, False, self.steps >= 50, {}


class Homing(tandemrl.Env):
    """The same env as pure functions. Its state is the position, and tandemrl counts the steps."""

    observation_space = spaces.Box(-1.0, 1.0, (2,))
    action_space = spaces.Box(-1.0, 1.0, (2,))
    max_episode_steps = 50

    def __init__(self, wind: float = 0.01) -> None:
        self.wind = wind

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        position = jax.random.uniform(key, (2,), minval=-1.0, maxval=1.0)
        return position, position  # state, observation

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tandemrl.Step:
        position = jnp.clip(state + 0.1 * action + self.wind * jax.random.normal(key, (2,)), -1.0, 1.0)
        distance = jnp.linalg.norm(position)
        home = distance < 0.1
        return tandemrl.Step(state=position, obs=position, reward=jnp.where(home, 1.0, -distance), terminated=home)


if __name__ == "__main__":
    tandemrl.check_env(Homing())
    # The two draw different random numbers, so they are compared without wind.
    numpy_env = NumpyHoming(wind=0.0)
    jax_env = Homing(wind=0.0)
    for seed in range(500):
        start, _ = numpy_env.reset(seed=seed)
        action = numpy_env.np_random.uniform(-1.0, 1.0, 2)
        obs, reward, terminated, _, _ = numpy_env.step(action)
        step = jax_env.step(jax.random.key(seed), jnp.asarray(start), jnp.asarray(action))
        np.testing.assert_allclose([*step.obs, step.reward, step.terminated], [*obs, reward, terminated], atol=1e-6)
    print("The two agree.")
