"""Envs that come from a module of the user's, from a `FuncEnv`, or from a package that is missing."""

import sys

import jax
import numpy as np
import pytest
import torch

import tandemrl
from tandemrl.jaxenvs import registry


def test_a_func_env_steps_as_its_own_functions_do():
    env = pytest.importorskip("gymnasium.envs.phys2d.cartpole").CartPoleFunctional()
    envs = tandemrl.make_vec(env, 4, device="cpu", max_episode_steps=15)
    batch = tandemrl.Collector(envs, lambda obs: torch.randint(2, (4,)), 60, seed=0, mode="fused").collect().flatten()
    after = jax.vmap(lambda state, action: env.transition(state, action, None))(
        batch["obs"].numpy(), batch["action"].numpy()
    )
    np.testing.assert_allclose(batch["next_obs"], after, atol=1e-5)
    assert batch["terminated"].tolist() == jax.vmap(lambda state: env.terminal(state, None))(after).tolist()
    assert batch["terminated"].any() and torch.equal(batch["truncated"], batch["episode_length"] == 15)
    starts = batch["obs"][batch["episode_length"] == 1]
    assert len(starts.unique(dim=0)) == len(starts)


def test_a_module_and_class_name_an_env_and_loading_its_run_needs_trust(tmp_path):
    options = {"total_timesteps": 64, "num_envs": 2, "eval_episodes": 2, "track": False, "run_dir": tmp_path / "run"}
    result = tandemrl.train("ppo", "probes:Counter", env_kwargs={"length": 5}, **options)
    assert result.eval.lengths.tolist() == [5, 5]
    with pytest.raises(ValueError, match="would run the env probes:Counter"):
        tandemrl.load(result.run_dir)
    obs = torch.arange(5.0)[:, None]
    assert torch.equal(tandemrl.load(result.run_dir, device="cpu", trust_code=True)(obs), result.policy.cpu()(obs))


def test_which_ids_name_code():
    assert all(map(registry.names_code, ["mine:Env", "gymnasium:mine:Env-v0", "Gymnasium:mine:Env"]))
    assert not any(map(registry.names_code, ["CartPole-v1", "brax:hopper", "gymnasium:Hopper-v5"]))


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("gymnax:Catch-bsuite", r'pip install "tandemrl\[gymnax\]"'),
        ("brax:hopper", r'pip install "tandemrl\[brax\]"'),
        ("playground:CartpoleBalance", r'pip install "tandemrl\[playground\]"'),
        ("jumanji:Snake-v1", r'pip install "tandemrl\[jumanji\]"'),
        ("pgx:2048", r'pip install "tandemrl\[pgx\]"'),
        ("xminigrid:MiniGrid-Empty-5x5", r'pip install "tandemrl\[xminigrid\]"'),
        ("gymnx:Catch-bsuite", "Did you mean 'gymnax'"),
        ("gymnasium:CartPol-v1", "Did you mean.*CartPole"),
        ("nowhere:Env", "No module named 'nowhere'"),
        ("probes:Countr", "Countr"),
        ("probes:UNIT", "must be an Env class"),
    ],
)
def test_a_source_that_cannot_be_had_says_why(env_id, message, monkeypatch):
    for module in ("gymnax.registration", "brax.envs", "mujoco_playground", "jumanji.registration", "pgx", "xminigrid"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=message):
        tandemrl.make(env_id)
