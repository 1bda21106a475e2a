import jax
import numpy as np
import pytest
from gymnasium import spaces
from probes import Counter

import tandemrl
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched


@pytest.mark.parametrize(("space", "idle"), [(spaces.Discrete(8), 0), (spaces.Box(1, 8, ()), 1)])
def test_the_last_action_played_repeats_at_the_given_rate(space, idle):
    env = tandemrl.StickyActions(Counter(100, action_space=space), 0.25)
    tandemrl.check_env(env)
    envs = Batched(env, 20_000)
    state, _ = envs.reset(seed_data(0))
    for action in (2, 3):
        state, result = jax.jit(envs.step)(state, np.full(20_000, action))
    shares = [np.mean(result.reward == played) for played in (3, 2, idle)]
    assert shares == pytest.approx([0.75, 0.25 * 0.75, 0.25**2], abs=0.01)


@pytest.mark.parametrize("value", [-0.1, 1.5, "high"])
def test_a_bad_probability_is_named(value):
    with pytest.raises(ValueError, match="sticky_action_prob"):
        tandemrl.make("MinAtar/Breakout-v0", sticky_action_prob=value)
