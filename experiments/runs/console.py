"""The words in which a run reports its scores, its closing summary and how to go on."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tandemrl._errors import counted
from tandemrl.experiments.config.settings import RANDOM_PLAY, Settings
from tandemrl.experiments.config.user_modules import code_named
from tandemrl.experiments.runs import torchrun
from tandemrl.experiments.runs.output import quietly as quietly
from tandemrl.experiments.runs.output import say as say
from tandemrl.jaxenvs.registry import registered

_MOST_INFOS = 5


def describe_scores(summary: dict[str, Any]) -> str:
    """One line on an evaluation, from the "eval" entry of result.json."""
    epsilon = summary["epsilon"]
    episodes = counted(summary["episodes"], "episode" if epsilon else "greedy episode")
    episodes += {0: "", 1: " of random play"}.get(epsilon, f" at epsilon {epsilon:g}")
    capped = f"; {summary['capped']} cut off at {summary['max_steps']:,} steps" if summary["capped"] else ""
    details = f"mean length {summary['mean_length']:.1f}, {summary['terminated']:.0%} terminated{capped}"
    if opponent := summary.get("opponent"):
        episodes += f" against {'random play' if opponent == RANDOM_PLAY else shown(Path(opponent))}"
        details = ", ".join(f"{name} {summary[name]:,}" for name in ("wins", "draws", "losses")) + capped
    return f"return {summary['mean']:.2f} +/- {summary['std']:.2f} over {episodes} ({details})"


def describe_info(summary: dict[str, Any]) -> str:
    """The first few of an evaluation's figures from the env's info, with any success flag in front."""
    figures = {name: value for name, value in summary.get("info", {}).items() if value is not None}
    names = sorted(figures, key=lambda name: "success" not in name)
    words = [f"{name} {figures[name]:.4g}" for name in names[:_MOST_INFOS]]
    return ", ".join(words) + (f", and {len(names) - len(words)} more" if len(names) > len(words) else "")


def describe_result(result: dict[str, Any], folder: Path) -> str:
    """The closing summary of a run, from its result.json."""
    timing = result["timing"] | {"other": max(result["seconds"] - sum(result["timing"].values()), 0.0)}
    parts = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in timing.items())
    lines = [f"Evaluation  {describe_scores(result['eval'])}"]
    if info := describe_info(result["eval"]):
        lines.append(f"Env info    {info}")
    if best := result.get("best"):
        fresh = f"return {best['eval']['mean']:.2f} +/- {best['eval']['std']:.2f} on the final episodes"
        lines.append(f"Best        step {best['step']:,}: {fresh}, {best['selected']['mean']:.2f} when it was chosen")
    lines += [
        f"Work        {counted(result['steps'], 'step')}, {counted(result['updates'], 'update')}",
        f"Time        {result['seconds']:.1f} s: {parts}",
        f"Run folder  {shown(folder)}",
        *mlflow_lines(result["mlflow_run_id"]),
    ]
    return "\n".join(lines)


def mlflow_lines(run_id: str | None) -> list[str]:
    """The line of a summary that points to its MLflow run, or no line if there is no such run."""
    return [f"MLflow      run {run_id} (see it with `tandemrl ui`)"] if run_id else []


def resume_command(folder: Path, settings: Settings) -> str:
    """The shell command that continues the run in `folder`, or the Python call if a shell would not know its env."""
    names_code = code_named(settings.record())
    if registered(settings.run.env_id) or registered(settings.run.evaluation_env.env_id):
        return f"tandemrl.resume({shown(folder)!r}{', trust_code=True' if names_code else ''})"
    trust = " --trust-code" if names_code else ""
    size = torchrun.world_size()
    program = f"torchrun --nproc-per-node {size} -m tandemrl" if size > 1 else "tandemrl"
    return f"{program} resume {shlex.quote(shown(folder))}{trust}"


def spread(scores: Sequence[float]) -> str:
    """The scores' mean and, if there are several, their sample standard deviation."""
    mean = f"{np.mean(scores):.4g}"
    return f"{mean} +/- {np.std(scores, ddof=1):.3g}" if len(scores) > 1 else mean


def shown(path: Path) -> str:
    """`path` as short as it can be typed: from the working folder, if it lies in that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """A table as text, with its columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
