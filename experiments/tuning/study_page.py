"""A study's report.html."""

import itertools
from statistics import fmean

import optuna
import plotly.graph_objects as go
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from tandemrl.experiments.reports.page import COLOURS, Page, label
from tandemrl.experiments.reports.statistics import FEWEST_SEEDS
from tandemrl.experiments.storage import study_folder
from tandemrl.experiments.tuning.console import StudySummary, brief, describe_options, describe_search, describe_winner
from tandemrl.experiments.tuning.space import Param
from tandemrl.experiments.tuning.trials import COUNTED, Trials, curve_of, state_of

_COLOURS = {"COMPLETE": COLOURS[0], "PRUNED": "#aab2bb", "FAIL": COLOURS[3]}
_PARAMETERS_IN_CONTOURS = 3
_ENOUGH_FOR_IMPORTANCES = 30


def write_study_page(trials: Trials, summary: StudySummary) -> None:
    """Writes the report of a finished study into its folder."""
    settings = trials.settings
    metric = summary["metric"]
    page = Page(f"{settings.base.agent.name} on {settings.base.run.env_id}")
    page.text(f"Study {trials.study.study_name}: {describe_search(summary)}.")
    _add_winner(page, summary)
    counted = trials.in_state(*COUNTED)
    page.heading("Optimisation history and intermediate curves")
    page.figures(_history(counted, metric), _curves(counted, metric, summary["winner"]))
    _add_parameters(page, _escaped(trials.in_state("COMPLETE")), metric)
    page.heading("Trials")
    header = ["Trial", "State", metric, "Steps", "Options", "Note"]
    page.table([header, *map(_row, trials.in_state(*COUNTED, "LOST"))])
    page.write(settings.folder / study_folder.REPORT)


def _add_winner(page: Page, summary: StudySummary) -> None:
    held_out = summary["held_out"]
    page.heading("Held-out score")
    page.text(f"Trial {summary['winner']} wins with {describe_winner(summary)}.")
    if len(held_out) < FEWEST_SEEDS:
        page.text(f"These are too few seeds to trust the score: use --test-seeds {FEWEST_SEEDS} or more.")
    seeds = [run["seed"] for run in held_out]
    scores = [_number(run["score"]) for run in held_out]
    page.table([["Seed", *seeds], [summary["metric"], *scores]])
    page.table([list(summary["best"]), [*map(brief, summary["best"].values())]])
    page.table(_finalists(summary))


def _add_parameters(page: Page, complete: optuna.Study, metric: str) -> None:
    """Adds how much each parameter matters, and contours of the score over pairs of those that matter most."""
    importances = _importances(complete)
    page.heading("Parameter importances")
    if importances:
        few = " With so few, it is a rough guide." if len(complete.trials) < _ENOUGH_FOR_IMPORTANCES else ""
        page.text(f"By fANOVA, from the {len(complete.trials)} complete trials.{few}")
        bars = go.Bar(x=list(importances.values()), y=list(importances), orientation="h", marker_color=COLOURS[0])
        page.figures(go.Figure(bars, {"xaxis_title": "share of the variance", "yaxis_autorange": "reversed"}))
    else:
        page.text("These need two complete trials that differ in their parameters and scores.")
    pairs = list(itertools.combinations(list(importances)[:_PARAMETERS_IN_CONTOURS], 2))
    page.heading("Contours")
    if pairs:
        page.figures(*(_contour(complete, pair, metric) for pair in pairs))
    else:
        page.text("These need two parameters that vary among the complete trials.")


def _number(score: float | None) -> str:
    return "failed" if score is None else f"{score:.4g}"


def _finalists(summary: StudySummary) -> list[list[str]]:
    rows = [["Finalist", "In the search", *(f"Seed {seed}" for seed in summary["finalist_seeds"]), "Mean"]]
    for finalist in summary["finalists"]:
        scores = finalist["scores"]
        mean = _number(None if None in scores else fmean(scores)) if scores else "-"
        rows.append([f"trial {finalist['trial']}", _number(finalist["search_score"]), *map(_number, scores), mean])
    return rows


def _row(trial: FrozenTrial) -> list[object]:
    curve = curve_of(trial)
    objective = f"{curve[-1][1]:.4g}" if curve else ""
    steps = f"{curve[-1][0]:,}" if curve else ""
    options = describe_options(trial.user_attrs.get("options", {}))
    return [trial.number, state_of(trial).lower(), objective, steps, options, trial.user_attrs.get("note", "")]


def _history(trials: list[FrozenTrial], metric: str) -> go.Figure:
    """Each trial's last score against its number, with the best so far."""
    legend = {"orientation": "h", "y": -0.2}
    figure = go.Figure(layout={"xaxis_title": "trial", "yaxis_title": metric, "legend": legend})
    for state, colour in _COLOURS.items():
        chosen = [trial for trial in trials if state_of(trial) == state and curve_of(trial)]
        if not chosen:
            continue
        numbers = [trial.number for trial in chosen]
        scores = [curve_of(trial)[-1][1] for trial in chosen]
        text = [label(describe_options(trial.user_attrs["options"])) for trial in chosen]
        figure.add_scatter(x=numbers, y=scores, text=text, mode="markers", name=state.lower(), marker_color=colour)
        if state == "COMPLETE":
            best = list(itertools.accumulate(scores, max))
            figure.add_scatter(x=numbers, y=best, mode="lines", name="best", line={"shape": "hv", "color": COLOURS[1]})
    return figure


def _curves(trials: list[FrozenTrial], metric: str, winner: int) -> go.Figure:
    """Each trial's score against its steps, with the winner's on top."""
    figure = go.Figure(layout={"xaxis_title": "env steps", "yaxis_title": metric, "showlegend": False})
    for trial in sorted(filter(curve_of, trials), key=lambda trial: trial.number == winner):
        steps, scores = zip(*curve_of(trial), strict=True)
        line = {"color": _COLOURS[state_of(trial)], "width": 1}
        if trial.number == winner:
            line = {"color": COLOURS[1], "width": 3}
        name = f"trial {trial.number}"
        figure.add_scatter(x=steps, y=scores, name=name, line=line, marker_size=4, mode="lines+markers")
    return figure


def _escaped(trials: list[FrozenTrial]) -> optuna.Study:
    """A study of these trials for Optuna's own plots, in which names and choices are safe as labels."""

    def safe_value(value: Param) -> Param:
        return label(value) if isinstance(value, str) else value

    def safe_distribution(distribution: BaseDistribution) -> BaseDistribution:
        if isinstance(distribution, CategoricalDistribution):
            return CategoricalDistribution([*map(safe_value, distribution.choices)])
        return distribution

    study = optuna.create_study(direction="maximize")
    for trial in trials:
        params = {label(name): safe_value(value) for name, value in trial.params.items()}
        distributions = {label(name): safe_distribution(each) for name, each in trial.distributions.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=trial.value))
    return study


def _importances(study: optuna.Study) -> dict[str, float]:
    """The importance of each parameter that varies, largest first.

    They are by fANOVA, which is steadier than Optuna's default on a few dozen trials.
    """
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
