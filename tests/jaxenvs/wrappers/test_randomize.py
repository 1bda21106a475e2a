import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import Payer
from rollouts import play

import tandemrl
from tandemrl import Env, Randomize, Step, Wrapper
from tandemrl.jaxenvs.wrappers.rebuild import parameters_of

CLASSIC = "CartPoleNoVel-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"


def test_draws_are_uniform_and_hold_for_one_episode_of_one_env():
    rewards = play(Randomize(Payer(length=2), bonus=(8, 12)), 4, action=0, num_envs=2000).reward
    np.testing.assert_array_equal(rewards[0::2], rewards[1::2])
    np.testing.assert_allclose(np.quantile(rewards, [0, 0.25, 0.5, 0.75, 1]), [8, 9, 10, 11, 12], atol=0.1)
    assert abs(np.corrcoef(rewards[0], rewards[2])[0, 1]) < 0.07


@pytest.mark.parametrize("env_id", [CLASSIC[0], *(pytest.param(id, marks=pytest.mark.slow) for id in CLASSIC[1:])])
def test_a_step_is_that_of_an_env_made_with_the_drawn_values(env_id):
    plain = tandemrl.make(env_id)
    left_out = {"goal_position", "goal_velocity", *["force"] * hasattr(plain, "power")}
    ranges = {name: (usual / 2, usual * 2) for name, usual in parameters_of(plain).items() if name not in left_out}
    env = Randomize(Wrapper(plain), **ranges)
    key, action = jax.random.key(1), jnp.ones(plain.action_space.shape, jnp.int32) * (1 + ("Cart" not in env_id))
    state, _ = jax.jit(env.reset)(key)
    made = tandemrl.make(env_id, **{name: float(value) for name, value in state.parameters.items()})
    stepped = jax.jit(env.step)(key, state, action).state
    np.testing.assert_allclose(stepped.inner, jax.jit(made.step)(key, state.inner, action).state, rtol=1e-4, atol=1e-7)
    np.testing.assert_array_equal(env.render(jax.device_get(state)), made.render(state.inner))


class Pays(Env):
    """Pays `pay()` at each step. Its subclasses compute that from a mass, each in a way that users do."""

    observation_space = spaces.Box(-1, 1, ())
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return 0, 0.0

    def step(self, key, state, action):
        return Step(state, 0.0, self.pay(), False)

    def pay(self):
        return self.mass + self.total


class Derives(Pays):
    def __init__(self, mass=1.0, *, load=0.0):
        self.mass, self.load = mass, load
        self.total = mass + load
        self.observation_space = spaces.Box(np.asarray(-jnp.ones(())), 1)


class HardCoded(Pays):
    def __init__(self):
        self.mass = 1.0
        self.total = self.mass + 10


class Closes(Pays):
    def __init__(self, mass=1.0):
        self.mass = mass
        self.pay = jax.jit(lambda: self.mass + mass + 10)


class Caches(Pays):
    mass = 1.0

    @functools.cached_property
    def total(self):
        return self.mass + 10


@dataclasses.dataclass(frozen=True)
class Frozen(Pays):
    mass: float = 1.0

    def __post_init__(self):
        object.__setattr__(self, "total", self.mass + 10)


class Params(NamedTuple):
    mass: float = 1.0


class HasParams(Pays):
    def __init__(self, params):
        self.params = params

    def pay(self):
        return 2 * self.params.mass + 10


class AddsMass(Wrapper):
    def __init__(self):
        super().__init__(Derives(load=10.0))
        self.extra = self.env.mass

    def step(self, key, state, action):
        return dataclasses.replace(self.env.step(key, state, action), reward=self.env.total + self.extra)


@pytest.mark.parametrize(
    "env", [Derives(load=10.0), HardCoded(), Closes(), Caches(), Frozen(), HasParams(Params()), AddsMass()], ids=type
)
def test_values_that_follow_from_a_parameter_follow_its_draw(env):
    key = jax.random.key(0)
    assert env.step(key, 0, 0).reward == 12
    randomized = Randomize(env, mass=(2.0, 5.0))
    state, _ = randomized.reset(key)
    assert jax.jit(randomized.step)(key, state, 0).reward == pytest.approx(2 * state.parameters["mass"] + 10)
    assert env.step(key, 0, 0).reward == 12


def test_integers_stay_integers_and_one_randomize_may_wrap_another():
    env = Randomize(Randomize(Derives(mass=1), load=(10, 10)), mass=(1, 3))
    assert set(play(env, 1, num_envs=100).reward.ravel()) == {12, 14, 16}


@pytest.mark.slow
def test_the_params_of_a_gymnax_env_are_parameters():
    pytest.importorskip("gymnax")
    env = Randomize(tandemrl.make("gymnax:Pendulum-v1"), g=(2.0, 20.0))
    state, _ = env.reset(key := jax.random.key(0))
    made = tandemrl.make("gymnax:Pendulum-v1", g=float(state.parameters["g"]))
    action = jnp.ones(1)
    np.testing.assert_allclose(jax.jit(env.step)(key, state, action).obs, made.step(key, state.inner, action).obs, 1e-5)


class UsesMath(Derives):
    def __init__(self, mass=1.0):
        self.mass, self.total = mass, math.sqrt(mass)


class Branches(HardCoded):
    def pay(self):
        return 1.0 if self.mass > 1 else 0.0


class Forgets(Pays):
    def __init__(self, load=0.0):
        self.mass = 1.0
        self.total = self.mass + load


class Needs(Pays):
    def __init__(self, config):
        self.mass = self.total = config["mass"]


class Renames(Pays):
    def __init__(self, m=1.0):
        self.mass, self.total = m, m + 10


class InItsBody(Pays):
    mass = 1.0
    total = mass + 10


@pytest.mark.parametrize(
    ("env", "ranges", "message"),
    [
        ("Pendulum-v1", {}, "needs a parameter"),
        ("CartPole-v1", {"gravty": (1, 2)}, "Did you mean 'gravity'"),
        ("Pendulum-v1", {"g": (12, 8)}, "reversed"),
        ("Pendulum-v1", {"g": 9.8}, "must be a pair"),
        ("Pendulum-v1", {"g": (0, math.inf)}, "finite number"),
        ("Pendulum-v1", {"g": (0, 1e39)}, "too large"),
        ("Pendulum-v1", {"m": (0, 1)}, "m must be above 0"),
        ("Pendulum-v1", {"max_episode_steps": (5, 9)}, "time limit must be the same"),
        ("CartPole-v1", {"sutton_barto_reward": (0, 1)}, "holds one number"),
        ("Doors-v0", {"size": (15, 19)}, "sets Doors.observation_space"),
        ("MountainCarContinuous-v0", {"force": (0, 1)}, "Nothing that reset or step returns depends on it"),
        (Payer(), {"mass": (1, 2)}, "Unknown Payer parameter"),
        (Randomize(Payer(), bonus=(0, 1)), {"bonus": (1, 2)}, "Nothing that"),
        (UsesMath(), {"mass": (1, 2)}, "computes self.total from it"),
        (Branches(), {"mass": (1, 2)}, "be tested by `if`"),
        (Forgets(load=3.0), {"mass": (1, 2)}, "gives another self.total"),
        (Needs({"mass": 1.0}), {"mass": (1, 2)}, "Add self.config = config"),
        (Renames(), {"mass": (1, 2)}, "Add self.m = m, and randomise that"),
        (InItsBody(), {"mass": (1, 2)}, r"total = mass \+ 10"),
    ],
)
def test_what_cannot_be_right_is_refused(env, ranges, message):
    with pytest.raises(ValueError, match=message):
        Randomize(tandemrl.make(env) if isinstance(env, str) else env, **ranges)
