"""Time our PPO and Brax's on Playground tasks, with the same envs, networks and updates, and record the result.

The work is that of our preset for the device. Each side runs in a process of its own, with an empty compile cache.
They take turns by the round, so that a machine whose speed drifts slows both alike.
"""

import argparse
import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import process
from measure import WORKERS, origin
from overlays import overlay
from records import Records, from_runs
from tables import publish
from venvs import PEERS

from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve

TASKS = "CartpoleBalance", "CheetahRun"
SIDES = "tandemrl", "Brax"
ROUNDS = {"cpu": 18, "cuda": 4}
"""The timed ones span whole episodes, or nearly, so that ours pay for their fresh starts."""
UNTIMED_ROUNDS = 2
"""Brax compiles in its second round too."""
TINY = {"num_envs": 4, "num_steps": 4, "num_minibatches": 2, "update_epochs": 1}


@contextlib.contextmanager
def worker(side: str, job: dict[str, Any], log: Path, deadline: float) -> Iterator[Callable[[], float]]:
    """Launches one side. Gives a function that waits for its next round, and returns the seconds that this took."""
    with tempfile.TemporaryDirectory(prefix="tandemrl-bench-") as folder, log.open("w") as output:
        path = os.pathsep.join(filter(None, [str(overlay("playground")), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "JAX_COMPILATION_CACHE_DIR": folder}
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The two share a GPU.
        if job["device"] == "cpu":
            env |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        ended, pipe = os.pipe()
        command = [sys.executable, str(WORKERS / "time_ppo.py"), json.dumps(job | {"side": side, "pipe": pipe})]
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "pass_fds": [pipe], "bufsize": 0}
        starts = [time.perf_counter()]
        child = subprocess.Popen(command, cwd=folder, env=env, **streams)
        os.close(pipe)

        def next_round() -> float:
            if not starts:
                starts.append(time.perf_counter())
                child.stdin.write(b"\n")
            if not select.select([ended], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise process.OutOfTime(f"{side} was stopped at the time limit; see {log}")
            if not os.read(ended, 1):
                raise process.Failed(f"{side} failed; see {log}")
            return time.perf_counter() - starts.pop()

        try:
            yield next_round
        finally:
            child.kill()
            child.communicate()
            os.close(ended)


def compare(
    task: str, device: str, records: Records, logs: Path, limit: float = process.TIME_LIMIT, tiny: bool = False
) -> str:
    """Times both sides on one task within `limit` seconds, records their rows, and returns the result in words."""
    end = time.monotonic() + limit
    logs.mkdir(parents=True, exist_ok=True)
    options = resolve(find_agent("ppo"), {"env_id": f"playground:{task}", "device": device}).values
    job = {"task": task, "rounds": ROUNDS[device], "device": device, "options": options | (TINY if tiny else {})}
    runs: dict[str, dict[str, Any]] = {}
    with contextlib.ExitStack() as workers:
        rounds = {}
        for side in SIDES:
            rounds[side] = workers.enter_context(worker(side, job, logs / f"{task}-{side}.log", end))
            first, *_ = (rounds[side]() for _ in range(UNTIMED_ROUNDS))
            runs[side] = {"first_round": first, "rates": []}
        for _ in range(UNTIMED_ROUNDS, job["rounds"]):
            for side in SIDES:
                runs[side]["rates"].append(job["options"]["num_envs"] * job["options"]["num_steps"] / rounds[side]())
    sys.path.insert(0, str(overlay("playground")))
    measured_with = origin(device, ("torch", "jax", "brax", "playground", "mujoco-mjx"))
    sys.path.pop(0)
    rates = {side: harmonic_mean(run["rates"]) for side, run in runs.items()}
    for side, run in runs.items():
        figures = {
            "rate": rates[side],
            "times": rates[side] / rates["Brax"],
            "first_round": run["first_round"],
        }
        table = "physics-speed" if device == "cpu" else "gpu-physics-speed"
        records.put([from_runs(table, {"task": task, "side": side}, figures, [run | measured_with])])
    return "; ".join(
        f"{side} {rates[side]:,.0f} steps a second, first round after {run['first_round']:.0f} s"
        for side, run in runs.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=ROUNDS, default="cpu")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS, metavar="TASK")
    args = parser.parse_args()
    records = Records()
    for task in args.only:
        print(f"{task}: {compare(task, args.device, records, PEERS / 'physics-speed')}", flush=True)
    publish(records)


if __name__ == "__main__":
    main()
