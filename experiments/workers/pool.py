"""Keeps workers busy. Each has a thread in the driver, so that a task reads as plain calls, one after another."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import cloudpickle

from tandemrl._errors import InputError, RunError
from tandemrl.experiments.workers.trainer import Job, Outcome, write_files
from tandemrl.experiments.workers.user_code import UserCode

ATTEMPTS = 3
"""How often a run is started, or a worker, before its deaths count as its own fault."""


class WorkerLostError(Exception):
    """The worker's process or machine is gone."""


class Worker:
    """The driver's handle on one `Trainer`."""

    def ready(self) -> bool:
        """Starts the worker if need be, and waits for it for a moment."""
        raise NotImplementedError

    def stop(self) -> None:
        """Ends it for good. Any thread may call this."""
        raise NotImplementedError

    def _exchange(self, request: bytes) -> bytes:
        raise NotImplementedError

    def call(self, method: str, *arguments: Any) -> Any:
        return read_reply(self._exchange(cloudpickle.dumps((method, arguments))))

    @contextlib.contextmanager
    def running(self, jobs: list[Job]) -> Iterator[list[Outcome]]:
        """Inside, call "advance". Afterwards the runs' folders are on this disk, and the list has their outcomes."""
        outcomes: list[Outcome] = []
        lost = False
        try:
            self.call("begin", jobs)
            yield outcomes
        except WorkerLostError:
            lost = True
            raise
        finally:
            outcomes += [] if lost else self.call("end")
            for job, outcome in zip(jobs, outcomes, strict=False):
                write_files(job.folder, outcome.files)
                outcome.files = {}


def read_reply(reply: bytes) -> Any:
    result, error, messages = cloudpickle.loads(reply)
    for message in messages:
        warnings.warn(message, stacklevel=1)
    if error is not None:
        raise error
    return result


Task = Callable[[Worker], None]


class Pool(contextlib.ExitStack):
    """A context manager that starts `jobs` workers here, or on the Ray cluster at `ray`."""

    def __init__(self, code: UserCode, jobs: int | None, ray: str | None, gpus: bool) -> None:
        super().__init__()
        self.stopping = False
        """Whether workers are being ended on purpose."""
        self.workers: list[Worker] = []
        self._arguments = code, jobs, ray, gpus
        self._turn = threading.Condition()

    def __enter__(self) -> Self:
        from tandemrl.experiments.workers import cluster, processes

        code, jobs, ray, gpus = self._arguments
        if ray is None:
            self.workers += processes.start(code, jobs or 1, gpus)
        else:
            self.enter_context(cluster.connected(ray))
            self.workers += cluster.start(code, jobs, gpus)
        self.callback(self.stop)
        return self

    def stop(self) -> None:
        self.stopping = True
        for worker in self.workers:
            worker.stop()

    def call(self, method: str, *arguments: Any) -> Any:
        """On the first worker that is ready."""
        results: list[Any] = []
        attempts = iter(range(ATTEMPTS))
        self.work(
            lambda: (
                None
                if results or self._busy or next(attempts, None) is None
                else lambda worker: results.append(worker.call(method, *arguments))
            )
        )
        if not results:
            raise RunError(f"{ATTEMPTS} workers died while they set up the run. Is there enough memory?")
        return results[0]

    def work(self, take: Callable[[], Task | None]) -> None:
        """Does what `take` gives, until it gives nothing while nobody is busy. Only one `take` runs at a time.

        A task that loses its worker sees to its own retry. Any other error stops the pool.
        """
        self._over, self._busy = False, 0
        errors: list[BaseException] = []

        def serve(worker: Worker) -> None:
            try:
                self._serve(worker, take)
            except BaseException as error:
                errors.append(error)
                self._call_off()

        threads = [threading.Thread(target=serve, args=(worker,), daemon=True) for worker in self.workers]
        for thread in threads:
            thread.start()
        try:
            with self._turn:
                self._turn.wait_for(lambda: self._over)
        except BaseException:
            self._call_off()
            raise
        finally:
            for thread in threads:
                thread.join()
        if errors:
            raise errors[0]

    def _call_off(self) -> None:
        with self._turn:
            self._over = self.stopping = True
            self._turn.notify_all()
        self.stop()

    def _serve(self, worker: Worker, take: Callable[[], Task | None]) -> None:
        while not self._over:
            if not worker.ready():
                continue
            with self._turn:
                task = None
                while not self._over and (task := take()) is None:
                    if self._busy:
                        self._turn.wait()
                    else:
                        self._over = True
                        self._turn.notify_all()
                if task is None:
                    return
                self._busy += 1
            try:
                with contextlib.suppress(WorkerLostError):
                    task(worker)
            finally:
                with self._turn:
                    self._busy -= 1
                    self._turn.notify_all()


def check_jobs(jobs: int | None) -> None:
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}.")
