"""The page that `tandemrl report` writes: the tables of a comparison, and each group's learning curves."""

from pathlib import Path

import numpy as np
import plotly.graph_objects as go

from tandemrl.experiments.reports.compare import Comparison, colours, tables
from tandemrl.experiments.reports.curves import Curve
from tandemrl.experiments.reports.page import Page, label


def write_comparison_page(path: Path, comparisons: dict[str, Comparison], metric: str) -> None:
    """Writes one section for each env."""
    page = Page("Comparison of runs")
    page.text(
        "Lines are the mean return over the seeds, and bands one standard deviation. "
        "Seconds are the median time that a group's seeds took to reach each step."
    )
    colour_of = colours(comparisons)
    for env, comparison in comparisons.items():
        page.heading(env)
        for table in tables(env, comparison, metric):
            page.table(table)
        for note in comparison["notes"]:
            page.text(note)
        for kind in ("evaluation", "training"):
            if curves := {row["name"]: row["curves"][kind] for row in comparison["groups"] if kind in row["curves"]}:
                page.figures(*_figures(curves, kind, colour_of))
    page.write(path)


def _figures(curves: dict[str, Curve], kind: str, colour_of: dict[str, str]) -> tuple[go.Figure, go.Figure]:
    """Each group's return, against steps and against seconds."""
    legend = {"orientation": "h", "yanchor": "bottom", "y": 1.02}
    layout = {"yaxis_title": f"{kind} return", "legend": legend, "showlegend": True}
    by_steps, by_seconds = (go.Figure(layout=layout | {"xaxis_title": title}) for title in ("env steps", "seconds"))
    for name, curve in curves.items():
        for figure, x in ((by_steps, curve["steps"]), (by_seconds, curve["seconds"])):
            if x:
                _add_band(figure, name, colour_of[name], *map(np.array, (x, curve["mean"], curve["std"])))
    return by_steps, by_seconds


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
