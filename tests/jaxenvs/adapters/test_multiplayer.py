"""Against JaxMARL and pgx themselves, which `make test-multiplayer` installs."""

import importlib
import importlib.util
import json

import jax
import numpy as np
import pytest
from short_runs import short

import tandemrl
from tandemrl.experiments.cli.dispatch import dispatch
from tandemrl.jaxenvs.wrappers.legal import legal_actions

pytestmark = [
    pytest.mark.skipif(not all(map(importlib.util.find_spec, ["jaxmarl", "pgx"])), reason="needs them"),
    pytest.mark.filterwarnings("ignore:pgx.*is played against", "ignore::DeprecationWarning"),
]
KEY = jax.random.key(0)
TEAMS = [
    ("MPE_simple_spread_v3", {}),
    ("HeuristicEnemySMAX", {"num_allies": 3, "num_enemies": 3}),
    ("overcooked", {"max_steps": 20}),
    *(
        pytest.param(*case, marks=pytest.mark.long)
        for case in [
            ("MPE_simple_spread_v3", {"action_type": "Continuous"}),
            ("MPE_simple_reference_v3", {}),
            ("HeuristicEnemySMAX", {"max_steps": 3}),
            ("overcooked_v2", {"max_steps": 20}),
        ]
    ),
]


@pytest.mark.parametrize(("name", "kwargs"), TEAMS)
def test_an_episode_is_jaxmarls_own(name, kwargs):
    env, theirs = tandemrl.make(f"jaxmarl:{name}", **kwargs), importlib.import_module("jaxmarl").make(name, **kwargs)
    legal, step_of_ours = legal_actions(env), jax.jit(env.step)
    env.action_space.seed(0)

    def stacked(by_agent):
        return np.stack([by_agent[agent] for agent in theirs.agents])

    state, obs = env.reset(KEY)
    _, their_state = theirs.reset(KEY)
    for length, key in enumerate(jax.random.split(KEY, env.max_episode_steps), 1):
        drawn = np.stack([env.action_space.sample() for _ in theirs.agents])
        action = jax.vmap(legal.sample)(jax.random.split(key, env.num_agents), obs) if legal else drawn
        step = step_of_ours(key, state, action)
        seen, their_state, rewards, dones, _ = theirs.step_env(
            key, their_state, dict(zip(theirs.agents, action, strict=True))
        )
        state, obs = step.state, step.obs
        np.testing.assert_allclose(obs["observation"] if legal else obs, stacked(seen), atol=1e-4)
        np.testing.assert_allclose(step.reward, stacked(rewards), atol=1e-4)
        assert dones["__all__"] == (step.terminated.all() | step.truncated)
        assert step.truncated == (length == env.max_episode_steps)
        if legal:
            np.testing.assert_allclose(obs["privileged_state"][1], seen["world_state"], atol=1e-4)
            np.testing.assert_array_equal(obs["action_mask"], stacked(theirs.get_avail_actions(their_state)))
            np.testing.assert_array_equal(step.terminated, stacked(dones))
        if dones["__all__"]:
            break
    assert dones["__all__"]
    assert len(np.unique(env.render(jax.device_get(state)))) > 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("MPE_simple_v3", {}),
        ("MPE_simple_spread_v3", {"privileged_state": True}),
        ("HeuristicEnemySMAX", {"scenario": "3m"}),
        ("overcooked", {"layout": "coord_ring", "shaping": 1}),
        ("overcooked_v2", {"layout": "coord_ring"}),
    ],
)
def test_teams_keep_the_contract(name, kwargs):
    env = tandemrl.make(f"jaxmarl:{name}", **kwargs)
    assert env.num_agents == len(env.env.agents)
    tandemrl.check_env(env)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("MPE_simple_tag_v3", "opposed goals"),
        ("smax", "HeuristicEnemySMAX"),
        ("MPE_simple_speaker_listener_v4", "unlike"),
    ],
)
def test_agents_that_cannot_share_a_policy_are_refused(name, reason):
    with pytest.raises(ValueError, match=reason):
        tandemrl.make(f"jaxmarl:{name}")


@pytest.mark.parametrize("name", ["tic_tac_toe", pytest.param("backgammon", marks=pytest.mark.long)])
def test_a_games_rewards_and_turns_are_pgxs_own(name):
    env, game = tandemrl.make(f"pgx:{name}", self_play=True), importlib.import_module("pgx").make(name)
    ours, theirs, sample = jax.jit(env.step), jax.jit(game.step), jax.jit(legal_actions(env).sample)
    for key in jax.random.split(KEY, 6):
        (state, obs), position = env.reset(key), game.init(key)
        while not position.terminated:
            key, mover = jax.random.fold_in(key, 0), position.current_player
            assert env.player_to_move(state) == mover
            step, position = ours(key, state, sample(key, obs)), theirs(position, sample(key, obs), key)
            state, obs = step.state, step.obs
            assert (step.reward, step.terminated) == (position.rewards[mover], position.terminated)
            np.testing.assert_array_equal(obs["observation"], position.observation)


@pytest.mark.usefixtures("inline_workers")
def test_a_self_play_run_meets_one_that_learned_against_random_moves(capsys):
    short("pqn", "pgx:tic_tac_toe", run_dir="plain")
    short("dqn", "pgx:tic_tac_toe", run_dir="self", self_play=True)
    for ours, theirs in (("self", "plain"), ("plain", "self")):
        capsys.readouterr()
        dispatch(["eval", ours, "--opponent", theirs, "--episodes", "50", "--json"])
        summary = json.loads(capsys.readouterr().out)
        assert summary["wins"] + summary["draws"] + summary["losses"] == 50
        assert summary["mean"] == pytest.approx((summary["wins"] - summary["losses"]) / 50)
    with pytest.raises(ValueError, match="two players"):
        short("dqn", "pgx:2048", self_play=True)
