import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import Counter
from rollouts import Gate, play

from tandemrl import ActionRepeat, Step, StickyActions


@pytest.mark.parametrize("terminates", [False, True])
def test_an_episode_has_the_wrapped_envs_steps_even_if_the_repeats_do_not_divide_them(terminates):
    rows = play(ActionRepeat(Counter(7, terminates), 3), 4, action=2)
    assert rows.reward[:, 0].tolist() == [6, 6, 2, 6]
    assert rows.final_obs[:, 0, 0].tolist() == [3, 6, 7, 3]
    assert rows.obs[:, 0, 0].tolist() == [3, 6, 0, 3]
    assert rows.info["double"][:, 0].tolist() == [6, 12, 14, 6]
    assert rows.terminated[:, 0].tolist() == [False, False, terminates, False]
    assert rows.truncated[:, 0].tolist() == [False, False, not terminates, False]


def test_repeats_of_repeats_keep_the_limit():
    rows = play(ActionRepeat(ActionRepeat(Counter(11), 2), 4), 3)
    assert rows.final_obs[:, 0, 0].tolist() == [8, 11, 8]


def test_a_limit_given_from_outside_counts_actions():
    assert play(ActionRepeat(Counter(4), 2), 5, limit=4).final_obs[:, 0, 0].tolist() == [2, 4, 6, 8, 2]


@pytest.mark.parametrize(
    ("space", "mask_shape"),
    [(spaces.Discrete(2), (2,)), (spaces.MultiDiscrete([3, 2]), (5,)), (spaces.MultiDiscrete([3, 2]), (2, 3))],
)
def test_a_forbidden_action_is_not_repeated_and_the_limit_still_holds(space, mask_shape):
    env = ActionRepeat(Gate(space, mask_shape), 4)
    rows = play(env, 4)
    assert rows.final_obs["time"][:, 0].tolist() == [2, 5, 7, 2]
    assert rows.truncated[:, 0].tolist() == [False, False, True, False]
    assert rows.reward[0, 0] == 2


def test_a_forbidden_action_does_not_stick():
    env = StickyActions(Gate(), 1.0)
    state, _ = env.reset(key := jax.random.key(0))
    state = state._replace(last_action=jnp.int32(1))
    for played in (1, 1, 0):
        state = env.step(key, state, 0).state
        assert state.last_action == played


def test_each_repeat_has_its_own_key_and_the_state_may_change_its_dtypes():
    class Drifting(Counter):
        def reset(self, key):
            return {"key": key, "sum": 0, "before": 0}, jnp.zeros(1)

        def step(self, key, state, action):
            total = state["sum"] + jax.random.uniform(key)
            return Step({"key": key, "sum": total, "before": state["sum"]}, total[None], 0, False)

    sums = play(ActionRepeat(Drifting(100), 12), 1, num_envs=2000).obs
    np.testing.assert_allclose([sums.mean(), sums.var()], [6, 1], atol=0.1)


def test_the_count_must_be_a_positive_integer():
    with pytest.raises(ValueError, match="repeats must be an integer"):
        ActionRepeat(Counter(), 0)
