"""The two transforms, and all the wrappers together."""

import itertools
import operator
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import Counter
from rollouts import play

import tandemrl
from tandemrl import ActionRepeat, FrameStack, Randomize, TransformObservation, TransformReward
from tandemrl.jaxenvs.wrappers.base import can_render


def test_first_and_final_observations_are_transformed():
    space = spaces.Dict(next=spaces.Box(1, 9, ()))
    rows = play(TransformObservation(Counter(2), lambda obs: {"next": obs[0] + 1}, space), 3)
    assert rows.obs["next"][:, 0].tolist() == [2, 1, 2]
    assert rows.final_obs["next"][:, 0].tolist() == [2, 3, 2]


def test_a_reward_is_transformed_where_the_wrapper_stands():
    assert play(TransformReward(ActionRepeat(Counter(6), 3), jnp.square), 2, action=2).episode_return[1] == 72
    assert play(ActionRepeat(TransformReward(Counter(6), jnp.square), 3), 2, action=2).episode_return[1] == 24


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TransformObservation(Counter(), lambda obs: obs[0]), r"has shape \(\), but should have shape \(1,\)"),
        (lambda: TransformObservation(Counter(), np.asarray), "Use jax.numpy"),
        (lambda: TransformReward(Counter(), lambda reward: min(reward, 1)), "jnp.minimum"),
        (lambda: TransformReward(Counter(), 0.1), "takes a function"),
    ],
)
def test_a_function_that_does_not_fit_is_refused_at_once(build, message):
    with pytest.raises(ValueError, match=message):
        build()


WRAPPERS = [
    partial(FrameStack, frames=2),
    partial(ActionRepeat, repeats=3),
    partial(TransformObservation, function=operator.neg),
    partial(TransformReward, function=operator.abs),
    partial(Randomize, g=(8.0, 12.0)),
]


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(1, 5))])
def test_wrappers_compose_render_and_pickle(first):
    env = tandemrl.make("PendulumNoVel-v1")
    for wrap in itertools.islice(itertools.cycle(WRAPPERS), first, first + 5):
        env = wrap(env)
    env = pickle.loads(pickle.dumps(env))
    assert can_render(env)
    assert env.max_episode_steps == 67
    tandemrl.check_env(env)


def test_wrappers_cannot_render_an_env_that_cannot():
    assert not can_render(FrameStack(Randomize(ActionRepeat(Counter(3, terminates=True), 2), length=(2, 5)), 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: TransformObservation(FrameStack(ActionRepeat(env, 2), 2), jnp.logical_not),
        lambda env: TransformReward(ActionRepeat(TransformObservation(env, jnp.logical_not), 2), jnp.sign),
    ],
)
def test_the_hint_for_observing_changes_nothing(wrap):
    class Unhinted(tandemrl.Wrapper):
        def reset(self, key):
            return self.env.reset(key)

    env = wrap(tandemrl.make("MinAtar/Breakout-v1"))
    assert env.__tandemrl_hints__().observe and not Unhinted(env).__tandemrl_hints__().observe
    jax.tree.map(np.testing.assert_array_equal, *(play(each, 12, num_envs=3, limit=4) for each in (env, Unhinted(env))))
