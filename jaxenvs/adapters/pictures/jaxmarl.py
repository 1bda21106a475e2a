"""Pictures of JaxMARL's envs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.adapters.pictures import cells

_SIZE = 256, 256


def particles(positions: np.ndarray, radii: np.ndarray, agents: int) -> np.ndarray:
    """MPE's agents, which are the first entities, under its landmarks."""
    canvas = drawing.Canvas(_SIZE, span=3.0)
    for number, ((x, y), radius) in enumerate(zip(positions, radii, strict=True)):
        canvas.disc((x, y), radius, drawing.BLUE if number < agents else drawing.INK)
    return canvas.pixels()


def battle(positions: np.ndarray, health: np.ndarray, allies: int, width: float) -> np.ndarray:
    """SMAX's living units, each filled as far as it has health."""
    canvas = drawing.Canvas(_SIZE, span=width, centre=(width / 2, width / 2))
    for number, ((x, y), share) in enumerate(zip(positions, health, strict=True)):
        if share > 0:
            canvas.disc((x, y), width / 40, drawing.MIST)
            canvas.disc((x, y), width / 40 * share**0.5, drawing.BLUE if number < allies else drawing.RED)
    return canvas.pixels()


def kitchen(env: Any, state: Any) -> np.ndarray:
    """Overcooked as its first cook observes it, with a colour for each of the layers."""
    layers = env.get_obs(jax.tree.map(jnp.asarray, state))[env.agents[0]]
    return cells.channels(np.asarray(layers)[..., ::-1])  # The cooks' layers come first, and are to lie on top.
