"""What the tests of studies share."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tandemrl.experiments.storage.metrics import read_rows

SUPPORT = Path(__file__).parent
TOY = str(SUPPORT / "toy_agent.py")
X = {"x": {"low": -1.0, "high": 1.0}}
QUICK = {"finalists": 1, "test_seeds": 1, "eval_episodes": 1, "metric": "reward-per-step", "device": "cpu"}

two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def in_folder(folder):
    """Keywords for `subprocess`, with which a command runs in `folder` and can import these helpers."""
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(SUPPORT), *sys.path[1:]])}}


def flags(**options):
    return [f"--{name}={value}" for name, value in options.items()]


def command(*words):
    return [sys.executable, "-m", "tandemrl", *map(str, words)]


def trial_records(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("trials/*/trial.json"))]


def schedules(folder):
    """Each member's generations, from a population's finished study."""
    paths = sorted(Path(folder).glob("population/[0-9]*/schedule.json"))
    return [json.loads(path.read_text())["generations"] for path in paths]


def logged(folder, name):
    """The values of a metric, in any trial."""
    return {
        row[name] for path in Path(folder).glob("trials/*/*/metrics.jsonl") for row in read_rows(path) if name in row
    }


def wait_for(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def started(words, **options):
    with subprocess.Popen(words, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()
