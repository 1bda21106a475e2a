"""Against the installed gymnax: five values from `step` in .venv, and six under `make test-extras`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tandemrl

gymnax = pytest.importorskip("gymnax")


@pytest.mark.parametrize(
    "name", ["Catch-bsuite", "Pendulum-v1", "MemoryChain-bsuite", "FourRooms-misc", "Breakout-MinAtar"]
)
@pytest.mark.slow
def test_steps_equal_the_packages_own(name):
    ours, (theirs, params) = tandemrl.make(f"gymnax:{name.lower()}"), gymnax.make(name)
    state, _ = ours.reset(jax.random.key(0))
    step = jax.jit(ours.step)
    ours.action_space.seed(0)
    for key in jax.random.split(jax.random.key(1), 30):
        action = jnp.asarray(ours.action_space.sample())
        got = step(jax.random.split(key)[0], state, action)  # gymnax keeps the second half for its reset
        obs, state, reward, terminated, *_ = theirs.step(key, state, action, params)
        assert (got.terminated, got.reward) == (terminated, pytest.approx(float(reward.sum()), abs=1e-5))
        assert got.obs.shape == ours.observation_space.shape
        if not terminated:
            np.testing.assert_allclose(got.obs, obs, atol=1e-5)


@pytest.mark.parametrize("name", ["CartPole-v1", "Breakout-MinAtar"])
def test_the_limit_truncates_and_keeps_the_last_observation(name):
    envs = tandemrl.make_vec(f"gymnax:{name}", 2, env_kwargs={"max_steps_in_episode": 3})
    batch = tandemrl.Collector(envs, lambda obs: torch.zeros(2, dtype=torch.int64), 6, seed=0).collect()
    assert batch["truncated"][:, 0].tolist() == [False, False, True] * 2 and not batch["terminated"].any()
    assert torch.equal(batch["next_obs"][1], batch["obs"][2]) and not torch.equal(batch["next_obs"][2], batch["obs"][3])


def test_a_true_end_on_the_last_step_terminates_and_starts_are_fresh():
    envs = tandemrl.make_vec("gymnax:Catch-bsuite", env_kwargs={"rows": 4, "max_steps_in_episode": 3})
    batch = tandemrl.Collector(envs, lambda obs: torch.ones(1, dtype=torch.int64), 90, seed=0).collect()
    assert batch["terminated"][:, 0].tolist() == [False, False, True] * 30
    assert len(batch["obs"][::3].unique(dim=0)) == 5


@pytest.mark.slow
def test_dqn_solves_catch(tmp_path):
    assert tandemrl.train("dqn", "gymnax:Catch-bsuite", jit=True, track=False, run_dir=tmp_path / "run").eval.mean == 1


@pytest.mark.parametrize(
    ("name", "kwargs", "message"), [("Catch", {}, "Did you mean 'Catch-bsuite'"), ("Catch-bsuite", {"row": 3}, "'row'")]
)
def test_bad_input(name, kwargs, message):
    with pytest.raises(ValueError, match=message):
        tandemrl.make(f"gymnax:{name}", **kwargs)


@pytest.mark.parametrize("name", ["DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc"])
def test_a_finite_horizon_is_a_true_end(name):
    env = tandemrl.make(f"gymnax:{name}", max_steps_in_episode=2)
    key, step = jax.random.key(0), jax.jit(env.step)
    first = step(key, jax.jit(env.reset)(key)[0], 0)
    assert not first.terminated and step(key, first.state, 0).terminated


def test_a_subclass_is_named_by_its_module_and_drawn():
    env = tandemrl.make("gymnax.environments.classic_control:CartPole", gravity=20.0)
    assert env.params.gravity == 20 and env.max_episode_steps == 500
    assert env.render(jax.device_get(env.reset(jax.random.key(0))[0])).shape == (240, 320, 3)


def test_a_changed_cartpole_moves_as_ours_does():
    """Its params hold a sum and a product of these, which have to follow."""
    changes = {"masspole": 0.5, "length": 1.0}
    theirs, ours = (tandemrl.make(name, **changes) for name in ("gymnax:CartPole-v1", "CartPole-v1"))
    key = jax.random.key(0)
    pushes = []
    for env in (theirs, ours):
        state = jax.tree.map(jnp.zeros_like, env.reset(key)[0])
        pushes.append(env.step(key, state, jnp.int32(1)).obs)
    np.testing.assert_allclose(*pushes, rtol=1e-5)
