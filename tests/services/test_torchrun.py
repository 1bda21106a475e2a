"""torchrun's store listens on every interface, so it runs in a network namespace."""

import json
import subprocess
import sys

import pytest
import torch
from isolation import isolated

from tandemrl.experiments.storage import checkpoints

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def torchrun(words, folder):
    line = isolated("env", "GLOO_SOCKET_IFNAME=lo", *TORCHRUN, "-m", "tandemrl", *words.split())
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(("agent", "shared"), [("dqn", ["q", "target"]), ("ppo", ["actor", "critic"])])
def test_two_ranks_play_apart_keep_equal_weights_and_learn(agent, shared, tmp_path):
    run = "--env-id CartPole-v1 --total-timesteps 30000 --no-anneal-lr --no-track --no-cuda --run-dir run"
    done = torchrun(f"train {agent} {run}", tmp_path)
    assert done.returncode == 0 and done.stdout.count("Training") == 1, done.stderr
    assert json.loads((tmp_path / "run" / "result.json").read_text())["eval"]["mean"] > 100  # random play scores 22
    if agent == "ppo":
        done = torchrun("resume run --total-timesteps 36000", tmp_path)
        assert done.returncode == 0 and done.stdout.count("Resuming") == 1, done.stderr
    checkpoint = checkpoints.read_checkpoint(tmp_path / "run")
    first, [second] = checkpoint["state"], checkpoint["other_ranks"]
    assert first["step"] == second["step"] >= (36000 if agent == "ppo" else 30000)
    for name in shared:
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)
    for part in (
        lambda s: s["random"],
        lambda s: s["collector"]["generator"],
        lambda s: s["collector"]["envs"]["arrays"][0],
    ):
        assert not torch.equal(part(first), part(second))
