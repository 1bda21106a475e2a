"""Run one command to its end, and measure its wall time and memory. Linux only: memory is read from /proc."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SAMPLE_SECONDS = 0.2
TIME_LIMIT = 1800


class Failed(Exception):
    """The command did not succeed."""


class OutOfTime(Failed):
    """The command was killed at its time limit."""


@dataclass(frozen=True)
class Usage:
    """What a command cost."""

    wall: float
    """Seconds from launch until the command exits."""
    lingered: float
    """Seconds for which processes that it started outlived it."""
    peak_mb: float
    """Peak resident memory of the command and the processes that it started, together."""


def _sample(family: set[int]) -> int:
    """Add new descendants to `family`, drop those that have ended, and return its resident bytes."""
    alive = {}
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError, IndexError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            state = fields[0]
            parent = int(fields[1])
            pages = int(fields[21])
            if state != b"Z" and (pid in family or parent in alive):
                alive[pid] = pages * os.sysconf("SC_PAGE_SIZE")
    family.clear()
    family.update(alive)
    return sum(alive.values())


def run(command: Sequence[str], *, cwd: Path, env: dict[str, str], log: Path, limit: float = TIME_LIMIT) -> Usage:
    """Run the command with its output in `log`, and return what it cost.

    This returns only when the command's own children have ended too, so that they cannot slow the next run.
    Those that are still running after `limit` seconds are killed.
    """
    with log.open("w") as output:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    family = {child.pid}
    samples = [0]
    exited = threading.Event()

    def stop() -> None:
        # The command goes first, or it could see its children end and exit as if it had finished.
        for pid in sorted(family.copy(), key=lambda pid: pid != child.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def watch() -> None:
        while family:
            if exited.wait(SAMPLE_SECONDS):
                time.sleep(0.02)
            samples.append(_sample(family))
            if time.perf_counter() - start > limit:
                stop()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        _, status, resources = os.wait4(child.pid, 0)
        end = time.perf_counter()
        child.returncode = os.waitstatus_to_exitcode(status)
        exited.set()
        watcher.join()
    except KeyboardInterrupt:
        stop()
        raise
    if child.returncode:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
        if end - start > limit:
            raise OutOfTime(f"killed after {limit:.0f} s; the end of {log}:\n{tail}")
        raise Failed(f"exit status {child.returncode}; the end of {log}:\n{tail}")
    peak_bytes = max(*samples, resources.ru_maxrss * 1024)
    return Usage(wall=end - start, lingered=time.perf_counter() - end, peak_mb=peak_bytes / 1e6)
