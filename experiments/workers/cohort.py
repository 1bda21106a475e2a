"""Runs that train in step under `--vmap`. Those that do the same work share one program, and each fails alone."""

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from greenlet import greenlet

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop import clock
from tandemrl.bridge.lowering.running.teams import Block, play_blocks
from tandemrl.experiments.evaluation.together import score_together
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.runs.member import Commons, Exam
from tandemrl.experiments.runs.progress_bar import ProgressBar
from tandemrl.experiments.workers.failures import RUN_FAILURES, as_run_failures
from tandemrl.experiments.workers.job_run import JobRun
from tandemrl.experiments.workers.jobs import Evaluation


class Cohort:
    """Answers the requests of a population's members, all that are of one kind at once. See `runs/member.py`."""

    def __init__(self, shows_progress: bool) -> None:
        self.commons = Commons()
        self._shows_progress = shows_progress

    def advance(self, runs: dict[int, JobRun], fraction: float) -> dict[int, Evaluation | Exception]:
        """Trains each run up to this fraction of its steps, and evaluates it. One that fails has its error instead."""
        refusals: dict[str, LoweringError] = {}

        def train(job_run: JobRun) -> None:
            settings, step = job_run.run.settings, job_run.run.progress.step
            options = repr((settings.values | {"seed": None}, settings.run.training_env))
            if options in refusals:  # Another seed's first round was refused. Finding that out again takes seconds.
                with job_run.turn():
                    raise refusals[options]
            try:
                job_run.train(fraction)
            except LoweringError as error:
                if job_run.run.progress.step == step:
                    refusals[options] = error
                raise

        bar = _Bar(list(runs.values())) if self._shows_progress else None
        interrupts = self.commons.interrupts
        with interrupts if any(run.job.resumable for run in runs.values()) else contextlib.nullcontext():
            errors = {place: error for place, error in self._gather(runs, train, bar).items() if error}
        if bar:
            bar.close()
        if interrupts.pending:
            raise Interrupted(interrupts.pending)
        left = {place: run for place, run in runs.items() if place not in errors}
        return self._gather(left, lambda job_run: job_run.evaluate(fraction)) | errors

    def _gather(
        self, runs: dict[int, JobRun], work: Callable[[JobRun], Any], bar: "_Bar | None" = None
    ) -> dict[int, Any]:
        """Does `work` for each run, in a greenlet of its own. Returns what that has returned, or its error."""

        def attempt(job_run: JobRun) -> Any:
            try:
                with as_run_failures():
                    return work(job_run)
            except (*RUN_FAILURES, Interrupted) as error:  # After Ctrl-C, each has to get to its own checkpoint.
                if self.commons.interrupts.is_urgent:
                    raise
                return error

        members = {place: greenlet(attempt) for place in runs}
        for member in members.values():
            member.gr_context = contextvars.copy_context()
        answers: dict[int, Any] = dict(runs)
        waiting: dict[int, Block | Exam] = {}
        outcomes: dict[int, Any] = {}
        self.commons.is_listening = True
        try:
            while answers:
                for place in sorted(answers):
                    result = members[place].switch(answers.pop(place))
                    (outcomes if members[place].dead else waiting)[place] = result
                if bar:
                    bar.show()
                answers = self._play(waiting) or _score(waiting)
                waiting = {place: request for place, request in waiting.items() if place not in answers}
        finally:
            self.commons.is_listening = False
            for member in filter(None, members.values()):
                member.throw()
        return outcomes

    def _play(self, waiting: dict[int, Any]) -> dict[int, Any]:
        blocks = {place: request for place, request in waiting.items() if isinstance(request, Block)}
        if not blocks:
            return {}
        with self.commons.pace.timing(max(len(block.keys) for block in blocks.values()), len(blocks)):
            return dict(zip(blocks, play_blocks(list(blocks.values()), self.commons.library), strict=True))


def _score(exams: dict[int, Any]) -> dict[int, Any]:
    by_evaluator = defaultdict(list)
    for place, exam in exams.items():
        by_evaluator[exam.evaluator].append(place)
    answers: dict[int, Any] = {}
    for evaluator, places in by_evaluator.items():
        policies, seeds = ([getattr(exams[place], name) for place in places] for name in ("policy", "seed"))
        answers |= zip(places, score_together(evaluator, policies, seeds), strict=True)
    return answers


class _Bar(ProgressBar):
    """The progress of all the members."""

    def __init__(self, members: list[JobRun]) -> None:
        self._runs = [member.run for member in members]
        super().__init__(sum(run.total_steps for run in self._runs), sum(run.progress.step for run in self._runs))

    def show(self) -> None:
        returns = [run.log.latest_return for run in self._runs if run.log.latest_return is not None]
        steps = sum(run.progress.step for run in self._runs)
        self.update(steps, fmean(returns) if returns else None, None, clock.totals()["compile"])
