"""The comparison's finished runs on this machine, kept under .peers/ so that an interrupted comparison can resume."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cases import SEEDS, SOLVED, Case

Run = dict[str, Any]
"""What `measure.measure` returns for one seed of one case."""


class Journal:
    """A file of finished runs, one JSON object a line. Runs with other settings or from another machine are ignored."""

    def __init__(self, path: Path, cases: Iterable[Case], machine: str) -> None:
        self.path = path
        self.cases = list(cases)
        self.machine = machine
        lines = path.read_text().splitlines() if path.exists() else []
        self._runs: list[Run] = [json.loads(line) for line in lines]

    def add(self, case: Case, seed: int, run: Run) -> None:
        """Note a run. It replaces any earlier one of this case and seed."""
        line = {"case": case.name, "fingerprint": case.fingerprint, "machine": self.machine, "seed": seed, **run}
        self._runs.append(line)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def retire(self, case: Case, seeds: Iterable[int]) -> None:
        """Stop counting these runs. They stay in the file, above the line that retires them."""
        for seed in set(seeds) & {run["seed"] for run in self.runs(case)}:
            self.add(case, seed, {"retired": True})

    def runs(self, case: Case, table: str | None = None) -> list[Run]:
        """The case's runs in seed order: all of them, or those that `table` counts."""
        wanted = (case.name, case.fingerprint, self.machine)
        latest = {
            run["seed"]: run for run in self._runs if (run["case"], run["fingerprint"], run.get("machine")) == wanted
        }
        seeds = SEEDS[: case.tables[table]] if table else SEEDS
        return [latest[seed] for seed in seeds if seed in latest and not latest[seed].get("retired")]

    def is_complete(self, case: Case, table: str) -> bool:
        """Whether the case has every run that `table` needs of it."""
        if len(self.runs(case, table)) == case.tables[table]:
            return True
        return table == "solved" and not case.ours and self.is_outrun(case)

    def solve_times(self, case: Case) -> list[float]:
        """Each run's seconds from launch to a solved policy, or infinity if it did not solve the env."""
        return [run["wall"] if run["return"] >= SOLVED[case.env_id] else math.inf for run in self.runs(case, "solved")]

    def solve_peers(self, env_id: str) -> list[Case]:
        """The peers in the race to solve this env."""
        return [case for case in self.cases if "solved" in case.tables and case.env_id == env_id and not case.ours]

    def is_outrun(self, case: Case) -> bool:
        """Whether this peer cannot be the fastest to solve its env, whatever its remaining seeds do."""
        at_best = self._median_solve_time(case, assumed=0.0)
        if at_best == math.inf:
            return True
        return any(at_best > self._median_solve_time(peer, assumed=math.inf) for peer in self.solve_peers(case.env_id))

    def _median_solve_time(self, case: Case, assumed: float) -> float:
        """The median over all the case's seeds, if those that have not run take `assumed` seconds."""
        times = self.solve_times(case)
        count = case.tables["solved"]
        return sorted(times + [assumed] * (count - len(times)))[count // 2]
