"""What a run prints: a bar on a terminal, plain lines elsewhere, and a closing summary."""

import shutil
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tandemrl.experiments.reports.statistics import spread


class ProgressBar:
    def __init__(self, total_steps: int, first_step: int = 0) -> None:
        self._total, self._first = max(total_steps, 1), first_step
        self._terminal = sys.stdout.isatty()
        self._period = 0.2 if self._terminal else 5.0
        self._start = time.perf_counter()
        self._due = self._start + self._period
        # Speed is taken over the last few seconds, so that compiling at the start soon stops counting.
        self._recent = deque([(self._start, first_step)], maxlen=15 if self._terminal else 2)
        self._state: tuple[int, float | None] = (first_step, None)

    def update(self, step: int, episode_return: float | None) -> None:
        self._state = step, episode_return
        now = time.perf_counter()
        if now >= self._due:
            self._due = now + self._period
            self._recent.append((now, step))
            then, earlier = self._recent[0]
            speed = (step - earlier) / (now - then)
            self._draw(speed, f"{_clock(max(self._total - step, 0) / speed) if speed else '?'} left")

    def close(self) -> None:
        seconds = max(time.perf_counter() - self._start, 1e-9)
        self._draw((self._state[0] - self._first) / seconds, f"in {_clock(seconds)}")
        if self._terminal:
            print()

    def _draw(self, speed: float, when: str) -> None:
        step, episode_return = self._state
        share = min(step / self._total, 1.0)
        score = "-" if episode_return is None else f"{episode_return:.1f}"
        line = f"{share:4.0%}  step {step:,}  return {score}  {speed:,.0f} steps/s  {when}"
        if not self._terminal:
            print(line, flush=True)
            return
        columns = shutil.get_terminal_size().columns - 1
        width = max(min(columns - 68, 30), 8)
        line = f"[{'#' * int(share * width):-<{width}}] {line}"
        print(f"\r{line[:columns]}\x1b[K", end="", flush=True)


def describe_scores(summary: dict[str, Any]) -> str:
    epsilon = summary["epsilon"]
    episodes = {0: "greedy episodes", 1: "episodes of random play"}.get(epsilon, f"episodes at epsilon {epsilon:g}")
    capped = f"; {summary['capped']} cut off at {summary['max_steps']:,} steps" if summary["capped"] else ""
    return (
        f"return {summary['mean']:.2f} +/- {summary['std']:.2f} over {summary['episodes']} {episodes} "
        f"(mean length {summary['mean_length']:.1f}, {summary['terminated']:.0%} terminated{capped})"
    )


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def describe_result(result: dict[str, Any], folder: Path) -> str:
    timing = result["timing"] | {"other": max(result["seconds"] - sum(result["timing"].values()), 0.0)}
    parts = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in timing.items())
    lines = [
        f"Evaluation  {describe_scores(result['eval'])}",
        f"Work        {result['steps']:,} steps, {result['updates']:,} updates",
        f"Time        {result['seconds']:.1f} s: {parts}",
        f"Run folder  {shown(folder)}",
    ]
    return "\n".join(lines + _mlflow_line(result))


def describe_search(summary: dict[str, Any]) -> str:
    states = ", ".join(f"{count} {state}" for state, count in sorted(summary["states"].items()))
    saved = summary["steps_saved"] / max(summary["steps"] + summary["steps_saved"], 1)
    return f"{summary['trials']} trials ({states}), {summary['steps']:,} steps; pruning saved {saved:.0%} of the steps"


def describe_winner(summary: dict[str, Any]) -> str:
    scores = [run["score"] for run in summary["held_out"]]
    if failed := scores.count(None):
        held_out = f"no score, as {failed} of {len(scores)} held-out seeds failed"
    else:
        held_out = f"{summary['metric']} {spread(scores)} on {len(scores)} held-out seeds"
    return f"{held_out} (its own trial scored {summary['search_score']:.4g})"


def describe_study(summary: dict[str, Any], folder: Path) -> str:
    lines = [
        f"Score       {describe_winner(summary)}",
        f"Winner      trial {summary['winner']}: {describe_options(summary['best'])}",
        f"Search      {describe_search(summary)}",
        f"Time        {summary['seconds']:.1f} s",
        f"Study       {shown(folder)}, with report.html, and best.toml for `tandemrl train --config`",
    ]
    return "\n".join(lines + _mlflow_line(summary))


def describe_options(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={brief(value)}" for name, value in values.items())


def brief(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _mlflow_line(result: dict[str, Any]) -> list[str]:
    return [f"MLflow      run {result['mlflow_run_id']} (see it with `tandemrl ui`)"] if result["mlflow_run_id"] else []


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
