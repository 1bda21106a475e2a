"""How many of Gymnasium's own envs are open during a run."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from short_runs import lines, same_weights, short

import tandemrl

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

RIG = "gymnasium:Rig-v0"
_ticks = itertools.count()


class Rig(CartPoleEnv):
    """Stands for a simulator with a few licences."""

    licences = 0
    held = 0

    def __init__(self, drifts=False, breaks=False, render_mode=None):
        if Rig.held == Rig.licences:
            raise ConnectionError("No licence is free.")
        Rig.held += 1
        super().__init__()
        self.drifts, self.breaks, self.render_mode = drifts, breaks, render_mode

    def step(self, action):
        if self.breaks:
            raise ConnectionError("The rig broke.")
        self.state[0] += self.drifts * 1e-6 * next(_ticks)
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


def test_no_more_than_num_envs_are_open_and_the_run_is_the_same():
    watched = short("dqn", RIG, eval_every=32, capture_video=True, eval_episodes=13)
    plain = short("dqn", "gymnasium:CartPole-v1", eval_episodes=13)
    same_weights(watched.policy, plain.policy)
    assert lines(watched.run_dir, "charts/episodes")[:3] == lines(plain.run_dir, "charts/episodes")[:3]
    assert tandemrl.resume(watched.run_dir).eval.returns.tolist() == plain.eval.returns.tolist()


def test_the_episodes_of_an_evaluation_do_not_depend_on_its_envs():
    Rig.licences = 10
    scores = [tandemrl.evaluate(lambda obs: obs[:, 2] > 0, RIG, episodes=23, num_envs=n) for n in (None, 3, 1)]
    assert scores[0].lengths.tolist() == scores[1].lengths.tolist() == scores[2].lengths.tolist()
    assert len(set(scores[0].lengths)) > 10


def test_an_env_that_cannot_be_replayed_is_cut_short_with_a_warning():
    with pytest.warns(UserWarning, match="cuts them short"):
        result = short("dqn", RIG, eval_every=64, env_kwargs={"drifts": True})
    assert lines(result.run_dir)[-1]["step"] == 160


@pytest.mark.parametrize("options", [{"num_envs": 3}, {"env_kwargs": {"breaks": True}}])
def test_a_failure_closes_them_all(options):
    with pytest.raises(ConnectionError):
        short("dqn", RIG, **options)
