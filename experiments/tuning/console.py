"""What a study prints."""

from pathlib import Path
from typing import Any

from tandemrl.experiments.runs.console import mlflow_lines, shown, spread


def describe_search(summary: dict[str, Any]) -> str:
    states = ", ".join(f"{count} {state}" for state, count in sorted(summary["states"].items()))
    saved = summary["steps_saved"] / max(summary["steps"] + summary["steps_saved"], 1)
    return f"{summary['trials']} trials ({states}), {summary['steps']:,} steps; pruning saved {saved:.0%} of the steps"


def describe_winner(summary: dict[str, Any]) -> str:
    scores = [run["score"] for run in summary["held_out"]]
    if failed := scores.count(None):
        held_out = f"no score, as {failed} of {len(scores)} held-out seeds failed"
    else:
        held_out = f"{summary['metric']} {spread(scores)} on {len(scores)} held-out seeds"
    return f"{held_out} (its own trial scored {summary['search_score']:.4g})"


def describe_study(summary: dict[str, Any], folder: Path) -> str:
    lines = [
        f"Score       {describe_winner(summary)}",
        f"Winner      trial {summary['winner']}: {describe_options(summary['best'])}",
        f"Search      {describe_search(summary)}",
        f"Time        {summary['seconds']:.1f} s",
        f"Study       {shown(folder)}, with report.html, and best.toml for `tandemrl train --config`",
    ]
    return "\n".join(lines + mlflow_lines(summary["mlflow_run_id"]))


def describe_options(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={brief(value)}" for name, value in values.items())


def brief(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
