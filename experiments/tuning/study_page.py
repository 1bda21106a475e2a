"""A study's report.html."""

import itertools
from statistics import fmean
from typing import Any

import optuna
import plotly.graph_objects as go
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial

from tandemrl.experiments.reports.page import COLOURS, Page, label
from tandemrl.experiments.reports.statistics import FEWEST_SEEDS
from tandemrl.experiments.storage import study_folder
from tandemrl.experiments.tuning.console import brief, describe_options, describe_search, describe_winner
from tandemrl.experiments.tuning.trials import Ledger, curve_of, state_of

_COLOURS = {"COMPLETE": COLOURS[0], "PRUNED": "#aab2bb", "FAIL": COLOURS[3]}
_CONTOURED = 3
_ENOUGH_FOR_IMPORTANCES = 30


def write_study_page(ledger: Ledger, summary: dict[str, Any]) -> None:
    plan, metric = ledger.plan, summary["metric"]
    page = Page(f"{plan.base.agent.name} on {plan.base.run.env_id}")
    page.text(f"Study {ledger.study.study_name}: {describe_search(summary)}.")
    page.heading("Held-out score")
    page.text(f"Trial {summary['winner']} wins with {describe_winner(summary)}.")
    if len(summary["held_out"]) < FEWEST_SEEDS:
        page.text(f"These are too few seeds to trust the score: use --test-seeds {FEWEST_SEEDS} or more.")
    held_out = summary["held_out"]
    page.table([["Seed", *(run["seed"] for run in held_out)], [metric, *(_number(run["score"]) for run in held_out)]])
    page.table([list(summary["best"]), [*map(brief, summary["best"].values())]])
    page.table(_finalists(summary))

    trials, complete = ledger.trials(*_COLOURS), _escaped(ledger.trials("COMPLETE"))
    page.heading("Optimisation history and intermediate curves")
    page.figures(_history(trials, metric), _curves(trials, metric, summary["winner"]))
    page.heading("Parameter importances")
    if importances := _importances(complete):
        few = " With so few, it is a rough guide." if len(complete.trials) < _ENOUGH_FOR_IMPORTANCES else ""
        page.text(f"By fANOVA, from the {len(complete.trials)} complete trials.{few}")
        bars = go.Bar(x=list(importances.values()), y=list(importances), orientation="h", marker_color=COLOURS[0])
        page.figures(go.Figure(bars, {"xaxis_title": "share of the variance", "yaxis_autorange": "reversed"}))
    else:
        page.text("These need two complete trials that differ in their parameters and scores.")
    page.heading("Contours")
    if pairs := list(itertools.combinations(list(importances)[:_CONTOURED], 2)):
        page.figures(*(_contour(complete, pair, metric) for pair in pairs))
    else:
        page.text("These need two parameters that vary among the complete trials.")
    page.heading("Trials")
    page.table([["Trial", "State", metric, "Steps", "Options", "Note"], *map(_row, ledger.trials(*_COLOURS, "LOST"))])
    page.write(plan.folder / study_folder.REPORT)


def _number(score: float | None) -> str:
    return "failed" if score is None else f"{score:.4g}"


def _finalists(summary: dict[str, Any]) -> list[list[Any]]:
    rows = [["Finalist", "In the search", *(f"Seed {seed}" for seed in summary["finalist_seeds"]), "Mean"]]
    for finalist in summary["finalists"]:
        scores = finalist["scores"]
        mean = _number(None if None in scores else fmean(scores)) if scores else "-"
        rows.append([f"trial {finalist['trial']}", _number(finalist["search_score"]), *map(_number, scores), mean])
    return rows


def _row(trial: FrozenTrial) -> list[Any]:
    last = [f"{value:.4g}" for _, value in curve_of(trial)[-1:]] + [f"{step:,}" for step, _ in curve_of(trial)[-1:]]
    attributes = trial.user_attrs
    details = describe_options(attributes.get("options", {})), attributes.get("note", "")
    return [trial.number, state_of(trial).lower(), *(last or ["", ""]), *details]


def _history(trials: list[FrozenTrial], metric: str) -> go.Figure:
    figure = go.Figure(
        layout={"xaxis_title": "trial", "yaxis_title": metric, "legend": {"orientation": "h", "y": 1.12}}
    )
    for state, colour in _COLOURS.items():
        if chosen := [trial for trial in trials if state_of(trial) == state and curve_of(trial)]:
            x, y = [trial.number for trial in chosen], [curve_of(trial)[-1][1] for trial in chosen]
            text = [label(describe_options(trial.user_attrs["options"])) for trial in chosen]
            figure.add_scatter(x=x, y=y, text=text, mode="markers", name=state.lower(), marker_color=colour)
            if state == "COMPLETE":
                line = {"shape": "hv", "color": COLOURS[1]}
                figure.add_scatter(x=x, y=list(itertools.accumulate(y, max)), mode="lines", name="best", line=line)
    return figure


def _curves(trials: list[FrozenTrial], metric: str, winner: int) -> go.Figure:
    figure = go.Figure(layout={"xaxis_title": "env steps", "yaxis_title": metric, "showlegend": False})
    for trial in sorted(filter(curve_of, trials), key=lambda trial: trial.number == winner):
        steps, values = zip(*curve_of(trial), strict=True)
        line = (
            {"color": COLOURS[1], "width": 3}
            if trial.number == winner
            else {"color": _COLOURS[state_of(trial)], "width": 1}
        )
        figure.add_scatter(
            x=steps, y=values, name=f"trial {trial.number}", line=line, marker_size=4, mode="lines+markers"
        )
    return figure


def _escaped(trials: list[FrozenTrial]) -> optuna.Study:
    """A copy for Optuna's own plots, in which names and choices are safe as labels."""

    def text(value: Any) -> Any:
        return label(value) if isinstance(value, str) else value

    study = optuna.create_study(direction="maximize")
    for trial in trials:
        params = {label(name): text(value) for name, value in trial.params.items()}
        distributions = {
            label(name): CategoricalDistribution([*map(text, d.choices)])
            if isinstance(d, CategoricalDistribution)
            else d
            for name, d in trial.distributions.items()
        }
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=trial.value))
    return study


def _importances(study: optuna.Study) -> dict[str, float]:
    """Of the parameters that vary, largest first. fANOVA is steadier than Optuna's default on a few dozen trials."""
    trials = study.trials
    shared = optuna.search_space.intersection_search_space(trials)
    varying = [name for name in shared if len({trial.params[name] for trial in trials}) > 1]
    if not varying or len({trial.value for trial in trials}) < 2:
        return {}
    evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
    return optuna.importance.get_param_importances(study, evaluator=evaluator, params=varying)


def _contour(study: optuna.Study, pair: tuple[str, str], metric: str) -> go.Figure:
    figure = optuna.visualization.plot_contour(study, list(pair), target_name=metric)
    return figure.update_layout(title=None).update_traces(colorbar={"title": None, "thickness": 10}, selector="contour")
