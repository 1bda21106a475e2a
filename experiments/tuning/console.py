"""What a study prints. A `summary` is what study.json holds."""

import warnings
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from tandemrl._errors import counted
from tandemrl.experiments.runs.console import mlflow_lines, shown, spread
from tandemrl.experiments.runs.output import say
from tandemrl.experiments.tuning.settings import StudySettings
from tandemrl.experiments.tuning.space import Values
from tandemrl.experiments.tuning.trials import curve_of, state_of

StudySummary = dict[str, Any]


def print_progress(text: str, settings: StudySettings, *, failed: bool) -> None:
    """Prints a line on how a run has ended. Under `--quiet` only a failure is shown, as a warning."""
    if failed and settings.base.run.quiet:
        warnings.warn(text, stacklevel=1)
    else:
        say(text)


def print_trial(trial: FrozenTrial, settings: StudySettings) -> None:
    """Prints how a trial has ended, and its options."""
    ending = trial.user_attrs.get("note")
    if not ending:
        step, objective = curve_of(trial)[-1]
        ending = f"{objective:.4g} at step {step:,}"
    options = describe_options(trial.user_attrs["options"])
    line = f"Trial {trial.number:<4}{state_of(trial).lower():<10}{ending}  {options}"
    print_progress(line, settings, failed=trial.state == TrialState.FAIL)


def describe_search(summary: StudySummary) -> str:
    """The search's trials and steps, and what pruning saved."""
    states = ", ".join(f"{count} {state}" for state, count in sorted(summary["states"].items()) if state != "lost")
    if lost := summary["states"].get("lost"):
        states += f"; {lost} more cut off and begun again"
    saved = summary["steps_saved"] / max(summary["steps"] + summary["steps_saved"], 1)
    pruning = f"; pruning saved {saved:.0%} of the steps" if round(saved, 2) else ""
    return f"{counted(summary['trials'], 'trial')} ({states}), {counted(summary['steps'], 'step')}{pruning}"


def describe_winner(summary: StudySummary) -> str:
    """The winner's score on the held-out seeds, beside its score in the search."""
    scores = [run["score"] for run in summary["held_out"]]
    seeds = counted(len(scores), "held-out seed")
    if None in scores:
        held_out = f"no score, as {scores.count(None)} of {seeds} failed"
    else:
        held_out = f"{summary['metric']} {spread(scores)} on {seeds}"
    return f"{held_out} (its own trial scored {summary['search_score']:.4g})"


def describe_study(summary: StudySummary, folder: Path) -> str:
    """The closing summary of a study."""
    lines = [
        f"Score       {describe_winner(summary)}",
        f"Winner      trial {summary['winner']}: {describe_options(summary['best'])}",
        f"Search      {describe_search(summary)}",
        f"Time        {summary['seconds']:.1f} s",
        f"Study       {shown(folder)}, with report.html, and best.toml for `tandemrl train --config`",
    ]
    return "\n".join(lines + mlflow_lines(summary["mlflow_run_id"]))


def describe_options(values: Values) -> str:
    """Options as NAME=VALUE pairs."""
    return " ".join(f"{name}={brief(value)}" for name, value in values.items())


def brief(value: object) -> str:
    """An option's value, with a float cut to three digits."""
    return f"{value:.3g}" if isinstance(value, float) else str(value)
