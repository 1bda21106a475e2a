"""Pictures of Craftax, from its own tiles. Its renderer would first spend a minute on building a cache of textures."""

import functools
import importlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

_TILE = 16
_REACH = 7  # cells shown on each side of the player
_PLAYER = {1: "player-left", 2: "player-right", 3: "player-up", 4: "player-down"}
_CREATURES = {
    "cows": "cow",
    "passive_mobs": "cow",
    "zombies": "zombie",
    "melee_mobs": "zombie",
    "skeletons": "skeleton",
    "ranged_mobs": "skeleton",
}
"""The tile of each group of creatures in a state. The full game's deeper floors borrow those of the first."""


def draw(state: Any) -> np.ndarray:
    """The blocks and creatures around the player, in Craftax or Craftax-Classic."""
    game = type(state).__module__.rpartition(".craftax_state")[0].removesuffix(".envs")
    blocks = importlib.import_module(f"{game}.constants").BlockType

    def on_this_floor(value: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[state.player_level], value) if hasattr(state, "player_level") else value

    image = Image.new("RGB", ((2 * _REACH + 1) * _TILE,) * 2)

    def put(name: str, cell: Any) -> None:
        row, column = (np.asarray(cell) - state.player_position + _REACH).tolist()
        tile = _tile(game, name)
        image.paste(tile, (column * _TILE, row * _TILE), tile)

    floor = on_this_floor(state.map)
    cells = np.argwhere(np.ones_like(floor))
    for cell in cells[np.abs(cells - state.player_position).max(1) <= _REACH]:
        put(blocks(floor[tuple(cell)]).name.lower(), cell)
    for group, name in _CREATURES.items():
        if hasattr(state, group):
            creatures = on_this_floor(getattr(state, group))
            for cell in creatures.position[creatures.mask]:
                put(name, cell)
    put(_PLAYER.get(int(state.player_direction), "player-down"), state.player_position)
    return np.array(image)


@functools.cache
def _tile(game: str, name: str) -> Image.Image:
    """One of the game's tiles, or a grey square if none has that name."""
    path = Path(importlib.import_module(f"{game}.constants").__file__ or "").parent / "assets" / f"{name}.png"
    if not path.exists():
        return Image.new("RGBA", (_TILE, _TILE), "grey")
    with Image.open(path) as tile:
        return tile.convert("RGBA").resize((_TILE, _TILE))
