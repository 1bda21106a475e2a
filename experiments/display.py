"""What a run prints: a bar on a terminal, plain lines elsewhere, and a closing summary."""

import shutil
import sys
import time
from collections import deque
from typing import Any


class ProgressBar:
    def __init__(self, total_steps: int) -> None:
        self._total = max(total_steps, 1)
        self._terminal = sys.stdout.isatty()
        self._period = 0.2 if self._terminal else 5.0
        self._start = time.perf_counter()
        self._due = self._start + self._period
        # Speed is taken over the last few seconds, so that compiling at the start soon stops counting.
        self._recent = deque([(self._start, 0)], maxlen=15 if self._terminal else 2)
        self._state: tuple[int, float | None] = (0, None)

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
        self._draw(self._state[0] / seconds, f"in {_clock(seconds)}")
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


def describe_result(result: dict[str, Any], folder: str) -> str:
    timing = result["timing"] | {"other": max(result["seconds"] - sum(result["timing"].values()), 0.0)}
    parts = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in timing.items())
    lines = [
        f"Evaluation  {describe_scores(result['eval'])}",
        f"Work        {result['steps']:,} steps, {result['updates']:,} updates",
        f"Time        {result['seconds']:.1f} s: {parts}",
        f"Run folder  {folder}",
    ]
    if result["mlflow_run_id"]:
        lines.append(f"MLflow      run {result['mlflow_run_id']} (see it with `tandemrl ui`)")
    return "\n".join(lines)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
