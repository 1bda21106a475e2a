"""Train on the MinAtar games with held-out seeds, record the results, and rewrite the tables of docs/minatar.md."""

import argparse
import sys
from pathlib import Path
from statistics import mean
from typing import Any

from minatar_runs import JOURNAL, PARTS, folder, game, train
from PIL import Image, ImageSequence
from pool import Result, Run, finished, train_all
from records import Entry, Records, derived, from_runs
from tables import publish
from venvs import ROOT

IMAGES = ROOT / "docs" / "img"
ROWS = {f"{name}:{game(env_id)}": (name, env_id) for name, part in PARTS.items() for env_id in part.env_ids}
"""The part and env of each row, by the name that `--only` knows it by."""


def last_tenth(result: Result) -> float:
    """The mean training return over the last tenth of a run. A curve's points stand at the ends of their shares."""
    return mean(value for step, value in result["curve"] if step > 0.91 * result["steps"])


def entry(part: str, env_id: str, results: list[Result]) -> Entry:
    """The row of one game, from the result of each seed."""

    def by_seed(values: list[float]) -> dict[str, Any]:
        return {"mean": mean(values), "seeds": values}

    figures = {
        "greedy": by_seed([result["return"] for result in results]),
        "exploring": by_seed([result["exploring"] for result in results]),
        "updates": results[0]["updates"],
        "minutes": max(result["seconds"] for result in results) / 60,
    }
    if part == "replication":
        figures["training"] = by_seed([last_tenth(result) for result in results])
    return from_runs("minatar-scores", {"part": part, "game": game(env_id)}, figures, results)


def count_cut_off(records: Records, part: str) -> None:
    """Record how many of the part's greedy episodes were cut off, if every game has its runs and one machine."""
    entries = records.find("minatar-scores", part=part)
    if all(game_entry.runs and game_entry.machine == entries[0].machine for game_entry in entries):
        episodes = sum(run["capped"] for game_entry in entries for run in game_entry.runs)
        records.put([derived("minatar-cut-off", {"part": part}, {"episodes": episodes}, entries)])


def save_film(run: Run, path: Path) -> None:
    """Copy the run's own animation, at half its size."""
    with Image.open(folder(run) / "policy.gif") as gif:
        frames = [(frame.convert("RGB").reduce(2), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
    images, durations = zip(*frames, strict=True)
    images[0].save(path, save_all=True, append_images=images[1:], duration=durations, loop=0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*PARTS, *ROWS],
        default=list(PARTS),
        metavar="NAME",
        help=f"some of {', '.join(PARTS)}, or one game of them, as in pqn:Breakout",
    )
    parser.add_argument("--jobs", type=int, default=2, help="worker processes, each on one core (default: 2)")
    parser.add_argument("--redo", action="store_true", help="also train finished runs again, as after a change of code")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    rows = [(part, env_id) for name, (part, env_id) in ROWS.items() if name in args.only or part in args.only]

    skipped = {} if args.redo else finished(JOURNAL)
    pending = [run for part, env_id in rows for run in PARTS[part].runs(env_id) if run not in skipped]
    failed = train_all(train, pending, args.jobs, JOURNAL)

    results = finished(JOURNAL)
    records = Records()
    for part, env_id in rows:
        runs = PARTS[part].runs(env_id)
        if any(run in failed for run in runs):
            print(f"{part} on {env_id} has a failed run, so its row is as it was.", file=sys.stderr)
            continue
        records.put([entry(part, env_id, [results[run] for run in runs])])
        count_cut_off(records, part)
        if part == "pqn":
            save_film(runs[0], IMAGES / f"{game(env_id).lower()}.gif")
    publish(records)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
