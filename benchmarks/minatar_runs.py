"""The MinAtar runs: which there are, and how one is trained and scored."""

import json
import shutil
import time
from pathlib import Path

from cases import EVAL_EPISODES, SEEDS
from measure import origin
from pool import Result, Run, options_digest
from venvs import PEERS

import tandemrl
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.storage.metrics import read_rows

FOLDERS = PEERS / "minatar"
JOURNAL = PEERS / "minatar.jsonl"
BREAKOUT = "MinAtar/Breakout-v0"
EPSILON = 0.1
CURVE_POINTS = 50


def runs_of(agent: str, env_id: str) -> list[Run]:
    """An agent's runs on one game. PQN's score on Breakout varies most between seeds, so it gets eight."""
    seeds = SEEDS[: 8 if (agent, env_id) == ("pqn", BREAKOUT) else 3]
    return [Run(agent, env_id, seed, options_digest(agent, env_id)) for seed in seeds]


def game(env_id: str) -> str:
    """The game's name in a MinAtar id."""
    return env_id.removeprefix("MinAtar/").removesuffix("-v0")


def folder(run: Run) -> Path:
    """The run's folder, which is kept so that a stopped run can resume."""
    return FOLDERS / f"{game(run.env_id)}-{run.agent}-{run.seed}-{run.digest}"


def curve(rows: list[dict[str, float]], steps: int) -> list[tuple[int, float]]:
    """The mean return of the episodes that ended in each equal share of the run, at that share's last step."""
    shares: dict[int, list[dict[str, float]]] = {}
    for row in rows:
        if row.get("charts/episodes"):
            shares.setdefault((row["step"] - 1) * CURVE_POINTS // steps, []).append(row)

    def mean(share: list[dict[str, float]]) -> float:
        total = sum(row["charts/episodes"] * row["charts/episodic_return"] for row in share)
        return total / sum(row["charts/episodes"] for row in share)

    return [(share[-1]["step"], mean(share)) for share in shares.values()]


def train(run: Run) -> Result:
    """Train the run, or finish it from its checkpoint, and score it greedily and with exploration."""
    # This imports torch, which has to wait until the worker is held to its core.
    from tandemrl.experiments.storage.checkpoints import read_checkpoint  # noqa: PLC0415

    run_dir = folder(run)
    options = {"seed": run.seed, "jit": True, "eval_episodes": EVAL_EPISODES, "track": False}
    started = time.process_time()  # Unlike the clock, it leaves out other programs' turns on the core.
    if (run_dir / run_folder.CHECKPOINT).exists() and not (run_dir / run_folder.RESULT).exists():
        started -= read_checkpoint(run_dir)["seconds"]
        policy = tandemrl.resume(run_dir).policy
    else:
        shutil.rmtree(run_dir, ignore_errors=True)
        policy = tandemrl.train(run.agent, run.env_id, run_dir=run_dir, **options).policy
    seconds = time.process_time() - started
    result = json.loads((run_dir / "result.json").read_text())
    device = next(policy.parameters()).device.type
    exploring = tandemrl.evaluate(
        policy, run.env_id, episodes=EVAL_EPISODES, seed=result["eval"]["seed"], epsilon=EPSILON
    )
    return {
        **{key: result[key] for key in ("steps", "updates")},
        "seconds": seconds if device == "cpu" else result["seconds"],
        "wall": result["seconds"],
        "return": result["eval"]["mean"],
        "capped": result["eval"]["capped"],
        "exploring": exploring.mean,
        "curve": curve(read_rows(run_dir / "metrics.jsonl"), result["steps"]),
        **origin(device),
    }
