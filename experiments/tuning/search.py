"""The search: each worker trains a trial to its next evaluation, and the pruner then says whether it goes on."""

import itertools
import math
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import TrialState

from tandemrl._errors import RunError
from tandemrl.experiments.storage import study_folder
from tandemrl.experiments.tuning.algorithms import most_at_once
from tandemrl.experiments.tuning.console import print_trial
from tandemrl.experiments.tuning.trials import Trials, curve_of
from tandemrl.experiments.workers.jobs import Evaluation, Job, JobResult, Summary
from tandemrl.experiments.workers.pool import Pool, Task
from tandemrl.experiments.workers.training_tasks import Together, Training

_MOST_FAILURES = 8
"""If this many trials have failed and none has got as far as an evaluation, the fault is not in their parameters."""


def search(trials: Trials, pool: Pool) -> None:
    """Runs trials until the study's budget is spent. Under `--vmap`, Optuna is asked for a batch at a time."""
    errors: list[Exception] = []

    def next_task() -> _TrialTask | None:
        trial = trials.start() if len(trials.running()) < most else None
        return None if trial is None else _TrialTask(trials, trial, errors)

    def next_batch() -> Task[Any] | None:
        batch = list(itertools.islice(iter(next_task, None), size))
        return _Batch(trials, batch) if batch else None

    options = trials.settings.options
    most = most_at_once(options)
    size = max(1, min(options.batch, math.ceil(min(trials.budget - trials.spent(), most) / len(pool.workers))))
    pool.run_from(next_batch if options.vmap else next_task)


class _Batch(Together):
    """Trials that train as one population. They end as one, even if the command is killed while it records that."""

    def __init__(self, trials: Trials, tasks: list["_TrialTask"]) -> None:
        super().__init__(tasks)
        self._trials = trials
        self._numbers = [task.number for task in tasks]

    def succeed(self, value: list[Any]) -> None:
        ends = [(TrialState.FAIL, str(end)) if isinstance(end, Exception) else (end, "") for end in value]
        self._trials.decide(dict(zip(self._numbers, ends, strict=True)))
        super().succeed(value)


class _TrialTask(Training[TrialState]):
    """The training of one trial's runs, on one worker.

    Args:
        errors: The errors of this command's failed trials, shared by all its tasks.
    """

    def __init__(self, trials: Trials, trial: optuna.Trial, errors: list[Exception]) -> None:
        self.attempt = trial.user_attrs.get("attempt", 1)
        self.number = trial.number
        self._trials = trials
        self._trial = trial
        self._errors = errors
        self.fractions = trials.settings.options.fractions()
        self._histories: list[list[Summary]] = []
        self._pruned = False

    def jobs(self) -> list[Job]:
        attributes = self._trial.user_attrs
        settings = self._trials.settings
        jobs = settings.jobs(study_folder.TRIALS, self.number, attributes["options"], attributes["seeds"])
        self._histories = [[] for _ in jobs]
        return jobs

    def stops_after(self, evaluations: list[Evaluation]) -> bool:
        for history, evaluation in zip(self._histories, evaluations, strict=True):
            history.append(evaluation.summary)
        objective = fmean(map(self._trials.settings.options.objective, self._histories))
        self._pruned = self._trials.report(self._trial, evaluations[0].step, objective)
        return self._pruned

    def value(self, results: list[JobResult]) -> TrialState:
        return TrialState.PRUNED if self._pruned else TrialState.COMPLETE

    def succeed(self, value: TrialState) -> None:
        print_trial(self._trials.end(self.number, value), self._trials.settings)

    def fail(self, error: Exception) -> None:
        self._errors.append(error)
        print_trial(self._trials.end(self.number, TrialState.FAIL, str(error)), self._trials.settings)
        if len(self._errors) >= _MOST_FAILURES and not any(map(curve_of, self._trials.all())):
            raise RunError(f"{len(self._errors)} trials have failed, and none has worked. The last: {error}") from error

    def retry(self) -> None:
        """The next attempt is a new trial, queued in the storage, so that it outlives this command."""
        print_trial(self._trials.lose(self.number, "Its worker died.", self.attempt), self._trials.settings)

    def abandon(self) -> None:
        self._trials.lose(self.number)
