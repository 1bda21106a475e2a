"""Whole runs that take a moment, and what they leave behind."""

import json
from pathlib import Path

import torch
from training import REPLAY_AGENTS

import tandemrl
from tandemrl.agents import dqn
from tandemrl.experiments.storage.metrics import read_rows

RUN = {"track": False, "device": "cpu", "preset": "none", "eval_episodes": 4}
SMALL = {"total_timesteps": 160, "num_envs": 2, "num_steps": 8, "hidden_sizes": (8,)}
REPLAY = {"learning_starts": 32, "train_frequency": 8, "batch_size": 8, "buffer_size": 256}


def short(agent="dqn", env_id="CartPole-v1", **options):
    """Trains a built-in agent for ten rollouts."""
    own = REPLAY if agent in REPLAY_AGENTS else {"num_minibatches": 1, "update_epochs": 1}
    return tandemrl.train(agent, env_id, **RUN | SMALL | own | options)


def edited(*changes, path=dqn.__file__):
    """Writes mine.py, a copy of an agent in which each old text, which it has once, gives way to a new one."""
    source = Path(path).read_text()
    for old, new in changes:
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    return "mine.py"


def stored(folder):
    """The run's result.json."""
    return json.loads((folder / "result.json").read_text())


def lines(folder, name=None):
    """The run's metrics without the speed, or the lines that have `name`."""
    rows = [row for row in read_rows(folder / "metrics.jsonl") if name is None or name in row]
    return [{key: value for key, value in row.items() if key != "charts/SPS"} for row in rows]


def state(folder):
    """The agent's state in the run's checkpoint."""
    return torch.load(folder / "checkpoint.pt")["state"]


def same_weights(first, second):
    """Raises unless two modules are equal bit for bit."""
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
