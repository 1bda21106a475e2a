"""The five classic envs against Gymnasium's."""

import gymnasium
import jax
import numpy as np
import pytest

import tandemrl
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched

PI = np.pi
# The box that shared states are drawn from. Each reaches past the walls, wraps and ends of its env.
STATES = {
    "CartPole-v1": ([-2.5, -3, -0.23, -3], [2.5, 3, 0.23, 3]),
    "Acrobot-v1": ([-PI, -PI, -4 * PI, -9 * PI], [PI, PI, 4 * PI, 9 * PI]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-30, -8], [30, 8]),
}
CAR_EDGES = [[-1.2, -0.07], [-1.2, 0.0], [-1.19, -0.05], [0.59, 0.07], [0.6, 0.01], [0.55, -0.02], [-0.9, 0.07]]
EDGES = {
    "CartPole-v1": [[2.39, 1, 0, 0], [-2.39, -1, 0, 0], [0, 0, 0.209, 1], [0, 0, -0.209, -1], [0, 0, 0, 0]],
    "Acrobot-v1": [[3.1, 3.1, 2, 2], [-3.1, -3.1, -2, -2], [0, 0, 0, 0], [-1, 0, 4 * PI, 0], [0, 0, 0, 9 * PI]],
    "MountainCar-v0": CAR_EDGES,
    "MountainCarContinuous-v0": CAR_EDGES,
    "Pendulum-v1": [[PI, 0], [-PI, 0], [3.1, 8], [-3.1, -8], [1.5, 8], [-1.5, -8], [0, 0]],
}
VARIANTS = [
    *((env_id, {}) for env_id in STATES),
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.03}),
    ("Pendulum-v1", {"g": 1.62}),
]


def jax_device(device):
    return jax.devices("cpu" if device == "cpu" else "gpu")[0]


@pytest.mark.parametrize(("env_id", "kwargs"), VARIANTS)
def test_single_steps_equal_gymnasiums(env_id, kwargs, device):
    env, reference = tandemrl.make(env_id, **kwargs), gymnasium.make(env_id, **kwargs).unwrapped
    rng = np.random.default_rng(0)
    low, high = STATES[env_id]
    states = np.concatenate([rng.uniform(low, high, (1000, len(low))), np.repeat(EDGES[env_id], 10, 0)])
    states = states.astype(np.float32)
    if isinstance(env.action_space, gymnasium.spaces.Discrete):
        actions = rng.integers(env.action_space.n, size=len(states))
    else:
        actions = (rng.uniform(-1.5, 1.5, (len(states), 1)) * env.action_space.high).astype(np.float32)

    expected = []
    for state, action in zip(states, actions, strict=True):
        reference.reset()
        reference.state = state.astype(np.float64)
        expected.append(reference.step(action)[:3])
    obs, reward, terminated = (np.array(column) for column in zip(*expected, strict=True))

    key = jax.random.key(0)
    state_type = type(jax.eval_shape(env.reset, key)[0])
    with jax.default_device(jax_device(device)):
        step = jax.jit(jax.vmap(env.step, (None, 0, 0)))(key, state_type(*states.T), actions)

    # At top speed, Acrobot's Runge-Kutta stages reach thousands of radians a second and magnify rounding.
    violent = np.abs(states[:, 2:]).sum(1) > 12 if env_id == "Acrobot-v1" else np.zeros(len(states), bool)
    tolerance = 1e-7 if "Car-" in env_id or "Continuous" in env_id else 2e-5
    np.testing.assert_allclose(step.obs[~violent], obs[~violent], rtol=1e-5, atol=tolerance)
    np.testing.assert_allclose(step.obs[violent], obs[violent], atol=1e-2)
    np.testing.assert_allclose(step.reward, reward, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(step.terminated, terminated)
    assert terminated.any() == (env_id != "Pendulum-v1")


@pytest.mark.parametrize("env_id", STATES)
def test_spaces_and_limit_equal_gymnasiums(env_id):
    env, reference = tandemrl.make(env_id), gymnasium.make(env_id)
    assert env.observation_space == reference.observation_space
    assert env.action_space == reference.action_space
    assert env.max_episode_steps == reference.spec.max_episode_steps


@pytest.mark.parametrize("env_id", STATES)
def test_starts_are_distributed_as_gymnasiums(env_id):
    count = 4000
    _, ours = jax.jit(Batched(tandemrl.make(env_id), count).reset)(seed_data(0))
    reference = gymnasium.make(env_id).unwrapped
    reference.reset(seed=0)
    theirs = np.array([reference.reset()[0] for _ in range(count)])

    for a, b in zip(np.sort(ours, 0).T, np.sort(theirs, 0).T, strict=True):
        points = np.concatenate([a, b])
        kolmogorov_smirnov = np.abs(np.searchsorted(a, points) - np.searchsorted(b, points)).max() / count
        assert kolmogorov_smirnov < 0.05
    varying = theirs.std(0) > 0
    np.testing.assert_allclose(np.corrcoef(ours[:, varying].T), np.corrcoef(theirs[:, varying].T), atol=0.1)
