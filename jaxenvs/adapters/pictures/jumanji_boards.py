"""Plain pictures of those Jumanji envs whose own viewers are too slow for an animation."""

import colorsys
from collections.abc import Callable
from typing import Any

import numpy as np

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.adapters.pictures.cells import cells

_CUBE_FACES = ((0, 1), (1, 1), (1, 2), (1, 3), (1, 0), (2, 1))  # where up, front, right, back, left and down unfold to
_STICKERS = ((255, 255, 255), drawing.GREEN, drawing.RED, drawing.BLUE, drawing.ORANGE, drawing.GOLD)


def _hue(index: int, saturation: float = 0.7) -> drawing.Color:
    """A colour for any index. Steps of the golden ratio keep neighbouring indices far apart."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618 % 1, saturation, 0.9))
    return red, green, blue


def _pieces(grid: np.ndarray) -> np.ndarray:
    """A grid in which 0 is empty and any other number is a piece."""
    return cells(grid, [drawing.PAPER, *map(_hue, range(grid.max()))])


def _tetris(state: Any) -> np.ndarray:
    well = state.grid_padded[:-3, :-3]
    above = np.zeros((4, well.shape[1]), int)
    above[:, :4] = state.new_tetromino * (well.max() + 1)
    return _pieces(np.concatenate([above, well]))


def _connector(state: Any) -> np.ndarray:
    # Each agent has three values in a row: its path, its head and its target.
    colours = [_hue(agent, saturation) for agent in range(len(state.agents.id)) for saturation in (0.3, 1.0, 0.65)]
    return cells(state.grid, [drawing.PAPER, *colours])


def _rubiks_cube(state: Any) -> np.ndarray:
    size = state.cube.shape[-1]
    net = np.zeros((3 * (size + 1) + 1, 4 * (size + 1) + 1), int)
    for face, place in zip(state.cube, _CUBE_FACES, strict=True):
        row, column = 1 + (size + 1) * np.array(place)
        net[row : row + size, column : column + size] = face + 1
    return cells(net, [drawing.INK, *_STICKERS])


def _maze(state: Any) -> np.ndarray:
    ids = state.walls.astype(int)
    ids[tuple(state.target_position)] = 2
    ids[tuple(state.agent_position)] = 3
    return cells(ids, [drawing.PAPER, drawing.INK, drawing.GREEN, drawing.BLUE])


def _pac_man(state: Any) -> np.ndarray:
    ids = state.grid.astype(int)
    for id, places in enumerate((state.pellet_locations, state.power_up_locations, state.ghost_locations), start=2):
        columns, rows = places[places.any(1)].T  # What has been eaten is moved to (0, 0).
        ids[rows, columns] = id
    ids[state.player_locations.x, state.player_locations.y] = 5
    ghosts = drawing.GREEN if state.frightened_state_time > 0 else drawing.RED
    return cells(ids, [drawing.BLUE, (0, 0, 0), (90, 90, 90), drawing.PAPER, ghosts, drawing.GOLD])


def _job_shop(state: Any) -> np.ndarray:
    """A Gantt chart: a row for each machine, with time running to the right."""
    machines = len(state.machines_job_ids)
    horizon = max(2 * state.ops_durations.clip(0).sum() / machines, (state.scheduled_times + state.ops_durations).max())
    canvas = drawing.Canvas((360, 240), span=1.05 * horizon, centre=(horizon / 2, 0))
    height = 0.65 * horizon / machines
    for job, operation in np.argwhere(state.scheduled_times >= 0):
        start, duration = state.scheduled_times[job, operation], state.ops_durations[job, operation]
        row = (machines - 1) / 2 - state.ops_machine_ids[job, operation]
        canvas.box((start + duration / 2, row * height), duration, 0.85 * height, _hue(job))
    return canvas.pixels()


def _graph(edges: np.ndarray, fills: np.ndarray, rims: np.ndarray) -> np.ndarray:
    """A graph with its nodes on a circle. A node's fill and rim are each the index of a colour, or -1 for none."""
    angles = np.linspace(0, 2 * np.pi, len(edges), endpoint=False)
    places = list(zip(np.sin(angles), np.cos(angles), strict=True))
    canvas = drawing.Canvas((320, 320), span=2.3)
    for first, second in np.argwhere(np.triu(edges)):
        canvas.line(places[first], places[second], 0.008, drawing.MIST)
    for place, fill, rim in zip(places, fills, rims, strict=True):
        canvas.disc(place, 0.08, _hue(rim) if rim >= 0 else drawing.INK)
        canvas.disc(place, 0.055, _hue(fill) if fill >= 0 else drawing.PAPER)
    return canvas.pixels()


def _spanning_trees(state: Any) -> np.ndarray:
    """A node's rim shows the agent that has to reach it, and its fill one that has."""
    reached = state.connected_nodes_index >= 0
    return _graph(state.adj_matrix, np.where(reached.any(0), reached.argmax(0), -1), state.node_types)


DRAWINGS: dict[str, Callable[[Any], np.ndarray]] = {
    "Connector": _connector,
    "FlatPack": lambda state: _pieces(state.grid),
    "GraphColoring": lambda state: _graph(state.adj_matrix, state.colors, state.colors),
    "JobShop": _job_shop,
    "MMST": _spanning_trees,
    "Maze": _maze,
    "PacMan": _pac_man,
    "RubiksCube": _rubiks_cube,
    "Tetris": _tetris,
}
"""How to draw a state of each of these classes."""
