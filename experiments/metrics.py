"""metrics.jsonl: an agent's many reports, averaged into a few hundred lines."""

import json
import math
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

EPISODES = "charts/episodes"
RETURN = "charts/episodic_return"
LENGTH = "charts/episodic_length"

_LINES = 200


class MetricsLog:
    """Lines fall on steps, never on the clock, so that a seed always gives the same file but for `charts/SPS`."""

    def __init__(self, path: Path, total_steps: int, board: Any = None) -> None:
        """`board` is a TensorBoard writer that gets each line too."""
        self.latest_return: float | None = None
        self._path, self._board = path, board
        self._total_steps = total_steps
        self._interval = max(1, math.ceil(total_steps / _LINES))
        self._due = self._interval
        self._step = self._written_step = 0
        self._start = self._now = time.perf_counter()
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)
        path.touch()

    def add(self, step: int, metrics: dict[str, float]) -> None:
        self._step, self._now = step, time.perf_counter()
        episodes = metrics.get(EPISODES, 1)
        for name, value in metrics.items():
            weight = episodes if name in (RETURN, LENGTH) else 1
            self._sums[name] += float(value) * weight
            self._weights[name] += weight
        # The last line waits for the evaluation's scores.
        if self._due <= step < self._total_steps:
            self._due = (step // self._interval + 1) * self._interval
            self.flush()

    def flush(self, extra: dict[str, float] | None = None) -> None:
        """Writes what has been added since the previous line, with `extra`."""
        if self._step == self._written_step and not extra:
            return
        row = {name: total / self._weights[name] for name, total in self._sums.items() if self._weights[name]}
        if EPISODES in row:
            row[EPISODES] = round(self._sums[EPISODES])
        row["charts/SPS"] = round(self._step / max(self._now - self._start, 1e-9))
        self.latest_return = row.get(RETURN, self.latest_return)
        finite = {name: value if math.isfinite(value) else None for name, value in (row | (extra or {})).items()}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": int(self._step), **finite}) + "\n")
        if self._board is not None:
            for name, value in (row | (extra or {})).items():
                self._board.add_scalar(name, value, self._step)
        self._written_step = self._step
        self._sums.clear()
        self._weights.clear()


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The complete lines of a file that may still be growing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
