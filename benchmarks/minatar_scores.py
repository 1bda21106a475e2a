"""Train the MinAtar presets on held-out seeds, record the results, and rewrite the tables of docs/minatar.md."""

import argparse
import sys
from pathlib import Path
from statistics import mean
from typing import Any

from cases import MINATAR
from guide_tables import PUBLISHED_RAINBOW
from minatar_runs import JOURNAL, folder, game, runs_of, train
from PIL import Image, ImageSequence
from pool import Result, Run, finished, train_all
from records import Entry, Records, from_runs
from tables import publish
from venvs import ROOT

IMAGES = ROOT / "docs" / "img"
GAMES = {game(env_id): env_id for env_id in MINATAR}
ROWS = [("pqn", name) for name in GAMES]
ROWS += [(agent, name) for name in PUBLISHED_RAINBOW for agent in ("rainbow", "dqn")]


def entry(agent: str, name: str, results: list[Result]) -> Entry:
    """The row of an agent on one game, from the result of each seed."""

    def by_seed(values: list[float]) -> dict[str, Any]:
        return {"mean": mean(values), "seeds": values}

    figures = {
        "greedy": by_seed([result["return"] for result in results]),
        "exploring": by_seed([result["exploring"] for result in results]),
        "updates": results[0]["updates"],
        "minutes": max(result["seconds"] for result in results) / 60,
    }
    return from_runs("minatar-scores", {"agent": agent, "game": name}, figures, results)


def save_film(run: Run, path: Path) -> None:
    """Copy the run's own animation, at half its size."""
    with Image.open(folder(run) / "policy.gif") as gif:
        frames = [(frame.convert("RGB").reduce(2), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
    images, durations = zip(*frames, strict=True)
    images[0].save(path, save_all=True, append_images=images[1:], duration=durations, loop=0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GAMES, default=list(GAMES), help="the games to train on")
    parser.add_argument("--agent", choices=dict(ROWS), help="the only agent to train")
    parser.add_argument("--jobs", type=int, default=2, help="worker processes, each on one core (default: 2)")
    parser.add_argument("--redo", action="store_true", help="also train finished runs again, as after a change of code")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")

    skipped = {} if args.redo else finished(JOURNAL)
    rows = [(agent, name) for agent, name in ROWS if name in args.only and args.agent in (None, agent)]
    pending = [run for agent, name in rows for run in runs_of(agent, GAMES[name]) if run not in skipped]
    failed = train_all(train, pending, args.jobs, JOURNAL)

    results = finished(JOURNAL)
    records = Records()
    for agent, name in rows:
        runs = runs_of(agent, GAMES[name])
        if any(run in failed for run in runs):
            print(f"{agent} on {name} has a failed run, so its row is as it was.", file=sys.stderr)
            continue
        records.put([entry(agent, name, [results[run] for run in runs])])
        if agent == "pqn":
            save_film(runs[0], IMAGES / f"{name.lower()}.gif")
    publish(records)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
