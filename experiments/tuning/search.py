"""The search: each worker trains a trial to its next evaluation, and asks whether to go on."""

from functools import partial
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from tandemrl._errors import RunError
from tandemrl.experiments.storage import study_folder
from tandemrl.experiments.tuning.console import describe_options
from tandemrl.experiments.tuning.trials import Ledger, curve_of, state_of
from tandemrl.experiments.workers.whole_runs import RUN_FAILURES
from tandemrl.experiments.workers.pool import Pool, Worker, WorkerLostError

_HOPELESS = 8
"""If this many trials have failed and none has got as far as an evaluation, the fault is not in their parameters."""


def search(ledger: Ledger, pool: Pool) -> None:
    errors: list[Exception] = []

    def run_trial(trial: optuna.Trial, worker: Worker) -> None:
        try:
            state = _train(ledger, trial, worker)
        except RUN_FAILURES as error:
            errors.append(error)
            announce(ledger.end(trial, TrialState.FAIL, str(error)))
            if len(errors) >= _HOPELESS and not any(map(curve_of, ledger.study.get_trials(deepcopy=False))):
                raise RunError(f"{len(errors)} trials have failed, and none has worked. The last: {error}") from error
        except WorkerLostError:
            if pool.stopping:
                ledger.lose(trial.number, "The study was stopped.", its_fault=False)
            else:
                announce(ledger.lose(trial.number, "Its worker died.", its_fault=True))
        else:
            announce(ledger.end(trial, state))

    pool.work(lambda: None if (trial := ledger.start()) is None else partial(run_trial, trial))


def announce(trial: FrozenTrial) -> None:
    state, curve = state_of(trial), curve_of(trial)
    outcome = trial.user_attrs.get("note") or f"{curve[-1][1]:.4g} at step {curve[-1][0]:,}"
    options = describe_options(trial.user_attrs["options"])
    print(f"Trial {trial.number:<4}{state.lower():<10}{outcome}  {options}\n", end="", flush=True)  # one write


def _train(ledger: Ledger, trial: optuna.Trial, worker: Worker) -> TrialState:
    plan, attributes = ledger.plan, trial.user_attrs
    jobs = plan.jobs(study_folder.TRIALS, trial.number, attributes["options"], attributes["seeds"])
    evaluations: list[list[dict[str, Any]]] = [[] for _ in jobs]
    with worker.running(jobs):
        for share in plan.options.shares():
            reports = worker.call("advance", share)
            for history, (_, summary) in zip(evaluations, reports, strict=True):
                history.append(summary)
            if ledger.report(trial, reports[0][0], fmean(map(plan.options.objective, evaluations))):
                return TrialState.PRUNED
    return TrialState.COMPLETE
