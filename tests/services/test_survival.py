"""Real kills, a real full disk and a real tracking server."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import torch
from isolation import isolated
from studies import SUPPORT, TOY, command, started, wait_for

from tandemrl.experiments.storage import checkpoints
from tandemrl.experiments.storage.metrics import read_rows

DQN = "train dqn --env-id CartPole-v1 --num-envs 8 --num-steps 16 --no-track --no-cuda --eval-episodes 2"


def rows(folder):
    return [row | {"charts/SPS": 0} for row in read_rows(folder / "metrics.jsonl")]


def test_twenty_kills_at_random_moments_change_nothing(tmp_path):
    """A checkpoint follows every rollout, so that many of the kills fall inside one."""
    train = command(*DQN.split(), "--total-timesteps=40000")
    whole, cut, chance = tmp_path / "whole", tmp_path / "cut", random.Random(0)
    subprocess.run([*train, f"--run-dir={whole}"], check=True)
    words = [*train, f"--run-dir={cut}", "--checkpoint-every=1"]
    for kill in range(20):
        with started(words, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline().startswith("Resuming" if kill else "Training")
            lines = len(rows(cut)) + chance.randrange(12)
            wait_for(lambda lines=lines: len(rows(cut)) >= lines, process)
            time.sleep(chance.uniform(0, 0.05))
        assert process.returncode == -signal.SIGKILL
        words = command("resume", cut)
    subprocess.run([*words, "--checkpoint-every=1e9"], check=True)
    assert rows(cut) == rows(whole) and not list(cut.glob(".*.part"))
    policies = (checkpoints.read_checkpoint(folder)["policy"] for folder in (cut, whole))
    torch.testing.assert_close(*policies, rtol=0, atol=0)


def test_a_disk_that_fills_is_named_and_the_run_resumes_once_there_is_room(tmp_path):
    script = f"""
        mount -t tmpfs -o size=1m none {tmp_path}
        "$@" {DQN} --total-timesteps 20000 --checkpoint-every 2000 --run-dir {tmp_path}/run
        echo "status $?"
        mount -o remount,size=50m {tmp_path} && "$@" resume {tmp_path}/run
    """
    done = subprocess.run(isolated("sh", "-c", script, "sh", *command()), capture_output=True, text=True)
    assert done.returncode == 0 and "status 1" in done.stdout and "Resuming dqn" in done.stdout, done.stderr
    assert "No space left on device. The checkpoint of step" in done.stderr and "Traceback" not in done.stderr


def test_a_server_that_dies_and_returns_gets_every_metric_once(tmp_path, monkeypatch):
    import mlflow

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}", "no_proxy": "127.0.0.1", "DO_NOT_TRACK": "true"}
    for name, value in (variables | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    client = mlflow.MlflowClient()

    def listening():
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", port)) == 0

    @contextlib.contextmanager
    def server():
        words = [
            "server",
            "--backend-store-uri=sqlite:///server.db",
            "--host=127.0.0.1",
            f"--port={port}",
            "--workers=1",
        ]
        with started([sys.executable, "-m", "mlflow", *words], start_new_session=True) as process:
            try:
                wait_for(listening, process)
                yield
            finally:
                os.killpg(process.pid, signal.SIGKILL)

    def runs():
        return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])

    train = command("train", TOY, "--env-id=probes:Payer", "--run-dir=run", "--total-timesteps=2000", "--pause=0.1")
    with contextlib.ExitStack() as stack:
        with server():
            process = stack.enter_context(started(train, stderr=subprocess.PIPE))
            wait_for(lambda: any(run.data.metrics for run in runs()), process)
        assert "tandemrl sync run" in process.communicate(timeout=120)[1] and process.returncode == 0
    assert subprocess.run(command("sync", "run")).returncode == 1
    with server():
        subprocess.run(command("sync", "run", "run"), check=True)
        [run] = runs()
        history = client.get_metric_history(run.info.run_id, "charts/episodic_return")
        assert sorted(metric.step for metric in history) == list(range(10, 2001, 10))
        assert run.info.status == "FINISHED" and len(run.outputs.model_outputs) == 1
    assert json.loads((tmp_path / "run" / "result.json").read_text())["mlflow_run_id"] == run.info.run_id
