"""The interface of a worker, and the kind that trains inside the driver's own process."""

import contextlib
import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tandemrl.experiments.config.agent_files import AgentFile
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.workers.failures import RUN_FAILURES, WorkerLostError, as_run_failures
from tandemrl.experiments.workers.jobs import Job, JobResult

if TYPE_CHECKING:
    from tandemrl.experiments.workers.trainer import Trainer

Value = TypeVar("Value")


class Worker(ABC):
    """The driver's handle on one `Trainer`, wherever that is.

    A worker takes a list of jobs through `begin`, any number of `advance`s, and `end`. Each of these, and `check`,
    raises one of `RUN_FAILURES` if a run fails, and `WorkerLostError` if the worker dies.
    """

    inline = False
    """Whether it trains in the thread that calls it."""

    def check(
        self, base: Settings, variants: dict[str, Settings], members: int | None = None, watched: bool = False
    ) -> None:
        """Builds a run of `base`, and the Config and envs of each variant, to find bad options. It writes nothing.

        Args:
            variants: Other settings to try, each under the words that its error should begin with.
            members: The size of a population of such runs that must be possible, if any.
            watched: Whether it must be possible to score the runs before their end.
        """
        self._call(lambda trainer: trainer.check(base, variants, members, watched))

    def begin(self, jobs: list[Job], together: bool = False, shows_progress: bool = False) -> dict[int, Exception]:
        """Builds each job's run, and then starts or reopens its folder.

        Args:
            together: Makes the runs a population. A member's error is then not raised, but returned by its job's place.
            shows_progress: Whether the population has the terminal to itself.
        """
        return self._call(lambda trainer: trainer.begin(jobs, together, shows_progress))

    def advance(self, fraction: float) -> dict[int, Any]:
        """Trains each run up to this fraction of its steps, and evaluates it. A fraction of 1 finishes the run.

        Returns:
            By its job's place, each run's `Evaluation`, or the error of a member that has failed.
        """
        return self._call(lambda trainer: trainer.advance(fraction))

    def drop(self, places: list[int]) -> None:
        """Trains these members no further."""
        self._call(lambda trainer: trainer.drop(places))

    def end(self) -> list[JobResult]:
        """Closes the runs where they stand: finished, pruned or failed. Their folders are then on the driver's disk."""
        return self._call(lambda trainer: trainer.end())

    @contextlib.contextmanager
    def running(self, jobs: list[Job]) -> Iterator[list[JobResult]]:
        """Calls `begin`, and `end` however the block is left. Gives a list, which `end` fills with the results."""
        with self.ending() as results:
            self.begin(jobs)
            yield results

    @contextlib.contextmanager
    def ending(self) -> Iterator[list[JobResult]]:
        """`running`, for a block that begins the runs itself."""
        results: list[JobResult] = []
        try:
            yield results
        except WorkerLostError:
            raise
        except BaseException:
            with contextlib.suppress(*RUN_FAILURES):  # The first error is the one to report.
                self.end()
            raise
        results += self.end()

    @abstractmethod
    def ready(self) -> bool:
        """Whether the worker can take a job, after waiting a moment for it. A worker that has died starts again.

        Raises:
            WorkerLostError: It died while it was starting. The text says how.
        """

    @abstractmethod
    def stop(self) -> None:
        """Ends the worker for good. Any thread may call this."""

    @abstractmethod
    def _call(self, request: Callable[["Trainer"], Value]) -> Value:
        """Applies `request` to the worker's trainer."""


class InlineWorker(Worker):
    """A worker inside the driver's process. It pickles nothing, and leaves the process's settings as they were."""

    inline = True

    def __init__(self, agent: AgentFile) -> None:
        self._agent = agent
        self._trainer: Trainer | None = None

    def ready(self) -> bool:
        """Imports torch and JAX the first time, and is ready from then on."""
        if self._trainer is None:
            trainer_class = import_trainer()
            self._trainer = trainer_class(self._agent, inline=True)
        return True

    def stop(self) -> None:
        """It has no process to end."""

    def _call(self, request: Callable[["Trainer"], Value]) -> Value:
        assert self._trainer is not None
        with as_run_failures():
            return request(self._trainer)


def import_trainer() -> type["Trainer"]:
    """Imports `Trainer`, and with it torch and JAX.

    They make a million lasting objects, so the garbage collector, which would scan them many times, pauses meanwhile.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        from tandemrl.experiments.workers.trainer import Trainer  # noqa: PLC0415
    finally:
        if collecting:
            gc.enable()
    return Trainer
