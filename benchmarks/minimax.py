"""A perfect player of tic-tac-toe."""

import functools

import torch
from torch import Tensor

_LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]


@functools.cache
def move_values(own: frozenset[int], other: frozenset[int]) -> tuple[int, ...]:
    """For each cell, 1, 0 or -1 if taking it wins, draws or loses against perfect play, and -2 if it is taken."""

    def value(cell: int) -> int:
        if any(line <= own | {cell} for line in _LINES):
            return 1
        return -max(move_values(other, own | {cell})) if len(own | other) < 8 else 0

    return tuple(-2 if cell in own | other else value(cell) for cell in range(9))


def minimax(obs: dict[str, Tensor]) -> Tensor:
    """A policy for pgx's tic-tac-toe, which draws each move from the best ones."""
    boards = obs["observation"].flatten(1, 2).transpose(1, 2).tolist()
    cells = ([frozenset(cell for cell in range(9) if side[cell]) for side in board] for board in boards)
    values = torch.tensor([move_values(*sides) for sides in cells])
    return (values + torch.rand(values.shape) / 2).argmax(1)
