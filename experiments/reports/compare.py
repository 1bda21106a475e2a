"""Comparing the final scores of groups of runs."""

import itertools
from pathlib import Path
from typing import TypedDict

import numpy as np

from tandemrl._errors import InputError, counted
from tandemrl.experiments.reports import statistics
from tandemrl.experiments.reports.groups import Group
from tandemrl.experiments.reports.statistics import Interval
from tandemrl.experiments.runs.console import columns, shown, spread
from tandemrl.experiments.storage import run_folder, versioned

METRICS = {"return": "mean", "reward-per-step": "reward_per_step"}
"""The scores that runs can be compared by, and their names in result.json."""
_MOST_OF_BUDGET = 0.9
"""A run that ends before this share of its steps was stopped early. Rounding to whole rollouts loses less."""

Table = list[list[str]]


class GroupScores(TypedDict):
    """One group's scores over its seeds. `iqm` is their interquartile mean, and `total_timesteps` a run's budget."""

    name: str
    total_timesteps: int | None
    scores: list[float]
    mean: float
    std: float | None
    iqm: float
    iqm_interval: Interval | None


class Pairing(TypedDict):
    """The probability that a run of `group` scores above one of `other`."""

    group: str
    other: str
    probability: float
    interval: Interval | None


class Comparison(TypedDict):
    """The groups on one env, best first, as `tandemrl report --json` prints them."""

    groups: list[GroupScores]
    comparisons: list[Pairing]
    notes: list[str]


def compare(groups: list[Group], metric: str) -> Comparison:
    """Each group's scores, and each pair's chances. An interval is None where there are too few seeds for one."""
    scores = {
        group.name: np.array([_score(folder, metric) for folder in group.runs.values()])
        for group in groups
        if group.runs
    }
    budgets = {group.name: group.budget for group in groups}
    enough = {name for name, values in scores.items() if len(values) >= statistics.FEWEST_SEEDS}
    rows = [
        GroupScores(
            name=name,
            total_timesteps=budgets[name],
            scores=values.tolist(),
            mean=float(values.mean()),
            std=float(values.std(ddof=1)) if len(values) > 1 else None,
            iqm=float(statistics.interquartile_mean(values)),
            iqm_interval=statistics.interval(statistics.interquartile_mean, values) if name in enough else None,
        )
        for name, values in scores.items()
    ]
    rows.sort(key=lambda row: -row["iqm"])
    pairs = [
        Pairing(
            group=a,
            other=b,
            probability=float(statistics.chance_of_beating(scores[a], scores[b])),
            interval=statistics.interval(statistics.chance_of_beating, scores[a], scores[b])
            if {a, b} <= enough
            else None,
        )
        for a, b in itertools.combinations([row["name"] for row in rows], 2)
    ]
    return Comparison(groups=rows, comparisons=pairs, notes=[note for group in groups for note in _notes(group)])


def tables(comparison: Comparison, metric: str) -> list[Table]:
    """The table of scores and the table of chances, each with its header. An empty one is left out."""
    scores = [["Group", "Seeds", "Step budget", f"Mean {metric}", "Interquartile mean", "95% interval"]]
    for row in comparison["groups"]:
        seeds = str(len(row["scores"]))
        interval = _interval(row["iqm_interval"], ".4g")
        budget = "unknown" if row["total_timesteps"] is None else f"{row['total_timesteps']:,}"
        scores.append([row["name"], seeds, budget, spread(row["scores"]), f"{row['iqm']:.4g}", interval])
    chances = [["A run of", "beats one of", "Probability", "95% interval"]]
    for pair in comparison["comparisons"]:
        chances.append([pair["group"], pair["other"], f"{pair['probability']:.2f}", _interval(pair["interval"], ".2f")])
    return [table for table in (scores, chances) if len(table) > 1]


def describe(env: str, comparison: Comparison, metric: str) -> str:
    """The comparison as text for a terminal."""
    return "\n\n".join([env, *map(columns, tables(comparison, metric)), *comparison["notes"]])


def _interval(interval: Interval | None, digits: str) -> str:
    return "too few seeds" if interval is None else f"{interval[0]:{digits}} to {interval[1]:{digits}}"


def _score(folder: Path, metric: str) -> float:
    try:
        return float((versioned.read_json(folder / run_folder.RESULT) or {})["eval"][METRICS[metric]])
    except (KeyError, TypeError):
        raise InputError(f"{folder / run_folder.RESULT} has no {metric}.") from None


def _notes(group: Group) -> list[str]:
    notes = [f"{group.name}: {group.note}"] if group.note else []
    if len(group.runs) < statistics.FEWEST_SEEDS:
        notes.append(
            f"{group.name}: too few seeds ({len(group.runs)}) for an interval, or to trust a comparison. "
            f"Use {statistics.FEWEST_SEEDS} or more."
        )
    for folders, why in (
        (group.unfinished, "not finished, so the scores leave out"),
        (group.repeats, "a seed counts once, so the scores leave out"),
    ):
        if folders:
            notes.append(f"{group.name}: {why} {', '.join(map(shown, folders))}.")
    for folder in group.runs.values():
        steps = (versioned.read_json(folder / run_folder.RESULT) or {}).get("steps")
        if group.budget and isinstance(steps, int) and steps < _MOST_OF_BUDGET * group.budget:
            notes.append(f"{group.name}: {shown(folder)} counts, but ended after {counted(steps, 'step')}.")
    return notes
