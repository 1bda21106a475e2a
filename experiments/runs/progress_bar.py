"""The line that shows how far a run has come."""

import shutil
import sys
import threading
import time

from tqdm import tqdm

from tandemrl.experiments.runs.output import say

_TEXT = "  step {n:,}{desc}  {rate_noinv_fmt}  {elapsed}, {remaining} left"
_NOTEBOOK_COLUMNS = 110


class _Meter(tqdm):
    """A bar that starts no thread, beside which `jit`'s check would be less strict."""

    monitor_interval = 0


_Meter.set_lock(threading.RLock())  # Its own would be shared between processes.


class _Screen:
    """Where the bar is written. In a file or a pipe, each drawing of it gets a line."""

    def __init__(self, redraws: bool) -> None:
        self._redraws = redraws

    def write(self, text: str) -> None:
        if self._redraws and text:
            say(text.removesuffix("\n"), end="\n" * text.endswith("\n"))
        elif text.strip():
            say(text.strip("\r").rstrip())


class ProgressBar:
    """A run's progress: one redrawn line on a terminal or in a notebook, and elsewhere a line every five seconds."""

    def __init__(self, total_steps: int, first_step: int = 0) -> None:
        on_terminal = sys.stdout is not None and sys.stdout.isatty()
        redraws = on_terminal or "ipykernel" in sys.modules
        self._compiling: float | None = None
        self._meter = _Meter(
            total=max(total_steps, 1),
            initial=first_step,
            file=_Screen(redraws),
            bar_format="|{bar}| " * redraws + "{percentage:3.0f}%" + _TEXT,
            ncols=shutil.get_terminal_size().columns - 1 if on_terminal else _NOTEBOOK_COLUMNS,
            mininterval=0.2 if redraws else 5.0,
            miniters=0,
            position=0,
            unit=" steps",
            unit_scale=True,
        )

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
        meter = self._meter
        scores = {"return": episode_return, "greedy": greedy_return}
        meter.desc = "".join(f"  {name} {score:.1f}" for name, score in scores.items() if score is not None)
        meter.total = max(meter.total, step)  # The last rollout may pass the end.
        if self._compiling is None:  # The first round also pays for all that is done only once.
            meter.last_print_t, meter.last_print_n = time.time(), step
        else:
            meter.last_print_t += compiling - self._compiling
        self._compiling = compiling
        meter.update(step - meter.n)

    def close(self) -> None:
        """Shows the final state, with the whole run's speed and time."""
        self._meter.close()
