"""metrics.jsonl: an agent's many reports, averaged into a few hundred lines."""

import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError

EPISODES = "charts/episodes"
RETURN = "charts/episodic_return"
LENGTH = "charts/episodic_length"
SPEED = "charts/SPS"
UPDATES = "charts/updates"

_LINES = 200

Row = dict[str, Any]
"""One line of the file: `step`, and the metrics by name. A value that was not finite is None."""
Listener = Callable[[int, dict[str, float]], None]


class MetricsLog:
    """The writer of metrics.jsonl. It averages the agent's reports into about 200 lines.

    Lines are due at step counts, never by the clock, so a seed always gives the same file except for `charts/SPS`.

    Args:
        listeners: Each is called with the step and the metrics of every line that is written.
    """

    def __init__(self, path: Path, total_steps: int, listeners: Sequence[Listener] = ()) -> None:
        self.latest_return: float | None = None
        """The mean return on the latest line that had one."""
        self._path = path
        self._listeners = listeners
        self._total_steps = total_steps
        self._interval = max(1, math.ceil(total_steps / _LINES))
        self.due = self._interval
        """The step from which on a report ends the line."""
        self._unwritten: list[str] | None = None  # while a block is added
        self._step = self._written_step = 0
        self._start = self._now = time.perf_counter()
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)
        path.touch()

    def add_rounds(self, rounds: Sequence[tuple[int, dict[str, float]]], counts: Mapping[str, int]) -> None:
        """`add`, for the step and the metrics of each round of a block. The rounds are taken to have lasted alike."""
        began, seconds = self._now, (time.perf_counter() - self._now) / len(rounds)
        self._unwritten = []
        try:
            for number, (step, metrics) in enumerate(rounds, 1):
                self.add(step, metrics, counts, began + number * seconds)
        finally:
            lines, self._unwritten = self._unwritten, None
            self._append(lines)

    def add(
        self, step: int, metrics: dict[str, float], counts: Mapping[str, int] | None = None, now: float | None = None
    ) -> None:
        """Takes one report, and writes a line if one is due.

        Returns and lengths are weighted by their episodes, and a metric that is in `counts` by its entry there.
        A report at the same step as the one before it has a line of its own.
        """
        stands_still = step == self._step and bool(metrics)
        if stands_still:
            self.flush()
        self._step = step
        self._now = now or time.perf_counter()
        weights = dict.fromkeys((RETURN, LENGTH), metrics.get(EPISODES, 1)) | dict(counts or {})
        for name, value in metrics.items():
            weight = weights.get(name, 1)
            self._sums[name] += float(value) * weight
            self._weights[name] += weight
        if stands_still or self.due <= step < self._total_steps:  # The last line waits for the evaluation's scores.
            self.due = (step // self._interval + 1) * self._interval
            self.flush()

    def flush(self, extra: dict[str, float] | None = None) -> None:
        """Writes a line of what has been added since the previous one, and of the metrics in `extra`."""
        if self._step == self._written_step and not (extra or self._sums):
            return
        row = {name: total / self._weights[name] for name, total in self._sums.items() if self._weights[name]}
        for count in row.keys() & {EPISODES, UPDATES}:
            row[count] = round(self._sums[count] if count == EPISODES else row[count])
        row[SPEED] = round(self._step / max(self._now - self._start, 1e-9))
        self.latest_return = row.get(RETURN, self.latest_return)
        self.write(row | (extra or {}))
        self._written_step = self._step
        self._sums.clear()
        self._weights.clear()

    def write(self, row: dict[str, float]) -> None:
        """Writes a line of these metrics alone, at the latest step. The averaged lines stay as they would have been."""
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        line = json.dumps({"step": int(self._step), **finite}) + "\n"
        self._append([line]) if self._unwritten is None else self._unwritten.append(line)
        for listener in self._listeners:
            listener(self._step, row)

    def _append(self, lines: list[str]) -> None:
        if lines:
            with self._path.open("a") as file:
                file.writelines(lines)

    def state_dict(self) -> dict[str, Any]:
        """Where the log stands, for a checkpoint.

        The file is synced first, so that a checkpoint never counts lines that a power cut could take.
        """
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
        return {
            "bytes": self._path.stat().st_size,
            "steps": [int(self._step), int(self._written_step)],
            "seconds": self._now - self._start,
            "sums": dict(self._sums),
            "weights": {name: float(weight) for name, weight in self._weights.items()},
        }

    def load_state_dict(self, state: dict[str, Any] | None, *, finished: bool = False) -> None:
        """Goes back to where `state` was taken, or with None to the start, and drops the lines written since.

        A `finished` run keeps its last line, which holds the evaluation and was written after the checkpoint.
        """
        if state is None:
            os.truncate(self._path, 0)
            return
        self._step, self._written_step = state["steps"]
        self.due = (self._step // self._interval + 1) * self._interval
        self._start = self._now - state["seconds"]
        if finished:
            self._written_step = self._step
            return
        if self._path.stat().st_size < state["bytes"]:
            raise InputError(f"{self._path} is shorter than it was at the checkpoint, so the run cannot go on from it.")
        os.truncate(self._path, state["bytes"])
        self._sums.update(state["sums"])
        self._weights.update(state["weights"])


def seconds_at(row: Row) -> float:
    """How long the run had trained when it wrote `row`, worked out from its step and its speed."""
    return row["step"] / max(row.get(SPEED) or 0, 0.5)


def read_rows(path: Path) -> list[Row]:
    """The complete lines of a file that may still be growing."""
    try:
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    except ValueError:
        raise InputError(f"{path} is damaged: it has a line that is not JSON.") from None
