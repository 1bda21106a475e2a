"""What a worker does: it builds runs, trains them in stages, and closes them."""

import contextlib
import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from tandemrl._errors import DivergedError, InputError
from tandemrl.bridge.interop.devices import default_generator
from tandemrl.bridge.interop.programs import keep_programs
from tandemrl.experiments.config.agent_files import AgentFile
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.evaluation.evaluator import Scores
from tandemrl.experiments.runs import training
from tandemrl.experiments.runs.env_cache import EnvCache
from tandemrl.experiments.runs.output import quietly, say
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.runs.run import Run
from tandemrl.experiments.storage import checkpoints, curve
from tandemrl.experiments.storage.policy_pickle import pickled
from tandemrl.experiments.workers.failures import as_bad_options
from tandemrl.experiments.workers.jobs import Evaluation, Job, JobResult, Summary, load_result, read_files, write_files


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
        self._runs: list[_JobRun] = []
        self._cleanup = contextlib.ExitStack()

    def check(self, base: Settings, variants: dict[str, Settings]) -> None:
        """See `Worker.check`."""
        with as_bad_options(), Run(self._with_own_agent(base), cache=self._cache) as run:
            run.warn_of_likely_mistakes()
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
            folder = job.folder
            if self._scratch:
                folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._scratch)))
                write_files(folder, job.files)
            checkpoint = checkpoints.read_checkpoint(folder) if job.resumes else None
            settings = self._with_own_agent(job.settings)
            with as_bad_options():
                run = Run(
                    settings, checkpoint=checkpoint, resumable=job.resumable, cache=self._cache, callback=job.callback
                )
            self._cleanup.enter_context(run)
            job_run = _JobRun(job, run, self._inline)
            job_run.open(folder)
            self._runs.append(job_run)
            if len(jobs) > 1:  # The runs take turns, and each turn ends with an evaluation, which releases them again.
                run.release_envs()

    def advance(self, fraction: float) -> list[Evaluation]:
        """See `Worker.advance`."""
        return [job_run.advance(fraction) for job_run in self._runs]

    def end(self) -> list[JobResult]:
        """See `Worker.end`."""
        runs = self._runs
        self._runs = []
        with self._cleanup:
            return [job_run.end(with_files=self._scratch is not None) for job_run in runs]

    def _with_own_agent(self, settings: Settings) -> Settings:
        return replace(settings, agent=self._agent)


class _JobRun:
    """One job's run. It has its own state of torch's generator: if runs shared one, none could be repeated alone."""

    def __init__(self, job: Job, run: Run, inline: bool) -> None:
        self._job = job
        self._run = run
        self._inline = inline
        self._result = JobResult(folder=job.folder)
        self._generator = default_generator(run.device)
        self._generator_state = self._generator.get_state()
        self._failed = False
        self._interrupted = False

    def open(self, folder: Path) -> None:
        with self._turn():
            if self._job.warns_if_short:
                self._run.warn_of_likely_mistakes()
            if self._job.resumes:
                self._run.reopen(folder)
            else:
                self._run.create(folder)
            if self._job.foreground:
                say(training.headline(self._run, self._job.resumes))

    def advance(self, fraction: float) -> Evaluation:
        with self._turn():
            if fraction < 1:
                # Unrounded, 11/18 of 180 steps is a hair over 110, and the run would go a whole rollout too far.
                self._run.advance(round(fraction * self._run.total_steps, 3))
                _, summary = self._run.evaluate()
            else:
                summary = self._finish()
        evaluation = Evaluation(int(self._run.progress.step), summary)
        self._result.evaluations.append(evaluation)
        return evaluation

    def end(self, *, with_files: bool) -> JobResult:
        run = self._run
        if self._failed or not self._job.resumable:  # A run that will go on keeps its unwritten line in its checkpoint.
            with contextlib.suppress(OSError) if self._failed else contextlib.nullcontext():
                run.log.flush()
        if not (self._failed or self._interrupted) and run.saved_step != run.progress.step:
            with self._turn(), contextlib.suppress(DivergedError):
                run.save()
        try:
            curve.save_curve(run.folder)
        except Exception as error:  # A run does not fail for want of its picture.
            if not self._failed:
                warnings.warn(f"The curve was not drawn ({type(error).__name__}: {error}).", stacklevel=1)
        if with_files:
            self._result.files = read_files(run.folder)
        return self._result

    def _finish(self) -> Summary:
        job = self._job
        run = self._run
        if job.foreground:
            training.train_with_progress_bar(run)
        else:
            run.advance()
        scores, summary = run.finish(gif_and_model=job.gif_and_model)
        if job.returns_policy:
            self._result.load = self._loader(scores)
        return summary

    def _loader(self, scores: Scores) -> Callable[[], Result]:
        policy = self._run.progress.policy
        if self._inline:
            return partial(Result, policy=policy, eval=scores, run_dir=self._job.folder)
        return partial(load_result, pickled(policy), pickle.dumps(scores), self._job.folder)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Lends torch's generator to this run, and notes whether the run fails or is interrupted meanwhile."""
        self._generator.set_state(self._generator_state)
        try:
            advice = training.advice_on_stopping if self._job.foreground else training.advice_on_the_folder
            with quietly(self._job.settings.run.quiet), advice(self._run):
                yield
        except Exception:
            self._failed = True
            raise
        except BaseException:
            self._interrupted = True
            raise
        finally:
            self._generator_state = self._generator.get_state()
