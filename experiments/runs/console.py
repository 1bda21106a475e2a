"""What a run prints: its progress, its scores and its closing summary."""

import shlex
import shutil
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tandemrl._errors import counted
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.config.user_modules import code_named
from tandemrl.experiments.runs import torchrun
from tandemrl.jaxenvs.registry import registered

_TEXT_WIDTH = 68
"""The columns that the bar leaves for the text beside it."""


class ProgressBar:
    """A run's progress: one redrawn line on a terminal, and a new line every five seconds anywhere else."""

    def __init__(self, total_steps: int, first_step: int = 0) -> None:
        self._total_steps = max(total_steps, 1)
        self._first_step = self._step = first_step
        self._episode_return: float | None = None
        self._on_terminal = sys.stdout.isatty()
        self._period = 0.2 if self._on_terminal else 5.0
        self._start = time.perf_counter()
        self._next_draw = self._start + self._period
        # Speed is taken over the last few seconds, so that compiling at the start soon stops counting.
        self._recent = deque([(self._start, first_step)], maxlen=15 if self._on_terminal else 2)

    def update(self, step: int, episode_return: float | None) -> None:
        """Notes where the run is, and shows it if enough time has passed."""
        self._step = step
        self._episode_return = episode_return
        now = time.perf_counter()
        if now >= self._next_draw:
            self._next_draw = now + self._period
            self._recent.append((now, step))
            then, earlier_step = self._recent[0]
            speed = (step - earlier_step) / (now - then)
            left = _clock(max(self._total_steps - step, 0) / speed) if speed else "?"
            self._draw(speed, f"{left} left")

    def close(self) -> None:
        """Shows the final state, with the whole run's speed and time."""
        seconds = max(time.perf_counter() - self._start, 1e-9)
        self._draw((self._step - self._first_step) / seconds, f"in {_clock(seconds)}")
        if self._on_terminal:
            print()

    def _draw(self, speed: float, when: str) -> None:
        share = min(self._step / self._total_steps, 1.0)
        score = "-" if self._episode_return is None else f"{self._episode_return:.1f}"
        line = f"{share:4.0%}  step {self._step:,}  return {score}  {speed:,.0f} steps/s  {when}"
        if not self._on_terminal:
            print(line, flush=True)
            return
        available = shutil.get_terminal_size().columns - 1
        width = max(min(available - _TEXT_WIDTH, 30), 8)
        line = f"[{'#' * int(share * width):-<{width}}] {line}"
        print(f"\r{line[:available]}\x1b[K", end="", flush=True)


def describe_scores(summary: dict[str, Any]) -> str:
    """One line on an evaluation, from the "eval" entry of result.json."""
    epsilon = summary["epsilon"]
    episodes = counted(summary["episodes"], "episode" if epsilon else "greedy episode")
    episodes += {0: "", 1: " of random play"}.get(epsilon, f" at epsilon {epsilon:g}")
    capped = f"; {summary['capped']} cut off at {summary['max_steps']:,} steps" if summary["capped"] else ""
    return (
        f"return {summary['mean']:.2f} +/- {summary['std']:.2f} over {episodes} "
        f"(mean length {summary['mean_length']:.1f}, {summary['terminated']:.0%} terminated{capped})"
    )


def describe_result(result: dict[str, Any], folder: Path) -> str:
    """The closing summary of a run, from its result.json."""
    timing = result["timing"] | {"other": max(result["seconds"] - sum(result["timing"].values()), 0.0)}
    parts = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in timing.items())
    lines = [
        f"Evaluation  {describe_scores(result['eval'])}",
        f"Work        {counted(result['steps'], 'step')}, {counted(result['updates'], 'update')}",
        f"Time        {result['seconds']:.1f} s: {parts}",
        f"Run folder  {shown(folder)}",
        *mlflow_lines(result["mlflow_run_id"]),
    ]
    return "\n".join(lines)


def mlflow_lines(run_id: str | None) -> list[str]:
    """The line of a summary that points to its MLflow run, or no line if there is no such run."""
    return [f"MLflow      run {run_id} (see it with `tandemrl ui`)"] if run_id else []


def resume_command(folder: Path, settings: Settings) -> str:
    """The shell command that continues the run in `folder`, or the Python call if a shell would not know its env."""
    names_code = code_named(settings.record())
    if registered(settings.run.env_id):
        return f"tandemrl.resume({shown(folder)!r}{', trust_code=True' if names_code else ''})"
    trust = " --trust-code" if names_code else ""
    size = torchrun.world_size()
    program = f"torchrun --nproc-per-node {size} -m tandemrl" if size > 1 else "tandemrl"
    return f"{program} resume {shlex.quote(shown(folder))}{trust}"


def spread(scores: Sequence[float]) -> str:
    """The scores' mean and, if there are several, their sample standard deviation."""
    mean = f"{np.mean(scores):.4g}"
    return f"{mean} +/- {np.std(scores, ddof=1):.3g}" if len(scores) > 1 else mean


def shown(path: Path) -> str:
    """`path` as short as it can be typed: from the working folder, if it lies in that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """A table as text, with its columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
