"""What a worker does: it builds runs, trains them in stages, and closes them."""

import contextlib
import gc
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tandemrl._errors import InputError
from tandemrl.bridge.interop import clock
from tandemrl.bridge.interop.programs import keep_programs, keeping_programs
from tandemrl.experiments.config.agent_files import AgentFile
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.runs.env_cache import EnvCache
from tandemrl.experiments.runs.isolation import Isolation
from tandemrl.experiments.runs.member import Commons, Member
from tandemrl.experiments.runs.output import say_compiling
from tandemrl.experiments.runs.run import Run
from tandemrl.experiments.storage import checkpoints
from tandemrl.experiments.workers.cohort import Cohort
from tandemrl.experiments.workers.failures import RUN_FAILURES, as_bad_options, as_run_failures
from tandemrl.experiments.workers.job_run import JobRun
from tandemrl.experiments.workers.jobs import Evaluation, Job, JobResult, write_files

_GC_THRESHOLDS = 20_000, 10, 100
"""A member is thousands of lasting objects, and by default the garbage collector would scan all of them many times."""


class Trainer:
    """The object behind a `Worker`, whose methods it carries out. It keeps its envs from one job to the next.

    Args:
        agent: The agent of every job, as this process finds it. Each run gets a module of its own.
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
        self._training: dict[int, JobRun] = {}  # by their job's place
        self._cohort: Cohort | None = None
        self._cleanup = contextlib.ExitStack()

    def check(self, base: Settings, variants: dict[str, Settings], members: int | None, watched: bool) -> None:
        """See `Worker.check`."""
        isolation = Isolation()
        member = Member(Commons(), isolation) if members else None
        with isolation, as_bad_options(), Run(self._with_own_agent(base), cache=self._cache, member=member) as run:
            run.warn_of_likely_mistakes()
            if watched:
                run.prepare_for_scores()
            if members:
                run.check_room_for(members)
        for name, settings in variants.items():
            try:
                with as_bad_options():
                    self._with_own_agent(settings).build_config()
                    self._cache.for_training(settings)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

    def begin(self, jobs: list[Job], together: bool = False, shows_progress: bool = False) -> dict[int, Exception]:
        """See `Worker.begin`."""
        if shows_progress or any(job.foreground for job in jobs):
            self._cleanup.enter_context(clock.telling(say_compiling))
        if together:
            self._cleanup.enter_context(keeping_programs())  # or each member would compile its envs' reset
            self._cleanup.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(*_GC_THRESHOLDS)
            self._cohort = Cohort(shows_progress)
        errors: dict[int, Exception] = {}

        @contextlib.contextmanager
        def failing_alone(place: int) -> Iterator[None]:
            try:
                with as_run_failures():
                    yield
            except RUN_FAILURES as error:
                if not together:
                    raise
                errors[place] = error

        for place, job in enumerate(jobs):
            with failing_alone(place):
                job_run, folder = self._build(job)
            if together and not self._runs and place not in errors:
                job_run.run.check_room_for(len(jobs) - place)
            if place not in errors:
                with failing_alone(place):
                    job_run.open(folder)
                    self._runs.append(job_run)
                    self._training[place] = job_run
        return errors

    def advance(self, fraction: float) -> dict[int, Evaluation | Exception]:
        """See `Worker.advance`."""
        if self._cohort:
            return self._cohort.advance(self._training, fraction)
        evaluations: dict[int, Evaluation | Exception] = {}
        for place, job_run in self._training.items():
            job_run.train(fraction)
            evaluations[place] = job_run.evaluate(fraction)
        return evaluations

    def drop(self, places: list[int]) -> None:
        """See `Worker.drop`."""
        self._training = {place: job_run for place, job_run in self._training.items() if place not in places}

    def end(self) -> list[JobResult]:
        """See `Worker.end`."""
        runs, self._runs, self._training, self._cohort = self._runs, [], {}, None
        with self._cleanup:
            return [job_run.end(with_files=self._scratch is not None) for job_run in runs]

    def _build(self, job: Job) -> tuple[JobRun, Path]:
        """The job's run, and the folder that it is to train in."""
        folder = job.folder
        if self._scratch:
            folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._scratch)))
            write_files(folder, job.files)
        isolation, agent = Isolation(), self._agent.afresh()
        if not (self._inline and job.returns_policy):
            self._cleanup.callback(agent.unload)
        with isolation, as_bad_options():
            run = Run(
                replace(job.settings, agent=agent),
                checkpoint=checkpoints.checkpoint_if_any(folder) if job.resumes else None,
                resumable=job.resumable,
                cache=self._cache,
                callback=job.callback,
                member=Member(self._cohort.commons, isolation) if self._cohort else None,
            )
        self._cleanup.push(isolation)
        self._cleanup.enter_context(run)
        self._cleanup.callback(isolation.__enter__)  # Closing the run ends the `with` blocks of its agent.
        alone = self._cohort is None
        gif = alone or not self._runs or job.settings.run.capture_video
        return JobRun(job, run, isolation, inline=self._inline, curve=alone, gif=gif), folder

    def _with_own_agent(self, settings: Settings) -> Settings:
        return replace(settings, agent=self._agent)
