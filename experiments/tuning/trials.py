"""The trials of a study. Optuna's storage is the record, and each trial.json is a copy for readers without Optuna.

Only the driver touches either, so workers need no database and there is one sampler for all of them.

Beside Optuna's own fields, a trial has these user attributes:

- `options` and `seeds`: what its runs are trained with;
- `curve`: the step and the objective at each evaluation;
- `note`: why it failed or was lost;
- `owner`: the id of the study folder that ran it, since several folders may share one storage;
- `lost`: whether it failed through no fault of its own, and so does not count;
- `place`: its number, if no trial had been lost (see `history.py`);
- `batch`: in the first trial of a batch, how all of those have ended;
- `retry_of` and `attempt`, if it repeats a lost trial;
- `member`, if it stands for a member of a population.
"""

import threading
import time
from collections.abc import Callable

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from tandemrl.experiments.storage import study_folder, versioned
from tandemrl.experiments.tuning import history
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

    def running(self) -> list[FrozenTrial]:
        """This folder's running trials.

        In its own study.db, one with no owner was killed before it got one. Elsewhere, it may be about to get another.
        """
        default = None if self.settings.options.storage else self.owner
        return [trial for trial in self.in_state("RUNNING") if trial.user_attrs.get("owner", default) == self.owner]

    def spent(self) -> int:
        """How much of the budget has gone to trials that have ended or are running."""
        return len(self.in_state(*COUNTED)) + len(self.running())

    def recover(self) -> None:
        """Queues again the trials that a killed command left running. The caller has locked the folder."""
        decided = {number: end for trial in self.all() for number, *end in trial.user_attrs.get("batch", [])}
        for trial in self.running():
            if end := decided.get(trial.number):
                self.end(trial.number, TrialState[end[0]], end[1])
            else:
                self.lose(trial.number)
        for trial in self.in_state(*COUNTED, "LOST"):
            if trial.user_attrs.get("owner") == self.owner:
                self._write_record(trial.number)

    def start(self) -> optuna.Trial | None:
        """The next trial, with its `options` and `seeds` set, or None if the budget is spent. Queued ones go first."""
        with self._lock:
            if self.spent() >= self.budget:
                return None
            trial = self.study.ask(self._distributions_to_repeat())
            trial.set_user_attr("owner", self.owner)
            place = history.places(self.all())[trial.number]
            trial.set_user_attr("place", place)
            if self._expected_first not in (None, trial.number):  # Another driver may have that number, and its seed.
                self.study.sampler = self._sampler_from(trial.number)
            self._expected_first = None
            try:
                values = trial.user_attrs.get("options") or self.settings.space.suggest(trial)
            except BaseException:
                self.lose(trial.number, "It got no parameters.")
                raise
            seeds = trial.user_attrs.get("seeds") or self.settings.seeds(study_folder.TRIALS, place)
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
            return len(curve) < self.settings.options.evaluations and self._should_prune(trial.number)

    def decide(self, ends: dict[int, tuple[TrialState, str]]) -> None:
        """Notes in one write the state and the note with which each of some trials is about to `end`."""
        with self._lock:
            noted = [[number, state.name, note] for number, (state, note) in ends.items()]
            self._storage.set_trial_user_attr(self._id_of(min(ends)), "batch", noted)

    def end(self, number: int, state: TrialState, note: str = "") -> FrozenTrial:
        """Ends a trial. A complete one's value is its last objective."""
        with self._lock:
            if note:
                self._storage.set_trial_user_attr(self._id_of(number), "note", note)
            value = curve_of(self.all()[number])[-1][1] if state == TrialState.COMPLETE else None
            self.study.tell(number, value, state=state)
            return self._write_record(number)

    def lose(self, number: int, note: str = "The study was stopped.", next_attempt: int | None = None) -> FrozenTrial:
        """Ends a trial whose worker or driver died, and queues a new one in its place.

        Args:
            next_attempt: The new trial's `attempt`, if it differs from the lost one's.
        """
        with self._lock:
            trial = self.all()[number]
            attributes = trial.user_attrs
            if not any(other.user_attrs.get("retry_of") == number for other in self.all()):
                repeat = {name: value for name, value in attributes.items() if name in _KEPT_BY_A_RETRY}
                repeat |= {"attempt": next_attempt or attributes.get("attempt", 1), "retry_of": number}
                params = trial.system_attrs.get("fixed_params", {}) | (trial.params if "options" in repeat else {})
                self.study.enqueue_trial(params, user_attrs=repeat)
            self._storage.set_trial_user_attr(self._id_of(number), "lost", True)
            return self.end(number, TrialState.FAIL, note)

    def _distributions_to_repeat(self) -> dict[str, BaseDistribution]:
        """If the next trial repeats a lost one that had its options, the distributions of that one's parameters."""
        trial = next(iter(self.in_state("WAITING")), None)
        found: dict[str, BaseDistribution] = {}
        while trial is not None and trial.user_attrs.keys() >= {"retry_of", "options"}:
            trial = self.all()[trial.user_attrs["retry_of"]]
            found |= trial.distributions
        return found

    def _should_prune(self, number: int) -> bool:
        """Asks the pruner, which keeps its own notes in the trial."""
        if isinstance(self.study.pruner, optuna.pruners.NopPruner):
            return False
        trials = self.all()
        place = history.places(trials)[number]
        unbroken = history.study_of(history.by_place(trials), self.study.study_name)
        is_behind = self.study.pruner.prune(unbroken, unbroken.get_trials(deepcopy=False)[place])
        for name, value in unbroken.get_trials(deepcopy=False)[place].system_attrs.items():
            if name not in trials[number].system_attrs:
                self._storage.set_trial_system_attr(self._id_of(number), name, value)
        return bool(is_behind)

    def _id_of(self, number: int) -> int:
        """Only the storage can annotate a trial that another process asked for, and it goes by this id."""
        study_id = self._storage.get_study_id_from_name(self.study.study_name)
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, number)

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
