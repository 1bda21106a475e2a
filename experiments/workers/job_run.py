"""One job's run inside a worker, from its folder's first file to its result."""

import contextlib
import math
import pickle
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tandemrl._errors import DivergedError
from tandemrl.experiments.evaluation.evaluator import Scores
from tandemrl.experiments.runs import training
from tandemrl.experiments.runs.isolation import Isolation
from tandemrl.experiments.runs.output import quietly, say
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.runs.run import Run
from tandemrl.experiments.storage import curve
from tandemrl.experiments.storage.policy_pickle import pickled
from tandemrl.experiments.workers.jobs import Evaluation, Job, JobResult, load_result, read_files


class JobRun:
    """One job's run.

    Args:
        isolation: The context that the run was built in.
        inline: Whether this is the driver's process. If not, the policy is pickled for its way back.
        curve: Whether it draws its curve.
        gif: Whether it may film an episode, if its job asks for that.
    """

    def __init__(self, job: Job, run: Run, isolation: Isolation, *, inline: bool, curve: bool, gif: bool) -> None:
        self.job = job
        self.run = run
        self._isolation = isolation
        self._inline, self._draws_curve, self._films = inline, curve, gif and job.gif_and_model
        self._result = JobResult(folder=job.folder)
        self._failed = False
        self._interrupted = False

    def open(self, folder: Path) -> None:
        """Starts or reopens the run's folder."""
        with self.turn():
            if self.job.warns_if_short:
                self.run.warn_of_likely_mistakes()
            if self.job.resumes:
                self.run.reopen(folder)
            else:
                self.run.create(folder)
            if self.job.foreground:
                say(training.headline(self.run, self.job.resumes))

    def train(self, fraction: float) -> None:
        """Trains the run up to this fraction of its steps. At 1, the agent's own loop says when it has ended."""
        with self.turn():
            if fraction >= 1 and self.job.foreground:
                training.train_with_progress_bar(self.run)
            else:
                # Unrounded, 11/18 of 180 steps is a hair over 110, and the run would go a whole rollout too far.
                self.run.advance(round(fraction * self.run.total_steps, 3) if fraction < 1 else math.inf)

    def evaluate(self, fraction: float) -> Evaluation:
        """Scores the run, which has got to this fraction of its steps. At 1, that finishes it."""
        with self.turn():
            if fraction < 1:
                _, summary = self.run.evaluate()
            else:
                scores, summary = self.run.finish(gif=self._films, model=self.job.gif_and_model)
                if self.job.returns_policy:
                    self._result.load = self._loader(scores)
        evaluation = Evaluation(int(self.run.progress.step), summary)
        self._result.evaluations.append(evaluation)
        return evaluation

    def end(self, *, with_files: bool) -> JobResult:
        """Leaves the run's folder as the run stands: finished, pruned or failed."""
        run = self.run
        if self._failed or not self.job.resumable:  # A run that will go on keeps its unwritten line in its checkpoint.
            with contextlib.suppress(OSError) if self._failed else contextlib.nullcontext():
                run.log.flush()
        if not (self._failed or self._interrupted) and not run.is_saved:
            with self.turn(), contextlib.suppress(DivergedError):
                run.save()
        try:
            if self._draws_curve:
                curve.save_curve(run.folder)
        except Exception as error:  # A run does not fail for want of its picture.
            if not self._failed:
                warnings.warn(f"The curve was not drawn ({type(error).__name__}: {error}).", stacklevel=1)
        if with_files:
            self._result.files = read_files(run.folder)
        return self._result

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A context for this run's own work, which notes whether the run fails or is interrupted meanwhile."""
        try:
            advice = training.advice_on_stopping if self.job.foreground else training.advice_on_the_folder
            with self._isolation, quietly(self.job.settings.run.quiet), advice(self.run):
                yield
        except Exception:
            self._failed = True
            raise
        except BaseException:
            self._interrupted = True
            raise

    def _loader(self, scores: Scores) -> Callable[[], Result]:
        policy = self.run.progress.policy
        if self._inline:
            return partial(Result, policy=policy, eval=scores, run_dir=self.job.folder)
        return partial(load_result, pickled(policy), pickle.dumps(scores), self.job.folder)
