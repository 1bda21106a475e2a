"""Time our PPO and Brax's on Playground tasks, with the same envs, networks and updates, and record the result.

The work is that of our preset for the device. Each side runs in a process of its own, with an empty compile cache.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import process
from measure import WORKERS, origin
from overlays import overlay
from records import Records, from_runs, spread
from tables import publish
from venvs import PEERS

from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve

TASKS = "CartpoleBalance", "CheetahRun"
SIDES = "tandemrl", "Brax"
ROUNDS = {"cpu": 12, "cuda": 5}
UNTIMED_ROUNDS = 2
"""Brax compiles in its second round too."""
TINY = {"num_envs": 4, "num_steps": 4, "num_minibatches": 2, "update_epochs": 1}


def time_side(side: str, job: dict[str, Any], logs: Path, limit: float) -> dict[str, Any]:
    """The steps a second of each round of one side, and the seconds from its launch to the end of its first round."""
    with tempfile.TemporaryDirectory(prefix="tandemrl-bench-") as folder:
        path = os.pathsep.join(filter(None, [str(overlay("playground")), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "JAX_COMPILATION_CACHE_DIR": folder}
        if job["device"] == "cpu":
            env |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, str(WORKERS / "time_ppo.py"), json.dumps(job | {"side": side})]
        launch = time.time()
        process.run(command, cwd=Path(folder), env=env, log=logs / f"{job['task']}-{side}.log", limit=limit)
        ends = json.loads(Path(folder, "outcome.json").read_text())
    rollout = job["options"]["num_envs"] * job["options"]["num_steps"]
    rates = [rollout / (end - start) for start, end in itertools.pairwise(ends[UNTIMED_ROUNDS - 1 :])]
    return {"rates": rates, "first_round": ends[0] - launch}


def compare(
    task: str, device: str, records: Records, logs: Path, limit: float = process.TIME_LIMIT, tiny: bool = False
) -> str:
    """Times both sides on one task within `limit` seconds, records their rows, and returns the result in words."""
    end = time.monotonic() + limit
    logs.mkdir(parents=True, exist_ok=True)
    options = resolve(find_agent("ppo"), {"env_id": f"playground:{task}", "device": device}).values
    job = {"task": task, "rounds": ROUNDS[device], "device": device, "options": options | (TINY if tiny else {})}
    runs = {side: time_side(side, job, logs, end - time.monotonic()) for side in SIDES}
    sys.path.insert(0, str(overlay("playground")))
    measured_with = origin(device, ("torch", "jax", "brax", "playground", "mujoco-mjx"))
    sys.path.pop(0)
    rates = {side: median(run["rates"]) for side, run in runs.items()}
    for side, run in runs.items():
        figures = {
            "rate": spread(run["rates"]),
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
