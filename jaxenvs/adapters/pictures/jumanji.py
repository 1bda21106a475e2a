"""Pictures of Jumanji's envs. Its viewers draw most, on a figure that pyplot does not know of and cannot show."""

import copy
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from tandemrl.jaxenvs.adapters.pictures.jumanji_boards import DRAWINGS

_SIDE = 360
_VIEWERS = ("_viewer", "_env_viewer", "viewer")  # the names under which an env keeps its viewer


def draw(env: Any, state: Any) -> np.ndarray:
    """The picture of one of `env`'s states."""
    kind = type(env).__name__
    if kind in DRAWINGS:
        return DRAWINGS[kind](state)
    name = next(name for name in _VIEWERS if hasattr(env, name))
    viewer = copy.copy(getattr(env, name))
    figure = Figure(viewer.figure_size, dpi=_SIDE / max(viewer.figure_size))
    canvas = FigureCanvasAgg(figure)
    figure.subplots_adjust(0.06, 0.06, 0.94, 0.94)
    axes = figure.add_subplot(projection="3d" if kind == "BinPack" else None)
    if kind == "SearchAndRescue":  # Its viewer sets the limits where it would have made the figure.
        axes.set(xlim=(0, viewer.env_size[0]), ylim=(0, viewer.env_size[1]), xticks=[], yticks=[])
    vars(viewer).update(
        _get_fig_ax=lambda *args, **kwargs: (figure, axes), _clear_display=lambda: None, _display=lambda figure: None
    )
    env = copy.copy(env)
    setattr(env, name, viewer)
    env.render(state)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
