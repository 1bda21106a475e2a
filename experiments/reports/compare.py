"""`tandemrl report`: scores and curves of groups of runs, side by side."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from tandemrl._errors import InputError
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.reports import statistics
from tandemrl.experiments.reports.groups import Group, find_groups
from tandemrl.experiments.reports.page import COLOURS, Page, label
from tandemrl.experiments.runs.console import columns, shown
from tandemrl.experiments.storage import run_folder, study_folder
from tandemrl.experiments.storage.metrics import RETURN, read_rows, seconds_at

_METRICS = {"return": "mean", "reward-per-step": "reward_per_step"}
_CURVE_POINTS = 100

Table = list[list[str]]


def add_arguments(parser: Parser) -> None:
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="Runs, studies, or folders of them.")
    parser.add_argument("--metric", choices=_METRICS, default="return", help="The final score (default: return).")
    parser.add_argument("--out", metavar="FILE", type=Path, help="The page with the curves (default: report.html).")
    parser.add_argument("--json", action="store_true", help="Print the figures as one JSON object.")


def run(args: argparse.Namespace) -> None:
    out = args.out or Path(study_folder.REPORT)
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out needs the name of a file in an existing folder, not {out}.")
    if out.name == study_folder.REPORT and (out.parent / study_folder.DEFINITION).exists():
        raise InputError(f"{out} is this study's own report. Choose another file with --out.")
    by_env = find_groups(args.folders)
    results = {env: compare(groups, args.metric) for env, groups in by_env.items()}
    page, printed = Page("Comparison of runs"), []
    for env, result in results.items():
        page.heading(env)
        printed.append(env)
        for table in _tables(result, args.metric):
            page.table(table)
            printed.append(columns(table))
        for note in result["notes"]:
            page.text(note)
            printed.append(note)
        page.figures(_figure(by_env[env], "env steps"), _figure(by_env[env], "seconds"))
        page.text("Lines are the mean training return over the seeds, and bands one standard deviation.")
    page.write(out)
    print(json.dumps(results) if args.json else "\n\n".join([*printed, f"Curves: {out}"]))


def compare(groups: list[Group], metric: str) -> dict[str, Any]:
    """Intervals are None with too few seeds."""
    scores = {
        group.name: np.array([_score(folder, metric) for folder in group.runs.values()])
        for group in groups
        if group.runs
    }
    enough = {name for name, values in scores.items() if len(values) >= statistics.FEWEST_SEEDS}
    rows = [
        {
            "name": name,
            "scores": values.tolist(),
            "mean": float(values.mean()),
            "std": float(values.std(ddof=1)) if len(values) > 1 else None,
            "iqm": float(statistics.interquartile_mean(values)),
            "iqm_interval": statistics.interquartile_interval(values) if name in enough else None,
        }
        for name, values in scores.items()
    ]
    rows.sort(key=lambda row: -row["iqm"])
    pairs = [
        {
            "group": a,
            "other": b,
            "probability": float(statistics.chance_of_beating(scores[a], scores[b])),
            "interval": statistics.beating_interval(scores[a], scores[b]) if {a, b} <= enough else None,
        }
        for a, b in itertools.combinations([str(row["name"]) for row in rows], 2)
    ]
    return {"groups": rows, "comparisons": pairs, "notes": [note for group in groups for note in _notes(group)]}


def band(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The x, mean and deviation of curves of (x, y) rows, over the span that all of them cover."""
    last = min(curve[-1, 0] for curve in curves)
    x = np.linspace(min(max(curve[0, 0] for curve in curves), last), last, _CURVE_POINTS)
    y = np.array([np.interp(x, *curve.T) for curve in curves])
    return x, y.mean(0), y.std(0, ddof=int(len(curves) > 1))


def _score(folder: Path, metric: str) -> float:
    try:
        return float((run_folder.read_json(folder / run_folder.RESULT) or {})["eval"][_METRICS[metric]])
    except (KeyError, TypeError):
        raise InputError(f"{folder / run_folder.RESULT} has no {metric}.") from None


def _notes(group: Group) -> list[str]:
    notes = []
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
    return notes


def _tables(result: dict[str, Any], metric: str) -> list[Table]:
    def within(interval: tuple[float, float] | None, digits: str) -> str:
        return "too few seeds" if interval is None else f"{interval[0]:{digits}} to {interval[1]:{digits}}"

    scores = [["Group", "Seeds", f"Mean {metric}", "Interquartile mean", "95% interval"]] + [
        [
            g["name"],
            str(len(g["scores"])),
            statistics.spread(g["scores"]),
            f"{g['iqm']:.4g}",
            within(g["iqm_interval"], ".4g"),
        ]
        for g in result["groups"]
    ]
    chances = [["A run of", "beats one of", "Probability", "95% interval"]] + [
        [pair["group"], pair["other"], f"{pair['probability']:.2f}", within(pair["interval"], ".2f")]
        for pair in result["comparisons"]
    ]
    return [table for table in (scores, chances) if len(table) > 1]


def _figure(groups: list[Group], axis: str) -> Any:
    import plotly.graph_objects as go

    legend = {"orientation": "h", "yanchor": "bottom", "y": 1.02}
    figure = go.Figure(
        layout={"xaxis_title": axis, "yaxis_title": "training return", "legend": legend, "showlegend": True}
    )
    for group, colour in zip(groups, itertools.cycle(COLOURS)):
        runs = (read_rows(folder / run_folder.METRICS) for folder in group.runs.values())
        points = (
            [
                (seconds_at(row) if axis == "seconds" else row["step"], row[RETURN])
                for row in rows
                if row.get(RETURN) is not None
            ]
            for rows in runs
        )
        if curves := [np.array(sorted(curve)) for curve in points if curve]:
            x, mean, deviation = band(curves)
            shared = {"legendgroup": label(group.name), "name": label(group.name), "mode": "lines"}
            outline = {"x": [*x, *x[::-1]], "y": [*(mean + deviation), *(mean - deviation)[::-1]], "line_width": 0}
            figure.add_scatter(
                **outline, **shared, fill="toself", fillcolor=colour, opacity=0.2, showlegend=False, hoverinfo="skip"
            )
            figure.add_scatter(x=x.tolist(), y=mean.tolist(), line_color=colour, **shared)
    return figure
