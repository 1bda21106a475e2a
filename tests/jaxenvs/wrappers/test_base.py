import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import Counter

import tandemrl
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.minatar.breakout import Breakout
from tandemrl.jaxenvs.wrappers.base import Wrapper, can_render
from tandemrl.jaxenvs.wrappers.batched import Batched


def play(env, steps=12, limit=5):
    envs = Batched(env, 2, limit)
    run = jax.jit(lambda stream: jax.lax.scan(envs.step, envs.reset(stream)[0], jnp.ones((steps, 2), int))[1])
    return jax.device_get(run(seed_data(0)))


def test_a_bare_wrapper_is_its_env():
    env = tandemrl.make("CartPole-v1", max_episode_steps=7)
    wrapper = Wrapper(env)
    assert (wrapper.observation_space, wrapper.action_space) == (env.observation_space, env.action_space)
    assert wrapper.max_episode_steps == 7
    jax.tree.map(np.testing.assert_array_equal, play(wrapper), play(env))


def test_a_subclass_or_an_instance_replaces_a_space_or_the_limit():
    class Narrow(Wrapper):
        action_space = spaces.Discrete(1)
        max_episode_steps = None

    wrapper = Narrow(tandemrl.make("CartPole-v1"))
    wrapper.observation_space = spaces.Discrete(3)
    assert (wrapper.observation_space.n, wrapper.action_space.n, wrapper.max_episode_steps) == (3, 1, None)


class Inverts:
    def reset(self, key):
        state, obs = super().reset(key)
        return state, ~obs

    def step(self, key, state, action):
        step = super().step(key, state, action)
        return replace(step, obs=~step.obs)


@pytest.mark.parametrize(
    ("base", "arguments"), [(Wrapper, (Breakout(),)), (tandemrl.StickyActions, (Breakout(), 0.0)), (Breakout, ())]
)
def test_a_subclass_that_changes_observations_is_obeyed_across_resets(base, arguments):
    rows = play(Wrapper(type("Inverted", (Inverts, base), {})(*arguments)))
    assert rows.truncated.any()
    assert (rows.obs.mean((2, 3, 4)) > 0.8).all()  # Breakout itself sets under a tenth of its cells


def test_a_wrapper_may_use_a_sampler_that_refuses_the_faster_keys():
    class Lottery(Wrapper):
        def step(self, key, state, action):
            return replace(self.env.step(key, state, action), reward=jax.random.poisson(key, 3.0))

    assert play(Lottery(tandemrl.make("CartPole-v1")), 200).reward.mean() == pytest.approx(3, abs=0.4)


def test_attributes_with_ordinary_names_are_not_read_as_hints():
    class Own(Counter):
        hints = observe = renders = key_impl = costly_reset = inner_state = "mine"

    env = tandemrl.StickyActions(Own(3), 0.0)
    assert not can_render(env)
    assert play(env, 4, limit=None).obs[:, 0, 0].tolist() == [1, 2, 0, 1]


def test_rendering_reaches_through_wrappers_and_survives_pickling():
    env = tandemrl.make("CartPole-v1")
    wrapper = pickle.loads(pickle.dumps(Wrapper(tandemrl.StickyActions(env, 0.1))))
    key = jax.random.key(0)
    assert can_render(wrapper)
    np.testing.assert_array_equal(wrapper.render(wrapper.reset(key)[0]), env.render(env.reset(key)[0]))


def test_only_an_env_can_be_wrapped():
    with pytest.raises(ValueError, match=r"Wrapper wraps an instance of tandemrl\.Env, not 'CartPole-v1'"):
        Wrapper("CartPole-v1")


def test_a_wrapper_that_skips_the_base_constructor_is_told_so():
    class Forgetful(Wrapper):
        def __init__(self, env):
            self.wrapped = env

    for use in (tandemrl.check_env, play):
        with pytest.raises(ValueError, match=r"Forgetful has no env to wrap. Call super\(\).__init__\(env\)"):
            use(Forgetful(Counter(3)))


class Timed(Wrapper):
    def reset(self, key):
        state, obs = self.env.reset(key)
        return {"inner": state, "time": 0}, obs


def test_a_wrapper_with_its_own_state_is_told_what_else_to_override():
    wrapper = Timed(tandemrl.make("CartPole-v1"))
    with pytest.raises(ValueError, match=r"Timed keeps a state of its own.*Override step too"):
        play(wrapper)
    with pytest.raises(ValueError, match=r"^Timed keeps a state of its own.*Override inner_state"):
        Wrapper(wrapper).render(wrapper.reset(jax.random.key(0))[0])


def test_the_wrapped_envs_own_error_is_not_blamed_on_the_wrapper():
    class Broken(Counter):
        def render(self, state):
            raise KeyError("colour")

    wrapper = tandemrl.StickyActions(Broken(3), 0.0)
    with pytest.raises(KeyError, match="colour"):
        wrapper.render(wrapper.reset(jax.random.key(0))[0])
