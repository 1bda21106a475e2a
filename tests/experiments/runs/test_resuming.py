import errno
import json
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import tomllib
from contextlib import closing

import pytest
import torch
from short_runs import short
from studies import SUPPORT, TOY, command, started, wait_for

import tandemrl
from tandemrl._errors import DivergedError, InputError, RunError
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.storage import atomic, checkpoints
from tandemrl.experiments.storage.metrics import MetricsLog, read_rows

TINY = {"preset": "none", "hidden_sizes": 8, "num_envs": 4, "num_steps": 8, "total_timesteps": 320, "device": "cpu"}
REPLAY = {"learning_starts": 64, "batch_size": 8, "train_frequency": 4, "buffer_size": 100, "anneal_lr": True}
QUIET = {"track": False, "eval_episodes": 2}


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch, no_pictures):
    monkeypatch.chdir(tmp_path)


def options_of(agent):
    short = {
        "env_id": "CartPole-v1" if agent in ("dqn", "pqn", "rainbow") else "Pendulum-v1",
        "env_kwargs": {"max_episode_steps": 20},
    }
    return short | TINY | QUIET | ({"num_minibatches": 2, "update_epochs": 1} if agent.startswith("p") else REPLAY)


def at_step(monkeypatch, step, action):
    add = MetricsLog.add

    def adding(log, now, *metrics):
        add(log, now, *metrics)
        if now == step:
            monkeypatch.setattr(MetricsLog, "add", add)
            action()

    monkeypatch.setattr(MetricsLog, "add", adding)


def crash():
    raise ZeroDivisionError


def assert_same(one, other):
    saved = [checkpoints.read_checkpoint(folder) for folder in (one, other)]
    for checkpoint in saved:
        for name, part in checkpoint["state"].items():
            if "optimizer" in name:
                del part["param_groups"]
    torch.testing.assert_close(*(checkpoint["state"] for checkpoint in saved), rtol=0, atol=0)
    rows = [[row | {"charts/SPS": 0} for row in read_rows(folder / "metrics.jsonl")] for folder in (one, other)]
    assert rows[0] == rows[1]


@pytest.mark.parametrize(
    ("agent", "jit"),
    [
        ("dqn", True),
        ("sac", False),
        pytest.param("ppo", True, marks=pytest.mark.slow),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ("dqn", "pqn", "ddpg", "td3")),
        pytest.param("rainbow", True, marks=pytest.mark.slow),
        pytest.param("fast_td3", True, marks=pytest.mark.long),
    ],
)
def test_a_run_that_crashed_after_its_checkpoint_ends_as_if_it_had_not(agent, jit, monkeypatch):
    options = options_of(agent) | {"jit": jit, "whole_rounds": True, "checkpoint_every": 150}
    whole = tandemrl.train(agent, run_dir="whole", **options)
    at_step(monkeypatch, 224, crash)
    with pytest.raises(ZeroDivisionError):
        tandemrl.train(agent, run_dir="cut", **options)
    assert checkpoints.read_checkpoint(whole.run_dir.with_name("cut"))["step"] == 160
    resumed = tandemrl.resume("cut")
    assert_same(resumed.run_dir, whole.run_dir)
    assert list(resumed.eval.returns) == list(whole.eval.returns)


@pytest.mark.gpu
@pytest.mark.parametrize("agent", BUILTIN_AGENTS)
def test_a_run_on_a_gpu_resumes_there_and_loads_on_the_cpu(agent, monkeypatch):
    options = options_of(agent) | {"jit": True, "checkpoint_every": 150, "device": "cuda:0"}
    whole = tandemrl.train(agent, run_dir="whole", **options)
    at_step(monkeypatch, 224, crash)
    with pytest.raises(ZeroDivisionError):
        tandemrl.train(agent, run_dir="cut", **options)
    assert next(tandemrl.resume("cut").policy.parameters()).is_cuda
    weights = (tandemrl.load(folder, device="cpu").state_dict() for folder in ("cut", whole.run_dir))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_a_run_moves_to_a_gpu_and_back(agent):
    tandemrl.train(agent, run_dir="run", **options_of(agent) | {"jit": True})
    for device, steps in (("cuda:0", 480), ("cpu", 640)):
        moved = tandemrl.resume("run", device=device, total_timesteps=steps, schedule_timesteps=steps)
        assert next(moved.policy.parameters()).device == torch.device(device)
    assert [row["step"] for row in read_rows(moved.run_dir / "metrics.jsonl")] == list(range(32, 641, 32))


def test_a_gpus_run_goes_on_without_one():
    folder = tandemrl.train("dqn", run_dir="run", **options_of("dqn")).run_dir
    before, config = checkpoints.read_checkpoint(folder), folder / "config.toml"
    before["state"]["random"] = before["state"]["collector"]["generator"] = torch.arange(16, dtype=torch.uint8)
    checkpoints.write_checkpoint(folder, before)
    config.write_text(config.read_text().replace('device = "cpu"', 'device = "cuda:7"'))
    longer = {"total_timesteps": 352, "schedule_timesteps": 352}
    with pytest.raises(InputError, match="cuda:7"):
        tandemrl.resume(folder, **longer)
    tandemrl.resume(folder, device="cpu", **longer)
    after = checkpoints.read_checkpoint(folder)
    assert (after["step"], tomllib.loads(config.read_text())["device"]) == (352, "cpu")
    kept = (saved["state"]["replay"]["transitions"]["obs"][52:] for saved in (before, after))
    assert torch.equal(*kept)


def test_an_interruption_crosses_from_a_worker_process():
    copy = pickle.loads(pickle.dumps(Interrupted(signal.SIGTERM, "To go on")))
    assert (copy.exit_status, str(copy)) == (143, "To go on")


def test_an_extended_run_keeps_its_horizon(capsys):
    options = options_of("dqn") | {"anneal_lr": False, "exploration_fraction": 1.0}
    first = tandemrl.train("dqn", run_dir="run", **options)
    before = read_rows(first.run_dir / "metrics.jsonl")
    assert tandemrl.resume("run").eval.mean == first.eval.mean and "has finished" in capsys.readouterr().out
    with pytest.raises(InputError, match="can only extend"):
        tandemrl.resume("run", total_timesteps=100)
    extended = tandemrl.resume("run", total_timesteps="6.4e2")
    rows = read_rows(first.run_dir / "metrics.jsonl")
    assert rows[: len(before)] == before and [row["step"] for row in rows] == list(range(32, 641, 32))
    assert {row["charts/epsilon"] for row in rows[len(before) :]} == {0.05}
    assert tomllib.loads((first.run_dir / "config.toml").read_text())["schedule_timesteps"] == 320
    again = tandemrl.train("dqn", config="run/config.toml", run_dir="again")
    torch.testing.assert_close(again.policy.state_dict(), extended.policy.state_dict(), rtol=0, atol=0)


def toy(**options):
    return tandemrl.train(TOY, "probes:Payer", run_dir="run", x=0.3, device="cpu", **QUIET | options)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_and_names_the_command(number, monkeypatch, tmp_path):
    monkeypatch.setattr("warnings.formatwarning", None)
    handler = signal.signal(number, signal.default_int_handler)
    try:
        at_step(monkeypatch, 40, lambda: signal.raise_signal(number))
        with pytest.raises(KeyboardInterrupt, match=r"step 40 is kept.*tandemrl resume run --trust-code") as caught:
            toy()
        assert caught.value.exit_status == 128 + number and signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, handler)
    with pytest.raises(InputError, match="--trust-code"):
        tandemrl.resume("run")
    with atomic.locked(tmp_path / "run"), pytest.raises(InputError, match="in use by another process"):
        tandemrl.resume("run", trust_code=True)
    assert tandemrl.resume("run", trust_code=True).eval.mean == pytest.approx(2)


def test_a_full_disk_and_a_cut_checkpoint_are_named(monkeypatch, tmp_path):
    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        at_step(patch, 50, lambda: patch.setattr(os, "fsync", full))
        with pytest.raises(RunError, match=r"No space left on device. The checkpoint of step 40 is kept"):
            toy(checkpoint_every=20)
    damaged = shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    assert tandemrl.resume("run", trust_code=True).eval.mean == pytest.approx(2)
    os.truncate(damaged / "checkpoint.pt", 900)
    with pytest.raises(InputError, match=r"checkpoint\.pt is damaged: it was cut short"):
        tandemrl.resume(damaged, trust_code=True)
    (damaged / "checkpoint.pt").unlink()
    assert tandemrl.resume(damaged, trust_code=True).eval.mean == pytest.approx(2)
    assert [row["step"] for row in read_rows(damaged / "metrics.jsonl")] == list(range(10, 91, 10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_kwargs": {"part": "reward", "value": "-inf"}}, "step 277: the reward of env 0 is -inf"),
        ({"env_kwargs": {"part": "obs"}}, "step 277: the observation of env 0 is nan"),
        ({"env_kwargs": {"part": "reward", "value": "1e30"}, "batch_size": 512}, "step 288: losses/qf1_loss is"),
    ],
)
def test_a_value_that_is_not_finite_stops_the_run_and_spares_its_checkpoint(options, message, tmp_path):
    options = options_of("ddpg") | {"env_id": "probes:Spoiled", "checkpoint_every": 1} | options
    with pytest.raises(DivergedError, match=f"{message}.* The checkpoint of step 256 is kept"):
        tandemrl.train("ddpg", run_dir="run", **options)
    weights = checkpoints.read_checkpoint(tmp_path / "run")["policy"].values()
    assert all(weight.isfinite().all() for weight in weights)


@pytest.mark.slow
def test_a_killed_run_continues_its_mlflow_run_with_each_metric_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    flags = "--env-id=probes:Payer --run-dir=run --total-timesteps=2000 --checkpoint-every=1500 --pause=0.005"
    with started(command("train", TOY, *flags.split()), stdout=subprocess.DEVNULL) as process:
        wait_for(lambda: len(read_rows(tmp_path / "run" / "metrics.jsonl")) > 160, process)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    wait_for((tmp_path / "run" / ".tracking.json").exists)
    tandemrl.resume(tmp_path / "run", trust_code=True)
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        result = json.loads((tmp_path / "run" / "result.json").read_text())
        assert list(store.execute("select run_uuid, status from runs")) == [(result["mlflow_run_id"], "FINISHED")]
        steps = [step for (step,) in store.execute("select step from metrics where key = 'charts/SPS' order by step")]
    assert steps == list(range(10, 2001, 10)) and not os.listdir()


def test_an_extended_run_does_not_stay_at_a_learning_rate_of_0():
    first = short("ppo", anneal_lr=True)
    longer = tandemrl.resume(first.run_dir, total_timesteps=320)
    assert tomllib.loads((first.run_dir / "config.toml").read_text())["schedule_timesteps"] == 320
    assert not torch.equal(next(first.policy.parameters()), next(longer.policy.parameters()))
