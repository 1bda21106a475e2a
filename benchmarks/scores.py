"""Train every default preset on five held-out seeds, and write the tables of scores in docs/algorithms/."""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from cases import EVAL_EPISODES, SEEDS
from overlays import overlay
from pages import fill, published_rows, table
from pool import Record, Run, options_digest, recorded, train_all
from venvs import PEERS, ROOT

RECORDS = PEERS / "scores.jsonl"
PAGES = ROOT / "docs" / "algorithms"
MISSING = "runs missing"
MODES = {"eager": "plain", "jit": "`--jit`"}


@dataclass(frozen=True)
class Target:
    agent: str
    env_id: str
    measure: str
    at_least: float
    seeds: int = 3
    """How many of the five must reach it. Three is the same as the median reaching it."""
    modes: tuple[str, ...] = tuple(MODES)


TARGETS = [
    Target("dqn", "CartPole-v1", "return", 475, seeds=4),
    Target("dqn", "Acrobot-v1", "return", -90),
    Target("dqn", "MountainCar-v0", "return", -115),
    Target("dqn", "Doors-v0", "% at the goal", 99),
    Target("dqn", "Doors-v0", "reward a step", 0.75),
    Target("ddpg", "Pendulum-v1", "return", -170),
    Target("ddpg", "MountainCarContinuous-v0", "return", 90),
    Target("td3", "Pendulum-v1", "return", -170, modes=("jit",)),
    Target("td3", "MountainCarContinuous-v0", "return", 90, modes=("jit",)),
    Target("sac", "Pendulum-v1", "return", -170),
    Target("sac", "MountainCarContinuous-v0", "return", 90),
    Target("ppo", "CartPole-v1", "return", 475, modes=("jit",)),
    Target("ppo", "Pendulum-v1", "return", -200, modes=("jit",)),
    Target("dqn", "gymnax:Catch-bsuite", "return", 1, modes=("jit",)),
    Target("sac", "brax:inverted_pendulum", "return", 950, modes=("jit",)),
]
DIGITS = {"return": 1, "% at the goal": 0, "reward a step": 3}


def runs(target: Target, mode: str) -> list[Run]:
    digest = options_digest(target.agent, target.env_id)
    return [Run(target.agent, target.env_id, mode, seed, digest) for seed in SEEDS]


def train(run: Run) -> Record:
    import tandemrl

    with tempfile.TemporaryDirectory(prefix="tandemrl-scores-") as folder:
        options = {"seed": run.seed, "jit": run.mode == "jit", "eval_episodes": EVAL_EPISODES, "track": False}
        result = tandemrl.train(run.agent, run.env_id, run_dir=Path(folder) / "run", **options)
        summary = json.loads((Path(result.run_dir) / "result.json").read_text())
    scores = result.eval
    return {
        **{key: summary[key] for key in ("steps", "updates", "seconds")},
        "return": float(scores.mean),
        "% at the goal": 100 * int(scores.terminated.sum()) / len(scores.terminated),
        "reward a step": float(scores.returns.sum()) / float(scores.lengths.sum()),
    }


def judge(target: Target, mode: str, records: dict[Run, Record]) -> tuple[list[str], bool]:
    """The table's row, and whether the target is met."""
    found = [records.get(run) for run in runs(target, mode)]
    done = [record for record in found if record]
    values, digits = [record[target.measure] for record in done], DIGITS[target.measure]
    complete = len(done) == len(SEEDS)
    met = complete and sum(value >= target.at_least for value in values) >= target.seeds
    return [
        target.env_id if target.measure == "return" else f"{target.env_id}, {target.measure}",
        MODES[mode],
        f"{median(values):.{digits}f}" if done else "–",
        ", ".join(f"{record[target.measure]:.{digits}f}" if record else "–" for record in found),
        *(f"{done[0][key]:,}" if done else "–" for key in ("steps", "updates")),
        f"{target.at_least:g}" + (f" on {target.seeds} seeds" if target.seeds > len(SEEDS) // 2 + 1 else ""),
        "met" if met else "**missed**" if complete else MISSING,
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
    wanted = [target for target in TARGETS if not args.only or names[target] & set(args.only)]
    chosen = [(target, mode) for mode in args.modes for target in wanted if mode in target.modes]

    skipped = {} if args.redo else recorded(RECORDS)
    pending = list(dict.fromkeys(run for row in chosen for run in runs(*row) if run not in skipped))
    if pending and not args.report:
        if any(run.env_id.startswith("brax:") for run in pending):
            sys.path.insert(0, str(overlay("brax")))  # the workers inherit it
        train_all(train, pending, args.jobs, RECORDS)

    records = recorded(RECORDS)
    judged = {(target, mode): judge(target, mode, records) for target in TARGETS for mode in target.modes}
    header = ["Env", "Updates run", "Median", "Seeds 101 to 105", "Steps", "Updates", "Target", "Result"]
    for agent in dict.fromkeys(target.agent for target in wanted):
        page = PAGES / f"{agent}.md"
        before = {tuple(cells[:2]): cells for cells in published_rows(page, "scores")}
        rows = [cells for (target, _), (cells, _) in judged.items() if target.agent == agent]
        text = table(header, [before.get(tuple(cells[:2]), cells) if cells[-1] == MISSING else cells for cells in rows])
        print(f"{agent}\n{text}")
        fill(page, "scores", text)
    return 0 if all(judged[row][1] for row in chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
