"""Pictures of pgx's games, from the SVG that it draws."""

import importlib
import importlib.util
import io
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from PIL import Image

from tandemrl.jaxenvs.adapters.pictures import cells

_WIDTH = 320
_FONT = "DejaVu Sans"  # matplotlib brings it, so there is text on a machine that has no fonts


def can_draw(name: str) -> bool:
    """Whether the game `name` can be drawn with the packages that are installed."""
    return name.startswith("minatar") or importlib.util.find_spec("resvg_py") is not None


def draw(position: Any) -> np.ndarray:
    """The picture of one of pgx's states."""
    if position.env_id.startswith("minatar"):  # pgx draws these with pyplot
        return cells.channels(position.observation)
    png = importlib.import_module("resvg_py").svg_to_bytes(
        position.to_svg(color_theme="light"),
        width=_WIDTH,
        background="white",
        font_files=[str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))],
        **dict.fromkeys(("font_family", "serif_family", "sans_serif_family", "monospace_family"), _FONT),
    )
    with Image.open(io.BytesIO(png)) as image:
        return np.array(image.convert("RGB"))
