"""Games with turns, against one that is solved exactly."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
from multiplayer import Stones, solved_stones
from short_runs import RUN, edited, lines, short, stored

import tandemrl
from tandemrl.agents import learning, ppo, pqn
from tandemrl.experiments.cli.dispatch import dispatch

pytestmark = pytest.mark.usefixtures("inline_workers")
STONES = "multiplayer:Stones"
GAMMA = 0.9
PILES = torch.arange(1, Stones.most + 1)
POSITIONS = {"pile": PILES, "action_mask": PILES[:, None] > torch.arange(2)}
Q = torch.tensor([[0, -9]] + [[*solved_stones(pile, GAMMA), -9][:2] for pile in PILES.tolist()])
V = Q.amax(1)


def perfect(obs):
    return Q.argmax(1)[obs["pile"].long()]


def perfect_play():
    rollout = tandemrl.Collector(tandemrl.make_vec(Stones(), 16, max_episode_steps=3), perfect, 12, seed=0).collect()
    assert set(rollout["turn_sign"][~rollout["terminated"]].tolist()) == {-1, 1}
    assert (rollout["truncated"] & ~rollout["terminated"]).any()
    rollout["value"] = V[rollout["obs", "pile"].long()]
    return rollout


def test_perfect_play_has_the_solved_values_as_its_returns():
    tandemrl.check_env(Stones())
    rollout = perfect_play()
    advantages = ppo.advantages(rollout, V[rollout["next_obs", "pile"].long()], GAMMA, 0.7)
    torch.testing.assert_close(advantages, torch.zeros_like(advantages))
    returns = pqn.lambda_returns(lambda obs: Q[obs["pile"].long()], rollout, GAMMA, 0.7)
    torch.testing.assert_close(returns, rollout["value"])
    # With values of 0 and λ = 1, only the signs along the game can give its result.
    solved = rollout["value"][0]
    rollout["value"] = torch.zeros(rollout.shape)
    is_whole = rollout["terminated"][:3].any(0)
    torch.testing.assert_close(ppo.advantages(rollout, rollout["value"], GAMMA, 1)[0][is_whole], solved[is_whole])


@pytest.mark.parametrize(("n_step", "compiled"), [(1, False), (2, False), (3, True)])
def test_a_replay_memorys_targets_are_the_solved_values(n_step, compiled):
    replay = tandemrl.ReplayBuffer(1000, n_step=n_step, gamma=GAMMA)
    replay.add(learning.transitions(perfect_play()))
    draw = (tandemrl.jit if compiled else lambda f: f)(lambda: learning.draw_batches(replay, (1, 500), GAMMA))
    batch = draw()
    targets = batch["reward"] + batch["discount"] * V[batch["next_obs", "pile"].long()]
    torch.testing.assert_close(targets, V[batch["obs", "pile"].long()])


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["dqn", "pqn", "ppo", "rainbow"])
@pytest.mark.long_for("pqn", "rainbow")
def test_agents_learn_the_solved_game(agent):
    options = {"total_timesteps": 40_000, "num_envs": 32, "num_steps": 8, "hidden_sizes": (32,), "gamma": GAMMA}
    replay = {"learning_starts": 1000, "train_frequency": 16, "n_step": 1}
    own = {"dqn": replay, "rainbow": replay | {"v_min": -1.5, "v_max": 1.5}, "pqn": {"q_lambda": 0.0, "end_e": 0.5}}
    options |= own.get(agent, {"ent_coef": 0.01}) | {"learning_rate": 0.005, "anneal_lr": True, "whole_rounds": True}
    policy = tandemrl.train(agent, STONES, self_play=True, jit=True, **RUN | options).policy
    torch.testing.assert_close(Q[PILES, policy(POSITIONS)], V[1:], rtol=0, atol=0.03)
    if agent != "ppo":
        legal = POSITIONS["action_mask"]
        torch.testing.assert_close(policy.q(POSITIONS)[legal], Q[1:][legal], rtol=0, atol=0.05)


def test_a_policy_is_scored_in_both_seats():
    class Two(Stones):
        def reset(self, key):
            return (2, super().reset(key)[0][1]), self.observed(2)

    def take(count):
        return lambda obs: obs["pile"].long().clamp(max=count) - 1

    match = tandemrl.evaluate(take(2), Two(), episodes=6, opponent=take(1), opening_moves=0)
    assert match.returns.tolist() == [0.75, 1] * 3
    at_random = tandemrl.evaluate(take(2), Two(), episodes=400).returns
    assert set(at_random[::2]) == {0.75}
    assert set(at_random[1::2]) == {-0.75, 1}
    assert abs(at_random[1::2].mean() - 0.125) < 0.2
    opened = tandemrl.evaluate(take(2), Two(), episodes=40, opponent=take(1), opening_moves=1).returns
    assert set(opened[::2]) == {0.75, -1}


@pytest.mark.slow
def test_runs_studies_and_reports_use_the_opponent(capsys):
    short("pqn", STONES, self_play=True, run_dir="old")
    result = short("ppo", STONES, self_play=True, opponent="old", run_dir="new", eval_every=80, eval_episodes=20)
    summary = stored(result.run_dir)["eval"]
    assert (summary["opponent"], stored(Path("old"))["eval"]["opponent"]) == (str(Path("old").resolve()), "random")
    assert (summary["wins"], summary["losses"]) == ((result.eval.returns > 0).sum(), (result.eval.returns < 0).sum())
    assert summary["wins"] + summary["draws"] + summary["losses"] == 20
    assert stored(result.run_dir)["best"]["selected"]["opponent"] == summary["opponent"]
    assert not lines(result.run_dir, "charts/episodic_return")
    assert Path("new/policy.gif").exists()

    def scored(*flags):
        capsys.readouterr()
        dispatch(["eval", "new", "--trust-code", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    assert scored() == scored("--opponent", "old") == summary
    assert scored("--opponent", "random")["opening_moves"] == 0
    dispatch(["report", "old", "new", "--json"])
    assert f"{STONES} against old" in capsys.readouterr().out

    options = {"total_timesteps": 64, "num_envs": 4, "num_steps": 8, "trials": 2, "study_dir": "study"}
    tandemrl.tune("pqn", STONES, self_play=True, opponent="old", space={"gamma": [0.5, 0.9]}, **RUN | options)
    best = tomllib.loads(Path("study/best.toml").read_text())
    assert (best["self_play"], best["opponent"]) == (True, summary["opponent"])


def test_an_opponent_runs_no_code_but_the_runs_own():
    mine = edited(("gamma: float = 0.99", "gamma: float = 0.9"))
    tandemrl.train(mine, STONES, self_play=True, run_dir="theirs", total_timesteps=32, num_envs=2, **RUN)
    with pytest.raises(ValueError, match="would run its agent file"):
        short("dqn", STONES, self_play=True, opponent="theirs")


@pytest.mark.parametrize(
    ("agent", "env_id", "options", "message"),
    [
        ("dqn", "CartPole-v1", {"self_play": True}, "has no turns"),
        ("dqn", "multiplayer:Relay", {"self_play": True}, "has no turns"),
        ("dqn", "CartPole-v1", {"opponent": "random"}, "has no turns"),
        ("dqn", STONES, {}, "needs --self-play"),
        ("ppo_rnn", STONES, {"self_play": True}, "cannot learn by self-play"),
        ("dqn", STONES, {"self_play": True, "frame_stack": 2}, "mix the two players"),
        ("dqn", STONES, {"self_play": True, "action_repeat": 2}, "mix the two players"),
        ("dqn", STONES, {"self_play": True, "opponent": "nowhere"}, "nowhere"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(agent, env_id, options, message):
    with pytest.raises(ValueError, match=message):
        short(agent, env_id, **options)
    assert not list(Path().iterdir())
