"""The games against the `minatar` package, which is installed only to be their oracle."""

from collections import Counter

import jax
import minatar
import numpy as np
import pytest
from minatar_play import play

import tandemrl
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.minatar.seaquest import ENEMY_SLOTS
from tandemrl.jaxenvs.wrappers.batched import Batched

ORIGINALS = {
    "Asterix": "asterix",
    "Breakout": "breakout",
    "Freeway": "freeway",
    "Seaquest": "seaquest",
    "SpaceInvaders": "space_invaders",
}
ENVS, STEPS = 40, 2600


class Scripted:
    """Stands in for the original's generator."""

    def __init__(self, *values):
        self.values = list(values)

    def rand(self, *shape):
        return np.where(self.values.pop(0), 0.01, 0.99)

    def randint(self, low, high=None, size=None):
        value = self.values.pop(0)
        return int(value) % low if high is None else np.array(value) if size else int(value)


def scripted(name, game, draws):
    """Our draws, in the order that the original asks for them."""
    if name == "Breakout":
        return Scripted(draws)
    if name == "Freeway":
        return Scripted(draws.wait, draws.dx < 0)
    if name == "Seaquest":
        enemy = [draws.enemy_dx > 0, draws.enemy_is_sub, draws.enemy_y] * (game.e_spawn_timer == 0)
        return Scripted(*enemy, draws.diver_dx > 0, draws.diver_y)
    return Scripted(*draws)


LATE_STATES = {
    "Asterix": {"top difficulty": lambda g: g.spawn_speed == 1, "every lane taken": lambda g: all(g.entities)},
    "Breakout": {"cleared wall": lambda g: not g.brick_map.any()},
    "Freeway": {"time up": lambda g: g.terminal},
    "Seaquest": {
        "full load": lambda g: g.diver_count == 6,
        "delivered": lambda g: g.diver_count < 0,
        "top difficulty": lambda g: g.e_spawn_speed == 1,
        "crowd": lambda g: len(g.e_fish + g.e_subs) > 16,
    },
    "SpaceInvaders": {"top difficulty": lambda g: g.enemy_move_interval == 6, "landed": lambda g: g.alien_map[9].any()},
}


def rows(tree):
    leaves, structure = jax.tree.flatten(tree)
    return (structure.unflatten(values) for values in zip(*leaves, strict=True))


def assert_equal_play(name, envs, length):
    """Plays beside the original, and requires each step to equal its step. Returns the late states met."""
    starts, played = play(name, envs, length)
    reached = Counter()
    for slot in range(envs):
        start, steps = jax.tree.map(lambda x, slot=slot: x[slot], (starts, played))
        original = minatar.Environment(ORIGINALS[name])
        game = original.env
        game.random = scripted(name, game, start)
        original.reset()
        for index, row in enumerate(rows(steps)):
            original.random, game.random = Scripted(row["sticks"]), scripted(name, game, row["draws"])
            assert original.act(row["action"]) == (row["reward"], row["terminated"]), (slot, index)
            assert np.array_equal(original.state(), row["obs"]), (slot, index)
            reached.update(label for label, holds in LATE_STATES[name].items() if holds(game))
            if row["terminated"]:
                game.random, original.last_action = scripted(name, game, row["reset_draws"]), 0
                original.reset()
                assert np.array_equal(original.state(), row["reset_obs"])
    return reached.keys()


def test_the_first_steps_of_breakout_equal_the_originals():
    assert_equal_play("Breakout", 4, 500)


@pytest.mark.slow
@pytest.mark.parametrize("name", ORIGINALS)
@pytest.mark.long_for("Seaquest", "Asterix", "Freeway")
def test_a_hundred_thousand_steps_equal_the_originals(name):
    reached = assert_equal_play(name, ENVS, STEPS)
    assert reached == LATE_STATES[name].keys()


def test_seaquests_slots_hold_the_most_that_the_original_can_have():
    """The fastest ramp, with every enemy heading one way so that none is turned away, and the player out of reach."""

    class OneWay:
        def rand(self):
            return 0.4

        def randint(self, low, high):
            return 8

    game, most = minatar.Environment("seaquest").env, np.zeros(3, int)
    game.random, game.diver_count, game.sub_x = OneWay(), -1, 0
    for action in [4, 2] * 40 + [3, 1] + [5] * 100 + [1, 3] * 2 + [1] * 2 + [3] + [5] * 100:
        assert not game.act(action)[1]
        most = np.maximum(most, [len(game.e_fish + game.e_subs), len(game.divers), len(game.f_bullets)])
    assert most[0] in (29, 30) and most[0] <= ENEMY_SLOTS
    assert most[1:].tolist() == [2, 2]


@pytest.mark.parametrize(("name", "steps"), [("Asterix", 11), ("Breakout", 0), ("Freeway", 0), ("Seaquest", 31)])
@pytest.mark.slow
def test_our_own_draws_fill_each_cell_as_often_as_the_originals(name, steps):
    """After the first of everything has entered. Space Invaders draws nothing."""
    count, original = 3000, minatar.Environment(ORIGINALS[name])
    original.seed(0)
    theirs = 0
    for _ in range(count):
        original.reset()
        for _ in range(steps):
            original.act(0)
        theirs += original.state() / count

    envs = Batched(tandemrl.make(f"MinAtar/{name}-v0"), count)
    (state, obs), step = jax.jit(envs.reset)(seed_data(0)), jax.jit(envs.step)
    for _ in range(steps):
        state, result = step(state, np.zeros(count, np.int32))
        obs = result.obs
    ours = np.mean(np.asarray(obs), 0)
    pooled = ((ours + theirs) / 2).clip(0, 1)
    assert pooled[pooled < 0.999].max() > 0
    assert (abs(ours - theirs) <= 4.5 * np.sqrt(2 * pooled * (1 - pooled) / count) + 1e-6).all()


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_defaults_and_action_sets_are_the_originals(name):
    original = minatar.Environment(ORIGINALS[name])
    full, minimal = (tandemrl.make(f"MinAtar/{name}-{version}") for version in ("v0", "v1"))
    assert (full.probability, full.max_episode_steps) == (original.sticky_action_prob, None)
    assert full.action_space.n == original.num_actions()
    assert list(minimal.env.actions) == original.minimal_action_set()
    assert list(full.observation_space.shape) == original.state_shape()


@pytest.mark.slow
def test_without_ramping_the_difficulty_stays():
    def level_after_a_step(name, ramping, action, **late):
        game = tandemrl.make(f"MinAtar/{name}-v0", sticky_action_prob=0, difficulty_ramping=ramping)
        key = jax.random.key(0)
        return jax.jit(game.step)(key, game.reset(key)[0]._replace(**late), action).state

    last_alien = {"aliens": np.eye(10, dtype=np.int32)[8] << 5}
    for ramping in (True, False):
        assert level_after_a_step("Asterix", ramping, 0).ramp_steps == ramping
        assert level_after_a_step("Seaquest", ramping, 2, y=1, load=1).level == ramping
        assert level_after_a_step("SpaceInvaders", ramping, 5, **last_alien).march_steps == 12 - ramping
