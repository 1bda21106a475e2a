"""The task of training one run from its start to its end."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tandemrl.experiments.workers.jobs import Job, JobResult
from tandemrl.experiments.workers.training_tasks import Training


@dataclass
class WholeRun(Training[JobResult]):
    """A task that trains `job` to its end. If its worker dies, the run starts again where it began."""

    job: Job
    on_success: Callable[[Job, JobResult], None]
    on_failure: Callable[[Job, Exception], None]
    on_begin: Callable[[Job], None] = lambda job: None
    """Is called once the run has been built, which shows that its options are valid."""
    fractions: Sequence[float] = (1,)
    """The fractions of its steps at which the run is evaluated. The last is 1."""

    def jobs(self) -> list[Job]:
        """The one job."""
        return [self.job]

    def begun(self) -> None:
        """Calls `on_begin`."""
        self.on_begin(self.job)

    def value(self, results: list[JobResult]) -> JobResult:
        """The one result."""
        return results[0]

    def succeed(self, value: JobResult) -> None:
        """Calls `on_success`."""
        self.on_success(self.job, value)

    def fail(self, error: Exception) -> None:
        """Calls `on_failure`."""
        self.on_failure(self.job, error)

    def retry(self) -> "WholeRun":
        """Empties a new run's folder, but for the link to its MLflow run, which the next attempt continues."""
        for path in () if self.job.resumes else self.job.folder.glob("*"):
            if path.is_dir():
                shutil.rmtree(path)
            elif not path.name.startswith(".tracking"):
                path.unlink()
        return self
