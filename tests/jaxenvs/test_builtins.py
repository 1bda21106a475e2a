"""What holds for every built-in env."""

import re

import jax
import numpy as np
import pytest
import torch

import tandemrl
from tandemrl.jaxenvs.registry import env_ids, is_builtin

IDS = [env_id for env_id in env_ids() if is_builtin(env_id) and not re.fullmatch("MinAtar/(?!Breakout).*-v1", env_id)]
every_env = pytest.mark.parametrize("env_id", IDS)


@pytest.mark.parametrize("env_id", [pytest.param(id, marks=pytest.mark.slow if "MinAtar" in id else ()) for id in IDS])
def test_passes_the_checker(env_id):
    tandemrl.check_env(tandemrl.make(env_id))


@every_env
@pytest.mark.slow
def test_takes_both_kinds_of_ordinary_key_and_draws_its_state(env_id):
    env = tandemrl.make(env_id)
    state, obs = env.reset(jax.random.key(0))
    np.testing.assert_array_equal(obs, env.reset(jax.random.PRNGKey(0))[1])

    frames, step = [env.render(state)], jax.jit(env.step)
    env.action_space.seed(0)
    for seed in range(15):
        state = step(jax.random.key(seed), state, env.action_space.sample()).state
    frames.append(env.render(state))
    assert all(240 <= side <= 320 for side in frames[0].shape[:2])
    assert (frames[0] != frames[1]).any()


@every_env
def test_the_limit_is_a_parameter(env_id):
    assert tandemrl.make(env_id, max_episode_steps=7).max_episode_steps == 7
    assert tandemrl.make(env_id, max_episode_steps=None).max_episode_steps is None


@pytest.mark.gpu
@pytest.mark.parametrize("env_id", [env_id for env_id in IDS if env_id.startswith(("MinAtar", "Doors"))])
def test_the_games_play_on_a_gpu_as_on_the_cpu(env_id):
    actions = np.random.default_rng(0).integers(tandemrl.make(env_id).action_space.n, size=(300, 64))
    sides = [tandemrl.make_vec(env_id, 64, device=device) for device in ("cpu", "cuda:0")]
    torch.testing.assert_close(*(envs.reset(seed=0) for envs in sides), check_device=False)
    for row in actions:
        torch.testing.assert_close(*(envs.step(row) for envs in sides), check_device=False)
