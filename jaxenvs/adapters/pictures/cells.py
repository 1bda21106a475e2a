"""Pictures of boards whose cells are plain squares of colour."""

from collections.abc import Sequence

import numpy as np

from tandemrl.jaxenvs import drawing

_SIDE = 256
_CHANNEL_COLOURS = (
    drawing.BLUE,
    drawing.RED,
    drawing.MIST,
    drawing.GOLD,
    drawing.GREEN,
    drawing.ORANGE,
    drawing.INK,
    (128, 90, 213),
    (56, 178, 172),
    (213, 63, 140),
)


def cells(ids: np.ndarray, colours: Sequence[drawing.Color]) -> np.ndarray:
    """A board of `ids`, each of which is an index into `colours`."""
    return enlarged(np.array(colours, np.uint8)[np.asarray(ids, int)])


def channels(board: np.ndarray) -> np.ndarray:
    """A board with one channel for each kind of thing, as MinAtar's are. Later channels cover earlier ones."""
    present = np.atleast_3d(np.asarray(board)) > 0
    colours = np.arange(present.shape[-1]) % len(_CHANNEL_COLOURS) + 1
    ids = np.zeros(present.shape[:2], int)
    for channel, colour in enumerate(colours):
        ids[present[..., channel]] = colour
    return cells(ids, (drawing.PAPER, *_CHANNEL_COLOURS))


def enlarged(image: np.ndarray) -> np.ndarray:
    """A small image, with each pixel repeated until it is about 256 pixels across."""
    times = max(1, _SIDE // max(image.shape[:2]))
    return image.repeat(times, 0).repeat(times, 1)
