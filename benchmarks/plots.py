"""The manual's pictures of measured figures."""

from collections.abc import Sequence
from pathlib import Path

from comparison_tables import peer_title, times_cell, work_title
from guide_tables import PUBLISHED_DQN
from matplotlib.figure import Figure
from records import Entry, Records

from tandemrl.experiments.bench import report as bench_report


def ratios(records: Records, entries: Sequence[Entry], path: Path) -> None:
    """Draw a bar for each ratio, on a log scale that starts from 1."""
    shown = [entry for entry in reversed(entries) if entry.figures["times"]]
    figure = Figure(figsize=(10, 1.4 + 0.34 * len(shown)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(shown)), [entry.figures["times"] - 1 for entry in shown], left=1)
    axes.set_yticks(range(len(shown)), [f"{work_title(entry)} / {peer_title(entry)}" for entry in shown])
    for y, entry in enumerate(shown):
        end = max(entry.figures["times"], 1)
        axes.annotate(times_cell(records, entry), (end, y), xytext=(5, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.margins(x=0.12, y=0.01)
    axes.set_xlabel("Times faster than the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def throughput(entries: Sequence[Entry], path: Path) -> None:
    """Draw the plot of `tandemrl bench` from a throughput table."""
    points = [
        {
            "env_id": entry.row["env"],
            "num_envs": int(entry.row["envs"]),
            "policy": entry.row["policy"] != "no policy",
            "side": side,
            "rate": point["rate"] * 1e3,
        }
        for entry in entries
        for side, point in entry.figures.items()
    ]
    bench_report.plot({"points": points}, path)


def learning_curves(entries: Sequence[Entry], path: Path) -> None:
    """Draw each seed's training return, in one panel for each MinAtar game."""
    figure = Figure(figsize=(max(2.4 * len(entries), 4.5), 2.6), layout="constrained")
    for axes, entry in zip(figure.subplots(1, len(entries), squeeze=False)[0], entries, strict=True):
        game = entry.row["game"]
        for run in entry.runs:
            steps, returns = zip(*run["curve"], strict=True)
            axes.plot([step / 1e6 for step in steps], returns, linewidth=1, label=f"seed {run['seed']}")
        axes.axhline(PUBLISHED_DQN[game], color="0.3", linestyle="--", linewidth=1, label="published DQN")
        axes.set(title=game, xlabel="million frames", xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("training return")
    figure.axes[0].legend(fontsize="x-small", loc="lower right")
    figure.savefig(path, dpi=100)


def seeds(curves: Sequence[Sequence[tuple[int, float]]], path: Path) -> None:
    """Draw the training return of every seed of a population."""
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for curve in curves:
        axes.plot(*zip(*curve, strict=True), linewidth=0.8, alpha=0.6)
    title = f"{len(curves)} seeds of PPO on CartPole, trained as one program"
    axes.set(title=title, xlabel="steps of each seed", ylabel="training return", xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
