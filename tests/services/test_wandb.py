"""The manual's recipe for Weights & Biases, offline."""

import functools
import json
import re
from pathlib import Path

import pytest
from short_runs import REPLAY, RUN, SMALL, lines

import tandemrl

wandb = pytest.importorskip("wandb")
pytestmark = pytest.mark.usefixtures("inline_workers")


def test_each_seed_gets_its_own_run_with_its_own_metrics(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setattr(tandemrl, "train", functools.partial(tandemrl.train, **RUN | SMALL | REPLAY))
    page = (Path(__file__).parents[2] / "docs" / "tracking.md").read_text()
    names = {}
    exec(re.search(r"```python\n(import wandb.*?)```", page, re.DOTALL)[1], names)
    wandb.teardown()
    assert len(list(Path("wandb").glob("offline-run-*"))) == len(names["results"]) == 3
    for result in names["results"]:
        seed = json.loads((result.run_dir / "result.json").read_text())["seed"]
        [record] = Path(names["runs"][seed].dir).parent.glob("*.wandb")
        logged = list(map(float, re.findall(rb"losses/td_loss\x82\x01.([\d.e-]+)", record.read_bytes(), re.DOTALL)))
        assert logged == pytest.approx([row["losses/td_loss"] for row in lines(result.run_dir, "losses/td_loss")])
