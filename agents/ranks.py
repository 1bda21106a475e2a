"""Data-parallel training: what the ranks of one run exchange. In a single process, each of these changes nothing."""

import io
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

rank, size = 0, 1
"""Set by the command line under torchrun. A process group that the user has made for other work does not count."""


def average(tensors: list[Tensor]) -> None:
    """In place, and in one message."""
    if size > 1:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, part in zip(tensors, (flat / size).split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def mean(values: dict[str, float]) -> dict[str, float]:
    if size == 1:
        return values
    average([numbers := torch.tensor(list(values.values()), dtype=torch.float64)])
    return dict(zip(values, numbers.tolist(), strict=True))


def largest(*numbers: int) -> list[int]:
    """So that all ranks take a decision together."""
    if size == 1:
        return list(numbers)
    dist.all_reduce(own := torch.tensor(numbers, dtype=torch.int64), dist.ReduceOp.MAX)
    return own.tolist()


def joined(rows: Tensor) -> Tensor:
    """Every rank's rows, one after another."""
    if size == 1:
        return rows
    dist.all_gather(parts := [torch.empty_like(rows) for _ in range(size)], rows.contiguous())
    return torch.cat(parts)


def gathered(value: Any) -> list[Any]:
    """Every rank's value on rank 0, and its own on any other."""
    if size == 1:
        return [value]
    torch.save(value, file := io.BytesIO())  # A plain pickle cannot bring back the uint32 of the envs' random stream.
    files: list[Any] = [None] * size
    dist.gather_object(file.getvalue(), files if rank == 0 else None)
    return [value, *(torch.load(io.BytesIO(data), "cpu", weights_only=True) for data in files[1:] if data)]
