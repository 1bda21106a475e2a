import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import tandemrl
from tandemrl import Env, Step
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.spaces import space_structs
from tandemrl.jaxenvs.wrappers.batched import Batched


class Counter(Env):
    """Counts its steps, and returns Python scalars wherever it can."""

    observation_space = spaces.Box(0, 100, (), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, end=100, cut=100, limit=None):
        self.end, self.cut, self.max_episode_steps = end, cut, limit

    def reset(self, key):
        return 0, 0

    def step(self, key, state, action):
        count = state + 1
        return Step(count, count, 2, count >= self.end, count >= self.cut, {"count": count, "constant": 0.5})


def play(batched, steps, seed=0):
    """The first observations and the transitions, under random discrete actions."""
    actions = np.random.default_rng(0).integers(2, size=(steps, batched.num_envs))
    state, obs = jax.jit(batched.reset)(seed_data(seed))
    return jax.device_get((obs, jax.lax.scan(batched.step, state, actions)[1], actions))


def test_a_time_limit_truncates_alone_and_keeps_the_final_observation():
    _, rows, _ = play(Batched(Counter(limit=3), 2), 6)
    assert rows.final_obs[:, 0].tolist() == rows.info["count"][:, 0].tolist() == [1, 2, 3, 1, 2, 3]
    assert rows.obs[:, 0].tolist() == [1, 2, 0, 1, 2, 0]
    assert rows.truncated[:, 0].tolist() == [False, False, True] * 2
    assert not rows.terminated.any()


@pytest.mark.parametrize(
    ("env", "limit", "flags"),
    [
        (Counter(end=3), None, (True, False)),
        (Counter(cut=3, limit=9), None, (False, True)),
        (Counter(limit=2), 3, (False, True)),
        (Counter(end=3), 3, (True, True)),
    ],
)
def test_a_three_step_episode_always_reports_three(env, limit, flags):
    _, rows, _ = play(Batched(env, 2, limit), 9)
    assert rows.episode_length[:, 1].tolist() == [1, 2, 3] * 3
    assert rows.episode_return[:, 1].tolist() == [2, 4, 6] * 3
    for column, flag in zip((rows.terminated, rows.truncated), flags, strict=True):
        assert column[:, 1].tolist() == [False, False, flag] * 3


def test_every_cartpole_row_is_a_real_transition_and_every_start_is_new():
    batched = Batched(tandemrl.make("CartPole-v1"), 4)
    first, rows, actions = play(batched, 400)
    obs = np.concatenate([first[None], rows.obs[:-1]])
    done = rows.terminated | rows.truncated
    assert (rows.reward == 1).all()
    assert (rows.obs[~done] == rows.final_obs[~done]).all()
    assert (rows.episode_length[done].sum() + rows.episode_length[-1][~done[-1]].sum()) == done.size

    reference = gymnasium.make("CartPole-v1").unwrapped
    for at in np.ndindex(done.shape):
        reference.reset()
        reference.state = obs[at].astype(np.float64)
        np.testing.assert_allclose(rows.final_obs[at], reference.step(actions[at])[0], atol=1e-5)

    starts = np.concatenate([first, rows.obs[done]])
    assert done.sum(0).min() >= 10 and np.abs(starts).max() <= 0.05
    assert len(np.unique(starts, axis=0)) == len(starts)
    assert (play(batched, 400)[1].obs == rows.obs).all()
    assert not np.isin(play(batched, 400, seed=1)[0], starts).any()


class Untidy(Env):
    """Keeps a key in its state, starts floats as Python ints, and needs Threefry."""

    observation_space = spaces.Dict(noise=spaces.Box(0, 1, (2,)), level=spaces.Box(0, 99, ()), on=spaces.MultiBinary(1))
    action_space = spaces.Discrete(2)

    def reset(self, key):
        obs = {"noise": [0, jax.random.uniform(key)], "level": 0, "on": np.array([True])}
        return {"key": key, "level": 0, "previous": 0}, obs

    def step(self, key, state, action):
        kept, used = jax.random.split(state["key"])
        state = {"key": kept, "level": state["level"] + 0.5, "previous": state["level"]}
        noise = jnp.stack([jax.random.uniform(key), jax.random.uniform(used)])
        obs = {"noise": noise, "level": state["previous"], "on": jnp.zeros(1, bool)}
        return Step(state, obs, jax.random.poisson(key, 3.0), False)


def test_an_untidy_env_gets_plain_fixed_types():
    batched = Batched(Untidy(), 3, 4)
    state, _ = jax.jit(batched.reset)(seed_data(0))
    stepped, row = jax.jit(batched.step)(jax.tree.map(np.asarray, state), np.zeros(3, np.int64))
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, stepped)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves((stepped, row)))
    assert (row.reward.dtype, row.episode_length.dtype, row.obs["on"].dtype) == (np.float32, np.int32, np.int8)

    _, rows, _ = play(batched, 8)
    assert rows.final_obs["level"][:, 0].tolist() == [0, 0.5, 1, 1.5] * 2
    draws = np.concatenate([rows.final_obs["noise"].ravel(), rows.obs["noise"][rows.truncated][:, 1]])
    assert len(np.unique(draws)) == len(draws)


def test_python_scalars_in_the_info_become_strong_arrays():
    batched = Batched(Counter(), 3)
    _, row = batched.step(batched.reset(seed_data(0))[0], np.zeros(3, np.int32))
    assert row.info["constant"].shape == (3,) and not row.info["constant"].weak_type


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="num_envs must be an integer of at least 1, not 0"):
        Batched(Counter(), 0)
    with pytest.raises(ValueError, match="max_episode_steps must be an integer"):
        Batched(Counter(), 1, 0)
    batched = Batched(Counter(), 2)
    with pytest.raises(ValueError, match=r"action has shape \(1,\), but should have shape \(\)"):
        batched.step(batched.reset(seed_data(0))[0], np.zeros((2, 1), np.int32))


def test_spaces_are_narrowed_to_32_bits():
    space = spaces.Dict(
        a=spaces.Discrete(3),
        b=spaces.Dict(c=spaces.Box(0, 1, (2, 3), np.float64), d=spaces.Box(0, 1, (1,), bool)),
        e=spaces.MultiDiscrete([4, 4], np.uint8),
    )
    described = jax.tree.map(lambda struct: f"{struct.dtype}{struct.shape}", space_structs(space))
    assert described == {"a": "int32()", "b": {"c": "float32(2, 3)", "d": "bool(1,)"}, "e": "uint8(2,)"}


def test_observing_the_kept_state_equals_choosing_between_two_observations(monkeypatch):
    def play():
        envs = Batched(tandemrl.make("MinAtar/Breakout-v0"), 8)
        return jax.lax.scan(envs.step, envs.reset(seed_data(0))[0], jnp.arange(240).reshape(30, 8) % 6)[1]

    observed = play()
    monkeypatch.setattr(tandemrl.StickyActions, "_keeps_observations", lambda env: False)
    assert observed.terminated.any()
    jax.tree.map(np.testing.assert_array_equal, observed, play())
