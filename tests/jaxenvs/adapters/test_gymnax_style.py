"""Envs of the user's own in gymnax's style, and Craftax and POPGym Arcade, which `make test-extras` installs."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces

import tandemrl
from tandemrl.jaxenvs import registry
from tandemrl.jaxenvs.wrappers.base import can_render

KEY = jax.random.key(0)


@dataclass(frozen=True)
class Params:
    pay: float = 1.0
    max_steps_in_episode: int = 3


class Count:
    """It has no base class. Action 1 ends an episode, and so does the limit, by the same flag."""

    default_params = Params()

    def __init__(self, start=0):
        self.start = start

    def reset_env(self, key, params):
        return jnp.float32([self.start]), jnp.int32(0)

    def step_env(self, key, time, action, params):
        done = (action == 1) | (time + 1 >= self.limit(params))
        return jnp.float32([self.start + time + 1]), time + 1, params.pay, done, {"discount": 1 - done}

    def limit(self, params):
        return params.max_steps_in_episode

    def action_space(self, params):
        return SimpleNamespace(n=2)

    def observation_space(self, params):
        return SimpleNamespace(low=0, high=9, shape=(1,))


def rows(envs, actions):
    """The reward, `terminated` and `truncated` of each step."""
    envs.reset(seed=0)
    return [[value.item() for value in envs.step(torch.tensor([action]))[1:4]] for action in actions]


def on_host(state):
    """A state as `render` gets it: NumPy arrays, except for JAX's random keys."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x), state)


@pytest.fixture(autouse=True)
def ids(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    tandemrl.register("Class-v0", Count)
    tandemrl.register("Function-v0", lambda start=0: Count(start))
    tandemrl.register("Pair-v0", lambda start=0: (Count(start), Params(pay=5.0)))


@pytest.mark.parametrize("given", [Count, "Class-v0", "Function-v0", "Pair-v0", Count(4), (Count(4), Params())])
def test_keywords_reach_the_constructor_and_the_params(given):
    built = isinstance(given, Count | tuple)
    env = tandemrl.make(given, pay=2.0, **{} if built else {"start": 4})
    state, obs = env.reset(KEY)
    assert (obs, env.step(KEY, state, 0).reward, env.max_episode_steps) == (4, 2, 3)
    assert env.observation_space == spaces.Box(0, 9, (1,)) and not can_render(env)
    with pytest.raises(ValueError, match="Did you mean 'pay'"):
        tandemrl.make(given, pya=2.0)


def test_the_limit_truncates_unless_the_horizon_is_finite():
    go_on, cut, both = [1, False, False], [1, False, True], [1, True, True]
    assert rows(tandemrl.make_vec(Count()), [0, 0, 0, 0, 0, 1]) == [go_on, go_on, cut, go_on, go_on, both]
    assert rows(tandemrl.make_vec(Count, env_kwargs={"finite_horizon": True}), [0, 0, 0]) == [go_on, go_on, both]


def test_a_limit_kept_on_the_env_truncates_and_an_unread_one_in_the_params_does_not():
    class Own(Count):
        default_params = Params(max_steps_in_episode=1)

        def __init__(self):
            self.start = 0
            self.max_steps_in_episode = 2

        def limit(self, params):
            return self.max_steps_in_episode

    assert rows(tandemrl.make_vec(Own), [0, 0, 1]) == [[1, False, False], [1, False, True], [1, True, False]]


def test_params_are_read_at_each_call():
    env = tandemrl.make(Count)
    env.params = replace(env.params, pay=7.0)
    assert env.step(KEY, jnp.int32(0), 0).reward == 7


def test_what_cannot_work_is_refused():
    class Proxy:
        def __getattr__(self, name):
            return getattr(Count(), name)

    with pytest.raises(ValueError, match="wrapper, which would be bypassed"):
        tandemrl.make(Proxy())
    with pytest.raises(ValueError, match="Cannot make Count with pay='much'"):
        tandemrl.make(Count, pay="much")
    with pytest.raises(ValueError, match="must be an integer"):
        tandemrl.make(Count, max_steps_in_episode=0)


@pytest.mark.parametrize(
    "env_id",
    [
        "craftax.craftax_classic.envs.craftax_symbolic_env:CraftaxClassicSymbolicEnv",
        "craftax.craftax.envs.craftax_symbolic_env:CraftaxSymbolicEnv",
    ],
    ids=["classic", "full"],
)
def test_craftax_steps_as_its_own_and_truncates(env_id):
    pytest.importorskip("craftax")
    env = tandemrl.make(env_id, max_timesteps=4)
    assert env.max_episode_steps == 4 and env.__tandemrl_hints__().costly_reset
    both = jax.jit(lambda key, state: (env.step(key, state, 2), env.env.step_env(key, state, 2, env.params)))
    state = on_host(jax.jit(env.reset)(KEY)[0])
    for key in jax.random.split(KEY, 4):
        ours, (obs, state, reward, done, _) = both(key, state)
        state = on_host(state)
        assert np.array_equal(ours.obs, obs) and ours.reward == reward and not ours.terminated
    assert done and env.render(state).std() > 10


@pytest.mark.parametrize("name", ["CartPoleEasy", "MineSweeperEasy", "SkittlesEasy", "CountRecallEasy"])
def test_popgym_arcade_ends_when_its_own_step_does(name):
    pytest.importorskip("popgym_arcade")
    env = tandemrl.make("popgym_arcade:make", env_id=name, partial_obs=True)
    assert env.observation_space == spaces.Box(0, 255, (128, 128, 3), np.uint8) and env.max_episode_steps is None
    both = jax.jit(lambda key, state: (env.step(key, state, 0), env.env.step_env(key, state, 0, env.params)))
    state, _ = env.reset(KEY)
    for key in jax.random.split(KEY, 1000):
        ours, (obs, state, reward, done, _) = both(key, state)
        assert np.array_equal(ours.obs, obs) and ours.reward == reward and (ours.terminated | ours.truncated) == done
        if done:
            break
    assert done and env.render(jax.device_get(state)).std() > 10
    if name != "SkittlesEasy":  # An idle player only runs out of time, but a pole falls.
        assert ours.terminated == (name == "CartPoleEasy")
