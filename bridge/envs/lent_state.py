"""The state of JAX envs as torch tensors, in which a jitted function that collects can carry it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from tandemrl.bridge.envs.program import EnvProgram, ProgramState
from tandemrl.bridge.interop.dlpack import import_copy
from tandemrl.bridge.interop.packing import torch_dtype

_SIGNED: dict[Any, Any] = {np.dtype(np.uint32): np.dtype(np.int32), np.dtype(np.uint16): np.dtype(np.int16)}
"""Torch has few ops for these unsigned dtypes, so their bits are kept in signed tensors."""


class LentState:
    """One lasting tensor for each array of a `ProgramState`.

    Attributes:
        is_current: Whether the tensors hold the envs' present state.
        is_ahead: Whether only they do.
    """

    def __init__(self, program: EnvProgram, device: torch.device) -> None:
        self._program = program
        with torch.inference_mode(False):
            self.tensors = [
                torch.zeros(struct.shape, dtype=torch_dtype(_SIGNED.get(struct.dtype, struct.dtype)), device=device)
                for struct in jax.tree.leaves(program.state_structs)
            ]
        self.is_current = False
        self.is_ahead = False

    @functools.cached_property
    def tree(self) -> Any:
        """The tensors as a `ProgramState`."""
        return jax.tree.unflatten(jax.tree.structure(self._program.state_structs), self.tensors)

    def fill(self, state: Any) -> None:
        """Takes on a `ProgramState` of tensors."""
        for target, source in zip(self.tensors, jax.tree.leaves(state), strict=True):
            target.copy_(source.view(target.dtype))
        self.is_current = True

    def arrays(self) -> ProgramState:
        """A copy of the state, as NumPy arrays."""
        leaves, structure = jax.tree.flatten(self._program.state_structs)
        copies = (np.asarray(import_copy(tensor.cpu())) for tensor in self.tensors)
        return jax.tree.unflatten(structure, [x.view(like.dtype) for x, like in zip(copies, leaves, strict=True)])


def as_state(program: EnvProgram, arrays: Sequence[jax.Array]) -> ProgramState:
    """Inside a program, the state that the values of `LentState.tensors` stand for."""
    leaves, structure = jax.tree.flatten(program.state_structs)
    return jax.tree.unflatten(structure, [_bits(x, like.dtype) for x, like in zip(arrays, leaves, strict=True)])


def as_lent(state: ProgramState) -> list[jax.Array]:
    """The inverse of `as_state`."""
    return [_bits(x, _SIGNED.get(x.dtype, x.dtype)) for x in map(jnp.asarray, jax.tree.leaves(state))]


def _bits(array: jax.Array, dtype: np.dtype) -> jax.Array:
    return array if array.dtype == dtype else lax.bitcast_convert_type(array, dtype)
