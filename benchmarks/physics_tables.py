"""The tables and the curves of the page on training a robot."""

from pathlib import Path

from matplotlib.figure import Figure
from pages import measured_table, number, numbers, versions_sentence
from records import Records


def scores(records: Records) -> str:
    """The CPU presets, on each held-out seed."""
    rows = []
    for entry in records.find("physics-scores"):
        figures = entry.figures
        seeds = f"{entry.runs[0]['seed']} to {entry.runs[-1]['seed']}"
        cells = [seeds, numbers(figures["seeds"], 0), number(figures["steps"], 0), number(figures["minutes"])]
        rows.append((entry, [entry.row["task"], f"`{entry.row['agent']}`", *cells]))
    return measured_table(["Task", "Agent", "Seeds", "Returns", "Steps", "Minutes, at most"], rows)


def speed(records: Records, table: str) -> str:
    """Our PPO beside Brax's."""
    entries = records.find(table)
    rows = []
    for entry in entries:
        figures = entry.figures
        cells = [number(figures["rate"], 0), f"{figures['times']:.2f}×", number(figures["first_round"], 0)]
        rows.append((entry, [*entry.row.values(), *cells]))
    text = measured_table(["Task", "Side", "Steps a second", "Times faster", "Launch to first update, s"], rows)
    return f"{text} {versions_sentence(entries)}" if entries else text


def curves(records: Records, path: Path) -> None:
    """Draw each seed's training return, in one panel for each task."""
    entries = records.find("physics-scores")
    tasks = sorted({entry.row["task"] for entry in entries})
    agents = sorted({entry.row["agent"] for entry in entries})
    if not tasks:
        return
    figure = Figure(figsize=(3.2 * len(tasks), 2.7), layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), squeeze=False, sharey=True)[0], strict=True))
    for entry in entries:
        task, agent = entry.row["task"], entry.row["agent"]
        for place, run in enumerate(entry.runs):
            steps, returns = zip(*run["curve"], strict=True)
            style = {"color": f"C{agents.index(agent)}", "linewidth": 1, "label": None if place else agent}
            panels[task].plot([step / 1e6 for step in steps], returns, **style)
    for task, axes in panels.items():
        axes.set(title=task, xlabel="million steps", xlim=(0, None), ylim=(0, 1000))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize="small", loc="lower right")
    figure.axes[0].set_ylabel("training return")
    figure.savefig(path, dpi=100)
