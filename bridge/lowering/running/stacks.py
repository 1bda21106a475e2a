"""Lays the members' replay memories side by side, so that one program can read all of them without a copy."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from tandemrl.bridge.interop.dlpack import ALIGNMENT
from tandemrl.bridge.lowering.capture.torch_compat import storage_id
from tandemrl.bridge.lowering.recording.recording import Recording

_homes: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, int]] = weakref.WeakKeyDictionary()
"""For the memory of each table that has been moved, its stack and its place there."""


def stacked_tables(recordings: Sequence[Recording], index: int) -> tuple[Tensor, Tensor]:
    """The stack in which each recording's `fixed[index]` lies, and their places. Tables that lie apart are moved."""
    tables = [recording.fixed[index] for recording in recordings]
    homes = [_homes.get(table.untyped_storage()) for table in tables]
    if not all(home and homes[0] and home[0] is homes[0][0] for home in homes):
        rows, *row = tables[0].shape
        stack = tables[0].new_empty(len(tables), rows + -rows % ALIGNMENT, *row)  # Each can be shared by itself too.
        memories: dict[int, torch.UntypedStorage] = {}  # Members may share a table that they only read.
        for place, (recording, table) in enumerate(zip(recordings, tables, strict=True)):
            storage = storage_id(table)
            if storage not in memories:
                # A view would have the whole stack as its storage, and `torch.save` of it would write them all.
                memories[storage] = torch.from_dlpack(stack[place, :rows]).untyped_storage()
                _homes[memories[storage]] = stack, place
            for proxy in recording.proxies.values():
                proxy.rehouse(storage, memories[storage])
            table.set_(memories[storage], 0, table.shape, table.stride())
        if stack.is_cuda:
            torch.cuda.empty_cache()  # or the tables' former memory would stay out of JAX's reach
    found = [_homes[table.untyped_storage()] for table in tables]
    return found[0][0], torch.tensor([place for _, place in found], dtype=torch.int32, device="cpu")
