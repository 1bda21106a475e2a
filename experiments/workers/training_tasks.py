"""Tasks that train runs from one evaluation to the next: each on its own, or under `--vmap` many together."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.workers.failures import RUN_FAILURES
from tandemrl.experiments.workers.jobs import Evaluation, Job, JobResult
from tandemrl.experiments.workers.pool import Pool, Task
from tandemrl.experiments.workers.worker import Value, Worker


class Training(Task[Value]):
    """A task that trains some jobs' runs, and evaluates them at each of `fractions` of their steps."""

    fractions: Sequence[float] = (1,)

    @abstractmethod
    def jobs(self) -> list[Job]:
        """Prepares the jobs. An error from here fails the task."""

    def begun(self) -> None:
        """Hears that the runs have been built, which shows that their options are valid."""

    def stops_after(self, evaluations: list[Evaluation]) -> bool:
        """Takes each run's latest evaluation, and says whether to end the runs there."""
        return False

    @abstractmethod
    def value(self, results: list[JobResult]) -> Value:
        """What `succeed` is to get."""

    def run(self, worker: Worker) -> Value:
        """Trains the runs, which take turns."""
        with worker.running(self.jobs()) as results:
            self.begun()
            for fraction in self.fractions:
                if self.stops_after(list(worker.advance(fraction).values())):
                    break
        return self.value(results)


class Together(Task[list[Any]]):
    """Tasks with the same `fractions`, whose runs are the members of one population. Each succeeds or fails alone.

    Args:
        shows_progress: Whether the population has the terminal to itself.
    """

    def __init__(self, tasks: Sequence[Training[Any]], shows_progress: bool = False) -> None:
        self._tasks = tasks
        self._shows_progress = shows_progress
        self.attempt = min(task.attempt for task in tasks)

    def run(self, worker: Worker) -> list[Any]:
        """Returns each task's value, or the error that has ended it."""
        errors: dict[int, Exception] = {}
        jobs: list[Job] = []
        places: dict[int, range] = {}  # by task, those of its jobs
        for number, task in enumerate(self._tasks):
            try:
                own = task.jobs()
                places[number] = range(len(jobs), len(jobs) + len(own))
                jobs += own
            except RUN_FAILURES as error:
                errors[number] = error
        going = dict(places)

        def stop(numbers: Iterable[int]) -> None:
            if dropped := [place for number in numbers for place in going.pop(number)]:
                worker.drop(dropped)

        def stop_the_failed(outcomes: dict[int, Any]) -> None:
            for number, own in going.items():
                for place in own:
                    if isinstance(outcomes.get(place), Exception):
                        errors.setdefault(number, outcomes[place])
            stop(errors.keys() & going.keys())

        with worker.ending() as results:
            stop_the_failed(worker.begin(jobs, True, self._shows_progress))
            for number in going:
                self._tasks[number].begun()
            for fraction in self._tasks[0].fractions:
                outcomes: dict[int, Any] = worker.advance(fraction) if going else {}
                stop_the_failed(outcomes)
                stop([n for n, own in going.items() if self._tasks[n].stops_after([outcomes[x] for x in own])])
        by_folder = {result.folder: result for result in results}
        return [
            errors.get(number) or task.value([by_folder[jobs[place].folder] for place in places[number]])
            for number, task in enumerate(self._tasks)
        ]

    def succeed(self, value: list[Any]) -> None:
        """Tells every task how it has ended, even if one of them raises."""
        with contextlib.ExitStack() as endings:
            for task, outcome in reversed(list(zip(self._tasks, value, strict=True))):
                endings.callback(task.fail if isinstance(outcome, Exception) else task.succeed, outcome)

    def fail(self, error: Exception) -> None:
        """Fails every task."""
        self.succeed([error] * len(self._tasks))

    def retry(self) -> "Together | None":
        """The tasks that start again here, and have not queued their next attempt elsewhere."""
        for task in self._tasks:
            task.attempt += 1
        again = [task for task in self._tasks if task.retry() is not None]
        return Together(again, self._shows_progress) if again else None

    def abandon(self) -> None:
        """Tells every task."""
        for task in self._tasks:
            task.abandon()


def in_populations(
    tasks: Iterable[Training[Any]], vmap: int | None, pool: Pool, shows_progress: bool = False
) -> Iterator[Task[Any]]:
    """The tasks as they are, or under `--vmap` in populations of about equal size, enough for every worker.

    Each task must have one run.
    """
    if vmap is None:
        yield from tasks
        return
    tasks = list(tasks)
    count = min(len(tasks), len(pool.workers) * math.ceil(len(tasks) / vmap / len(pool.workers)))
    for part in range(count):
        yield Together(tasks[part * len(tasks) // count : (part + 1) * len(tasks) // count], shows_progress)


def check_vmap(vmap: int | None) -> None:
    """Refuses a value of `--vmap` that leaves no member."""
    if vmap is not None and vmap < 1:
        raise InputError(f"vmap must be at least 1, not {vmap}.")
