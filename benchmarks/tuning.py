"""Compare samplers, pruning and numbers of workers, record the results, and rewrite docs/tuning.md."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from statistics import fmean
from typing import Any

from cases import SEEDS
from measure import origin
from records import Entry, Records, from_runs
from tables import publish
from venvs import PEERS, ROOT

FOLDER = PEERS / "tuning"
STEPS = 500_000
TRIALS = 40
DOORS = "tune dqn --env-id Doors-v0 --metric reward-per-step --jit --no-cuda"
PENDULUM = "tune ppo --env-id Pendulum-v1 --jit --no-cuda --no-track"
TASKS = {
    "doors": [*DOORS.split(), f"--space={ROOT}/examples/doors_space.toml"],
    "pendulum": [*PENDULUM.split(), "--evaluations=1", "--pruner=none", f"--space={ROOT}/examples/pendulum_space.toml"],
    "defaults": [*PENDULUM.split(), "--total-timesteps=100000"],
}
SAMPLERS = ("random", "tpe")
SAME_WORK = "--sampler random --pruner none --trials 8 --total-timesteps 250000 --finalists 1 --test-seeds 2 --no-track"


def study(name: str, flags: str, cores: int = 2, task: str = "doors") -> dict[str, Any]:
    """Run a study from an empty folder with nothing compiled. Returns its study.json and the command's seconds."""
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    words = [*TASKS[task], *flags.split(), f"--jobs={cores}"]
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "tandemrl", *words, f"--study-dir={task}"],
        cwd=folder,
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        check=True,
    )
    seconds = time.perf_counter() - started
    summary = json.loads((folder / task / "study.json").read_text())
    kept = ("trials", "states", "steps", "steps_saved", "search_score", "score")
    held_out = [run["score"] for run in summary["held_out"]]
    return {name: summary[name] for name in kept} | {"held_out": held_out, "seconds": seconds} | origin()


def search_entry(name: str, result: dict[str, Any]) -> Entry:
    """One search's row."""
    figures = {
        "trials": result["trials"],
        "pruned": result["states"].get("pruned", 0),
        "million_steps": result["steps"] / 1e6,
        "share_saved": result["steps_saved"] / (result["steps"] + result["steps_saved"]),
        "search_score": result["search_score"],
        "held_out": {"mean": result["score"], "seeds": result["held_out"]},
        "minutes": result["seconds"] / 60,
    }
    return from_runs("searches", {"search": name}, figures, [result])


def searches() -> list[Entry]:
    """The default search, and a random one with as many whole trials as the first one's steps pay for."""
    default = study("tpe", f"--total-timesteps {STEPS} --trials {TRIALS}")
    trials = round(default["steps"] / STEPS)
    random = study("random", f"--total-timesteps {STEPS} --trials {trials} --sampler random --pruner none")
    return [search_entry("TPE and Hyperband", default), search_entry("Random, unpruned", random)]


def samplers() -> list[Entry]:
    """A study with each sampler on each seed."""
    entries = []
    for sampler in SAMPLERS:
        flags = f"--total-timesteps 30000 --trials 60 --sampler {sampler}"
        runs = [study(sampler, f"{flags} --seed {seed}", task="pendulum") | {"seed": seed} for seed in SEEDS]
        scores = [run["score"] for run in runs]
        figures = {"held_out": {"mean": fmean(scores), "seeds": scores}}
        entries.append(from_runs("samplers", {"sampler": sampler}, figures, runs))
    return entries


def workers() -> list[Entry]:
    """The same study on one core and on two."""
    one = study("workers-1", SAME_WORK, cores=1)
    two = study("workers-2", SAME_WORK, cores=2)
    if (one["steps"], one["held_out"]) != (two["steps"], two["held_out"]):
        raise RuntimeError("The two studies did different work, so their times cannot be compared.")
    figures = {"one": one["seconds"], "two": two["seconds"], "times": one["seconds"] / two["seconds"]}
    return [from_runs("workers", {"work": "eight trials"}, figures, [one, two])]


def main() -> None:
    parts = {"samplers": samplers, "searches": searches, "workers": workers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="the tables to measure")
    args = parser.parse_args()
    records = Records()
    for name in args.only:
        records.put(parts[name]())
        publish(records)


if __name__ == "__main__":
    main()
