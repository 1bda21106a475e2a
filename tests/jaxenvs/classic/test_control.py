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
# Gymnasium takes these only as attributes. It has no name for the continuous car's gravity.
PHYSICS = [
    ("CartPole-v1", {"gravity": 5.0, "masscart": 2.0, "masspole": 0.3, "length": 0.8, "force_mag": 7.0, "tau": 0.03}),
    ("Pendulum-v1", {"m": 0.7, "l": 1.3, "dt": 0.03}),
    ("MountainCar-v0", {"gravity": 0.002, "force": 0.003}),
    ("MountainCarContinuous-v0", {"power": 0.003}),
    (
        "Acrobot-v1",
        {"link_length_1": 1.2, "link_mass_1": 0.8, "link_mass_2": 1.1, "link_moi": 1.4, "dt": 0.1}
        | {"link_com_pos_1": 0.6, "link_com_pos_2": 0.4},
    ),
]


def gymnasiums(env_id, kwargs):
    if (env_id, kwargs) in VARIANTS:
        return gymnasium.make(env_id, **kwargs).unwrapped
    env = gymnasium.make(env_id).unwrapped
    for name, value in kwargs.items():
        setattr(env, name if hasattr(env, name) else name.upper(), value)
    if env_id == "CartPole-v1":
        env.total_mass, env.polemass_length = env.masscart + env.masspole, env.masspole * env.length
    return env


def jax_device(device):
    return jax.devices("cpu" if device == "cpu" else "gpu")[0]


@pytest.mark.parametrize(("env_id", "kwargs"), VARIANTS + PHYSICS)
def test_single_steps_equal_gymnasiums(env_id, kwargs, device):
    env, reference = tandemrl.make(env_id, **kwargs), gymnasiums(env_id, kwargs)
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


@pytest.mark.parametrize(("name", "shown"), [("CartPole", [1, 0, 1, 0]), ("Pendulum", [1, 1, 0])])
def test_an_env_without_velocities_is_the_plain_one_with_those_at_zero(name, shown):
    def play(env_id):
        envs = Batched(tandemrl.make(env_id), 2, 6)
        actions = np.ones((8, 2, *envs.env.action_space.shape), np.int32)
        return jax.jit(lambda stream: jax.lax.scan(envs.step, envs.reset(stream)[0], actions)[1])(seed_data(0))

    plain, hidden = play(f"{name}-v1"), play(f"{name}NoVel-v1")
    expected = plain._replace(obs=plain.obs * np.array(shown), final_obs=plain.final_obs * np.array(shown))
    jax.tree.map(np.testing.assert_array_equal, hidden, expected)
    assert tandemrl.make(f"{name}NoVel-v1").observation_space == gymnasium.make(f"{name}-v1").observation_space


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
