"""curve.png: a run's return against its steps."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tandemrl._errors import counted
from tandemrl.experiments.storage import atomic, run_folder
from tandemrl.experiments.storage.metrics import RETURN, Row, read_rows

_SERIES = [  # the metric, its label, its line style and its marker size
    (RETURN, "training", ".-", 3),
    ("eval/mean", "greedy evaluation", "o-", 5),
]


def save_curve(folder: Path) -> None:
    """Draws the run's curve from its metrics file."""
    config = run_folder.read_config(folder)
    title = f"{Path(config['agent']).stem} on {config['env_id']}, seed {config['seed']}"
    with atomic.replacing(folder / run_folder.CURVE) as scratch:
        scratch.write_bytes(draw_curve(read_rows(folder / run_folder.METRICS), title))


def save_curves(parent: Path, folders: list[Path]) -> None:
    """Draws the curves of a population's runs into one picture, in their parent folder."""
    config = run_folder.read_config(folders[0])
    title = f"{Path(config['agent']).stem} on {config['env_id']}, {counted(len(folders), 'seed')}"
    first, *others = (read_rows(folder / run_folder.METRICS) for folder in folders)
    with atomic.replacing(parent / run_folder.CURVE) as scratch:
        scratch.write_bytes(draw_curve(first, title, others))


def draw_curve(rows: list[Row], title: str, others: Sequence[list[Row]] = ()) -> bytes:
    """A PNG of the returns in these rows of metrics, and in those of some other runs."""
    figure = Figure(figsize=(7, 4), dpi=100)
    axes = figure.add_axes((0.11, 0.13, 0.86, 0.78))
    for name, label, style, size in _SERIES:
        points = [(0, math.nan)]  # NaN parts one run's line from the next
        for own in (rows, *others):
            points += [*((row["step"], row[name]) for row in own if row.get(name) is not None), (0, math.nan)]
        opacity = max(0.1, (1 + len(others)) ** -0.5)
        axes.plot(*zip(*points, strict=True), style, markersize=size, label=label, alpha=opacity)
    for row in [row for row in rows if row.get("best/mean") is not None and not others][-1:]:
        axes.plot(row["best/step"], row["best/mean"], "*", markersize=13, label="best policy, on fresh episodes")
    axes.set(xlabel="env steps", ylabel="episode return")
    axes.set_title(title, parse_math=False)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend()
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
