"""The search: each worker trains a trial to its next evaluation, and the pruner then says whether it goes on."""

from statistics import fmean

import optuna
from optuna.trial import TrialState

from tandemrl._errors import RunError
from tandemrl.experiments.storage import study_folder
from tandemrl.experiments.tuning.console import print_trial
from tandemrl.experiments.tuning.trials import Trials, curve_of
from tandemrl.experiments.workers.jobs import Summary
from tandemrl.experiments.workers.pool import Pool, Task
from tandemrl.experiments.workers.worker import Worker

_MOST_FAILURES = 8
"""If this many trials have failed and none has got as far as an evaluation, the fault is not in their parameters."""


def search(trials: Trials, pool: Pool) -> None:
    """Runs trials until the study's budget is spent."""
    errors: list[Exception] = []

    def next_task() -> _TrialTask | None:
        trial = trials.start()
        return None if trial is None else _TrialTask(trials, trial, errors)

    pool.run_from(next_task)


class _TrialTask(Task[TrialState]):
    """The training of one trial's runs, which take turns on one worker.

    Args:
        errors: The errors of this command's failed trials, shared by all its tasks.
    """

    def __init__(self, trials: Trials, trial: optuna.Trial, errors: list[Exception]) -> None:
        self.attempt = trial.user_attrs.get("attempt", 1)
        self._trials = trials
        self._trial = trial
        self._errors = errors

    def run(self, worker: Worker) -> TrialState:
        settings = self._trials.settings
        attributes = self._trial.user_attrs
        jobs = settings.jobs(study_folder.TRIALS, self._trial.number, attributes["options"], attributes["seeds"])
        histories: list[list[Summary]] = [[] for _ in jobs]
        with worker.running(jobs):
            for fraction in settings.options.fractions():
                evaluations = worker.advance(fraction)
                for history, evaluation in zip(histories, evaluations, strict=True):
                    history.append(evaluation.summary)
                objective = fmean(map(settings.options.objective, histories))
                if self._trials.report(self._trial, evaluations[0].step, objective):
                    return TrialState.PRUNED
        return TrialState.COMPLETE

    def succeed(self, value: TrialState) -> None:
        print_trial(self._trials.end(self._trial, value), self._trials.settings)

    def fail(self, error: Exception) -> None:
        self._errors.append(error)
        print_trial(self._trials.end(self._trial, TrialState.FAIL, str(error)), self._trials.settings)
        if len(self._errors) >= _MOST_FAILURES and not any(map(curve_of, self._trials.all())):
            raise RunError(f"{len(self._errors)} trials have failed, and none has worked. The last: {error}") from error

    def retry(self) -> None:
        """The next attempt is a new trial, queued in the storage, so that it outlives this command."""
        print_trial(self._trials.lose(self._trial.number, "Its worker died.", self.attempt), self._trials.settings)

    def abandon(self) -> None:
        self._trials.lose(self._trial.number)
