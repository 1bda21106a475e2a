"""Workers on this machine, each with cores of its own, and a GPU if there are any.

They are new interpreters that run this module. A fork would hang in JAX, and multiprocessing's spawn would run the
user's script again.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import warnings
from multiprocessing.connection import Connection

import cloudpickle

from tandemrl._errors import RunError
from tandemrl.experiments.runs.gpus import visible_gpus
from tandemrl.experiments.workers.pool import ATTEMPTS, Worker, WorkerLostError
from tandemrl.experiments.workers.user_code import UserCode

_SECONDS_TO_SAVE = 30


def start(code: UserCode, jobs: int, gpus: bool) -> list[Worker]:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    if jobs > len(cores):
        warnings.warn(f"{jobs} workers would crowd {len(cores)} cores, so {len(cores)} are started.", stacklevel=2)
    return [_Process(code, *share) for share in shares(jobs, cores, visible_gpus() if gpus else [])]


def shares(jobs: int, cores: list[int], gpus: list[str]) -> list[tuple[list[int], str | None]]:
    jobs = min(jobs, len(cores))
    edges = [job * len(cores) // jobs for job in range(jobs + 1)]
    return [(cores[edges[job] : edges[job + 1]], gpus[job % len(gpus)] if gpus else None) for job in range(jobs)]


def thread_limits(count: int) -> dict[str, str]:
    """For torch, NumPy and XLA."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"), str(count))


class _Process(Worker):
    _up: bool

    def __init__(self, code: UserCode, cores: list[int], gpu: str | None) -> None:
        self._code, self._cores = cloudpickle.dumps(code), cores
        self._environment = os.environ | thread_limits(len(cores)) | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
        self._false_starts, self._stopped, self._guard = 0, False, threading.Lock()
        self._launch()

    def ready(self) -> bool:
        with self._guard:
            if self._stopped:
                return False
            if self._process.poll() is not None:
                self._false_starts = 0 if self._up else self._false_starts + 1
                if self._false_starts == ATTEMPTS:
                    raise RunError(f"A worker cannot start: it exits with status {self._process.returncode}.")
                self._release()
                self._launch()
        if not self._up:
            with contextlib.suppress(WorkerLostError):
                self._up = self._line.poll(0.05) and self._exchange(None) == b"ready"
        return self._up

    def stop(self) -> None:
        with self._guard:
            self._stopped = True
            self._process.terminate()  # A run that can be resumed saves a checkpoint first.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_SAVE)
            self._release()

    def _launch(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *map(str, self._cores)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=self._environment, process_group=0
            )
        self._line, self._up = Connection(ours.detach()), False
        with contextlib.suppress(OSError):
            self._line.send_bytes(self._code)

    def _release(self) -> None:
        self._process.kill()
        with self._process:
            pass  # Closes its input, and waits.

    def _exchange(self, request: bytes | None) -> bytes:
        try:
            if request is not None:
                self._line.send_bytes(request)
            return self._line.recv_bytes()
        except (EOFError, OSError):
            self._process.kill()
            self._process.wait()
            raise WorkerLostError from None


def _exit_with_the_driver() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main(socket_number: int, *cores: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    threading.Thread(target=_exit_with_the_driver, daemon=True).start()
    from tandemrl.experiments.workers.trainer import Trainer

    line = Connection(socket_number)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        trainer = Trainer(cloudpickle.loads(line.recv_bytes()), remote=False)
        line.send_bytes(b"ready")
        while True:
            line.send_bytes(trainer.serve(line.recv_bytes()))
    os._exit(0)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
