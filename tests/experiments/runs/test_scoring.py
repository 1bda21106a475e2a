"""`eval_every`, the best policy, and the user's callback."""

import json
import random

import numpy as np
import pytest
import torch
from short_runs import RUN, lines, same_weights, short, stored

import tandemrl
from tandemrl._errors import InputError
from tandemrl.experiments.cli import dispatch as cli

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

# On probes:Payer, an episode of one step pays the action. This agent's action rises to 0.5 at step 50, and then falls.
PEAKING = """
from dataclasses import dataclass
import torch, tandemrl
from toy_agent import Constant

@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = 1
    total_timesteps: int = 100
    num_envs: int = 1

def train(config, envs, state=None):
    policy = Constant()
    for step in range(state["step"] if state else 0, config.total_timesteps + 1, 10):
        policy.value.fill_(0.5 - abs(step - 50) / 100)
        yield tandemrl.Progress(step=step, updates=0, metrics={}, policy=policy, state_dict=lambda: {"step": step})
"""


@pytest.fixture
def peaking(tmp_path):
    (tmp_path / "peaking.py").write_text(PEAKING)
    return lambda **options: tandemrl.train("peaking.py", "probes:Payer", **RUN | options)


def per_step(row):
    return pytest.approx(row["eval/mean"] / row["eval/mean_length"], abs=1e-6)


def test_scores_are_logged_and_the_best_policy_is_kept(peaking, capsys):
    result = peaking(eval_every=25)
    scores = {row["step"]: per_step(row) for row in lines(result.run_dir, "eval/mean")}
    assert scores == {30: 0.3, 50: 0.5, 80: 0.2, 100: 0.0}
    best = stored(result.run_dir)["best"]
    assert (best["step"], best["eval"]["reward_per_step"]) == (50, pytest.approx(0.5))
    assert best["eval"]["seed"] == stored(result.run_dir)["eval"]["seed"] != best["selected"]["seed"]
    assert lines(result.run_dir)[-1]["best/mean"] == best["eval"]["mean"]
    assert tandemrl.load(result.run_dir, best=True, trust_code=True).value == 0.5
    assert tandemrl.load(result.run_dir, trust_code=True).value == result.policy.value == 0.0
    assert "Best        step 50" in capsys.readouterr().out
    cli.main(["eval", str(result.run_dir), "--best", "--trust-code", "--json"])
    assert json.loads(capsys.readouterr().out) == best["eval"]


def test_the_last_policy_competes_too(peaking):
    assert stored(peaking(eval_every=30, total_timesteps=40).run_dir)["best"]["step"] == 40


def test_the_best_policy_survives_a_resume(peaking):
    folder = peaking(eval_every=10, callback=lambda progress: progress.step == 70).run_dir
    assert stored(folder)["steps"] == 70
    assert [row["step"] for row in lines(folder, "eval/mean")] == list(range(10, 71, 10))
    tandemrl.resume(folder, trust_code=True)
    assert (stored(folder)["steps"], stored(folder)["best"]["step"]) == (100, 50)


def test_a_run_without_eval_every_has_no_best(peaking):
    folder = peaking().run_dir
    assert "best" not in stored(folder)
    with pytest.raises(InputError, match="only a run with --eval-every"):
        tandemrl.load(folder, best=True, trust_code=True)


class Noisy(torch.nn.Sequential):
    """An encoder that draws from every global generator, and changes a buffer whenever it is called."""

    def __init__(self, space):
        super().__init__(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2))
        self.register_buffer("calls", torch.zeros(()))
        random.seed(0)
        np.random.seed(0)

    def forward(self, obs):
        self.calls += 1
        return super().forward(obs) * (1 + random.random() + np.random.rand() + self.calls / 1000 + torch.rand(()))


@pytest.mark.filterwarnings("ignore:Collecting step by step")
@pytest.mark.parametrize(
    ("agent", "env_id", "options"),
    [
        ("dqn", "gymnasium:CartPole-v1", {"network": Noisy}),
        pytest.param("ppo_rnn", "CartPoleNoVel-v1", {"jit": True}, marks=pytest.mark.slow),
        pytest.param("sac", "Pendulum-v1", {"normalize_obs": True}, marks=pytest.mark.slow),
    ],
)
def test_evaluating_does_not_change_the_run(agent, env_id, options):
    plain, watched = (short(agent, env_id, eval_every=every, **options) for every in (None, 40))
    same_weights(plain.policy, watched.policy)
    assert lines(plain.run_dir)[:-1] == [row for row in lines(watched.run_dir) if "eval/mean" not in row]
    assert len(lines(watched.run_dir, "eval/mean")) == 4
    assert plain.eval.returns.tolist() == watched.eval.returns.tolist()


def test_a_callback_sees_each_report_with_its_scores(peaking):
    seen = {}
    peaking(eval_every=50, callback=lambda progress: seen.setdefault(progress.step, progress.metrics))
    assert list(seen) == list(range(0, 101, 10))
    assert [step for step, metrics in seen.items() if "eval/mean" in metrics] == [50, 100]


@pytest.mark.parametrize(("answer", "steps"), [(True, 0), (np.True_, 0), (torch.tensor(True), 0), (7, 100)])
def test_only_true_stops_a_run(peaking, answer, steps):
    assert stored(peaking(callback=lambda progress: answer).run_dir)["steps"] == steps


def test_a_callback_that_raises_loses_no_training(peaking, tmp_path):
    with pytest.raises(ZeroDivisionError):
        peaking(callback=lambda progress: 1 / (progress.step - 60), run_dir="run")
    assert torch.load(tmp_path / "run/checkpoint.pt")["step"] == 60


def test_a_callback_stops_each_seed_alone(peaking):
    stops = iter([False, True, False, False, True])
    results = peaking(seeds=[1, 2], callback=lambda progress: next(stops))
    assert [stored(result.run_dir)["steps"] for result in results] == [10, 20]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callback": [print]}, "takes one Progress"),
        ({"callback": lambda: None}, "takes one Progress"),
        ({"callback": print, "seeds": [1, 2], "jobs": 2}, "cannot go with jobs="),
    ],
)
def test_a_callback_that_cannot_be_called_is_refused(peaking, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        peaking(**options)
    assert not (tmp_path / "runs").exists()
