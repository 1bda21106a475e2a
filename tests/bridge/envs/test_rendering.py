"""`render` gets the same kind of state on every path."""

import gymnasium
import jax
import numpy as np
import pytest
import torch

import tandemrl
from tandemrl.bridge.envs import forked, gymnasium_api
from tandemrl.experiments.evaluation.evaluator import Evaluator


class Keyed(tandemrl.Env):
    """Keeps a typed key in its state, and a level that starts as a Python int."""

    observation_space = gymnasium.spaces.Box(0, 9, ())
    action_space = gymnasium.spaces.Discrete(2)
    max_episode_steps = 3

    def __init__(self):
        self.seen = []

    def reset(self, key):
        return {"key": key, "level": 0, "row": np.zeros(2)}, 0

    def step(self, key, state, action):
        return tandemrl.Step(state | {"key": key, "level": state["level"] + 0.5}, 0, 0.0, False)

    def render(self, state):
        self.seen.append(state)
        return np.full((4, 4, 3), jax.random.randint(state["key"], (), 0, 256), np.uint8)


def after_a_reset(envs):
    envs.reset(seed=0)
    envs.render()


def film(env, path):
    evaluator = Evaluator(env, 2, torch.device("cpu"))
    evaluator.try_out(film=True)
    evaluator.play_randomly(0, film=True)
    evaluator.write_gif(path)


PATHS = {
    "make_vec": lambda env, _: after_a_reset(tandemrl.make_vec(env, 2)),
    "cleanrl": lambda env, _: after_a_reset(tandemrl.make_cleanrl_vec(env, 2)),
    "gymnasium": lambda env, _: after_a_reset(gymnasium_api.SingleEnv("Keyed", render_mode="rgb_array")),
    "gymnasium vector": lambda env, _: after_a_reset(gymnasium_api.NumpyVectorEnv("Keyed", 2, render_mode="rgb_array")),
    "evaluation": film,
    "check_env": lambda env, _: tandemrl.check_env(env),
}


@pytest.mark.parametrize("path", PATHS)
def test_render_gets_numpy_arrays_and_typed_keys(path, monkeypatch, tmp_path):
    keyed = Keyed()
    env = tandemrl.StickyActions(keyed, 0.1)
    monkeypatch.setattr(forked, "make", lambda env_id: env)
    PATHS[path](env, tmp_path / "play.gif")
    assert keyed.seen
    for state in keyed.seen:
        assert (state["key"].dtype, state["key"].shape) == (jax.random.key(0).dtype, ())
        assert type(state["level"]) is np.float32
        assert type(state["row"]) is np.ndarray and state["row"].flags.writeable
