"""The page that `tandemrl report` writes: the tables of a comparison, and each group's learning curve."""

import itertools
from pathlib import Path

import numpy as np
import plotly.graph_objects as go

from tandemrl.experiments.reports.compare import Comparison, tables
from tandemrl.experiments.reports.groups import Group
from tandemrl.experiments.reports.page import COLOURS, Page, label
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.storage.metrics import RETURN, SPEED, Row, read_rows, seconds_at

_CURVE_POINTS = 100


def write_comparison_page(
    path: Path, groups: dict[str, list[Group]], comparisons: dict[str, Comparison], metric: str
) -> None:
    """Writes one section for each env. Both dicts are keyed by env."""
    page = Page("Comparison of runs")
    for env, comparison in comparisons.items():
        page.heading(env)
        for table in tables(comparison, metric):
            page.table(table)
        for note in comparison["notes"]:
            page.text(note)
        page.figures(*_figures(groups[env]))
        page.text(
            "Lines are the mean training return over the seeds, and bands one standard deviation. "
            "Seconds are the median time that a group's seeds took to reach each step."
        )
    page.write(path)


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
    x = np.linspace(first, last, _CURVE_POINTS)
    y = np.array([np.interp(x, *curve.T) for curve in curves])
    return x, y.mean(0), y.std(0, ddof=1 if len(curves) > 1 else 0)


def _figures(groups: list[Group]) -> tuple[go.Figure, go.Figure]:
    """Each group's training return, against steps and against seconds.

    Seeds are averaged at equal steps in both. At equal seconds they may have nothing in common: the first seed can
    spend longer on compiling than the others spend on their whole runs.
    """
    by_steps = _empty_figure("env steps")
    by_seconds = _empty_figure("seconds")
    for group, colour in zip(groups, itertools.cycle(COLOURS)):
        runs = [read_rows(folder / run_folder.METRICS) for folder in group.runs.values()]
        curves = [curve for rows in runs if len(curve := _returns(rows))]
        if not curves:
            continue
        steps, mean, deviation = band(curves)
        _add_band(by_steps, group.name, colour, steps, mean, deviation)
        if clocks := [clock for rows in runs if len(clock := _clock(rows))]:
            seconds = np.median([np.interp(steps, *clock.T) for clock in clocks], axis=0)
            _add_band(by_seconds, group.name, colour, seconds, mean, deviation)
    return by_steps, by_seconds


def _returns(rows: list[Row]) -> np.ndarray:
    """A run's (step, training return) pairs."""
    return np.array(sorted((row["step"], row[RETURN]) for row in rows if row.get(RETURN) is not None))


def _clock(rows: list[Row]) -> np.ndarray:
    """A run's (step, seconds) pairs. An evaluation's line has no speed, and so no time."""
    pairs = np.array(sorted((row["step"], seconds_at(row)) for row in rows if row.get(SPEED) is not None))
    return np.maximum.accumulate(pairs)  # Speeds are rounded, which could make time run backwards.


def _empty_figure(x_title: str) -> go.Figure:
    legend = {"orientation": "h", "yanchor": "bottom", "y": 1.02}
    return go.Figure(
        layout={"xaxis_title": x_title, "yaxis_title": "training return", "legend": legend, "showlegend": True}
    )


def _add_band(
    figure: go.Figure, name: str, colour: str, x: np.ndarray, mean: np.ndarray, deviation: np.ndarray
) -> None:
    shared = {"legendgroup": label(name), "name": label(name)}
    edge = {"x": [*x, *x[::-1]], "y": [*(mean + deviation), *(mean - deviation)[::-1]], "line_width": 0}
    figure.add_scatter(
        **edge, **shared, mode="lines", fill="toself", fillcolor=colour, opacity=0.2, showlegend=False, hoverinfo="skip"
    )
    mode = "lines" if x[0] < x[-1] else "markers"  # A line through one point would not show.
    figure.add_scatter(x=x.tolist(), y=mean.tolist(), mode=mode, line_color=colour, marker_color=colour, **shared)
