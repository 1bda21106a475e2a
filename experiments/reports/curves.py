"""A group's learning curves: its runs' returns, averaged at equal steps."""

from typing import TypedDict

import numpy as np

from tandemrl.experiments.reports.groups import Group
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.storage.metrics import RETURN, SPEED, Row, read_rows, seconds_at

_CURVE_POINTS = 100
_METRICS = {"evaluation": ("eval/mean", 2), "training": (RETURN, 1)}
"""For each kind of curve, its metric and the fewest points that make one. Every run has a final evaluation."""


class Curve(TypedDict):
    """The mean and the deviation over seeds at each step, and the median seconds that they took to reach it.

    At equal seconds, seeds may have nothing in common: the first can compile for longer than the others run.
    """

    steps: list[float]
    mean: list[float]
    std: list[float]
    seconds: list[float] | None


def curves_of(group: Group) -> dict[str, Curve]:
    """The group's "evaluation" curve if its runs were scored as they trained, and its "training" curve."""
    runs = [read_rows(folder / run_folder.METRICS) for folder in group.runs.values()]
    clocks = [clock for rows in runs if len(clock := _clock(rows))]
    found = {}
    for kind, (metric, fewest) in _METRICS.items():
        curves = [curve for rows in runs if len(curve := _points(rows, metric)) >= fewest]
        if curves and (kind == "training" or len(curves) == len(runs)):
            steps, mean, std = band(curves)
            seconds = np.median([np.interp(steps, *clock.T) for clock in clocks], axis=0).tolist() if clocks else None
            found[kind] = Curve(steps=steps.tolist(), mean=mean.tolist(), std=std.tolist(), seconds=seconds)
    return found


def band(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The x values, mean and standard deviation of several curves, over the span that all of them cover.

    If they share none, it is the span that any covers, and a curve is level beyond its ends.

    Args:
        curves: Each of shape `[points, 2]`, with rows of (x, y) in order of x.
    """
    last = min(curve[-1, 0] for curve in curves)
    first = max(curve[0, 0] for curve in curves)
    if first >= last:
        first = min(curve[0, 0] for curve in curves)
        last = max(curve[-1, 0] for curve in curves)
    x = np.unique(np.concatenate(curves)[:, 0].clip(first, last))
    if len(x) > _CURVE_POINTS:
        x = np.linspace(first, last, _CURVE_POINTS)
    y = np.array([np.interp(x, *curve.T) for curve in curves])
    return x, y.mean(0), y.std(0, ddof=1 if len(curves) > 1 else 0)


def _points(rows: list[Row], metric: str) -> np.ndarray:
    """A run's (step, value) pairs. Of those at one step, as in offline training, the last counts."""
    return np.array(sorted({row["step"]: row[metric] for row in rows if row.get(metric) is not None}.items()))


def _clock(rows: list[Row]) -> np.ndarray:
    """A run's (step, seconds) pairs. An evaluation's line has no speed, and so no time."""
    pairs = np.array(sorted((row["step"], seconds_at(row)) for row in rows if row.get(SPEED) is not None))
    return np.maximum.accumulate(pairs)  # Speeds are rounded, which could make time run backwards.
