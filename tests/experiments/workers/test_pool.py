"""The pool's rule for failures, on workers that do nothing but die when they are told to."""

import pytest

from tandemrl._errors import RunError
from tandemrl.experiments.workers.failures import WorkerLostError
from tandemrl.experiments.workers.pool import Pool, Task
from tandemrl.experiments.workers.worker import Worker


class Idle(Worker):
    def __init__(self, false_starts=0):
        self.false_starts = false_starts
        self.stopped = False

    def ready(self):
        if self.false_starts:
            self.false_starts -= 1
            raise WorkerLostError("It exits with status 9.")
        return True

    def stop(self):
        self.stopped = True

    def _call(self, request):
        raise NotImplementedError


class Scripted(Task):
    """Raises each of `errors` in turn, and then works. `events` is what the pool has done with it."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.events = []

    def run(self, worker):
        if self.errors:
            raise self.errors.pop(0)
        return self.attempt

    def succeed(self, value):
        self.events.append(f"done at attempt {value}")

    def fail(self, error):
        self.events.append(str(error))

    def retry(self):
        self.events.append("retry")
        return self


@pytest.mark.parametrize("workers", [1, 3])
def test_a_failed_run_is_not_retried_and_a_lost_one_is_started_three_times(workers):
    lost = WorkerLostError
    tasks = [Scripted(RunError("diverged")), Scripted(lost(), lost()), Scripted(lost(), lost(), lost()), Scripted()]
    Pool([Idle() for _ in range(workers)]).run(tasks)
    assert [task.events for task in tasks] == [
        ["diverged"],
        ["retry", "retry", "done at attempt 3"],
        ["retry", "retry", "Its worker died 3 times. Is there enough memory?"],
        ["done at attempt 1"],
    ]


def test_a_worker_gets_three_tries_at_starting():
    task = Scripted()
    Pool([Idle(false_starts=2)]).run([task])
    assert task.events == ["done at attempt 1"]
    with pytest.raises(RunError, match=r"A worker cannot start\. It exits with status 9"):
        Pool([Idle(false_starts=3)]).run([Scripted()])


def test_an_error_of_the_drivers_own_stops_the_pool():
    worker, later = Idle(), Scripted()
    with pytest.raises(KeyError):
        Pool([worker]).run([Scripted(KeyError()), later])
    assert worker.stopped and not later.events
