"""Comparing the final scores of groups of runs."""

import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import numpy as np

from tandemrl._errors import InputError, counted
from tandemrl.experiments.reports import statistics
from tandemrl.experiments.reports.curves import Curve, curves_of
from tandemrl.experiments.reports.groups import Group
from tandemrl.experiments.reports.page import COLOURS
from tandemrl.experiments.reports.statistics import Interval
from tandemrl.experiments.runs.console import columns, shown, spread
from tandemrl.experiments.storage import run_folder, versioned

METRICS = {"return": "mean", "reward-per-step": "reward_per_step"}
"""The scores that runs can be compared by, and their names in result.json."""
ALL_ENVS = "All envs"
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
    curves: dict[str, Curve]


class Pairing(TypedDict):
    """The probability that a run of `group` scores above one of `other`."""

    group: str
    other: str
    probability: float
    interval: Interval | None


class Comparison(TypedDict):
    """The groups on one env or on all, best first, as `tandemrl report --json` prints them."""

    groups: list[GroupScores]
    comparisons: list[Pairing]
    notes: list[str]


def compare(groups: dict[str, list[Group]], metric: str) -> dict[str, Comparison]:
    """The comparison on each env, and then under `ALL_ENVS` that of the groups which have run on several."""
    comparisons = {env: _on_one_env(rivals, metric) for env, rivals in groups.items()}
    if across := _across_envs(comparisons):
        return comparisons | {ALL_ENVS: across}
    if len(contested := [own for own in comparisons.values() if own["comparisons"]]) > 1:
        contested[-1]["notes"].append("Across envs, only groups of one name are compared. Give runs an --exp-name.")
    return comparisons


def _on_one_env(groups: list[Group], metric: str) -> Comparison:
    finished = {group.name: group for group in groups if group.runs}
    scores = {
        name: [np.array([_score(run, metric) for run in group.runs.values()])] for name, group in finished.items()
    }
    comparison = _ranked(scores, statistics.FEWEST_SEEDS, [note for group in groups for note in _notes(group)])
    for row in comparison["groups"]:
        row["total_timesteps"] = finished[row["name"]].budget
        row["curves"] = curves_of(finished[row["name"]])
    return comparison


def _across_envs(comparisons: dict[str, Comparison]) -> Comparison | None:
    """Compares the groups that have one name on several envs, on the envs that have them all."""
    by_env = {env: {row["name"]: np.array(row["scores"]) for row in own["groups"]} for env, own in comparisons.items()}
    counts = Counter(name for own in by_env.values() for name in own)
    names = [name for name, count in counts.items() if count > 1]
    envs = [env for env, own in by_env.items() if own.keys() >= set(names)]
    if len(names) < 2 or len(envs) < 2:
        return None
    scores: dict[str, list[np.ndarray]] = {name: [] for name in names}
    notes = []
    for env in envs:
        every = np.concatenate([by_env[env][name] for name in names])
        low, high = every.min(), every.max()
        notes.append(f"{env}: 0 is the lowest score of these runs, {low:.4g}, and 1 the highest, {high:.4g}.")
        for name in names:
            own = by_env[env][name]
            scores[name].append((own - low) / (high - low) if high > low else np.full(len(own), 0.5))
    notes += [f"{env} is left out, since not every group has run on it." for env in by_env if env not in envs]
    notes += [f"{name} is left out, since it has run on only one env." for name in counts if name not in names]
    if min(len(own) for envs in scores.values() for own in envs) < statistics.FEWEST_SEEDS:
        notes.append(f"With fewer than {statistics.FEWEST_SEEDS} seeds on an env, any interval is too narrow.")
    return _ranked(scores, statistics.FEWEST_STRATIFIED, notes)


def _ranked(scores: dict[str, list[np.ndarray]], fewest: int, notes: list[str]) -> Comparison:
    """The figures of groups that have scores on each of some envs. An interval needs `fewest` seeds on every env."""

    def interval(statistic: Callable[..., np.ndarray], envs: list[np.ndarray]) -> Interval | None:
        return statistics.interval(statistic, *envs) if min(map(len, envs)) >= fewest else None

    rows = []
    for name, envs in scores.items():
        every = np.concatenate(envs)
        rows.append(
            GroupScores(
                name=name,
                total_timesteps=None,
                scores=every.tolist(),
                mean=float(np.mean([env.mean() for env in envs])),
                std=float(every.std(ddof=1)) if len(every) > 1 else None,
                iqm=float(statistics.interquartile_mean(*envs)),
                iqm_interval=interval(statistics.interquartile_mean, envs),
                curves={},
            )
        )
    rows.sort(key=lambda row: -row["iqm"])
    pairs = [
        Pairing(
            group=a,
            other=b,
            probability=float(statistics.chance_of_beating(*scores[a], *scores[b])),
            interval=interval(statistics.chance_of_beating, scores[a] + scores[b]),
        )
        for a, b in itertools.combinations([row["name"] for row in rows], 2)
    ]
    return Comparison(groups=rows, comparisons=pairs, notes=notes)


def colours(comparisons: dict[str, Comparison]) -> dict[str, str]:
    """A colour for each group's name, which it keeps on every env."""
    names = sorted({row["name"] for comparison in comparisons.values() for row in comparison["groups"]})
    return dict(zip(names, itertools.cycle(COLOURS)))


def tables(env: str, comparison: Comparison, metric: str) -> list[Table]:
    """The table of scores and the table of chances, each with its header. An empty one is left out."""
    scores = [["Group", "Seeds", "Step budget", f"Mean {metric}", "Interquartile mean", "95% interval"]]
    for row in comparison["groups"]:
        seeds = str(len(row["scores"]))
        interval = _interval(row["iqm_interval"], ".4g")
        budget = "unknown" if row["total_timesteps"] is None else f"{row['total_timesteps']:,}"
        scores.append([row["name"], seeds, budget, spread(row["scores"]), f"{row['iqm']:.4g}", interval])
    if env == ALL_ENVS:
        scores = [[name, runs, iqm, interval] for name, runs, _, _, iqm, interval in scores]
        scores[0][1:3] = "Runs", "Normalised interquartile mean"
    chances = [["A run of", "beats one of", "Probability", "95% interval"]]
    for pair in comparison["comparisons"]:
        chances.append([pair["group"], pair["other"], f"{pair['probability']:.2f}", _interval(pair["interval"], ".2f")])
    return [table for table in (scores, chances) if len(table) > 1]


def describe(env: str, comparison: Comparison, metric: str) -> str:
    """The comparison as text for a terminal."""
    return "\n\n".join([env, *map(columns, tables(env, comparison, metric)), *comparison["notes"]])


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
