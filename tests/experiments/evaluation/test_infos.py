"""An env's infos, in training and in evaluation."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from short_runs import lines, short, stored

import tandemrl
from tandemrl.experiments.evaluation.infos import InfoTally

BOX = spaces.Box(0.0, 9.0, (1,))


class Walk(tandemrl.Env):
    """Episodes of four steps. Action 1 at the second step is a success, which only that step reports."""

    observation_space = BOX
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        time = state[0] + 1
        info = {"is_success": (time == 2) * (action == 1) * 1.0, "late": time == 3, "cost": {"time": time}}
        return tandemrl.Step(state + 1, state + 1, 0.0, time == 4, info=info | {"map": jnp.zeros(3)})


class HostWalk(gymnasium.Env):
    """`Walk`, whose flags are there only when they are true."""

    observation_space = BOX
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        flags = {"is_success": self.time == 2 and action == 1, "late": self.time == 3}
        info = {name: flag for name, flag in flags.items() if flag} | {"cost": {"time": self.time}}
        return np.float32([self.time]), 0.0, self.time == 4, False, info | {"map": np.zeros(3), "name": "walk"}


gymnasium.register("HostWalk-v0", HostWalk)
ENVS = [f"{__name__}:Walk", "gymnasium:HostWalk-v0"]


@pytest.mark.parametrize("env_id", ENVS)
def test_an_evaluation_counts_its_own_episodes_alone(env_id):
    """Of 13 episodes, the first of Gymnasium's ten envs plays two. Its others play on, and do not count."""
    scores = tandemrl.evaluate(lambda obs: (torch.arange(len(obs)) == 0).long(), env_id, episodes=13)
    successes = 2 if env_id.startswith("gymnasium") else 1
    assert scores.info == {"cost/time": 2.5, "is_success": successes / 13, "late": 1.0}


@pytest.mark.usefixtures("inline_workers", "no_pictures")
@pytest.mark.parametrize("env_id", ENVS)
def test_a_run_logs_them(env_id, capsys):
    """Rollouts of three steps end between a flag and the end of its episode, and so does the checkpoint."""
    options = {"num_steps": 3, "total_timesteps": 1200, "start_e": 1.0, "end_e": 1.0, "train_frequency": 600}
    folder = short("dqn", env_id, callback=lambda progress: progress.step == 6, **options).run_dir
    tandemrl.resume(folder, trust_code=True)
    assert {row["env/late"] for row in lines(folder, "env/late")} == {1.0}
    rows = lines(folder, "env/is_success")
    share = np.average([row["env/is_success"] for row in rows], weights=[row["charts/episodes"] for row in rows])
    assert share == pytest.approx(0.5, abs=0.1)
    assert np.mean([row["env/cost/time"] for row in lines(folder, "env/cost/time")]) == pytest.approx(2.5, abs=0.01)
    assert lines(folder)[-1]["eval/env/cost/time"] == stored(folder)["eval"]["info"]["cost/time"] == 2.5
    assert "cost/time 2.5" in capsys.readouterr().out


@given(arrays(bool, (2, 12, 3)), st.integers(1, 12))
def test_a_flag_is_the_share_of_episodes_however_the_steps_are_cut(drawn, length):
    flag, ended = drawn
    episodes = [part.any() for env in range(3) for part in np.split(flag[:, env], ended[:, env].nonzero()[0] + 1)[:-1]]
    tally = InfoTally(3)
    means = []
    for flags, ends in zip(torch.tensor(flag).split(length), torch.tensor(ended).split(length), strict=True):
        tally.observe({"flag": flags}, ends)
        means += tally.take().values()
    assert sum(mean.weight for mean in means) == len(episodes)
    assert sum(mean.value * mean.weight for mean in means) == pytest.approx(sum(episodes))
