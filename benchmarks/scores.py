"""Train every default preset on five held-out seeds, and write the table of scores in docs/agents.md."""

import argparse
import hashlib
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from cases import EVAL_EPISODES, SEEDS
from environments import PEERS, ROOT
from pages import fill, table

RECORDS = PEERS / "scores.jsonl"
PAGE = ROOT / "docs" / "agents.md"
MODES = {"eager": "plain", "jit": "`--jit`"}
Record = dict[str, Any]


@dataclass(frozen=True)
class Target:
    agent: str
    env_id: str
    measure: str
    at_least: float
    seeds: int = 3
    """How many of the five must reach it. Three is the same as the median reaching it."""


TARGETS = [
    Target("dqn", "CartPole-v1", "return", 475, seeds=4),
    Target("dqn", "Acrobot-v1", "return", -90),
    Target("dqn", "MountainCar-v0", "return", -115),
    Target("dqn", "Doors-v0", "% at the goal", 99),
    Target("dqn", "Doors-v0", "reward a step", 0.75),
    Target("ddpg", "Pendulum-v1", "return", -170),
    Target("ddpg", "MountainCarContinuous-v0", "return", 90),
    Target("sac", "Pendulum-v1", "return", -170),
    Target("sac", "MountainCarContinuous-v0", "return", 90),
]
DIGITS = {"return": 1, "% at the goal": 0, "reward a step": 3}


@dataclass(frozen=True)
class Run:
    agent: str
    env_id: str
    mode: str
    seed: int
    preset: str
    """A digest of the options that the run resolves to."""


def preset_digest(agent: str, env_id: str) -> str:
    from tandemrl.experiments.catalog import find_agent
    from tandemrl.experiments.settings import resolve

    options = resolve(find_agent(agent), {"env_id": env_id}).values
    return hashlib.sha256(json.dumps(options, sort_keys=True, default=str).encode()).hexdigest()[:12]


def runs(target: Target, mode: str) -> list[Run]:
    digest = preset_digest(target.agent, target.env_id)
    return [Run(target.agent, target.env_id, mode, seed, digest) for seed in SEEDS]


def pin(cores: "multiprocessing.SimpleQueue[int]") -> None:
    """Keep this worker to one core. torch and JAX, imported later, size their thread pools to match."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cores.get()})
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115


def train(run: Run) -> Record:
    import tandemrl

    with tempfile.TemporaryDirectory(prefix="tandemrl-scores-") as folder:
        options = {"seed": run.seed, "jit": run.mode == "jit", "eval_episodes": EVAL_EPISODES, "track": False}
        result = tandemrl.train(run.agent, run.env_id, run_dir=Path(folder) / "run", **options)
        summary = json.loads((Path(result.run_dir) / "result.json").read_text())
    scores = result.eval
    return {
        "run": asdict(run),
        **{key: summary[key] for key in ("steps", "updates", "seconds")},
        "return": float(scores.mean),
        "% at the goal": 100 * int(scores.terminated.sum()) / len(scores.terminated),
        "reward a step": float(scores.returns.sum()) / float(scores.lengths.sum()),
    }


def recorded() -> dict[Run, Record]:
    lines = RECORDS.read_text().splitlines() if RECORDS.exists() else []
    return {Run(**record["run"]): record for record in map(json.loads, lines)}


def train_all(pending: list[Run], jobs: int) -> None:
    context = multiprocessing.get_context("spawn")
    available = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    cores = context.SimpleQueue()
    for job in range(jobs):
        cores.put(available[job % len(available)])
    RECORDS.parent.mkdir(exist_ok=True)
    pool = ProcessPoolExecutor(jobs, context, initializer=pin, initargs=(cores,))
    try:
        futures = {pool.submit(train, run): run for run in pending}
        for count, future in enumerate(as_completed(futures), 1):
            run = futures[future]
            label = f"[{count}/{len(pending)}] {run.agent} {run.env_id} {run.mode} seed {run.seed}"
            if error := future.exception():
                print(f"{label}: FAILED, {error.__cause__ or repr(error)}", flush=True)
                continue
            record = future.result()
            with RECORDS.open("a") as file:
                file.write(json.dumps(record) + "\n")
            print(f"{label}: return {record['return']:.1f} in {record['seconds']:.0f} s", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def judge(target: Target, mode: str, records: dict[Run, Record]) -> tuple[list[str], bool]:
    """The table's row, and whether the target is met."""
    found = [records.get(run) for run in runs(target, mode)]
    done = [record for record in found if record]
    values, digits = [record[target.measure] for record in done], DIGITS[target.measure]
    complete = len(done) == len(SEEDS)
    met = complete and sum(value >= target.at_least for value in values) >= target.seeds
    return [
        target.agent.upper(),
        target.env_id if target.measure == "return" else f"{target.env_id}, {target.measure}",
        MODES[mode],
        f"{median(values):.{digits}f}" if done else "–",
        ", ".join(f"{record[target.measure]:.{digits}f}" if record else "–" for record in found),
        *(f"{done[0][key]:,}" if done else "–" for key in ("steps", "updates")),
        f"{target.at_least:g}" + (f" on {target.seeds} seeds" if target.seeds > len(SEEDS) // 2 + 1 else ""),
        "met" if met else "**missed**" if complete else "runs missing",
    ], met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="agents, env ids or AGENT:ENV_ID pairs")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["jit", "eager"])
    parser.add_argument("--jobs", type=int, default=2, help="worker processes, each on one core (default: 2)")
    parser.add_argument("--redo", action="store_true", help="also rerun what is recorded, as after a change of code")
    parser.add_argument("--report", action="store_true", help="train nothing; write the table from the records")
    args = parser.parse_args()
    names = {target: {target.agent, target.env_id, f"{target.agent}:{target.env_id}"} for target in TARGETS}
    if unknown := set(args.only or ()).difference(*names.values()):
        parser.error(f"--only {min(unknown)} matches none of {', '.join(sorted(set().union(*names.values())))}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    chosen = [(t, mode) for mode in args.modes for t in TARGETS if not args.only or names[t] & set(args.only)]

    skipped = {} if args.redo else recorded()
    pending = list(dict.fromkeys(run for row in chosen for run in runs(*row) if run not in skipped))
    if pending and not args.report:
        train_all(pending, args.jobs)

    records = recorded()
    judged = {(target, mode): judge(target, mode, records) for target in TARGETS for mode in MODES}
    header = ["Agent", "Env", "Updates run", "Median", "Seeds 101 to 105", "Steps", "Updates", "Target", "Result"]
    text = table(header, [cells for cells, _ in judged.values()])
    print(text)
    try:
        fill(PAGE, "scores", text)
    except LookupError as error:
        sys.exit(str(error))
    return 0 if all(judged[row][1] for row in chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
