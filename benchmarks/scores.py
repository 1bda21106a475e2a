"""Train every default preset on five held-out seeds, record the scores, and rewrite the tables in docs/algorithms/.

It exits with 1 if a run fails, or if a preset no longer reaches the floor that this file sets for it.
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from cases import EVAL_EPISODES, SEEDS
from measure import origin
from overlays import overlay
from pool import Result, Run, finished, options_digest, train_all
from records import Entry, Records, from_runs
from tables import publish
from venvs import PEERS

import tandemrl

JOURNAL = PEERS / "scores.jsonl"
ENV_KWARGS = {"gymnax:MemoryChain-bsuite": {"memory_length": 30}}
OVERLAYS = {"brax": "brax", "jumanji": "suites", "pgx": "suites", "xminigrid": "suites"}
"""The overlay that holds the package behind each prefix of an env id."""


@dataclass(frozen=True)
class Score:
    """One measure of one preset, which is a row of its agent's table.

    Attributes:
        agent: The agent's name.
        env_id: The env whose preset is trained.
        measure: A key of what `train` returns.
        floor: The least that a working preset reaches.
        seeds: How many of the five seeds must reach the floor. Three means that the median does.
    """

    agent: str
    env_id: str
    measure: str
    floor: float
    seeds: int = 3

    @property
    def names(self) -> set[str]:
        """The names by which `--only` chooses it."""
        return {self.agent, self.env_id, f"{self.agent}:{self.env_id}"}

    def runs(self) -> list[Run]:
        """Its runs, one for each seed."""
        digest = options_digest(self.agent, self.env_id)
        return [Run(self.agent, self.env_id, seed, digest) for seed in SEEDS[:5]]


SCORES = [
    Score("dqn", "CartPole-v1", "return", 475, seeds=4),
    Score("dqn", "Acrobot-v1", "return", -90),
    Score("dqn", "MountainCar-v0", "return", -115),
    Score("dqn", "Doors-v0", "% at the goal", 99),
    Score("dqn", "Doors-v0", "reward a step", 0.75),
    Score("rainbow", "CartPole-v1", "return", 475),
    Score("rainbow", "Acrobot-v1", "return", -90),
    Score("rainbow", "MountainCar-v0", "return", -115),
    Score("ddpg", "Pendulum-v1", "return", -170),
    Score("ddpg", "MountainCarContinuous-v0", "return", 90),
    Score("td3", "Pendulum-v1", "return", -170),
    Score("td3", "MountainCarContinuous-v0", "return", 90),
    Score("sac", "Pendulum-v1", "return", -170),
    Score("sac", "MountainCarContinuous-v0", "return", 90),
    Score("fast_td3", "Pendulum-v1", "return", -170),
    Score("ppo", "CartPole-v1", "return", 475),
    Score("ppo", "Pendulum-v1", "return", -200),
    Score("ppo", "pgx:2048", "return", 3000),
    Score("pqn", "jumanji:Snake-v1", "return", 15),
    Score("ppo_rnn", "CartPoleNoVel-v1", "return", 475),
    Score("ppo_rnn", "PendulumNoVel-v1", "return", -250),
    Score("ppo_rnn", "gymnax:MemoryChain-bsuite", "return", 0.9),
    Score("ppo_rnn", "xminigrid:MiniGrid-DoorKey-5x5", "return", 0.9),
    # These show what an agent without memory reaches, so they have no floor.
    Score("ppo", "CartPoleNoVel-v1", "return", -math.inf),
    Score("ppo", "PendulumNoVel-v1", "return", -math.inf),
    Score("dqn", "gymnax:Catch-bsuite", "return", 1),
    Score("sac", "brax:inverted_pendulum", "return", 950),
]


def train(run: Run) -> Result:
    """Train the run in a temporary folder, and return every measure of its final evaluation."""
    with tempfile.TemporaryDirectory(prefix="tandemrl-scores-") as folder:
        options = {"seed": run.seed, "jit": True, "eval_episodes": EVAL_EPISODES, "track": False}
        options["env_kwargs"] = ENV_KWARGS.get(run.env_id, {})
        result = tandemrl.train(run.agent, run.env_id, run_dir=Path(folder) / "run", **options)
        summary = json.loads((Path(result.run_dir) / "result.json").read_text())
    scores = result.eval
    return {
        **{key: summary[key] for key in ("steps", "updates", "seconds")},
        "return": float(scores.mean),
        "% at the goal": 100 * int(scores.terminated.sum()) / len(scores.terminated),
        "reward a step": float(scores.returns.sum()) / float(scores.lengths.sum()),
        **origin(next(result.policy.parameters()).device.type),
    }


def train_with_overlays(pending: list[Run], jobs: int) -> list[Run]:
    """Train the runs, with one overlay at a time on the path that the workers inherit. Returns those that failed."""
    groups: dict[str | None, list[Run]] = {}
    for run in pending:
        groups.setdefault(OVERLAYS.get(run.env_id.partition(":")[0]), []).append(run)
    failed = []
    path = sys.path.copy()
    for name, runs in groups.items():
        sys.path[:] = [str(overlay(name)), *path] if name else path
        failed += train_all(train, runs, jobs, JOURNAL)
    sys.path[:] = path
    return failed


def entry(score: Score, results: list[Result]) -> Entry:
    """The row of one score, from the result of each seed."""
    values = [result[score.measure] for result in results]
    row = {"agent": score.agent, "env": score.env_id, "measure": score.measure}
    figures = {"median": median(values), "seeds": values} | {key: results[0][key] for key in ("steps", "updates")}
    return from_runs("scores", row, figures, results)


def parse() -> argparse.Namespace:
    """The command line's flags, checked."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="agents, env ids or AGENT:ENV_ID pairs")
    parser.add_argument("--jobs", type=int, default=2, help="worker processes, each on one core (default: 2)")
    parser.add_argument("--redo", action="store_true", help="also train finished runs again, as after a change of code")
    args = parser.parse_args()
    known = {name for score in SCORES for name in score.names}
    unknown = set(args.only or ()) - known
    if unknown:
        parser.error(f"--only {min(unknown)} matches none of {', '.join(sorted(known))}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    return args


def main() -> int:
    args = parse()
    wanted = [score for score in SCORES if not args.only or score.names & set(args.only)]

    skipped = {} if args.redo else finished(JOURNAL)
    pending = list(dict.fromkeys(run for score in wanted for run in score.runs() if run not in skipped))
    failed = train_with_overlays(pending, args.jobs)

    results = finished(JOURNAL)
    records = Records()
    problems = []
    for score in wanted:
        name = f"{score.agent} on {score.env_id}"
        runs = score.runs()
        if any(run in failed for run in runs):
            problems.append(f"{name} has a failed run, so its row is as it was.")
            continue
        records.put([entry(score, [results[run] for run in runs])])
        if sum(results[run][score.measure] >= score.floor for run in runs) < score.seeds:
            problems.append(f"{name} reached {score.floor:g} ({score.measure}) on fewer than {score.seeds} seeds.")
    publish(records)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
