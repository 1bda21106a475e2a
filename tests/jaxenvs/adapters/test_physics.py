"""Against Brax and MuJoCo Playground, which `make test-extras` installs."""

import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tandemrl
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched


def collect(env_id, steps, action, **kwargs):
    envs = tandemrl.make_vec(env_id, 3, device="cpu", env_kwargs=kwargs)
    return tandemrl.Collector(envs, lambda obs: torch.full((3, 1), action), steps, seed=0, mode="fused").collect()


def test_brax_rows_obey_its_dynamics_from_fresh_starts_to_the_true_last_observation():
    env = pytest.importorskip("brax.envs").get_environment("inverted_pendulum")
    batch = collect("brax:inverted_pendulum", 40, 0.3)
    blank = jax.jit(env.reset)(jax.random.key(0))

    def step(obs):
        state = env.step(blank.replace(pipeline_state=env.pipeline_init(obs[:2], obs[2:])), jnp.array([0.3]))
        return state.obs, state.done

    obs, done = jax.jit(jax.vmap(step))(batch["obs"].flatten(0, 1).numpy())
    np.testing.assert_allclose(batch["next_obs"].flatten(0, 1), obs, atol=1e-3)
    assert batch["terminated"].flatten().tolist() == (done > 0).tolist() and not batch["truncated"].any()
    starts = batch["obs"][batch["episode_length"] == 1]
    assert len(starts.unique(dim=0)) == len(starts) > 6 and starts.abs().max() <= 0.01


def test_brax_truncates_at_its_episode_length():
    pytest.importorskip("brax")
    batch = collect("brax:inverted_pendulum", 4, 0.0, episode_length=4, action_repeat=2)
    assert batch["truncated"][:, 0].tolist() == [False, True] * 2 and not batch["terminated"].any()
    assert (batch["reward"] == 2).all()


def test_brax_refuses_a_mujoco_that_it_cannot_use(monkeypatch):
    pytest.importorskip("brax.envs")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "4.0.0")
    with pytest.raises(ValueError, match=r"mujoco below 4.*pip install"):
        tandemrl.make("brax:hopper")


def test_playground_rows_obey_its_dynamics_from_fresh_starts_to_the_true_last_observation():
    env = pytest.importorskip("mujoco_playground").registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    batch = collect("playground:CartpoleBalance", 9, 0.5, episode_length=3)
    blank = jax.jit(env.reset)(jax.random.key(0))

    def step(obs):
        data = blank.data.replace(qpos=jnp.array([obs[0], jnp.arctan2(obs[2], obs[1])]), qvel=obs[3:])
        return env.step(jax.tree.map(jnp.asarray, blank).replace(data=data), jnp.array([0.5])).obs

    first = batch[batch["episode_length"] == 1]
    np.testing.assert_allclose(first["next_obs"], jax.jit(jax.vmap(step))(first["obs"].numpy()), atol=1e-4)
    assert len(first["obs"].unique(dim=0)) == 9
    assert batch["truncated"][:, 0].tolist() == [False, False, True] * 3 and not batch["terminated"].any()
    assert (batch["next_obs"][..., 3] > batch["obs"][..., 3]).all()  # the cart speeds up on the last step too


@pytest.mark.parametrize(
    ("package", "env_id"),
    [("brax.envs", "brax:inverted_pendulum"), ("mujoco_playground", "playground:CartpoleBalance")],
)
def test_nan_physics_ends_only_the_episode_which_can_be_drawn(package, env_id):
    pytest.importorskip(package)
    batched = Batched(tandemrl.make(env_id), 2)
    state, first = jax.jit(batched.reset)(seed_data(0))
    state, row = jax.jit(batched.step)(state, jnp.array([[jnp.nan], [0.0]]))
    assert row.terminated.tolist() == row.info["nan_physics"].tolist() == [True, False]
    assert np.array_equal(row.final_obs[0], first[0])
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves((state, row)))
    assert batched.env.render(batched.env_states(state, [0])[0]).std() > 10


def test_playground_runs_on_warp_as_on_jax():
    pytest.importorskip("mujoco_playground")
    on_jax, on_warp = (
        collect("playground:CartpoleBalance", 7, 0.5, episode_length=3, impl=impl) for impl in ("jax", "warp")
    )
    np.testing.assert_allclose(on_warp["next_obs"], on_jax["next_obs"], atol=1e-4)


def test_playground_takes_a_randomiser():
    pytest.importorskip("mujoco_playground")

    def heavier(model, keys):
        scales = jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=1, maxval=3))(keys)
        axes = jax.tree.map(lambda leaf: None, model).tree_replace({"body_mass": 0})
        return model.tree_replace({"body_mass": scales * model.body_mass}), axes

    batch = collect("playground:CartpoleBalance", 4, 1.0, episode_length=2, domain_randomization=heavier)
    push = (batch["next_obs"] - batch["obs"])[..., 3]
    np.testing.assert_allclose(push[::2], push[1::2], rtol=0.02)
    assert push[::2].std() > 0.1 * push.mean()


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"domain_randomization": True}, "has no domain randomiser.*Go1JoystickFlatTerrain"),
        ({"impl": "wrap"}, "Did you mean 'warp'"),
        ({"episode_length": "long"}, "with episode_length='long'"),
    ],
)
def test_playground_refuses_bad_input(kwargs, message):
    pytest.importorskip("mujoco_playground")
    with pytest.raises(ValueError, match=message):
        tandemrl.make("playground:CartpoleBalance", **kwargs)


def test_brax_swimmer_moves_through_its_fluid():
    pytest.importorskip("brax")
    env = tandemrl.make("brax:swimmer")
    step, (state, _) = jax.jit(env.step), jax.jit(env.reset)(jax.random.key(0))
    speeds = []
    for time in range(40):
        result = step(jax.random.key(0), state, jnp.sin(jnp.array([0.0, 1.5]) + time / 3))
        assert not result.terminated
        state = result.state
        speeds.append(float(result.info["x_velocity"]))
    assert np.isfinite(speeds).all() and np.std(speeds) > 0.01


def test_playground_says_how_to_get_the_robots_that_a_task_needs(monkeypatch, tmp_path):
    assets = pytest.importorskip("mujoco_playground._src.mjx_env")
    monkeypatch.setattr(assets, "MENAGERIE_PATH", tmp_path / "absent")
    monkeypatch.setattr(assets, "ensure_menagerie_exists", pytest.fail)
    with pytest.raises(ValueError, match=r"not been downloaded.*ensure_menagerie_exists"):
        tandemrl.make("playground:Go1JoystickFlatTerrain")


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*too few")
def test_playground_trains_briefly_in_whole_rounds(tmp_path):
    pytest.importorskip("mujoco_playground")
    options = {"jit": True, "whole_rounds": True, "track": False, "device": "cpu", "run_dir": tmp_path}
    result = tandemrl.train("ppo", "playground:CartpoleBalance", total_timesteps=1_000_000, eval_episodes=16, **options)
    assert result.eval.mean > 600  # A pole that falls earns about 300.
    assert (tmp_path / "policy.gif").exists()
