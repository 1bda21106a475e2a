"""Gymnasium's own envs, stepped on the host."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import tandemrl


class Counting(gymnasium.Env):
    """Counts up from a random start, in an array that it reuses."""

    observation_space, action_space = spaces.Box(0, 99, (2,), np.float64), spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, pay=1.0, render_mode=None):
        self.pay, self.render_mode, self.obs = pay, render_mode, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0, self.np_random.random()
        return self.obs, {}

    def step(self, action):
        self.obs[0] += 1
        return self.obs, self.pay, bool(action), False, {}

    def render(self):
        return np.full((8, 8, 3), 60 * self.obs[0], np.uint8)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Counting-v0", Counting, max_episode_steps=3, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)


def test_the_transition_contract_holds(device):
    envs = tandemrl.make_vec("gymnasium:Counting-v0", 2, device=device, env_kwargs={"pay": 2.0})
    policy = lambda obs, carry: {"action": torch.tensor([0, 1], device=device), "carry": carry + 1}  # noqa: E731
    collector = tandemrl.Collector(envs, policy, 6, seed=0, carry=torch.zeros(2))
    batch = collector.collect()
    assert collector.mode == "stepwise" and batch["obs"].dtype == torch.float32
    assert batch["obs"][..., 0].T.tolist() == batch["carry"].T.tolist() == [[0, 1, 2] * 2, [0] * 6]
    assert batch["next_obs"][..., 0].T.tolist() == batch["episode_length"].T.tolist() == [[1, 2, 3] * 2, [1] * 6]
    assert batch["truncated"].T.tolist() == [[False, False, True] * 2, [False] * 6]
    assert batch["terminated"].T.tolist() == [[False] * 6, [True] * 6]
    assert torch.equal(batch["episode_return"], 2.0 * batch["episode_length"])
    assert len(batch["obs"][..., 1].unique()) == 8
    assert torch.equal(envs.reset(seed=0)[0], batch["obs"][0])
    with pytest.raises(ValueError, match="action 2"):
        envs.step([0, 2])
    with pytest.raises(ValueError, match="cannot be fused"):
        tandemrl.Collector(envs, policy, mode="fused")


def test_a_bare_id_goes_to_the_host_with_one_notice_and_trains_there(tmp_path):
    options = {"total_timesteps": 600, "learning_starts": 100, "train_frequency": 1, "num_envs": 2, "batch_size": 16}
    with pytest.warns(UserWarning, match="runs as gymnasium:Counting-v0") as notices:
        result = tandemrl.train(
            "dqn",
            "counting-v0",
            run_dir=tmp_path / "r",
            track=False,
            capture_video=True,
            target_network_frequency=50,
            **options,
        )
    assert sum("runs as" in str(notice.message) for notice in notices) == 1
    assert result.eval.mean == 3 and len(list(tmp_path.glob("r/videos/*.gif"))) == 6
    assert tandemrl.evaluate(tandemrl.load(result.run_dir), "gymnasium:Counting-v0", max_steps=2).mean == 2


def test_tuple_observations_are_flattened():
    obs, _ = tandemrl.make_vec("gymnasium:Blackjack-v1", 3).reset(seed=0)
    assert obs.sum(1).tolist() == [3] * 3


def test_mujoco_steps_as_gymnasium_does():
    pytest.importorskip("mujoco")
    envs, oracle = (
        tandemrl.make_vec("gymnasium:Hopper-v5", env_kwargs={"reset_noise_scale": 0.0}),
        gymnasium.make("Hopper-v5", reset_noise_scale=0.0),
    )
    batch = tandemrl.Collector(envs, lambda obs: torch.rand(1, 3) * 2 - 1, 80, seed=0).collect()[:, 0].cpu()
    oracle.reset(seed=0)
    for row in batch:
        obs, reward, terminated, _, _ = oracle.step(row["action"].numpy())
        np.testing.assert_allclose(
            [*row["next_obs"], row["reward"], row["terminated"]], [*obs, reward, terminated], atol=1e-4
        )
        if terminated:
            oracle.reset()
    assert batch["terminated"].any()


def test_an_integer_beyond_32_bits_is_an_error(monkeypatch):
    monkeypatch.setattr(Counting, "observation_space", spaces.Box(0, 2**40, (2,), np.int64))
    monkeypatch.setattr(Counting, "reset", lambda self, **_: (np.array([1, 2**35]), {}))
    with pytest.raises(ValueError, match=f"{2**35}, beyond 32 bits"):
        tandemrl.make_vec("gymnasium:Counting-v0", 2, device="cpu").reset(seed=0)
