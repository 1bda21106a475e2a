"""Against Jumanji, pgx and XLand-MiniGrid, which `make test-extras` installs."""

import importlib.util

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from gymnasium import spaces

import tandemrl
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.spaces import space_bounds
from tandemrl.jaxenvs.wrappers.batched import Batched

pytestmark = [
    pytest.mark.skipif(not all(map(importlib.util.find_spec, ["jumanji", "pgx", "xminigrid"])), reason="needs them"),
    pytest.mark.filterwarnings("ignore:pgx.*is played against"),
]
KEY = jax.random.key(0)


def legal_action(env, obs, rng):
    if not isinstance(obs, dict) or "action_mask" not in obs:
        env.action_space.seed(int(rng.integers(2**31)))
        return jnp.asarray(env.action_space.sample())
    mask = np.asarray(obs["action_mask"])
    assert mask.any(-1).all()
    return jnp.asarray((mask * (1 + rng.random(mask.shape))).argmax(-1))


def steps(env, count):
    """Each step of random legal play as its key, state, action and result, with a new episode after each end."""
    reset, step, rng = jax.jit(env.reset), jax.jit(env.step), np.random.default_rng(0)
    state, obs = reset(KEY)
    for key in jax.random.split(KEY, count):
        action = legal_action(env, obs, rng)
        result = step(key, state, action)
        parts = env.observation_space.items() if isinstance(obs, dict) else [(..., env.observation_space)]
        for name, space in parts:
            low, high = space_bounds(space)
            assert all(((low <= seen[name]) & (seen[name] <= high)).all() for seen in (obs, result.obs)), name
        yield key, state, action, result
        state, obs = reset(key) if result.terminated | result.truncated else (result.state, result.obs)


def assert_same(ours, theirs):
    def data(leaf):
        return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf

    jax.tree.map(lambda x, y: np.testing.assert_allclose(data(x), data(y), rtol=1e-5), ours, theirs)


@pytest.mark.parametrize(
    ("name", "kwargs", "joint"),
    [
        ("Snake-v1", {"num_rows": 3, "num_cols": 3}, None),
        ("Tetris-v0", {}, (4, 10)),
        ("Minesweeper-v0", {}, (10, 10)),
        ("TSP-v1", {}, None),
        ("LevelBasedForaging-v0", {"time_limit": 20}, None),
        ("RubiksCube-partly-scrambled-v0", {}, None),
    ],
)
def test_jumanji_steps_equal_the_packages_own(name, kwargs, joint):
    import jumanji

    env, theirs = tandemrl.make(f"jumanji:{name.lower()}", **kwargs), jax.jit(jumanji.make(name, **kwargs).step)
    ends = 0
    for _, state, action, ours in steps(env, 150):
        after, timestep = theirs(state, jnp.array(np.unravel_index(action, joint)) if joint else action)
        assert_same(ours.state, after)
        assert ours.reward == timestep.reward.sum() and (ours.terminated | ours.truncated) == timestep.last()
        for field, value in timestep.observation._asdict().items():
            if field != "step_count" and (field != "action_mask" or value.any()):
                np.testing.assert_array_equal(ours.obs[field].ravel(), value.ravel())
        ends += timestep.last()
    assert ends > 1


def test_jumanji_truncates_at_its_limit_unless_the_end_is_true():
    env = tandemrl.make("jumanji:Snake-v1", time_limit=1)
    state, obs = env.reset(KEY)
    state = state.replace(action_mask=jnp.array([True, False, True, True]))
    legal, illegal = env.step(KEY, state, 0), env.step(KEY, state, 1)
    assert legal.truncated and not legal.terminated and illegal.terminated
    assert obs["step_count"] == 0 and legal.obs["step_count"] == 1


@pytest.mark.parametrize("name", ["2048", "minatar-breakout"])
def test_pgx_steps_for_one_player_equal_the_packages_own(name):
    import pgx

    theirs, ends = jax.jit(pgx.make(name).step), 0
    for key, state, action, ours in steps(tandemrl.make(f"pgx:{name}"), 300):
        after = theirs(state, action, key)
        assert_same(ours.obs, {"observation": after.observation, "action_mask": after.legal_action_mask})
        assert (ours.reward, ours.terminated, ours.truncated) == (after.rewards[0], after.terminated, False)
        ends += after.terminated
    assert ends


def test_pgx_answers_each_move_with_a_legal_one_and_says_so():
    import pgx

    with pytest.warns(UserWarning, match="against a random opponent"):
        env = tandemrl.make("pgx:tic_tac_toe")
    theirs = jax.jit(pgx.make("tic_tac_toe").step)
    outcomes, stones_at_start = set(), set()
    for key, (position, agent), action, ours in steps(env, 300):
        assert position.current_player == agent
        if not position.observation[..., 0].any():
            stones_at_start.add(int(position.observation.sum()))
        after = theirs(position, action, key)
        if not after.terminated:
            (reply,) = np.flatnonzero(ours.obs["observation"][..., 1] & ~position.observation[..., 1])
            assert after.legal_action_mask[reply]
            after = theirs(after, jnp.int32(reply), key)
        assert_same(ours.state.position, after)
        assert (ours.reward, ours.terminated) == (after.rewards[agent], after.terminated)
        assert ours.obs["observation"].reshape(9, 2)[action, 0]  # the agent's view, at the end too
        if ours.terminated:
            outcomes.add(float(ours.reward))
    assert outcomes == {-1, 0, 1} and stones_at_start == {0, 1}


@pytest.mark.parametrize("name", ["backgammon", "leduc_holdem", "sparrow_mahjong"])
def test_pgx_games_with_uneven_turns_stop_at_the_agents(name):
    for _, (position, agent), _, ours in steps(tandemrl.make(f"pgx:{name}"), 200):
        assert position.current_player == agent and not position.terminated
        assert ours.reward == ours.state.position.rewards[agent]


def test_xminigrid_steps_equal_the_packages_own():
    import xminigrid

    theirs, params = xminigrid.make("MiniGrid-EmptyRandom-5x5", max_steps=15)
    step, ends = jax.jit(theirs.step), set()
    for _, state, action, ours in steps(tandemrl.make("xminigrid:MiniGrid-EmptyRandom-5x5", max_steps=15), 600):
        after = step(params, state, action)
        assert_same((ours.obs, ours.reward), (after.observation, after.reward))
        assert ours.terminated == (after.reward > 0) and ours.truncated == (after.last() & (after.reward == 0))
        ends.add((bool(ours.terminated), bool(ours.truncated)))
    assert len(ends) == 3


def test_xland_plays_a_ruleset_that_it_is_given():
    import xminigrid

    name = "XLand-MiniGrid-R1-9x9"
    env = tandemrl.make(f"xminigrid:{name}", ruleset=xminigrid.make(name)[1].ruleset)
    assert env.observation_space == spaces.MultiDiscrete(np.full((5, 5, 2), (13, 12)))
    Batched(env, 2)


@pytest.mark.parametrize("env_id", ["jumanji:Snake-v1", "pgx:2048", "xminigrid:MiniGrid-DoorKey-8x8"])
def test_episodes_start_afresh_and_are_drawn_without_pyplot(env_id):
    from matplotlib import pyplot

    backend = matplotlib.get_backend(auto_select=False)
    batched = Batched(tandemrl.make(env_id), 8)
    state, _ = jax.jit(batched.reset)(seed_data(0))
    frames = [batched.env.render(one) for one in batched.env_states(state, range(8))]
    assert len(np.unique(frames, axis=0)) > 6 and frames[0].dtype == np.uint8 and frames[0].shape[2] == 3
    assert not pyplot.get_fignums() and matplotlib.get_backend(auto_select=False) == backend


@pytest.mark.parametrize(
    ("source", "listing", "refused"),
    [
        ("jumanji", "registered_environments", "Sokoban"),
        ("pgx", "available_envs", "bridge"),
        ("xminigrid", "registered_environments", "XLand"),
    ],
)
def test_every_id_can_be_traced_or_needs_a_download(source, listing, refused):
    for name in getattr(importlib.import_module(source), listing)():
        if name.startswith(refused):
            with pytest.raises(ValueError, match="download"):
                tandemrl.make(f"{source}:{name}")
        else:
            Batched(tandemrl.make(f"{source}:{name}"), 2)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("jumanji:Snake", {}, "Did you mean 'Snake-v1'"),
        ("jumanji:Snake-v1", {"rows": 3}, "Did you mean 'num_rows'"),
        ("jumanji:Snake-v1", {"num_rows": "many"}, "with num_rows='many'"),
        ("jumanji:Snake-v1", {"time_limit": 0}, "time_limit must be an integer"),
        ("pgx:tictactoe", {}, "Did you mean 'tic_tac_toe'"),
        ("pgx:hex", {"sise": 5}, "Did you mean 'size'"),
        ("pgx:bridge_bidding", {}, "downloaded"),
        ("xminigrid:DoorKey-5x5", {}, "Did you mean 'MiniGrid-DoorKey-5x5'"),
        ("xminigrid:MiniGrid-DoorKey-5x5", {"viewsize": 3}, "Did you mean 'view_size'"),
        ("xminigrid:MiniGrid-DoorKey-5x5", {"view_size": 4}, "must be odd"),
    ],
)
def test_bad_input(env_id, kwargs, message):
    with pytest.raises(ValueError, match=message):
        tandemrl.make(env_id, **kwargs)
