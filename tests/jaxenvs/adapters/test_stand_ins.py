"""The adapters on small stand-ins for their packages, so that these tests need none of them."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from tandemrl.jaxenvs.adapters import mjx
from tandemrl.jaxenvs.adapters.jumanji import Jumanji
from tandemrl.jaxenvs.adapters.pgx import AgainstRandom
from tandemrl.jaxenvs.adapters.physics import ClockedPhysics, Physics
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched


def play(env, actions, num_envs=1):
    """The transitions of envs that all take `actions`."""
    batched = Batched(env, num_envs)
    actions = np.repeat(np.array(actions)[:, None], num_envs, 1)
    return jax.device_get(jax.jit(lambda: jax.lax.scan(batched.step, batched.reset(seed_data(0))[0], actions)[1])())


def record(cls):
    """Makes `cls` a pytree with `replace`, as these packages' states are."""
    cls.replace = replace
    return jax.tree_util.register_dataclass(dataclass(cls))


def spec(shape, dtype, low, high):
    return SimpleNamespace(shape=shape, dtype=np.dtype(dtype), minimum=low, maximum=high)


class Cells:
    """As Jumanji's envs: it pays 10 x row + column, and ends at cell (1, 2) or, by the same flag, after 3 steps."""

    time_limit = 3
    action_spec = spec((2,), np.int32, 0, np.array([1, 2]))
    observation_spec = SimpleNamespace(
        _specs={
            "action_mask": spec((2, 3), bool, 0, 1),
            "step_count": spec((), np.int32, 0, 3),
            "last": SimpleNamespace(_specs={"row": spec((), np.int32, -1, 1)}),
        }
    )

    def reset(self, key):
        return jnp.int32(0), self._timestep(0, jnp.array([-1, 0]), jnp.bool_(False))

    def step(self, count, action):
        done = (action == jnp.array([1, 2])).all() | (count + 1 >= self.time_limit)
        return count + 1, self._timestep(count + 1, action, done)

    def _timestep(self, count, action, done):
        mask = jnp.array([[False, True, True], [True, True, True]]) & (count != 2)
        observation = SimpleNamespace(action_mask=mask, step_count=count, last=SimpleNamespace(row=action[0]))
        reward = jnp.array([10.0, 1.0]) * action
        return SimpleNamespace(observation=observation, reward=reward, discount=1 - done, last=lambda: done, extras={})


def test_jumanji_flattens_a_joint_action_and_tells_the_limit_from_a_true_end():
    env = Jumanji(Cells())
    assert env.action_space == spaces.Discrete(6)
    assert env.observation_space["last_row"] == spaces.Discrete(3, start=-1)
    rows = play(env, [1, 3, 4, 2, 2, 5, 5])
    assert rows.reward[:, 0].tolist() == [1, 10, 11, 2, 2, 12, 12]
    assert rows.terminated[:, 0].tolist() == [False] * 5 + [True] * 2
    assert rows.truncated[:3, 0].tolist() == [False, False, True]
    np.testing.assert_allclose(rows.final_obs["step_count"][:3].ravel(), [1 / 3, 2 / 3, 1])
    assert rows.obs["action_mask"][:2, 0].sum(1).tolist() == [5, 6]  # With none legal, all are allowed.


@record
class Position:
    current_player: Any
    moves: Any
    rewards: Any
    terminated: Any
    truncated: Any
    legal_action_mask: Any
    observation: Any


class Turns:
    """As pgx's games: the players move in the order 0, 1, 1, 0, and a move pays its number from the other player."""

    id = "turns"
    num_players = 2

    def init(self, key):
        no = jnp.bool_(False)
        return Position(jnp.int32(0), jnp.int32(0), jnp.zeros(2), no, no, jnp.arange(4) % 2 == 1, jnp.zeros(2))

    def step(self, position, action, key):
        moves = position.moves + 1
        rewards = jnp.where(jnp.arange(2) == position.current_player, 1.0, -1.0) * action
        player = jnp.array([0, 1, 1, 0, 1])[moves]
        return position.replace(current_player=player, moves=moves, rewards=rewards, terminated=moves == 4)

    def observe(self, position, player):
        return jnp.array([player, position.moves], float)


def test_pgx_plays_random_legal_moves_until_the_agents_turn():
    rows = play(AgainstRandom(Turns()), [3, 3], num_envs=64)
    seat, moves = rows.final_obs["observation"].transpose(2, 0, 1)
    first = seat[0] == 0
    assert 16 < first.sum() < 48 and (seat[0] == seat[1]).all()
    assert (moves[0] == np.where(first, 3, 2)).all() and (moves[1] == 4).all()
    assert not rows.terminated[0].any() and rows.terminated[1].all()
    assert set(rows.reward[0, first]) == {3 - 2, 3 - 4, 3 - 6} and set(rows.reward[1, first]) == {3}
    assert set(rows.reward[0, ~first]) == {3} and set(rows.reward[1, ~first]) == {3 - 1, 3 - 3}


@record
class Body:
    obs: Any
    reward: Any
    done: Any
    metrics: Any
    info: Any


class Model(NamedTuple):
    speed: Any
    start: Any


class Slider:
    """As Playground's envs: it moves at its model's speed, is done from 100 on, and gives NaN for a negative action."""

    action_size = 1
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self):
        self._mjx_model = Model(speed=jnp.float32(1), start=jnp.zeros(1))

    def reset(self, key):
        return self._body(self.mjx_model.start)

    def step(self, state, action):
        return self._body(state.obs["state"] + self.mjx_model.speed * jnp.sqrt(action))

    def _body(self, x):
        return Body({"state": x, "privileged_state": -x}, x[0], (x[0] >= 100) * 1.0, {"x": x[0]}, {})


@pytest.mark.parametrize("repeat", [1, 2])
def test_nan_physics_ends_the_episode_and_reaches_nothing(repeat):
    rows = play(Physics(Slider(), 1000, repeat), np.float32([[1], [-1], [1], [10_000]]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(rows))
    assert rows.terminated[:, 0].tolist() == [False, True, False, True]
    assert rows.info["nan_physics"][:, 0].tolist() == [False, True, False, False]
    assert rows.final_obs["privileged_state"].ravel().tolist() == [-repeat, -repeat, -repeat, -repeat - 100]
    assert rows.reward[1] == 0


def test_a_task_that_rewinds_its_own_clock_ends_there():
    class Clocked(Slider):
        def _body(self, x):
            return super()._body(x).replace(info={"_steps": x[0].astype(int) % 3})

    rows = play(ClockedPhysics(Clocked(), 3, 1, None), np.ones((6, 1), np.float32))
    assert rows.terminated[:, 0].tolist() == [False, False, True] * 2


def test_a_randomiser_draws_a_model_for_each_episode():
    def randomizer(model, keys):
        return model._replace(speed=jax.vmap(jax.random.uniform)(keys)), Model(speed=0, start=None)

    slider = Slider()
    rows = play(Physics(mjx.Randomized(slider, randomizer), 2, 1), np.ones((4, 1), np.float32), num_envs=3)
    np.testing.assert_allclose(rows.reward[1::2], 2 * rows.reward[::2])
    assert len(np.unique(rows.reward[::2])) == 6 and slider.mjx_model.speed == 1
