"""What holds for every built-in env."""

import jax
import numpy as np
import pytest

import tandemrl
from tandemrl.jaxenvs.registry import env_ids, is_builtin

every_env = pytest.mark.parametrize("env_id", [env_id for env_id in env_ids() if is_builtin(env_id)])


@every_env
def test_passes_the_checker(env_id):
    tandemrl.check_env(tandemrl.make(env_id))


@every_env
def test_takes_both_kinds_of_ordinary_key_and_draws_its_state(env_id):
    env = tandemrl.make(env_id)
    state, obs = env.reset(jax.random.key(0))
    np.testing.assert_array_equal(obs, env.reset(jax.random.PRNGKey(0))[1])

    frames = [env.render(state), *(env.render(env.reset(jax.random.key(seed))[0]) for seed in (1, 2))]
    assert all(240 <= side <= 320 for side in frames[0].shape[:2])
    assert any((frame != frames[0]).any() for frame in frames[1:])


@every_env
def test_the_limit_is_a_parameter(env_id):
    assert tandemrl.make(env_id, max_episode_steps=7).max_episode_steps == 7
    assert tandemrl.make(env_id, max_episode_steps=None).max_episode_steps is None
