"""What the tests of studies share."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

from tandemrl.experiments.storage.metrics import read_rows

SUPPORT = Path(__file__).parent
TOY = str(SUPPORT / "toy_agent.py")
X = {"x": {"low": -1.0, "high": 1.0}}
QUICK = {"finalists": 1, "test_seeds": 1, "eval_episodes": 1, "metric": "reward-per-step", "device": "cpu"}


def flags(**options):
    return [f"--{name}={value}" for name, value in options.items()]


def command(*words):
    return [sys.executable, "-m", "tandemrl", *map(str, words)]


def trial_records(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("trials/*/trial.json"))]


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
