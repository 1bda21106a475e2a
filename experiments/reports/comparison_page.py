"""The page that `tandemrl report` writes: the tables of a comparison, and each group's learning curve."""

import itertools
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path

import numpy as np
import plotly.graph_objects as go

from tandemrl.experiments.reports.compare import Comparison, tables
from tandemrl.experiments.reports.groups import Group
from tandemrl.experiments.reports.page import COLOURS, Page, label
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.storage.metrics import RETURN, Row, read_rows, seconds_at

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
        page.figures(_figure(groups[env], "env steps", itemgetter("step")), _figure(groups[env], "seconds", seconds_at))
        page.text("Lines are the mean training return over the seeds, and bands one standard deviation.")
    page.write(path)


def band(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The x values, mean and standard deviation of several curves, over the span that all of them cover.

    Args:
        curves: Each of shape `[points, 2]`, with rows of (x, y) in order of x.
    """
    last = min(curve[-1, 0] for curve in curves)
    first = min(max(curve[0, 0] for curve in curves), last)
    x = np.linspace(first, last, _CURVE_POINTS)
    y = np.array([np.interp(x, *curve.T) for curve in curves])
    return x, y.mean(0), y.std(0, ddof=1 if len(curves) > 1 else 0)


def _figure(groups: list[Group], x_title: str, x_of: Callable[[Row], float]) -> go.Figure:
    legend = {"orientation": "h", "yanchor": "bottom", "y": 1.02}
    figure = go.Figure(
        layout={"xaxis_title": x_title, "yaxis_title": "training return", "legend": legend, "showlegend": True}
    )
    for group, colour in zip(groups, itertools.cycle(COLOURS)):
        curves = [curve for folder in group.runs.values() if len(curve := _curve(folder, x_of))]
        if not curves:
            continue
        x, mean, deviation = band(curves)
        shared = {"legendgroup": label(group.name), "name": label(group.name), "mode": "lines"}
        edge = {"x": [*x, *x[::-1]], "y": [*(mean + deviation), *(mean - deviation)[::-1]], "line_width": 0}
        figure.add_scatter(
            **edge, **shared, fill="toself", fillcolor=colour, opacity=0.2, showlegend=False, hoverinfo="skip"
        )
        figure.add_scatter(x=x.tolist(), y=mean.tolist(), line_color=colour, **shared)
    return figure


def _curve(folder: Path, x_of: Callable[[Row], float]) -> np.ndarray:
    rows = read_rows(folder / run_folder.METRICS)
    return np.array(sorted((x_of(row), row[RETURN]) for row in rows if row.get(RETURN) is not None))
