"""Train the CPU presets for Playground's tasks on three held-out seeds, and record their scores and curves.

It exits with 1 if a run fails, or if a seed no longer reaches the floor that this file sets for its preset.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from measure import origin
from overlays import overlay
from pool import Result, Run, finished, options_digest, train_all
from records import Records, from_runs
from tables import publish
from venvs import PEERS

import tandemrl
from tandemrl.experiments.storage.metrics import RETURN, read_rows

FOLDER = PEERS / "physics-scores"
FLOORS = {
    ("sac", "WalkerWalk"): 900,
    ("ppo", "CheetahRun"): 600,
    ("fast_td3", "CartpoleBalance"): 980,
    ("sac", "CartpoleBalance"): 980,
    ("ppo", "CartpoleBalance"): 980,
}
SEEDS = dict.fromkeys(FLOORS, (201, 202, 203))
"""For each preset, seeds that it was not tuned on. One that is changed after its scores were seen takes new ones."""
SEEDS["sac", "WalkerWalk"] = 204, 205, 206
SEEDS["ppo", "CartpoleBalance"] = 207, 208, 209


def train(run: Run) -> Result:
    """Train the run, and return its final score and its training curve. Its folder stays, for the GIF."""
    folder = FOLDER / f"{run.agent}-{run.env_id.partition(':')[2]}-{run.seed}"
    shutil.rmtree(folder, ignore_errors=True)
    result = tandemrl.train(run.agent, run.env_id, seed=run.seed, jit=True, device="cpu", track=False, run_dir=folder)
    summary = json.loads(Path(folder, "result.json").read_text())
    curve = [(row["step"], round(row[RETURN])) for row in read_rows(folder / "metrics.jsonl") if RETURN in row]
    figures = {key: summary[key] for key in ("steps", "updates", "seconds")}
    return {**figures, "return": result.eval.mean, "curve": curve, **origin(packages=("torch", "jax", "playground"))}


def runs_of(agent: str, task: str) -> list[Run]:
    """One preset's runs."""
    env_id = f"playground:{task}"
    return [Run(agent, env_id, seed, options_digest(agent, env_id, device="cpu")) for seed in SEEDS[agent, task]]


def main() -> int:
    names = {f"{agent}:{task}": (agent, task) for agent, task in FLOORS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="AGENT:TASK")
    parser.add_argument("--jobs", type=int, default=2, help="worker processes, each on one core (default: 2)")
    args = parser.parse_args()
    presets = {names[name]: runs_of(*names[name]) for name in args.only}

    FOLDER.mkdir(parents=True, exist_ok=True)
    journal = FOLDER / "journal.jsonl"
    sys.path.insert(0, str(overlay("playground")))
    skipped = finished(journal)
    failed = train_all(
        train, [run for runs in presets.values() for run in runs if run not in skipped], args.jobs, journal
    )

    results, records, problems = finished(journal), Records(), []
    for (agent, task), runs in presets.items():
        if any(run in failed for run in runs):
            problems.append(f"{agent} on {task} has a failed run, so its row is as it was.")
            continue
        own = [results[run] for run in runs]
        figures = {"seeds": [run["return"] for run in own], "steps": own[0]["steps"]}
        figures["minutes"] = max(run["seconds"] for run in own) / 60
        records.put([from_runs("physics-scores", {"task": task, "agent": agent}, figures, own)])
        if min(figures["seeds"]) < FLOORS[agent, task]:
            problems.append(f"{agent} on {task} has a seed below {FLOORS[agent, task]}.")
    publish(records)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
