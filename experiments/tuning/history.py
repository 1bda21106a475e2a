"""A study as its sampler and its pruner see it: as if no trial had ever been lost.

Each trial has a place, which is the number that it would have in such a study. One that repeats a lost trial takes
over its place. Seeds, random draws and Hyperband's brackets all go by the place.
"""

import copy
from collections.abc import Iterable, Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState


def places(trials: Sequence[FrozenTrial]) -> list[int]:
    """The place of each of a study's trials. One of a release that stored no places has its seeds by its number."""
    found: list[int] = []
    last = -1
    for trial in trials:
        attributes = trial.user_attrs
        if "retry_of" in attributes:
            found.append(found[attributes["retry_of"]])
        else:
            last = attributes.get("place", trial.number if "seeds" in attributes else last + 1)
            found.append(last)
    return found


def by_place(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """The latest trial of each place, with the place as its number. An empty failure stands in where there is none."""
    latest = dict(zip(places(trials), trials, strict=True))
    ordered = []
    for place in range(max(latest, default=-1) + 1):
        ordered.append(copy.copy(latest.get(place) or optuna.trial.create_trial(state=TrialState.FAIL)))
        ordered[-1].number = place
    return ordered


def study_of(trials: Iterable[FrozenTrial], name: str) -> optuna.Study:
    """A study in memory, with copies of these trials."""
    study = optuna.create_study(study_name=name, direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.add_trials(trials)
    return study
