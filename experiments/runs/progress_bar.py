"""The line that shows how far a run has come."""

import shutil
import sys
import time
from collections import deque

from tandemrl.experiments.runs.output import say

_TEXT_WIDTH = 68
"""The columns that the bar leaves for the text beside it."""
_NOTEBOOK_COLUMNS = 110


class ProgressBar:
    """A run's progress: one redrawn line on a terminal or in a notebook, and elsewhere a line every five seconds."""

    def __init__(self, total_steps: int, first_step: int = 0) -> None:
        self._total_steps = max(total_steps, 1)
        self._first_step = self._step = first_step
        self._episode_return: float | None = None
        self._greedy_return: float | None = None
        self._on_terminal = sys.stdout is not None and sys.stdout.isatty()
        self._redraws = self._on_terminal or "ipykernel" in sys.modules
        self._period = 0.2 if self._redraws else 5.0
        self._start = time.perf_counter()
        self._next_draw = self._start + self._period
        self._longest = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=15 if self._redraws else 2)
        """The last few seconds' steps, by a clock that stands still during compiling."""

    def update(
        self, step: int, episode_return: float | None, greedy_return: float | None = None, compiling: float = 0.0
    ) -> None:
        """Notes where the run is, and shows it if enough time has passed.

        Args:
            step: The run's step.
            episode_return: The latest mean return in training.
            greedy_return: The latest score of `--eval-every`.
            compiling: All the seconds spent on compiling so far, which the speed and the time left leave out.
        """
        self._step = step
        self._episode_return = episode_return
        self._greedy_return = greedy_return
        now = time.perf_counter()
        if not self._recent:  # The first round also pays for all that is done only once.
            self._recent.append((now - compiling, step))
        elif now >= self._next_draw:
            self._next_draw = now + self._period
            self._recent.append((now - compiling, step))
            then, earlier_step = self._recent[0]
            speed = (step - earlier_step) / max(now - compiling - then, 1e-9)
            left = _clock(max(self._total_steps - step, 0) / speed) if speed else "?"
            self._draw(speed, f"{left} left")

    def close(self) -> None:
        """Shows the final state, with the whole run's speed and time."""
        seconds = max(time.perf_counter() - self._start, 1e-9)
        self._draw((self._step - self._first_step) / seconds, f"in {_clock(seconds)}")
        if self._redraws:
            say("")

    def _draw(self, speed: float, when: str) -> None:
        share = min(self._step / self._total_steps, 1.0)
        score = "-" if self._episode_return is None else f"{self._episode_return:.1f}"
        greedy = "" if self._greedy_return is None else f"  greedy {self._greedy_return:.1f}"
        line = f"{share:4.0%}  step {self._step:,}  return {score}{greedy}  {speed:,.0f} steps/s  {when}"
        if not self._redraws:
            say(line)
            return
        available = shutil.get_terminal_size().columns - 1 if self._on_terminal else _NOTEBOOK_COLUMNS
        width = max(min(available - _TEXT_WIDTH - len(greedy), 30), 8)
        line = f"[{'#' * int(share * width):-<{width}}] {line}"
        self._longest = max(self._longest, len(line))
        say(f"\r{line.ljust(self._longest)[:available]}", end="")  # A notebook has no code for erasing a line.


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
