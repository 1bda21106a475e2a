"""Reads the state of JAX envs back from the tensors of their `state_dict`."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.envs.program import EnvProgram, ProgramState
from tandemrl.bridge.interop.dlpack import to_jax
from tandemrl.jaxenvs.keys import far_from


def restored(program: EnvProgram, tensors: Sequence[Tensor]) -> ProgramState:
    """The state that these tensors are the leaves of, as NumPy arrays."""
    expected, structure = jax.tree.flatten(program.state_structs)
    arrays = [np.asarray(to_jax(tensor.cpu(), copy=True)) for tensor in tensors]
    batched = program.batched
    if _forms(arrays) != _forms(expected) and batched.hints.costly_reset:
        arrays = _from_format_1(arrays, jax.tree.leaves(batched.kept))
    if _forms(arrays) != _forms(expected):
        raise InputError(f"This state was not saved from {batched.copies} envs of {type(batched.env).__name__}.")
    return jax.tree.unflatten(structure, arrays)


def _from_format_1(saved: list[np.ndarray], kept: list[bool]) -> list[np.ndarray]:
    """Format version 1 may hold a costly env's state with all its scratch leaves, and with no stream for starts."""
    own, rest = saved[: len(kept)], saved[len(kept) :]
    if _forms(rest[2:3]) != [((2,), np.uint32)]:  # It has no stream where that format has one.
        return saved
    returns, lengths, stream, *others = rest
    return [*itertools.compress(own, kept), returns, lengths, stream, far_from(stream), *others]


def _forms(arrays: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [(array.shape, array.dtype) for array in arrays]
