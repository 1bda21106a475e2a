"""A pool keeps workers busy with tasks, and holds the one rule for what goes wrong:

- If a run fails, its task fails alone. It is not tried again, since the same seed would fail in the same way.
- If a worker dies, it is replaced, and its task starts again. After `ATTEMPTS` deaths the task fails.
- If a worker dies `ATTEMPTS` times in a row while it starts, or the driver itself meets an error, the pool stops.
"""

import contextlib
import signal
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

from tandemrl._errors import InputError, RunError
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.workers import cluster, processes
from tandemrl.experiments.workers.failures import RUN_FAILURES, WorkerLostError
from tandemrl.experiments.workers.user_code import UserCode
from tandemrl.experiments.workers.worker import Value, Worker

ATTEMPTS = 3
"""How often a task is started, or a worker, before the deaths count as its own fault."""


class Task(ABC, Generic[Value]):
    """A piece of work for one worker. The pool calls `run`, and then exactly one of the other methods."""

    attempt = 1
    """Which start of the task this is."""

    @abstractmethod
    def run(self, worker: Worker) -> Value:
        """Does the work."""

    @abstractmethod
    def succeed(self, value: Value) -> None:
        """Takes what `run` returned."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """Takes the error that ended the task. Raising here stops the pool."""

    def retry(self) -> "Task[Value] | None":
        """Clears up after the worker's death. Returns the next attempt, or None if it has queued that elsewhere."""
        return self

    def abandon(self) -> None:
        """Hears that the pool was stopped while the task ran."""


class Pool:
    """Workers that take tasks side by side.

    Each worker has a thread in the driver, so that a task reads as plain calls, one after another. An inline worker is
    alone in its pool and uses the caller's thread, where Ctrl-C can reach it.
    """

    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers
        self._stopped = False
        self._condition = threading.Condition()
        """Guards the three attributes below."""
        self._done = False
        self._busy = 0
        self._retries: deque[Task[Any]] = deque()

    def check(
        self, base: Settings, variants: dict[str, Settings], members: int | None = None, watched: bool = False
    ) -> None:
        """Calls `Worker.check` on the first worker that is ready, and raises its error."""
        self.run([_Check(base, variants, members, watched)])

    def run(self, tasks: Iterable[Task[Any]]) -> None:
        """Carries out these tasks, and returns when all have ended."""
        waiting = iter(tasks)
        self.run_from(lambda: next(waiting, None))

    def run_from(self, next_task: Callable[[], Task[Any] | None]) -> None:
        """Carries out tasks until `next_task` gives None while no worker is busy.

        Args:
            next_task: Is called whenever a worker is free, by one thread at a time.
        """
        self._done = self._stopped
        if self.workers[0].inline:
            self._keep_busy(self.workers[0], next_task)
            return
        errors: list[BaseException] = []

        def keep_busy(worker: Worker) -> None:
            try:
                self._keep_busy(worker, next_task)
            except BaseException as error:
                errors.append(error)
                self.stop()

        threads = [threading.Thread(target=keep_busy, args=(worker,), daemon=True) for worker in self.workers]
        for thread in threads:
            thread.start()
        try:
            with self._condition:
                self._condition.wait_for(lambda: self._done)
        except BaseException:
            self.stop()
            raise
        finally:
            for thread in threads:
                thread.join()
        if errors:
            raise errors[0]

    def stop(self) -> None:
        """Ends every worker for good. The tasks that were running are abandoned."""
        with self._condition:
            self._stopped = True
            self._done = True
            self._condition.notify_all()
        for worker in self.workers:
            worker.stop()

    def _keep_busy(self, worker: Worker, next_task: Callable[[], Task[Any] | None]) -> None:
        while self._wait_until_ready(worker):
            task = self._take(next_task)
            if task is None:
                return
            try:
                self._carry_out(task, worker)
            finally:
                with self._condition:
                    self._busy -= 1
                    self._condition.notify_all()

    def _wait_until_ready(self, worker: Worker) -> bool:
        """Returns False if the work is done before the worker is ready."""
        deaths = 0
        while not self._done:
            try:
                if worker.ready():
                    return True
            except WorkerLostError as error:
                deaths += 1
                if deaths == ATTEMPTS:
                    raise RunError(f"A worker cannot start. {error}") from None
        return False

    def _take(self, next_task: Callable[[], Task[Any] | None]) -> Task[Any] | None:
        """The next task, or None once the work is done. While another worker is busy, a retry may yet come."""
        with self._condition:
            while not self._done:
                task = self._retries.popleft() if self._retries else next_task()
                if task is not None:
                    self._busy += 1
                    return task
                if self._busy:
                    self._condition.wait()
                else:
                    self._done = True
                    self._condition.notify_all()
        return None

    def _carry_out(self, task: Task[Value], worker: Worker) -> None:
        try:
            value = task.run(worker)
        except RUN_FAILURES as error:
            task.fail(error)
        except WorkerLostError:
            if self._stopped:
                task.abandon()
            elif task.attempt >= ATTEMPTS:
                task.fail(RunError(f"Its worker died {ATTEMPTS} times. Is there enough memory?"))
            else:
                task.attempt += 1
                again = task.retry()
                if again is not None:
                    with self._condition:
                        self._retries.append(again)
        else:
            task.succeed(value)


@contextlib.contextmanager
def open_pool(code: UserCode, jobs: int | None, ray: str | None, use_gpus: bool) -> Iterator[Pool]:
    """A pool of `jobs` workers in other processes: on this machine, or on the Ray cluster at the address `ray`.

    The workers start their imports at once, while the caller goes on.
    """
    with contextlib.ExitStack() as stack:
        if ray is None:
            pool = Pool(processes.start(code, jobs or 1, use_gpus))
        else:
            stack.enter_context(cluster.connected(ray))
            pool = Pool(cluster.start(code, jobs, use_gpus))
        stack.callback(pool.stop)
        stack.enter_context(_sigterm_as_interrupt())
        yield pool


def check_jobs(jobs: int | None) -> None:
    """Refuses a value of `--jobs` that leaves no worker."""
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}.")


@dataclass
class _Check(Task[None]):
    base: Settings
    variants: dict[str, Settings]
    members: int | None
    watched: bool

    def run(self, worker: Worker) -> None:
        worker.check(self.base, self.variants, self.members, self.watched)

    def succeed(self, value: None) -> None:
        pass

    def fail(self, error: Exception) -> None:
        raise error


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Makes SIGTERM raise like Ctrl-C, so that workers get to save their runs. A handler that is already set stays."""

    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
