"""What a worker does: it builds runs, trains them in stages, and closes them."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

from tandemrl._errors import InputError
from tandemrl.bridge.interop.programs import keep_programs, keeping_programs
from tandemrl.experiments.config.agent_files import AgentFile
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.runs.env_cache import EnvCache
from tandemrl.experiments.runs.member import Member
from tandemrl.experiments.runs.run import Run
from tandemrl.experiments.storage import checkpoints
from tandemrl.experiments.workers.cohort import Cohort
from tandemrl.experiments.workers.failures import RUN_FAILURES, as_bad_options, as_run_failures
from tandemrl.experiments.workers.job_run import JobRun
from tandemrl.experiments.workers.jobs import Evaluation, Job, JobResult, write_files


class Trainer:
    """The object behind a `Worker`, whose methods it carries out. It keeps its envs from one job to the next.

    Args:
        agent: The agent of every job, as this process finds it. Its file is run once.
        inline: Whether this is the driver's process. If not, the process keeps its compiled programs for later jobs,
            and policies are pickled for their way back.
        scratch: A folder to train in, if the driver's disk cannot be reached. The files then go back with the results.
    """

    def __init__(self, agent: AgentFile, *, inline: bool, scratch: Path | None = None) -> None:
        if not inline:
            keep_programs()
        self._agent = agent
        self._inline = inline
        self._scratch = scratch
        self._cache = EnvCache()
        self._runs: list[JobRun] = []
        self._cohort = Cohort(shows_progress=False)
        self._cleanup = contextlib.ExitStack()

    def check(self, base: Settings, variants: dict[str, Settings], members: int | None = None) -> None:
        """See `Worker.check`."""
        member = Member(0) if members else None
        with as_bad_options(), Run(self._with_own_agent(base), cache=self._cache, member=member) as run:
            run.warn_of_likely_mistakes()
            if members:
                run.check_room_for(members)
        for name, settings in variants.items():
            try:
                with as_bad_options():
                    self._with_own_agent(settings).build_config()
                    self._cache.for_training(settings)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

    def begin(self, jobs: list[Job]) -> None:
        """See `Worker.begin`."""
        for job in jobs:
            self._open(job, *self._build(job))
            if len(jobs) > 1:  # The runs take turns, and each turn ends with an evaluation, which releases them again.
                self._runs[-1].run.release_envs()

    def advance(self, fraction: float) -> list[Evaluation]:
        """See `Worker.advance`."""
        return [job_run.advance(fraction) for job_run in self._runs]

    def begin_together(self, jobs: list[Job], shows_progress: bool) -> dict[int, Exception]:
        """See `Worker.begin_together`."""
        self._cleanup.enter_context(keeping_programs())  # or each member would compile its envs' reset
        self._cohort = Cohort(shows_progress)
        errors: dict[int, Exception] = {}
        for number, job in enumerate(jobs):
            member = Member(number)
            try:
                with as_run_failures():
                    run, folder = self._build(job, member)
            except RUN_FAILURES as error:
                errors[number] = error
                continue
            if not self._runs:
                run.check_room_for(len(jobs) - number)
            try:
                with as_run_failures():
                    self._cohort.add(self._open(job, run, folder), member)
            except RUN_FAILURES as error:
                errors[number] = error
        return errors

    def advance_together(self, fraction: float) -> dict[int, Evaluation | Exception]:
        """See `Worker.advance_together`."""
        return self._cohort.advance(fraction)

    def drop(self, numbers: list[int]) -> None:
        """See `Worker.drop`."""
        self._cohort.drop(numbers)

    def end(self) -> list[JobResult]:
        """See `Worker.end`."""
        runs = self._runs
        self._runs = []
        self._cohort = Cohort(shows_progress=False)
        with self._cleanup:
            return [job_run.end(with_files=self._scratch is not None) for job_run in runs]

    def _build(self, job: Job, member: Member | None = None) -> tuple[Run, Path]:
        """The job's run, and the folder that it is to train in."""
        folder = job.folder
        if self._scratch:
            folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._scratch)))
            write_files(folder, job.files)
        with as_bad_options():
            run = Run(
                self._with_own_agent(job.settings),
                checkpoint=checkpoints.checkpoint_if_any(folder) if job.resumes else None,
                resumable=job.resumable,
                cache=self._cache,
                callback=job.callback,
                member=member,
            )
        return self._cleanup.enter_context(run), folder

    def _open(self, job: Job, run: Run, folder: Path) -> JobRun:
        job_run = JobRun(job, run, self._inline)
        job_run.open(folder)
        self._runs.append(job_run)
        return job_run

    def _with_own_agent(self, settings: Settings) -> Settings:
        return replace(settings, agent=self._agent)
