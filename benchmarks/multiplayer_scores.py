"""Train the presets for teams and games on three held-out seeds, and record their scores and a film of each."""

import argparse
import json
import shutil
import sys
from pathlib import Path

from cases import SEEDS
from measure import origin
from overlays import overlay
from pool import Result, Run, finished, options_digest, train_all
from records import Records, from_runs
from tables import publish
from venvs import PEERS, ROOT

import tandemrl

FOLDER = PEERS / "multiplayer-scores"
EPISODES = 1000
SPREAD, TIC_TAC_TOE, CONNECT_FOUR = "jaxmarl:MPE_simple_spread_v3", "pgx:tic_tac_toe", "pgx:connect_four"
AGENTS = {SPREAD: "ppo", TIC_TAC_TOE: "pqn", CONNECT_FOUR: "pqn"}


def folder_of(run: Run) -> Path:
    """The run's folder, which stays for its film."""
    return FOLDER / f"{run.env_id.partition(':')[2]}-{run.seed}"


def train(run: Run) -> Result:
    """Train the run, and return its scores by their names in the manual."""
    from minimax import minimax  # noqa: PLC0415  # Torch has to wait until the worker is held to its core.

    folder = folder_of(run)
    shutil.rmtree(folder, ignore_errors=True)
    options = {"seed": run.seed, "jit": True, "device": "cpu", "track": False, "eval_episodes": EPISODES}
    result = tandemrl.train(run.agent, run.env_id, run_dir=folder / "run", self_play=run.env_id != SPREAD, **options)
    summary = json.loads((result.run_dir / "result.json").read_text())
    scores = {"Return of an agent": result.eval.mean}
    if run.env_id != SPREAD:
        scores = {"% won against random moves": 100 * summary["eval"]["wins"] / EPISODES}
    if run.env_id == TIC_TAC_TOE:
        match = tandemrl.evaluate(result.policy, run.env_id, episodes=EPISODES, opponent=minimax, opening_moves=0)
        scores["% lost against minimax"] = 100 * float((match.returns < 0).mean())
    if run.env_id == CONNECT_FOUR:
        rival = tandemrl.train(run.agent, run.env_id, run_dir=folder / "rival", **options).policy
        match = tandemrl.evaluate(result.policy, run.env_id, episodes=EPISODES, opponent=rival)
        scores["% won against the rival"] = 100 * float((match.returns > 0).mean())
    figures = {key: summary[key] for key in ("steps", "seconds")}
    return {
        **figures,
        "return": result.eval.mean,
        "scores": scores,
        **origin(packages=("torch", "jax", "jaxmarl", "pgx")),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2, help="worker processes, each on one core (default: 2)")
    args = parser.parse_args()
    sys.path.insert(0, str(overlay("multiplayer")))
    tasks = {
        env_id: [Run(agent, env_id, seed, options_digest(agent, env_id, device="cpu")) for seed in SEEDS[:3]]
        for env_id, agent in AGENTS.items()
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    journal = FOLDER / "journal.jsonl"
    skipped = finished(journal)
    if train_all(train, [run for runs in tasks.values() for run in runs if run not in skipped], args.jobs, journal):
        return 1

    results, records = finished(journal), Records()
    for env_id, runs in tasks.items():
        own = [results[run] for run in runs]
        for measure in own[0]["scores"]:
            figures = {"seeds": [run["scores"][measure] for run in own], "steps": own[0]["steps"]}
            figures["minutes"] = max(run["seconds"] for run in own) / 60
            row = {"env": env_id, "agent": AGENTS[env_id], "measure": measure}
            records.put([from_runs("multiplayer-scores", row, figures, own)])
        name = env_id.partition(":")[2].lower().replace("_", "-")
        shutil.copy(folder_of(runs[0]) / "run" / "policy.gif", ROOT / "docs" / "img" / f"{name}.gif")
    publish(records)
    return 0


if __name__ == "__main__":
    sys.exit(main())
