"""What users have stored keeps opening. See tests/fixtures/README.md."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from training import RELEASED_AGENTS

import tandemrl
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.storage.metrics import read_rows

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
TINY = {"preset": "none", "hidden_sizes": 8, "num_envs": 4, "num_steps": 8, "total_timesteps": 320, "eval_episodes": 3}
REPLAY = {"learning_starts": 64, "batch_size": 8, "train_frequency": 4, "buffer_size": 64}

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")


def copy(name):
    return shutil.copytree(FIXTURES / name, Path("à moi 100%?", name).absolute())


@pytest.mark.parametrize("name", EXPECTED)
def test_each_policy_acts_as_it_did(name):
    actions = tandemrl.load(FIXTURES / name, device="cpu")(torch.tensor(EXPECTED[name]["obs"]))
    torch.testing.assert_close(actions, torch.tensor(EXPECTED[name]["actions"]))


@pytest.mark.parametrize("agent", RELEASED_AGENTS)
@pytest.mark.slow
def test_a_stopped_run_goes_on_to_its_end(agent):
    folder = copy(f"stopped/{agent}")
    before = read_rows(folder / "metrics.jsonl")
    tandemrl.resume(folder)
    rows = read_rows(folder / "metrics.jsonl")
    assert rows[:5] == before and [row["step"] for row in rows] == list(range(32, 321, 32))


def test_a_finished_run_is_scored_reported_repeated_and_extended(capsys):
    folder = copy("run")
    stored = json.loads((folder / "result.json").read_text())["eval"]
    cli.dispatch(["eval", str(folder), "--json", "--device=cpu"])
    assert json.loads(capsys.readouterr().out).items() >= stored.items()
    cli.dispatch(["report", str(folder), "--json"])
    assert json.loads(capsys.readouterr().out)["CartPole-v1"]["groups"][0]["scores"] == [stored["mean"]]
    assert tandemrl.train("dqn", config=folder / "config.toml").eval.mean == stored["mean"]
    tandemrl.resume(folder, total_timesteps=384)
    assert json.loads((folder / "result.json").read_text())["steps"] == 384


def test_a_study_keeps_its_trials_and_takes_more():
    folder = copy("study")
    stored = [json.loads(path.read_text()) for path in sorted(folder.glob("trials/*/trial.json"))]
    summary = json.loads((folder / "study.json").read_text())
    assert tandemrl.train("dqn", config=folder / "best.toml", track=False, device="cpu").eval.mean == summary["score"]
    space = {"learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}}
    search = {"space": space, "trials": 4, "evaluations": 2, "pruner": "none", "finalists": 1, "test_seeds": 1}
    study = tandemrl.tune("dqn", "CartPole-v1", study_dir=folder, track=False, device="cpu", **search | TINY | REPLAY)
    found = [(trial.params, trial.value) for trial in study.optuna.trials]
    assert len(found) == 4 and found[:3] == [(trial["params"], trial["value"]) for trial in stored]
    assert (folder / "report.html").exists()
