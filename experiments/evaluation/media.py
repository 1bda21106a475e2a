"""Animations of a policy at play."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from tandemrl.experiments.storage.atomic import replacing


def write_gif(path: Path, frames: Iterable[np.ndarray]) -> None:
    """Saves RGB arrays as a looping GIF of about four seconds."""
    images = [Image.fromarray(frame).quantize(64, Image.Quantize.FASTOCTREE) for frame in frames]
    milliseconds = min(max(4000 // len(images), 60), 200)
    with replacing(path) as scratch:
        images[0].save(
            scratch, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0, optimize=False
        )
