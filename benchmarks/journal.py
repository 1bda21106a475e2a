"""The finished runs, one JSON object a line, and what they prove about the time to a solved policy."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cases import SEEDS, SOLVED, Case

Record = dict[str, Any]


class Records:
    def __init__(self, path: Path, cases: Iterable[Case]) -> None:
        self.path = path
        self.cases = {case.name: case for case in cases}
        self._all: list[Record] = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def add(self, record: Record) -> None:
        self._all.append(record)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def retire(self, name: str, seeds: Iterable[int]) -> None:
        """Stop counting these runs. They stay in the file, above the line that retires them."""
        for seed in set(seeds) & {run["seed"] for run in self.runs(name)}:
            self.add({"case": name, "fingerprint": self.cases[name].fingerprint, "seed": seed, "retired": True})

    def runs(self, name: str, row: str | None = None) -> list[Record]:
        """The case's runs in seed order: all of them, or those that `row` counts."""
        case = self.cases[name]
        latest = {r["seed"]: r for r in self._all if (r["case"], r["fingerprint"]) == (name, case.fingerprint)}
        seeds = SEEDS[: case.rows[row]] if row else SEEDS
        return [latest[seed] for seed in seeds if seed in latest and not latest[seed].get("retired")]

    def solve_times(self, name: str) -> list[float]:
        score = SOLVED[self.cases[name].env_id]
        return [run["wall"] if run["return"] >= score else math.inf for run in self.runs(name, "solved")]

    def solve_bounds(self, name: str) -> tuple[float, float]:
        """The least and the most that the median time to solve can be, whatever the seeds not yet run do."""
        times, count = self.solve_times(name), self.cases[name].rows["solved"]
        low, high = (sorted(times + [unknown] * (count - len(times)))[count // 2] for unknown in (0.0, math.inf))
        return low, high

    def solve_peers(self, env_id: str) -> list[str]:
        return [c.name for c in self.cases.values() if "solved" in c.rows and c.env_id == env_id and not c.ours]

    def outrun(self, name: str) -> bool:
        """Whether this peer's median can no longer be below the fastest peer's."""
        low, _ = self.solve_bounds(name)
        peers = self.solve_peers(self.cases[name].env_id)
        return low == math.inf or any(low > self.solve_bounds(peer)[1] for peer in peers)
