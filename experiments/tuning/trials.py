"""The trials of a study. Optuna's storage is the record, and each trial.json is a copy for readers without Optuna.

Only the driver touches either, so workers need no database and there is one sampler for all of them.

Beside Optuna's own fields, a trial has these user attributes:

- `options` and `seeds`: what its runs are trained with;
- `curve`: the step and the objective at each evaluation;
- `note`: why it failed or was lost;
- `owner`: the id of the study folder that ran it, since several folders may share one storage;
- `lost`: whether it failed through no fault of its own, and so does not count;
- `retry_of` and `attempt`, if it repeats a lost trial;
- `member`, if it stands for a member of a population.
"""

import threading
import time
from collections.abc import Callable

import optuna
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from tandemrl.experiments.storage import study_folder, versioned
from tandemrl.experiments.tuning.settings import StudySettings

COUNTED = "COMPLETE", "PRUNED", "FAIL"
"""The states of the trials that have ended and count towards `--trials`."""
_KEPT_BY_A_RETRY = {"options", "seeds", "member"}


def state_of(trial: FrozenTrial) -> str:
    """The name of the trial's state in Optuna, or LOST if it failed through no fault of its own."""
    return "LOST" if trial.user_attrs.get("lost") and trial.state == TrialState.FAIL else trial.state.name


def curve_of(trial: FrozenTrial) -> list[tuple[int, float]]:
    """The step and the objective at each of the trial's evaluations."""
    return [(step, value) for step, value in trial.user_attrs.get("curve", [])]


class Trials:
    """Starts, records and ends the trials of one study folder. Any thread may call it.

    Args:
        storage: The storage that `study` is in.
        owner: The study folder's id.
        budget: How many trials the study is to have, not counting the lost ones.
        sampler_from: Makes the sampler for a driver whose first trial has this number.
    """

    def __init__(
        self,
        settings: StudySettings,
        study: optuna.Study,
        storage: BaseStorage,
        owner: str,
        budget: int,
        sampler_from: Callable[[int], BaseSampler],
    ) -> None:
        self.settings = settings
        self.study = study
        self.budget = budget
        self._storage = storage
        self.owner = owner
        self._lock = threading.RLock()
        self._sampler_from = sampler_from
        self._expected_first: int | None = len(self.all())
        """The number that the sampler was made for, until this driver has its first trial."""
        study.sampler = sampler_from(self._expected_first)

    def all(self) -> list[FrozenTrial]:
        """Every trial, in the order of their numbers."""
        return self.study.get_trials(deepcopy=False)

    def in_state(self, *states: str) -> list[FrozenTrial]:
        """The trials whose `state_of` is one of these."""
        return [trial for trial in self.all() if state_of(trial) in states]

    def spent(self) -> int:
        """How much of the budget has gone to trials that have ended or are running."""
        return len(self.in_state(*COUNTED)) + len(self._running())

    def recover(self) -> None:
        """Queues again the trials that a killed command left running. The caller has locked the folder."""
        for trial in self._running():
            self.lose(trial.number)
        for trial in self.in_state(*COUNTED, "LOST"):
            if trial.user_attrs.get("owner") == self.owner:
                self._write_record(trial.number)

    def start(self) -> optuna.Trial | None:
        """The next trial, with its `options` and `seeds` set, or None if the budget is spent. Queued ones go first."""
        with self._lock:
            if self.spent() >= self.budget:
                return None
            queued = self.in_state("WAITING")
            repeated = queued[0].user_attrs.get("retry_of") if queued else None
            trial = self.study.ask(None if repeated is None else self.all()[repeated].distributions)
            trial.set_user_attr("owner", self.owner)
            if self._expected_first not in (None, trial.number):  # Another driver may have that number, and its seed.
                self.study.sampler = self._sampler_from(trial.number)
            self._expected_first = None
            try:
                values = trial.user_attrs.get("options") or self.settings.space.suggest(trial)
            except BaseException:
                self.lose(trial.number, "It got no parameters.")
                raise
            seeds = trial.user_attrs.get("seeds") or self.settings.seeds(study_folder.TRIALS, trial.number)
            trial.set_user_attr("seeds", seeds)
            trial.set_user_attr("options", values)
            self._write_record(trial.number)
            return trial

    def report(self, trial: optuna.Trial, step: int, objective: float) -> bool:
        """Records an evaluation. Returns whether the trial should be pruned."""
        with self._lock:
            curve = [*trial.user_attrs.get("curve", []), (step, objective)]
            trial.set_user_attr("curve", curve)
            trial.report(objective, len(curve))
            self._write_record(trial.number)
            return len(curve) < self.settings.options.evaluations and trial.should_prune()

    def end(self, trial: optuna.Trial, state: TrialState, note: str = "") -> FrozenTrial:
        """Ends a trial. A complete one's value is its last objective."""
        with self._lock:
            if note:
                trial.set_user_attr("note", note)
            value = trial.user_attrs["curve"][-1][1] if state == TrialState.COMPLETE else None
            self.study.tell(trial, value, state=state)
            return self._write_record(trial.number)

    def lose(self, number: int, note: str = "The study was stopped.", next_attempt: int | None = None) -> FrozenTrial:
        """Ends a trial whose worker or driver died, and queues a new one with its parameters and seeds.

        Args:
            next_attempt: The new trial's `attempt`, if it differs from the lost one's.
        """
        with self._lock:
            trial = self.all()[number]
            attributes = trial.user_attrs
            already_queued = any(other.user_attrs.get("retry_of") == number for other in self.all())
            if "options" in attributes and not already_queued:
                repeat = {name: value for name, value in attributes.items() if name in _KEPT_BY_A_RETRY}
                repeat |= {"attempt": next_attempt or attributes.get("attempt", 1), "retry_of": number}
                self.study.enqueue_trial(trial.params, user_attrs=repeat)
            # Only the storage can annotate a trial that another process asked for.
            study_id = self._storage.get_study_id_from_name(self.study.study_name)
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
            self._storage.set_trial_user_attr(trial_id, "lost", True)
            self._storage.set_trial_user_attr(trial_id, "note", note)
            self.study.tell(number, state=TrialState.FAIL)
            return self._write_record(number)

    def _running(self) -> list[FrozenTrial]:
        """This folder's running trials.

        In its own study.db, one with no owner was killed before it got one. Elsewhere, it may be about to get another.
        """
        default = None if self.settings.options.storage else self.owner
        return [trial for trial in self.in_state("RUNNING") if trial.user_attrs.get("owner", default) == self.owner]

    def _write_record(self, number: int) -> FrozenTrial:
        """Writes the trial's trial.json, and returns the trial as it now is."""
        trial = self.all()[number]
        folder = study_folder.trial_folder(self.settings.folder, study_folder.TRIALS, number)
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
