"""The learning curve and the GIF."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tandemrl.experiments.config.agent_files import read_toml
from tandemrl.experiments.storage.metrics import RETURN, read_rows
from tandemrl.experiments.storage.run_folder import CONFIG, CURVE, METRICS, replacing


def save_curve(folder: Path) -> None:
    config = read_toml(folder / CONFIG)
    title = f"{Path(config['agent']).stem} on {config['env_id']}, seed {config['seed']}"
    with replacing(folder / CURVE) as scratch:
        scratch.write_bytes(draw_curve(read_rows(folder / METRICS), title))


def draw_curve(rows: list[dict[str, Any]], title: str) -> bytes:
    """A PNG of the return against steps."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4), dpi=100)
    axes = figure.add_axes((0.11, 0.13, 0.86, 0.78))
    for name, label, style in ((RETURN, "training", ".-"), ("eval/mean", "final greedy evaluation", "o")):
        points = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
        axes.plot([x for x, _ in points], [y for _, y in points], style, ms=3 if name == RETURN else 7, label=label)
    axes.set(xlabel="env steps", ylabel="episode return")
    axes.set_title(title, parse_math=False)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.legend()
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


def write_gif(path: Path, frames: Iterable[Any]) -> None:
    """Saves RGB arrays as an animation."""
    from PIL import Image

    images = [Image.fromarray(frame).quantize(64, Image.Quantize.FASTOCTREE) for frame in frames]
    milliseconds = min(max(4000 // len(images), 60), 200)
    with replacing(path) as scratch:
        images[0].save(
            scratch, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0, optimize=False
        )
