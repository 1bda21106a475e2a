"""The manual's pictures of measured figures."""

from collections.abc import Sequence
from pathlib import Path

from cases import OURS, TITLES
from guide_tables import PUBLISHED_DQN
from matplotlib.figure import Figure
from records import Entry, Records

_OUR_COLOUR, _PEERS_COLOUR = "#1f77b4", "#b0b0b0"


def pairs(records: Records, path: Path) -> None:
    """Draw our time beside the fastest peer's, for each table of training runs on a CPU."""
    shown = {}
    for name, title in TITLES.items():
        if not name.startswith("gpu-") and (entries := records.find(name)):
            seconds = {entry.row["side"]: entry.figures["wall"]["median"] for entry in entries}
            ours = seconds.get(OURS) or seconds[entries[-1].row["side"]]  # or the last rung
            peer = min((side for side in seconds if not side.startswith((OURS, "`"))), key=seconds.__getitem__)
            shown[title] = ours, peer, seconds[peer]
    figure = Figure(figsize=(8, 0.7 + 0.5 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, (ours, peer, theirs) in enumerate(shown.values()):
        bars = axes.barh([place - 0.19, place + 0.19], [ours, theirs], 0.36, color=[_OUR_COLOUR, _PEERS_COLOUR])
        axes.bar_label(
            bars, [f"{OURS} {ours:.0f} s ({theirs / ours:.1f}× as fast)", f"{peer} {theirs:.0f} s"], padding=4
        )
    axes.set_yticks(range(len(shown)), list(shown))
    axes.invert_yaxis()
    axes.margins(x=0.3, y=0.02)
    axes.set_xlabel("Seconds from launch to exit, on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def learning_curves(entries: Sequence[Entry], path: Path) -> None:
    """Draw each seed's training return, in one panel for each MinAtar game."""
    figure = Figure(figsize=(max(2.4 * len(entries), 4.5), 2.6), layout="constrained")
    for axes, entry in zip(figure.subplots(1, len(entries), squeeze=False)[0], entries, strict=True):
        game = entry.row["game"]
        for run in entry.runs:
            steps, returns = zip(*run["curve"], strict=True)
            axes.plot([step / 1e6 for step in steps], returns, linewidth=1)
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
