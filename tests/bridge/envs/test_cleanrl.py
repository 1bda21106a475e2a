"""`make_cleanrl_vec`, used as CleanRL's scripts use their envs."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from probes import UNIT, Counter, Sampled

from tandemrl import make_cleanrl_vec


@pytest.mark.parametrize("terminates", [False, True])
def test_the_old_infos_appear_when_an_episode_ends_and_only_then(terminates):
    envs = make_cleanrl_vec(Counter(3, terminates), 2)
    envs.reset(seed=0)
    for t in range(1, 7):
        obs, reward, terminated, truncated, infos = envs.step(np.array([1, 2]))
        ended = t % 3 == 0
        assert obs.tolist() == [[t % 3]] * 2 and reward.tolist() == [1, 2]
        assert (terminated.all(), truncated.all()) == (ended and terminates, ended and not terminates)
        assert ("final_info" in infos) == ("final_observation" in infos) == ended
        if ended:
            assert [info["episode"] for info in infos["final_info"]] == [{"r": 3, "l": 3}, {"r": 6, "l": 3}]
            obs[0] = infos["final_observation"][0]  # scripts write into what they are given
            assert obs.tolist() == [[3], [0]]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "gymnasium:CartPole-v1"])
def test_every_row_obeys_gymnasiums_dynamics_while_others_reset(env_id):
    envs, oracle = make_cleanrl_vec(env_id, 4), gymnasium.make("CartPole-v1").unwrapped
    obs, _ = envs.reset(seed=0)
    starts = [*map(tuple, obs)]
    for _ in range(100):
        actions = envs.action_space.sample()
        after, reward, terminated, _, infos = envs.step(actions)
        for i in range(4):
            oracle.state, oracle.steps_beyond_terminated = obs[i].astype(float), None
            expected, *outcome, _, _ = oracle.step(int(actions[i]))
            assert [reward[i], terminated[i]] == outcome
            assert (infos.get("final_info", [None] * 4)[i] is not None) == terminated[i]
            np.testing.assert_allclose(
                infos["final_observation"][i] if terminated[i] else after[i], expected, atol=1e-5
            )
        starts += map(tuple, after[terminated])
        obs = after
    assert len(set(starts)) == len(starts) > 10


def test_the_spaces_are_the_scripts_own_to_seed_and_change():
    first, second = (make_cleanrl_vec("Pendulum-v1", 2) for _ in range(2))
    assert (first.reset(seed=5)[0] == second.reset(seed=5)[0]).all()
    assert first.single_action_space.sample() == second.single_action_space.sample()
    assert first.action_space.high.tolist() == [[2], [2]]
    first.single_observation_space.dtype = np.float64
    assert second.single_observation_space.dtype == first.step(np.zeros((2, 1)))[0].dtype == np.float32


def test_the_three_options_match_gymnasiums_wrappers():
    ours = make_cleanrl_vec(
        Counter(50, action_space=UNIT), clip_action=True, normalize_obs=True, normalize_reward=True, gamma=0.9
    )

    class Same(gymnasium.Env):
        observation_space, action_space, count = Counter.observation_space, UNIT, 0

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            self.count += 1
            return np.float32([self.count]), float(action[0]), False, False, {}

    wrappers = gymnasium.wrappers
    theirs = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(Same())), gamma=0.9)
    np.testing.assert_allclose(ours.reset(seed=0)[0][0], theirs.reset()[0], atol=1e-4)
    actions = np.random.default_rng(0).normal(0, 2, (50, 1, 1)).astype(np.float32)
    for action in actions[:-1]:
        (obs, reward, *_), expected = ours.step(action), theirs.step(action[0])
        np.testing.assert_allclose([*obs[0], *reward], np.clip([*expected[0], expected[1]], -10, 10), atol=1e-3)
    infos = ours.step(actions[-1])[-1]
    assert infos["final_info"][0]["episode"]["r"] == pytest.approx(actions.clip(-1, 1).sum(), abs=1e-4)
    assert infos["final_observation"][0] == pytest.approx((50 - ours.obs_rms.mean) / ours.obs_rms.var**0.5, abs=1e-4)


def test_dict_observations_arrive_flat():
    envs = make_cleanrl_vec(Sampled(spaces.Dict(a=spaces.Box(0, 1, (2, 2)), b=spaces.Discrete(2)), UNIT), 3)
    obs, _ = envs.reset(seed=0)
    assert obs.shape == (3, 5) and obs in envs.observation_space


@pytest.mark.parametrize(
    ("actions", "message"), [([7], "action 7"), ([0.5], "action 0.5"), ([[1]], "shape"), (["a"], "numbers")]
)
def test_an_invalid_action_raises(actions, message):
    envs = make_cleanrl_vec("CartPole-v1")
    envs.reset(seed=0)
    with pytest.raises(ValueError, match=message):
        envs.step(actions)
