"""A handle on the sidecar, a second process that draws the curve and talks to MLflow.

Importing MLflow and matplotlib and creating a store take seconds. The sidecar does that on another core while the
training process imports torch and JAX and trains. Messages are JSON lines; `sidecar_main` is the other end.
"""

import contextlib
import json
import shlex
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from tandemrl.experiments.config.systems import refuse_windows
from tandemrl.experiments.runs.console import shown
from tandemrl.experiments.tracking.store import client_environment, users_destination

_LONGEST_WAIT = 300
_WAIT_FOR_A_FOLDER = 5


class Sidecar:
    """The training process's handle on its sidecar. Use it as a context manager.

    Leaving it ends each MLflow run with its true status, and then the sidecar.

    Args:
        track: Whether to copy the watched folders to MLflow.
        draw: Whether to draw their curves. With neither job, no process is started.
        patience: The seconds that a tracking server gets at the end to take what is left.
        several_runs: Whether it will watch several folders, which then cannot all log in the run of MLFLOW_RUN_ID.
    """

    def __init__(self, *, track: bool, draw: bool = True, patience: float = 5.0, several_runs: bool = False) -> None:
        refuse_windows()  # Every run and study begins here, before it writes anything.
        self.run_ids: dict[Path, str] = {}
        """The MLflow run of each folder, once the sidecar has ended."""
        self._folders: list[Path] = []
        self._sending = threading.Lock()
        self._process = None
        if track or draw:
            destination = users_destination(several_runs=several_runs) if track else {}
            duties = json.dumps({"track": track, "draw": draw, "patience": patience, "destination": destination})
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tandemrl.experiments.tracking.sidecar_main", duties],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=client_environment() | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "agg"},
                text=True,
                process_group=0,  # Ctrl-C is for the training process, which then tells the sidecar.
            )

    def watch(self, folder: Path, status: str = "RUNNING") -> None:
        """Has the sidecar follow the folder of a run or study, or with another status end it. Until then it is idle."""
        self._folders.append(folder)
        self._send("watch", folder=str(folder), status=status)

    def draw_curve(self, folder: Path) -> None:
        """Has the curve drawn now, because the folder's metrics.jsonl is complete."""
        self._send("curve", folder=str(folder))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._process is None:
            return
        try:
            if self._folders:
                self._end(_status_after(kind))
        finally:
            self._process.kill()
            with contextlib.suppress(BrokenPipeError), self._process:
                pass  # Closes the pipes.
            self._process.wait()

    def _end(self, status: str) -> None:
        assert self._process is not None
        self._send("end", status=status)
        try:
            reply = json.loads(
                self._process.communicate(timeout=_LONGEST_WAIT + _WAIT_FOR_A_FOLDER * len(set(self._folders)))[0]
            )
        except (subprocess.TimeoutExpired, ValueError):
            reply = {
                "run_ids": {},
                "problems": [],
                "refused": {},
                "unsent": dict.fromkeys(map(str, self._folders), "its process died"),
            }
        self.run_ids = {Path(folder): run_id for folder, run_id in reply["run_ids"].items()}
        for reason, command in _sync_commands(reply["unsent"]).items():
            reply["problems"].append(f"MLflow did not get everything ({reason}). It is all in the folder: `{command}`")
        for advice, command in _sync_commands(reply["refused"]).items():
            reply["problems"].append(
                f"MLflow refused the run, and waiting will not help. {advice}. Then run `{command}`"
            )
        for problem in reply["problems"]:
            warnings.warn(f"{problem}.", stacklevel=2)

    def _send(self, kind: str, **message: Any) -> None:
        if self._process is not None:
            with self._sending, contextlib.suppress(BrokenPipeError):  # `_end` reports it.
                print(json.dumps({"kind": kind, **message}), file=self._process.stdin, flush=True)


def _sync_commands(reasons: dict[str, str]) -> dict[str, str]:
    """For each reason why folders were not delivered, the command that delivers them all."""
    commands: dict[str, str] = {}
    for folder, reason in sorted(reasons.items()):
        commands[reason] = f"{commands.get(reason, 'tandemrl sync')} {shlex.quote(shown(Path(folder)))}"
    return commands


def _status_after(error: type[BaseException] | None) -> str:
    """MLflow's status for work that ended with this error. Ctrl-C is not an `Exception`."""
    if error is None:
        return "FINISHED"
    return "FAILED" if issubclass(error, Exception) else "KILLED"
