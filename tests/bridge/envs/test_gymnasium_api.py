"""The ids under `tandemrl/`, as Gymnasium and its users see them."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers
from probes import Counter

import tandemrl
from tandemrl.jaxenvs import registry

BUILTIN = [env_id for env_id in registry.env_ids() if registry.is_builtin(env_id)]
pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


def test_each_id_has_its_envs_limit():
    for env_id in BUILTIN:
        spec = gymnasium.spec(registry.gymnasium_id(env_id))
        assert spec.max_episode_steps == tandemrl.make(spec.id).max_episode_steps


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Doors-v0", "MinAtar-Breakout-v1"])
def test_a_single_env_passes_gymnasiums_checker(name):
    env = gymnasium.make(f"tandemrl/{name}", render_mode="rgb_array")
    check_env(env.unwrapped, skip_close_check=True)
    assert env.reset(seed=0)[0] in env.observation_space and env.render().dtype == np.uint8


def test_the_limit_and_parameters_are_the_callers():
    env = gymnasium.make("tandemrl/Doors-v0", size=5, doors=1, max_episode_steps=40)
    assert env.reset(seed=0)[0].shape == (25,)
    assert [env.step(0)[3] for _ in range(40)] == [False] * 39 + [True]


@pytest.fixture
def counter(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {"Counter-v0": lambda: Ending(5)})
    spec = gymnasium.spec("tandemrl/CartPole-v1")
    return gymnasium.envs.registration.EnvSpec(
        "Counter-v0",
        spec.entry_point,
        max_episode_steps=4,
        kwargs={"env_id": "Counter-v0"},
        vector_entry_point=spec.vector_entry_point,
    )


class Ending(Counter):
    """Action 0 ends the episode, so envs end at different times."""

    def step(self, key, state, action):
        step = super().step(key, state, action)
        return tandemrl.Step(step.state, step.obs, step.reward, action == 0, info=step.info)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_autoreset_mode_equals_the_sync_vector_env(counter, mode):
    ours = gymnasium.make_vec(counter, 3, autoreset_mode=mode)
    theirs = gymnasium.make_vec(counter, 3, "sync", {"autoreset_mode": mode})
    assert ours.metadata["autoreset_mode"] is mode
    np.testing.assert_equal(ours.reset(seed=0), theirs.reset(seed=0))
    for actions in np.random.default_rng(0).integers(4, size=(40, 3)):
        (*got, info), (*expected, their_info) = ours.step(actions), theirs.step(actions)
        np.testing.assert_equal(got, expected)
        assert [x.dtype for x in got] == [x.dtype for x in expected]
        for key in ("final_obs", "_final_obs"):
            np.testing.assert_equal(list(info.get(key, [])), list(their_info.get(key, [])))
        valid = their_info.get("_double", np.zeros(3, bool))
        assert (info["_double"] == valid).all() and (info["double"] == their_info.get("double", 0))[valid].all()
        if mode is AutoresetMode.DISABLED and (ended := got[2] | got[3]).any():
            with pytest.raises(gymnasium.error.ResetNeeded):
                ours.step(actions)
            np.testing.assert_equal(*(envs.reset(options={"reset_mask": ended})[0] for envs in (ours, theirs)))


@pytest.mark.skipif(gymnasium.__version__.startswith("1.1."), reason="its DictInfoToList fails on its own statistics")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_standard_vector_wrappers_work(mode):
    envs = gymnasium.make_vec("tandemrl/Pendulum-v1", 2, max_episode_steps=3, autoreset_mode=mode)
    envs = wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(wrappers.ClipAction(envs)))
    envs = wrappers.DictInfoToList(wrappers.NormalizeObservation(envs) if mode == "NextStep" else envs)
    envs.reset(seed=0)
    infos = [info for _ in range(8) for info in envs.step(np.full((2, 1), 9.0, np.float32))[-1]]
    assert [info["episode"]["l"] for info in infos if "episode" in info] == [3] * 4


def test_record_video(tmp_path):
    pytest.importorskip("moviepy")
    env = gymnasium.make("tandemrl/CartPole-v1", render_mode="rgb_array", max_episode_steps=5)
    with gymnasium.wrappers.RecordVideo(env, tmp_path / "videos") as env:
        env.reset(seed=0)
        for action in (0, 1, 0, 1, 0):
            env.step(action)
    assert next((tmp_path / "videos").glob("*.mp4")).stat().st_size > 500


def test_stable_baselines_learns_on_it():
    sb3 = pytest.importorskip("stable_baselines3")
    model = sb3.PPO("MlpPolicy", "tandemrl/CartPole-v1", n_steps=512, seed=0, device="cpu").learn(5000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer][-10:]) > 50
