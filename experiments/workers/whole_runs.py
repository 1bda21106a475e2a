"""Takes a list of whole runs through a pool."""

import shutil
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tandemrl._errors import InputError, LoweringError, RunError
from tandemrl.experiments.workers.pool import ATTEMPTS, Pool, Worker, WorkerLostError
from tandemrl.experiments.workers.trainer import Job, Outcome

RUN_FAILURES = RunError, InputError, LoweringError
"""What one run can die of, while the others go on."""


def run_jobs(
    pool: Pool,
    jobs: list[Job],
    ended: Callable[[Job, Outcome | Exception], None],
    *,
    begun: Callable[[Path], None] = lambda folder: None,
    shares: Sequence[float] = (1,),
) -> None:
    """A run that fails does so alone, and one whose worker dies is started again. It is evaluated at `shares`."""
    waiting = deque((job, 1) for job in jobs)

    def carry_out(job: Job, attempt: int, worker: Worker) -> None:
        try:
            with worker.running([job]) as outcomes:
                if job.folder.exists():
                    begun(job.folder)
                for share in shares:
                    worker.call("advance", share)
        except RUN_FAILURES as error:
            ended(job, error)
        except WorkerLostError:
            if pool.stopping:
                return
            if attempt == ATTEMPTS:
                ended(job, RunError(f"Its worker died {ATTEMPTS} times. Is there enough memory?"))
                return
            _clear(job.folder)
            waiting.append((job, attempt + 1))
        else:
            ended(job, outcomes[0])

    pool.work(lambda: partial(carry_out, *waiting.popleft()) if waiting else None)


def _clear(folder: Path) -> None:
    """All but the link to its MLflow run, which the next attempt continues."""
    for path in folder.iterdir() if folder.exists() else ():
        if not path.name.startswith(".tracking"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
