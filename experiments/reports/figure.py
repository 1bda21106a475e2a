"""A comparison as one figure for a paper: the groups' interquartile means, and their curves on each env."""

import math
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from tandemrl.experiments.reports.compare import ALL_ENVS, Comparison, colours
from tandemrl.experiments.storage import atomic

_COLUMNS = 3
_STYLE: Any = {
    "text.parse_math": False,  # Names are users' text.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def write_figure(path: Path, comparisons: dict[str, Comparison], metric: str) -> None:
    """Saves the figure in the format that the file's suffix names."""
    envs = [env for env in comparisons if env != ALL_ENVS]
    scored = [ALL_ENVS] if ALL_ENVS in comparisons else envs
    colour_of = colours(comparisons)
    count = len(scored) + len(envs)
    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(3.4 * columns, 2.5 * rows + 0.4), layout="constrained")
        panels = (figure.add_subplot(rows, columns, place + 1) for place in range(count))
        for env in scored:
            _draw_scores(next(panels), env, comparisons[env], metric, colour_of)
        for env in envs:
            _draw_curves(next(panels), env, comparisons[env], colour_of)
        lines = [Line2D([], [], color=colour) for colour in colour_of.values()]
        figure.legend(lines, list(colour_of), loc="outside lower center", ncols=columns, frameon=False)
        with atomic.replacing(path) as scratch:
            figure.savefig(scratch, format=path.suffix.lower()[1:], dpi=300)


def _draw_scores(axes: Axes, env: str, comparison: Comparison, metric: str, colour_of: dict[str, str]) -> None:
    groups = comparison["groups"]
    for place, group in enumerate(groups):
        if interval := group["iqm_interval"]:
            axes.hlines(place, *interval, color=colour_of[group["name"]], linewidth=10, alpha=0.4)
        axes.plot(group["iqm"], place, "|", color=colour_of[group["name"]], markersize=14, markeredgewidth=2)
    axes.set_yticks(range(len(groups)), [group["name"].replace(" ", "\n") for group in groups])
    has_intervals = any(group["iqm_interval"] for group in groups)
    label = f"{'normalised ' * (env == ALL_ENVS)}{metric}: IQM{', 95% interval' * has_intervals}"
    axes.set(title=env, xlabel=label, ylim=(max(len(groups), 1) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)


def _draw_curves(axes: Axes, env: str, comparison: Comparison, colour_of: dict[str, str]) -> None:
    """A panel shows one kind of return, since a greedy score cannot be compared with that of a policy that explores."""
    groups = comparison["groups"]
    kind = "evaluation" if all("evaluation" in group["curves"] for group in groups) else "training"
    for group in groups:
        if curve := group["curves"].get(kind):
            steps, mean, std = np.array([curve["steps"], curve["mean"], curve["std"]])
            colour = colour_of[group["name"]]
            axes.fill_between(steps, mean - std, mean + std, color=colour, alpha=0.2, linewidth=0)
            axes.plot(steps, mean, "-" if len(steps) > 1 else "o", color=colour)
    axes.set(title=env, xlabel="env steps", ylabel=f"{kind} return ± 1 SD", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if not axes.lines:  # as after self-play
        axes.set_axis_off()
        axes.text(0.5, 0.5, "A curve needs --eval-every.", ha="center", transform=axes.transAxes)
