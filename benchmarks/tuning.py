"""Tune DQN on Doors, beside random search and beside one worker, and write the tables in docs/tuning.md."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from typing import Any

from measure import machine
from pages import fill, table
from report import verdict
from venvs import PEERS, ROOT

FOLDER, PAGE = PEERS / "tuning", ROOT / "docs" / "tuning.md"
STEPS, TRIALS, SCORE, MINUTES, SPEED_UP = 500_000, 40, 0.75, 10, 1.5
DOORS = "tune dqn --env-id Doors-v0 --metric reward-per-step --jit --no-cuda"
SAME_WORK = "--sampler random --pruner none --trials 8 --total-timesteps 250000 --finalists 1 --test-seeds 2 --no-track"


def study(name: str, flags: str, cores: int = 2) -> dict[str, Any]:
    """Its study.json, with the whole command's seconds. It starts in an empty folder, with nothing compiled."""
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    words = [*DOORS.split(), *flags.split(), f"--jobs={cores}", f"--space={ROOT}/examples/doors_space.toml"]
    allowed, started = sorted(os.sched_getaffinity(0))[:cores], time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "tandemrl", *words, "--study-dir=doors"],
        cwd=folder,
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        check=True,
    )
    return json.loads((folder / "doors" / "study.json").read_text()) | {"seconds": time.perf_counter() - started}


def searches() -> str:
    ours = study("tpe", f"--total-timesteps {STEPS} --trials {TRIALS}")
    trials = round(ours["steps"] / STEPS)
    random = study("random", f"--total-timesteps {STEPS} --trials {trials} --sampler random --pruner none")
    rows = [
        [
            name,
            f"{found['trials']} ({found['states'].get('pruned', 0)})",
            f"{found['steps'] / 1e6:.1f}",
            f"{found['search_score']:.3f}",
            f"**{found['score']:.3f}** ({', '.join(format(run['score'], '.3f') for run in found['held_out'])})",
            f"{found['seconds'] / 60:.1f}",
        ]
        for name, found in (("TPE and Hyperband", ours), ("Random, unpruned", random))
    ]
    header = ["Search", "Trials (pruned)", "Million steps", "Winner in the search", "Winner held out", "Minutes"]
    saved = ours["steps_saved"] / (ours["steps"] + ours["steps_saved"])
    return (
        f"{table(header, rows)}\n\nPruning saved {saved:.0%} of the search's steps. "
        f"The target of {SCORE} held out is {verdict(ours['score'] >= SCORE, False)}, and that of {MINUTES} minutes is "
        f"{verdict(ours['seconds'] < 60 * MINUTES, False)}. Measured on {machine()}."
    )


def workers() -> str:
    one, two = (study(f"workers-{cores}", SAME_WORK, cores) for cores in (1, 2))
    assert (one["steps"], one["held_out"]) == (two["steps"], two["held_out"])
    ratio = one["seconds"] / two["seconds"]
    return (
        f"One worker, with the whole command kept to one core, takes {one['seconds']:.0f} s, and two workers take "
        f"{two['seconds']:.0f} s. That is {ratio:.2f}× against a target of {SPEED_UP}×: "
        f"{verdict(ratio >= SPEED_UP, False)}. Measured on {machine()}."
    )


def main() -> None:
    parts = {"searches": searches, "workers": workers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        print(text := parts[name](), flush=True)
        fill(PAGE, name, text)


if __name__ == "__main__":
    main()
