"""A policy with `initial_carry` keeps its memory wherever it is played."""

import json
import shutil

import pytest
import torch
from probes import Counter, Recall
from torch import nn

import tandemrl
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.evaluation.evaluator import Evaluator
from tandemrl.experiments.evaluation.scoreboard import Scoreboard
from tandemrl.experiments.storage.policy_pickle import pickle_policy

LEARNING = {"num_envs": 32, "num_steps": 8, "memory_size": 8, "learning_rate": 0.01, "total_timesteps": 5120}


class Tally(nn.Module):
    """Plays 1, 2, 3, 4, 1 and so on from the start of each episode. It writes into the carry that it is given."""

    def initial_carry(self, num_envs):
        return {"count": torch.zeros(num_envs, dtype=torch.int64), "unused": (torch.ones(num_envs, 2),)}

    def forward(self, obs, carry):
        action = carry["count"] % 4 + 1
        carry["count"] += 1
        return {"action": action, "carry": carry, "extra": None}


def test_each_episode_starts_from_the_initial_carry():
    assert set(tandemrl.evaluate(Tally(), Counter(3), episodes=2500).returns) == {1 + 2 + 3}


def test_the_memory_lasts_into_the_fused_part_of_an_evaluation(monkeypatch):
    monkeypatch.setattr("tandemrl.experiments.evaluation.evaluator._STEPS_BEFORE_FUSING", 5)
    calls = []
    monkeypatch.setattr(Scoreboard, "add", counting(calls))
    scores = Evaluator(Counter(202), 3, torch.device("cpu")).run(Tally(), seed=0)
    assert scores.returns.tolist() == [50 * 10 + 1 + 2] * 3 and len(calls) < 10


def counting(calls):
    add = Scoreboard.add
    return lambda board, rows: calls.append(add(board, rows))


def test_it_lasts_through_random_actions():
    scores = tandemrl.evaluate(Tally(), Counter(3), episodes=1000, epsilon=0.5)
    assert scores.mean == pytest.approx((6 + 3 * 3.5) / 2, abs=0.3)


def test_half_of_the_protocol_is_named():
    forgetful = type("Forgetful", (Tally,), {"forward": lambda self, obs, carry: torch.ones(len(obs))})
    with pytest.raises(ValueError, match='and the next "carry"'):
        tandemrl.evaluate(forgetful(), Counter())
    with pytest.warns(UserWarning, match="plays without memory"):
        tandemrl.evaluate(lambda obs: {"action": torch.ones(len(obs)), "carry": obs}, Counter())


@pytest.mark.slow
def test_a_users_agent_with_memory_is_scored_loaded_pickled_and_resumed(inline_workers, tmp_path, capsys):
    mine = shutil.copy(find_agent("ppo_rnn").path, "mine.py")
    result = tandemrl.train(mine, "probes:Recall", env_kwargs={"length": 3}, track=False, **LEARNING)
    assert result.eval.mean == 1

    pickle_policy(result.policy, tmp_path / "model.pth")
    for policy in (tandemrl.load(result.run_dir, trust_code=True), torch.load("model.pth", weights_only=False)):
        assert tandemrl.evaluate(policy, Recall(3)).mean == 1
    capsys.readouterr()
    cli.dispatch(["eval", str(result.run_dir), "--json", "--trust-code"])
    assert json.loads(capsys.readouterr().out)["mean"] == 1
    assert tandemrl.resume(result.run_dir, total_timesteps=5376, trust_code=True).eval.mean == 1


@pytest.mark.slow
@pytest.mark.long
def test_a_study_scores_its_trials_with_memory(inline_workers):
    options = {"env_kwargs": {"length": 3}, "track": False, "trials": 1, "pruner": "none", "finalists": 1} | LEARNING
    study = tandemrl.tune("ppo_rnn", "probes:Recall", space={"gamma": [0.95, 0.99]}, **options)
    assert study.score == 1


@pytest.mark.slow
def test_a_tracked_run_has_a_gif_and_a_model_with_its_memory(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    options = {"preset": "none", "num_envs": 4, "num_steps": 8, "total_timesteps": 320, "eval_episodes": 5}
    result = tandemrl.train("ppo_rnn", "CartPoleNoVel-v1", device="cpu", **options)
    assert (result.run_dir / "policy.gif").stat().st_size > 0
    [model] = tmp_path.rglob("MLmodel")
    policy = mlflow.pytorch.load_model(str(model.parent))
    scores = (tandemrl.evaluate(one, "CartPoleNoVel-v1", episodes=20).returns for one in (policy, result.policy))
    assert (next(scores) == next(scores)).all()
