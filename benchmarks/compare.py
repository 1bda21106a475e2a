"""Measure tandemrl beside its peers, record the results, and rewrite the tables of docs/benchmarks.md.

A table is measured in one sitting, with its sides taking turns, and is recorded only if every run succeeds.
"""

import argparse
import compileall
import shutil
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import cases
import measure
import process
from cases import ROUNDS, SEEDS, Case, Comparison
from records import RESULTS, Entry, Records, from_runs, spread
from tables import publish
from venvs import PEERS, ROOT

Run = dict[str, Any]
"""What `measure.measure` returns for one seed of one case."""


def describe(run: Run) -> str:
    """A run's line in the terminal."""
    shown = [key for key in ("wall", "train", "compile", "peak_mb", "steps", "updates", "return", "rate") if key in run]
    return ", ".join(f"{key} {round(run[key], 1):,}" for key in shown)


def in_turns(name: str, sides: Comparison, rounds: int, logs: Path, limit: float | None = None) -> list[Entry]:
    """The rows of one table, measured within `limit` seconds."""
    end = None if limit is None else time.monotonic() + limit
    runs: dict[str, list[Run]] = {label: [] for label in sides}
    for seed in SEEDS[:rounds]:
        for place, (label, case) in enumerate(sides.items()):
            left = process.TIME_LIMIT if end is None else end - time.monotonic()
            run = measure.measure(case, seed, logs / f"{name}-{place}-{case.library}-{seed}.log", left)
            print(f"{name}, {label}, seed {seed}: {describe(run)}", flush=True)
            if place or runs[label]:  # The first run keeps its curves, for the plot.
                run.pop("curves", None)
            runs[label].append({"seed": seed, **run})
    return [entry for label, case in sides.items() for entry in _entries(name, label, case, runs[label])]


def _entries(name: str, label: str, case: Case, runs: list[Run]) -> list[Entry]:
    if case.job == "envs":
        return [_stepping_entry(name, label, env_id, runs) for env_id in case.settings["env_ids"]]
    figures: dict[str, Any] = {key: median(run[key] for run in runs) for key in ("steps", "updates", "peak_mb")}
    figures |= {key: spread([run[key] for run in runs]) for key in ("wall", "train", "compile") if key in runs[0]}
    return [from_runs(name, {"side": label}, figures | {"returns": [run["return"] for run in runs]}, runs)]


def _stepping_entry(name: str, label: str, env_id: str, runs: list[Run]) -> Entry:
    """One library's rate on one env, in millions of steps a second. Each run has stepped several envs."""
    own = [{key: run[key] for key in ("seed", "machine", "versions", "date")} | run["envs"][env_id] for run in runs]
    figures = {"rate": spread([run["rate"] / 1e6 for run in own]), "compile": median(run["compile"] for run in own)}
    return from_runs(name, {"env": env_id, "side": label}, figures, own)


def prepare(sides: Comparison) -> None:
    """Install the peers and compile our bytecode, so that no timed run pays for either."""
    for case in sides.values():
        measure.interpreter(case)
        measure.overlays(case)
    for folder in ("src/tandemrl", "jaxenvs", "bridge", "agents", "experiments"):
        compileall.compile_dir(ROOT / folder, quiet=1)


def copy_manual(folder: Path) -> Path:
    """Copy the records, the README and docs/ into `folder`, and return the folder of the copied records."""
    shutil.copytree(ROOT / "docs", folder / "docs", dirs_exist_ok=True)
    shutil.copy(ROOT / "README.md", folder)
    return shutil.copytree(RESULTS, folder / "results", dirs_exist_ok=True)


def main() -> int:
    known = cases.ON_A_CPU | cases.ON_A_GPU
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, metavar="TABLE", help=f"some of {', '.join(known)}")
    parser.add_argument("--gpu", action="store_true", help="measure all the tables of a GPU, and not those of a CPU")
    parser.add_argument("--smoke", action="store_true", help="run each side once at a tiny size, in .peers/smoke")
    args = parser.parse_args()
    names = args.only or list(cases.ON_A_GPU if args.gpu else cases.ON_A_CPU)
    if cases.ON_A_GPU.keys() & names and not args.smoke and not shutil.which("nvidia-smi"):
        parser.error("this needs an NVIDIA GPU; `make bench` measures the CPU")

    root = PEERS / "smoke" if args.smoke else ROOT
    records, failed = Records(copy_manual(root)) if args.smoke else Records(), False
    for name in names:
        sides = {label: cases.tiny(case) if args.smoke else case for label, case in known[name].items()}
        prepare(sides)
        try:
            records.replace(in_turns(name, sides, 1 if args.smoke else ROUNDS, PEERS / "logs"))
        except process.Failed as error:
            print(f"{name} FAILED, so its table is as it was: {error}", file=sys.stderr)
            failed = True
    publish(records, root)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
