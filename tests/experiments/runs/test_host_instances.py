"""Gymnasium's own envs during a run: how many are open, and that an evaluation leaves them alone."""

import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from short_runs import REPLAY, RUN, SMALL, lines, same_weights, short

import tandemrl
from tandemrl._errors import InputError

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

RIG = "gymnasium:Rig-v0"


class Rig(CartPoleEnv):
    """Stands for a simulator with a few licences. One that drifts wears with age, and draws from global streams."""

    licences = 0
    held = 0

    def __init__(self, drifts=False, breaks=False, render_mode=None):
        if Rig.held == Rig.licences:
            raise ConnectionError("No licence is free.")
        Rig.held += 1
        super().__init__()
        self.drifts, self.breaks, self.render_mode = drifts, breaks, render_mode
        self.wear = 0.0

    def reset(self, *, seed=None, options=None):
        if self.drifts:
            self.wear += random.random() + np.random.random() + torch.rand(()).item()
        return super().reset(seed=seed)

    def step(self, action):
        if self.breaks:
            raise ConnectionError("The rig broke.")
        self.state[0] += 1e-3 * self.wear
        return super().step(action)

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)

    def close(self):
        Rig.held -= 1


gymnasium.register("Rig-v0", Rig, max_episode_steps=500)


@pytest.fixture(autouse=True)
def all_are_closed():
    Rig.licences = 2
    yield
    assert Rig.held == 0


@pytest.mark.parametrize("licences", [3, 9])
def test_evaluations_and_films_leave_training_as_it_is(licences):
    Rig.licences = licences
    options = {"eval_episodes": 5, "env_kwargs": {"drifts": True}}
    watched = short("dqn", RIG, eval_every=32, capture_video=True, **options)
    plain = short("dqn", RIG, **options)
    same_weights(watched.policy, plain.policy)
    assert lines(watched.run_dir, "charts/episodes")[:3] == lines(plain.run_dir, "charts/episodes")[:3]
    assert len(lines(watched.run_dir, "eval/mean")) == 5


def test_a_simulator_with_one_instance_trains_and_gets_its_final_score():
    Rig.licences = 1
    alone, plain = (short("dqn", env_id, num_envs=1, eval_episodes=13) for env_id in (RIG, "gymnasium:CartPole-v1"))
    assert alone.eval.returns.tolist() == plain.eval.returns.tolist()
    assert tandemrl.resume(alone.run_dir).eval.returns.tolist() == plain.eval.returns.tolist()
    scores = [tandemrl.evaluate(alone.policy, name, episodes=4).lengths for name in (RIG, "gymnasium:CartPole-v1")]
    assert scores[0].tolist() == scores[1].tolist()
    assert len(tandemrl.evaluate(alone.policy, RIG, episodes=4, epsilon=0.5).lengths) == 4
    assert tune(evaluations=1).score > 0


def tune(**options):
    sizes = {"trials": 2, "finalists": 1, "finalist_seeds": 1, "test_seeds": 1, "space": {"gamma": [0.9, 0.99]}}
    return tandemrl.tune("dqn", RIG, **RUN | SMALL | REPLAY | sizes | {"num_envs": 1} | options)


def test_it_is_refused_scores_in_mid_run_at_the_start(tmp_path):
    Rig.licences = 1
    for options in ({"eval_every": 32}, {"capture_video": True}):
        with pytest.raises(InputError, match=r"beside the 1 that training keeps open.*No licence is free"):
            short("dqn", RIG, num_envs=1, **options)
    with pytest.raises(InputError, match="--evaluations 1"):
        tune()
    assert not list(tmp_path.iterdir())


def test_the_episodes_of_an_evaluation_do_not_depend_on_its_envs():
    Rig.licences = 10
    scores = [tandemrl.evaluate(lambda obs: obs[:, 2] > 0, RIG, episodes=23, num_envs=n) for n in (None, 3, 1)]
    assert scores[0].lengths.tolist() == scores[1].lengths.tolist() == scores[2].lengths.tolist()
    assert len(set(scores[0].lengths)) > 10


@pytest.mark.parametrize("options", [{"num_envs": 3}, {"env_kwargs": {"breaks": True}}])
def test_a_failure_closes_them_all(options):
    with pytest.raises(ConnectionError):
        short("dqn", RIG, **options)
