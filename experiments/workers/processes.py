"""Workers in processes on this machine, each with cores of its own, and with a GPU if there are any.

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

from tandemrl._errors import counted
from tandemrl.experiments.config.gpus import visible_gpus
from tandemrl.experiments.workers.failures import WorkerLostError
from tandemrl.experiments.workers.remote import RemoteWorker, TrainerServer, thread_limits
from tandemrl.experiments.workers.user_code import UserCode
from tandemrl.experiments.workers.worker import Worker

_SECONDS_TO_SAVE = 30
"""How long a worker that is being stopped may take over its checkpoint."""
_READY = b"ready"


def start(code: UserCode, count: int, use_gpus: bool) -> list[Worker]:
    """Starts `count` workers, or one for each core if that is fewer. It does not wait for their imports."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    if count > len(cores):
        crowded = counted(len(cores), "core")
        warnings.warn(f"{count} workers would crowd {crowded}, so one is started for each core.", stacklevel=2)
    gpus = visible_gpus() if use_gpus else []
    return [ProcessWorker(code, own_cores, gpu) for own_cores, gpu in share_out(count, cores, gpus)]


def share_out(count: int, cores: list[int], gpus: list[str]) -> list[tuple[list[int], str | None]]:
    """Each worker's cores and GPU. No two workers share a core, and the GPUs are dealt out in turn."""
    count = min(count, len(cores))
    edges = [index * len(cores) // count for index in range(count + 1)]
    return [
        (cores[edges[index] : edges[index + 1]], gpus[index % len(gpus)] if gpus else None) for index in range(count)
    ]


class ProcessWorker(RemoteWorker):
    """A worker in a child process, reached through a socket pair. The child ends when the driver does."""

    _starting: bool
    """Whether the process has yet to say that it is ready."""

    def __init__(self, code: UserCode, cores: list[int], gpu: str | None) -> None:
        self._pickled_code = cloudpickle.dumps(code)
        self._cores = cores
        self._environment = os.environ | thread_limits(len(cores))
        if gpu:
            self._environment["CUDA_VISIBLE_DEVICES"] = gpu
        self._stopped = False
        self._lock = threading.Lock()
        """Keeps `ready` from launching a process while `stop` ends one."""
        self._launch()

    def ready(self) -> bool:
        """See `Worker.ready`."""
        with self._lock:
            if self._stopped:
                return False
            status = self._process.poll()
            if status is not None:
                was_starting = self._starting
                self._reap()
                self._launch()
                if was_starting:
                    raise WorkerLostError(f"It exits with status {status}.")
        if self._starting and self._connection.poll(0.05):
            with contextlib.suppress(WorkerLostError):  # The next call finds the process dead, and has its status.
                self._starting = self._receive() != _READY
        return not self._starting

    def stop(self) -> None:
        """Sends SIGTERM, on which a resumable run saves a checkpoint, and waits for the process to end."""
        with self._lock:
            self._stopped = True
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_SAVE)
            self._reap()

    def _exchange(self, request: bytes) -> bytes:
        self._send(request)
        return self._receive()

    def _launch(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *map(str, self._cores)]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=self._environment,
                process_group=0,  # Ctrl-C is for the driver, which then stops its workers.
            )
        self._connection = Connection(ours.detach())
        self._starting = True
        self._send(self._pickled_code)

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `_receive` reports it.
            self._connection.send_bytes(message)

    def _receive(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            self._process.kill()
            self._process.wait()
            raise WorkerLostError from None

    def _reap(self) -> None:
        self._process.kill()
        with self._process:
            pass  # Closes its input, and waits.


def _exit_with_the_driver() -> None:
    """Waits for this process's input to close, which it does however the driver ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main(socket_number: int, *cores: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    threading.Thread(target=_exit_with_the_driver, daemon=True).start()
    connection = Connection(socket_number)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        server = TrainerServer(cloudpickle.loads(connection.recv_bytes()), shares_disk=True)
        connection.send_bytes(_READY)
        while True:
            connection.send_bytes(server.serve(connection.recv_bytes()))
    os._exit(0)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
