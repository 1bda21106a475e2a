"""The trials of a study. Optuna's storage is the record; each trial.json is a copy for readers without Optuna.

Only the driver touches either, so workers need no database and there is one sampler for all of them.
"""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.storage import study_folder, versioned
from tandemrl.experiments.tuning.options import TuneOptions
from tandemrl.experiments.tuning.space import Space, Values, applied
from tandemrl.experiments.workers.pool import ATTEMPTS
from tandemrl.experiments.workers.trainer import Job


@dataclass(frozen=True)
class Plan:
    """What a study is to do."""

    folder: Path
    base: Settings
    space: Space
    options: TuneOptions

    def jobs(self, stage: str, trial: int, values: Values, seeds: list[int] | None = None, **kind: Any) -> list[Job]:
        return [
            Job(
                settings=applied(self.base, values, seed),
                folder=study_folder.run_of(self.folder, stage, trial, seed),
                **kind,
            )
            for seed in seeds or self.seeds(stage)
        ]

    def seeds(self, stage: str, trial: int = 0) -> list[int]:
        return self.options.seeds(self.base.values["seed"], stage, trial)


def state_of(trial: FrozenTrial) -> str:
    """Optuna's, but LOST for a trial that failed through no fault of its own."""
    return "LOST" if trial.user_attrs.get("lost") and trial.state == TrialState.FAIL else trial.state.name


def curve_of(trial: FrozenTrial) -> list[tuple[int, float]]:
    """The objective at each evaluation's step."""
    return [(step, value) for step, value in trial.user_attrs.get("curve", [])]


class Ledger:
    def __init__(self, plan: Plan, study: optuna.Study, owner: str, budget: int) -> None:
        """`owner` tells this folder's trials from those that other folders run on the same storage."""
        self.plan, self.study, self.budget = plan, study, budget
        self._owner = owner
        self._lock = threading.RLock()

    def trials(self, *states: str) -> list[FrozenTrial]:
        return [trial for trial in self.study.get_trials(deepcopy=False) if state_of(trial) in states]

    def spent(self) -> int:
        return len(self.trials("COMPLETE", "PRUNED", "FAIL")) + len(self._running())

    def recover(self) -> None:
        """After a kill: queues the trials that were running again. The caller has locked the folder."""
        for trial in self._running():
            self.lose(trial.number, "The study was stopped.", its_fault=False)
        for trial in self.trials("COMPLETE", "PRUNED", "FAIL", "LOST"):
            if trial.user_attrs.get("owner") == self._owner:
                self._publish(trial.number)

    def start(self) -> optuna.Trial | None:
        """The next trial, with its options and seeds among its user attributes, unless the budget is spent."""
        with self._lock:
            if self.spent() >= self.budget:
                return None
            queued = self.trials("WAITING")
            original = queued[0].user_attrs.get("retry_of") if queued else None
            trial = self.study.ask(None if original is None else self._frozen(original).distributions)
            trial.set_user_attr("owner", self._owner)
            try:
                values = trial.user_attrs.get("options") or self.plan.space.suggest(trial)
            except BaseException:
                self.lose(trial.number, "It got no parameters.", its_fault=False)
                raise
            trial.set_user_attr("seeds", trial.user_attrs.get("seeds") or self.plan.seeds("trials", trial.number))
            trial.set_user_attr("options", values)
            self._publish(trial.number)
            return trial

    def report(self, trial: optuna.Trial, step: int, value: float) -> bool:
        """Records an evaluation. Returns whether the trial should be pruned."""
        with self._lock:
            curve = [*trial.user_attrs.get("curve", []), (step, value)]
            trial.set_user_attr("curve", curve)
            trial.report(value, len(curve))
            self._publish(trial.number)
            return len(curve) < self.plan.options.evaluations and trial.should_prune()

    def end(self, trial: optuna.Trial, state: TrialState, note: str = "") -> FrozenTrial:
        with self._lock:
            if note:
                trial.set_user_attr("note", note)
            value = trial.user_attrs["curve"][-1][1] if state == TrialState.COMPLETE else None
            self.study.tell(trial, value, state=state)
            return self._publish(trial.number)

    def lose(self, number: int, note: str, *, its_fault: bool) -> FrozenTrial:
        """Ends a trial whose worker or driver died, and queues its parameters and seeds again."""
        with self._lock:
            frozen = self._frozen(number)
            attributes = frozen.user_attrs
            attempt = attributes.get("attempt", 1) + its_fault
            retried = any(other.user_attrs.get("retry_of") == number for other in self.study.get_trials(deepcopy=False))
            if attempt <= ATTEMPTS and "options" in attributes and not retried:
                kept = {name: attributes[name] for name in ("options", "seeds")}
                self.study.enqueue_trial(frozen.params, user_attrs=kept | {"attempt": attempt, "retry_of": number})
            # `Study` has no way to annotate a trial that another process asked for.
            for name, value in {"lost": attempt <= ATTEMPTS, "note": note}.items():
                self.study._storage.set_trial_user_attr(frozen._trial_id, name, value)
            self.study.tell(number, state=TrialState.FAIL)
            return self._publish(number)

    def _running(self) -> list[FrozenTrial]:
        return [trial for trial in self.trials("RUNNING") if trial.user_attrs.get("owner", self._owner) == self._owner]

    def _frozen(self, number: int) -> FrozenTrial:
        return self.study.get_trials(deepcopy=False)[number]

    def _publish(self, number: int) -> FrozenTrial:
        trial = self._frozen(number)
        folder = study_folder.trial_folder(self.plan.folder, study_folder.TRIALS, number)
        folder.mkdir(parents=True, exist_ok=True)
        record = {
            "number": number,
            "state": state_of(trial),
            "value": trial.value,
            "params": trial.params,
            "options": trial.user_attrs.get("options", {}),
            "seeds": trial.user_attrs.get("seeds", []),
            "curve": curve_of(trial),
            "note": trial.user_attrs.get("note"),
            "started": trial.datetime_start.timestamp() if trial.datetime_start else time.time(),
        }
        versioned.write_json(folder / study_folder.TRIAL, record)
        return trial
