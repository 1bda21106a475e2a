import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch
from PIL import Image

import tandemrl
from tandemrl._errors import InputError
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.storage.metrics import read_rows

SHORT = {"total_timesteps": 1500, "learning_starts": 500, "num_envs": 4, "num_steps": 16, "eval_episodes": 5}
NETWORK = """
import torch

class Scaled(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Linear(space.shape[0], 16)
        self.register_buffer("scale", torch.rand(space.shape) + 0.5)

    def forward(self, obs):
        return self.layer(obs * self.scale).relu()
"""
TRAIN = """
import sys, torch, tandemrl
from scaled_net import Scaled
result = tandemrl.train("mine.py", "Pendulum-v1", network=Scaled, run_dir="run", batch_size=8, **{options})
obs = torch.randn(7, 3)
torch.save((obs, result.policy(obs).detach()), "actions.pt")
assert not {{"mlflow", "matplotlib"}} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "première run"
    return tandemrl.train("dqn", "CartPole-v1", seed=3, run_dir=folder, track=False, device="cpu", **SHORT)


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """A folder in which another process, a script without a main guard, trained the user's own code with tracking."""
    folder = tmp_path_factory.mktemp("tracked")
    shutil.copy(find_agent("sac").path, folder / "mine.py")
    (folder / "scaled_net.py").write_text(NETWORK)
    (folder / "script.py").write_text(TRAIN.format(options=SHORT | {"learning_starts": 1400, "device": "cpu"}))
    done = subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "MLflow" not in done.stderr, done.stderr
    assert done.stdout.count("Training mine on Pendulum-v1: no preset") == 1
    assert all(word in done.stdout for word in ("compile", "collect", "learn", "steps/s"))
    assert "\r" not in done.stdout and "\x1b" not in done.stdout
    return folder


def rows_without_speed(folder):
    return [row | {"charts/SPS": None} for row in read_rows(folder / "metrics.jsonl")]


def test_the_run_folder(run):
    names = {"config.toml", "metrics.jsonl", "checkpoint.pt", "result.json", "curve.png", "policy.gif"}
    assert {path.name for path in run.run_dir.glob("[!.]*")} == names
    result = json.loads((run.run_dir / "result.json").read_text())
    assert [result[key] for key in ("agent", "env_id", "seed", "mlflow_run_id")] == ["dqn", "CartPole-v1", 3, None]
    assert 1500 <= result["steps"] < 1564 and result["updates"] > 0
    assert result["eval"]["episodes"] == 5 and result["eval"]["mean"] == run.eval.mean and result["eval"]["seed"] != 3
    assert min(result["timing"].values()) > 0 and sum(result["timing"].values()) < result["seconds"]
    config = tomllib.loads((run.run_dir / "config.toml").read_text())
    assert config.keys() > find_agent("dqn").options.keys() and config["preset"] == "CartPole-v1"
    rows = read_rows(run.run_dir / "metrics.jsonl")
    assert rows[-1]["step"] == result["steps"] and rows[-1]["eval/mean"] == run.eval.mean
    assert torch.load(run.run_dir / "checkpoint.pt", weights_only=True)["format_version"] == 1
    with Image.open(run.run_dir / "policy.gif") as gif, Image.open(run.run_dir / "curve.png") as curve:
        assert gif.n_frames > 3 and curve.width > 300


def test_config_toml_repeats_the_run_and_another_seed_does_not(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    again = tandemrl.train("dqn", config=run.run_dir / "config.toml")
    other = tandemrl.train("dqn", config=run.run_dir / "config.toml", seed=4)
    assert torch.get_num_threads() == threads
    assert os.listdir() == ["runs"] and again.run_dir.name.startswith("CartPole-v1-dqn-3-")
    assert (again.run_dir / "config.toml").read_text() == (run.run_dir / "config.toml").read_text()
    assert rows_without_speed(again.run_dir) == rows_without_speed(run.run_dir) != rows_without_speed(other.run_dir)
    torch.testing.assert_close(again.policy.state_dict(), run.policy.state_dict(), rtol=0, atol=0)


def test_a_run_never_overwrites_another(run, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="not an empty folder"):
        tandemrl.train("dqn", "CartPole-v1", run_dir=run.run_dir)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "-now")
    assert [run_folder.create(None, "A/b", "").name for _ in range(2)] == ["A_b-now", "A_b-now-2"]


def test_load_leaves_the_generator_alone(run):
    generator = torch.get_rng_state()
    policy = tandemrl.load(run.run_dir, device="cpu")
    assert torch.equal(generator, torch.get_rng_state()) and not policy.training
    torch.testing.assert_close(policy.state_dict(), run.policy.state_dict(), rtol=0, atol=0)


def test_eval_repeats_the_runs_own_score(run, tmp_path, capsys):
    cli.dispatch(["eval", str(run.run_dir), "--json", "--device", "cpu", "--gif", str(tmp_path / "a.gif")])
    assert json.loads(capsys.readouterr().out) == json.loads((run.run_dir / "result.json").read_text())["eval"]
    assert (tmp_path / "a.gif").read_bytes() == (run.run_dir / "policy.gif").read_bytes()


def test_a_policy_at_epsilon_1_is_the_random_baseline(run, capsys):
    for flags in ("--epsilon=1", "--random", "--epsilon=0"):
        cli.dispatch(["eval", str(run.run_dir), "--json", "--device=cpu", flags])
    explorer, random, greedy = map(json.loads, capsys.readouterr().out.splitlines())
    assert explorer == random and random["mean"] != greedy["mean"] == run.eval.mean


def test_mlflow_holds_the_whole_run(tracked):
    import mlflow

    uri = f"sqlite:///{tracked}/mlflow.db"
    client = mlflow.MlflowClient(uri)
    result = json.loads((tracked / "run" / "result.json").read_text())
    run = client.get_run(result["mlflow_run_id"])
    assert run.info.status == "FINISHED"
    assert run.data.params["total_timesteps"] == "1500" and run.data.params["network"] == "scaled_net:Scaled"
    rows = read_rows(tracked / "run" / "metrics.jsonl")
    assert run.data.metrics.keys() == {name for row in rows for name in row} - {"step"}
    for name in run.data.metrics:
        history = sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name))
        assert history == [(row["step"], row[name]) for row in rows if name in row]
    assert {file.path for file in client.list_artifacts(run.info.run_id)} >= {"config.toml", "curve.png", "policy.gif"}

    mlflow.set_tracking_uri(uri)
    try:
        model = mlflow.pytorch.load_model(f"runs:/{run.info.run_id}/model")
    finally:
        mlflow.set_tracking_uri(None)
    obs, actions = torch.load(tracked / "actions.pt")
    assert "scaled_net" not in sys.modules
    assert torch.equal(model(obs), actions) and model(obs[:1]).shape == (1, 1)


def test_another_process_gives_the_same_actions(tracked, monkeypatch):
    (tracked / "mine.py").unlink()
    monkeypatch.setattr(sys, "path", list(sys.path))
    obs, actions = torch.load(tracked / "actions.pt")
    try:
        assert torch.equal(tandemrl.load(tracked / "run", device="cpu", trust_code=True)(obs), actions)
    finally:
        sys.modules.pop("scaled_net", None)
