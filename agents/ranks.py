"""What the processes of one data-parallel run, its ranks, exchange. With one rank, nothing is sent or changed.

Every rank must call the same functions in the same order, since each call waits for all the others.
"""

import io
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

rank = 0
"""This process's number, from 0."""
size = 1
"""The number of ranks.

The command line sets this and `rank` under torchrun. A process group that the user made for other work does not count.
"""


def average_over_ranks(tensors: list[Tensor]) -> None:
    """Replaces each tensor's values by their mean over the ranks. All travel in one message."""
    if size == 1:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.all_reduce(flat)
    means = (flat / size).split([tensor.numel() for tensor in tensors])
    for tensor, values in zip(tensors, means, strict=True):
        tensor.copy_(values.view(tensor.shape))


def mean(values: dict[str, float]) -> dict[str, float]:
    """The mean of each value over the ranks."""
    if size == 1:
        return values
    numbers = torch.tensor(list(values.values()), dtype=torch.float64)
    average_over_ranks([numbers])
    return dict(zip(values, numbers.tolist(), strict=True))


def largest(*numbers: int) -> list[int]:
    """The maximum of each number over the ranks, which lets them all take the same decision."""
    if size == 1:
        return list(numbers)
    maxima = torch.tensor(numbers, dtype=torch.int64)
    dist.all_reduce(maxima, dist.ReduceOp.MAX)
    return maxima.tolist()


def joined(rows: Tensor) -> Tensor:
    """Every rank's rows, concatenated in the order of the ranks."""
    if size == 1:
        return rows
    parts = [torch.empty_like(rows) for _ in range(size)]
    dist.all_gather(parts, rows.contiguous())
    return torch.cat(parts)


def gathered(value: Any) -> list[Any]:
    """A list of every rank's value, on rank 0. Any other rank gets a list of its own value alone."""
    if size == 1:
        return [value]
    file = io.BytesIO()
    torch.save(value, file)  # A plain pickle cannot bring back the uint32 tensors of the envs' random stream.
    files: list[Any] = [None] * size
    dist.gather_object(file.getvalue(), files if rank == 0 else None)
    if rank != 0:
        return [value]
    return [value, *(torch.load(io.BytesIO(data), "cpu", weights_only=True) for data in files[1:])]
