import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from probes import Counter, Sampled
from rollouts import Gate, play

import tandemrl
from tandemrl import FrameStack


def test_the_stack_is_gymnasiums():
    ours = FrameStack(tandemrl.make("Pendulum-v1"), 3)
    theirs = gymnasium.wrappers.FrameStackObservation(gymnasium.make("Pendulum-v1"), 3)
    assert ours.observation_space == theirs.observation_space

    class Counting(gymnasium.Env):
        observation_space, action_space = Counter.observation_space, spaces.Discrete(2)

        def reset(self, **_):
            self.count = np.zeros(1, np.float32)
            return self.count, {}

        def step(self, action):
            self.count = self.count + 1
            return self.count, 0.0, False, self.count[0] == 4, {}

    theirs = gymnasium.wrappers.FrameStackObservation(Counting(), 3)
    theirs.reset()
    rows = play(FrameStack(Counter(4), 3), 9)
    for obs, final_obs in zip(rows.obs[:, 0], rows.final_obs[:, 0], strict=True):
        expected, _, _, truncated, _ = theirs.step(1)
        np.testing.assert_array_equal(final_obs, expected)
        np.testing.assert_array_equal(obs, theirs.reset()[0] if truncated else expected)


def test_every_kind_of_space_gets_a_leading_axis():
    parts = {
        "choice": spaces.Discrete(4, start=-1),
        "nested": spaces.Dict(choices=spaces.MultiDiscrete([2, 3], np.uint8), bits=spaces.MultiBinary(3)),
        "image": spaces.Box(0, 1, (2, 2), bool),
    }
    env = FrameStack(Sampled(spaces.Dict(parts), spaces.Discrete(2)), 2)
    assert env.observation_space == spaces.Dict(
        choice=spaces.MultiDiscrete([4, 4], start=[-1, -1]),
        nested=spaces.Dict(choices=spaces.MultiDiscrete([[2, 3]] * 2, np.uint8), bits=spaces.MultiBinary((2, 3))),
        image=spaces.Box(0, 1, (2, 2, 2), bool),
    )
    assert play(env, 2).obs["nested"]["bits"].shape == (2, 1, 2, 3)


def test_the_mask_is_the_latest_one():
    obs = play(FrameStack(Gate(), 2), 3, action=0).obs
    assert obs["time"][:, 0].tolist() == [[0, 1], [1, 2], [2, 3]]
    assert obs["action_mask"][:, 0].tolist() == [[1, 1], [1, 0], [1, 1]]


@pytest.mark.parametrize("frames", [0, 1.5, True])
def test_the_count_must_be_a_positive_integer(frames):
    with pytest.raises(ValueError, match="frames must be an integer"):
        FrameStack(Counter(), frames)
