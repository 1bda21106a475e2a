"""Time what tracking and `--eval-every` add to CleanRL's DQN work, record it, and rewrite docs/tracking.md."""

import argparse
from typing import Any

from cases import CARTPOLE, OUR_CLEANRL_DQN, SEEDS, Case
from measure import measure, origin
from records import Entry, Records, from_runs, spread
from tables import publish
from venvs import PEERS

BASE = "`--no-track`"
SIDES: dict[str, dict[str, Any]] = {
    BASE: {"no_track": True},
    "Tracked": {},
    "Tracked, with `--eval-every 50000`": {"eval_every": 50_000},
}


def compare() -> list[Entry]:
    """A row for each side. Their order turns from seed to seed, so that a drift in the machine's speed favours none."""
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in SIDES}
    for turn, seed in enumerate(SEEDS):
        sides = list(SIDES)
        for side in sides[turn % len(sides) :] + sides[: turn % len(sides)]:
            case = Case("watching", "tandemrl", "dqn", {}, CARTPOLE, OUR_CLEANRL_DQN | {"jit": True} | SIDES[side])
            runs[side].append(origin() | measure(case, seed, PEERS / "watching") | {"seed": seed})
            print(f"{side}, seed {seed}: {runs[side][-1]['wall']:.1f} s", flush=True)
    entries = []
    for side, measured in runs.items():
        pairs = list(zip(measured, runs[BASE], strict=True))
        if any(run["return"] != base["return"] for run, base in pairs):
            raise RuntimeError(f"{side} trained another policy, so the times cannot be compared.")
        figures = {"wall": spread([run["wall"] for run in measured])}
        figures["times"] = spread([run["wall"] / base["wall"] for run, base in pairs])
        entries.append(from_runs("watching", {"side": side}, figures, measured))
    return entries


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    records = Records()
    records.put(compare())
    publish(records)


if __name__ == "__main__":
    main()
