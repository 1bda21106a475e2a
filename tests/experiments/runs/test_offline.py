"""Reports that share a step, as those of training on a data set do."""

import contextlib
import os
import sqlite3
from pathlib import Path

import pytest
import torch
from short_runs import RUN, lines

import tandemrl
from tandemrl.experiments.tracking.sync import sync

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

AGENT = """
from dataclasses import dataclass
import torch, tandemrl
from toy_agent import Constant

@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = 1
    total_timesteps: int = 20
    num_envs: int = 1
    breaks_at: int = -1

def train(config, envs, state=None):
    policy, start = Constant(), state["updates"] if state else 0
    for updates in range(start, 121, 10):
        if updates == config.breaks_at and not state:
            raise KeyError("a bug")
        policy.value.fill_(min(updates, 120 - updates) / 100)
        metrics = {"losses/loss": 1000 - updates} if updates > start else {}
        saved = {"updates": updates}
        step = max(updates - 100, 0)
        yield tandemrl.Progress(step=step, updates=updates, metrics=metrics, policy=policy, state_dict=saved.copy)
"""


def offline(**options):
    Path("mine.py").write_text(AGENT)
    return tandemrl.train("mine.py", "probes:Payer", **RUN | {"eval_every": 30} | options).run_dir


def test_each_is_logged_and_tracked_and_may_be_the_best(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", dict(os.environ, MLFLOW_TRACKING_URI=f"sqlite:///{tmp_path}/mlflow.db"))
    folder = offline()
    losses = [(0, updates, 1000 - updates) for updates in range(10, 101, 10)] + [(10, None, 890), (20, None, 880)]
    assert [(x["step"], x.get("charts/updates"), x["losses/loss"]) for x in lines(folder, "losses/loss")] == losses
    scores = {line.get("charts/updates"): line["eval/mean"] for line in lines(folder, "eval/mean")}
    assert scores == pytest.approx({30: 0.6, 60: 1.2, 90: 0.6, None: 0})
    assert torch.load(folder / "best.pt")["updates"] == 60
    sync(folder), sync(folder)
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        points = store.execute("select step, value from metrics where key = 'losses/loss' order by step, timestamp")
        assert list(points) == [(step, loss) for step, _, loss in losses]


def test_a_run_resumes_from_the_middle_of_them():
    with pytest.raises(KeyError):
        offline(checkpoint_every=40, breaks_at=70, run_dir="broken")
    assert torch.load("broken/checkpoint.pt")["updates"] == 40
    assert lines(tandemrl.resume("broken", trust_code=True).run_dir) == lines(offline())
