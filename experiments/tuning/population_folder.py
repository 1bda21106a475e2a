"""The files of a population, in `population/` under the study's folder.

Each member has a run folder, named by its index. Its schedule.json lists the generations that led to its weights,
those of the members that it copied included.

A generation replaces the members all at once, so that a kill at any moment loses only runs that were in progress. The
members' next versions gather in `.next/`, while the present ones stay as they are. Renaming that folder to `.done/`
commits the generation, and the new versions then move into place.
"""

import os
import shutil
from pathlib import Path
from typing import NotRequired, TypedDict

from tandemrl.experiments.config.upgrade import upgrade_population
from tandemrl.experiments.storage import atomic, run_folder, versioned
from tandemrl.experiments.tuning.space import Values
from tandemrl.experiments.workers.jobs import Summary

_SCHEDULE = "schedule.json"


class Generation(TypedDict):
    """One entry of a schedule: a stretch of training with fixed options. It has `step` and `eval`, or else `error`."""

    values: Values
    seed: int
    step: NotRequired[int]
    eval: NotRequired[Summary]
    error: NotRequired[str]


Schedule = list[Generation]


class PopulationFolder:
    """The members' folders. Making it finishes what a killed command left undone, so the study must be locked."""

    def __init__(self, study: Path) -> None:
        self._root = study / "population"
        self._next = self._root / ".next"
        self._done = self._root / ".done"
        self._move_into_place()
        upgrade_population(self._root)

    def size(self) -> int:
        """How many members there are, as far as their folders show. It is 0 before any has trained."""
        folders = [*self._root.glob("[0-9]*"), *self._next.glob("[0-9]*")]
        return max((int(folder.name) + 1 for folder in folders if folder.name.isdecimal()), default=0)

    def schedule(self, member: int) -> Schedule:
        """The member's generations so far."""
        stored = versioned.read_json(self._root / _name(member) / _SCHEDULE)
        return stored["generations"] if stored else []

    def copy(self, member: int, target: Path) -> None:
        """Copies the member's run folder, if it has one yet, to a new folder."""
        source = self._root / _name(member)
        if source.exists():
            shutil.copytree(source, target, copy_function=_copy_file, ignore=shutil.ignore_patterns(atomic.LOCK))

    def draft(self, member: int, parent: int) -> Path:
        """A folder in which to train the member's next version. It starts as a copy of the member `parent`."""
        draft = self._draft_folder(member)
        shutil.rmtree(draft, ignore_errors=True)
        self.copy(parent, draft)
        draft.mkdir(parents=True, exist_ok=True)
        return draft

    def stage(self, member: int, schedule: Schedule) -> None:
        """Makes the member's draft, with this schedule, its next version."""
        draft = self._draft_folder(member)
        versioned.write_json(draft / _SCHEDULE, {"generations": schedule})
        draft.rename(self._next / _name(member))

    def is_staged(self, member: int) -> bool:
        """Whether the member has its next version."""
        return (self._next / _name(member)).exists()

    def commit(self) -> None:
        """Replaces every member that has a next version."""
        self._next.rename(self._done)
        self._move_into_place()

    def _draft_folder(self, member: int) -> Path:
        return self._next / f".{_name(member)}.draft"

    def _move_into_place(self) -> None:
        if not self._done.exists():
            return
        for version in list(self._done.glob("[0-9]*")):
            shutil.rmtree(self._root / version.name, ignore_errors=True)
            version.rename(self._root / version.name)
        shutil.rmtree(self._done)


def _name(member: int) -> str:
    return f"{member:04}"


def _copy_file(source: str, target: str) -> None:
    """A checkpoint is large, and is only ever replaced whole, so copies share it by a hard link where they can."""
    if Path(source).name != run_folder.CHECKPOINT:
        shutil.copy(source, target)
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
