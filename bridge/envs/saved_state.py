"""Reads the state of JAX envs back from the tensors of their `state_dict`."""

from collections.abc import Sequence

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
    saved = [np.asarray(to_jax(tensor.cpu(), copy=True)) for tensor in tensors]
    for arrays in (saved, _from_format_1(program, saved)):
        if [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in expected]:
            return jax.tree.unflatten(structure, arrays)
    batched = program.batched
    raise InputError(f"This state was not saved from {batched.num_envs} envs of {type(batched.env).__name__}.")


def _from_format_1(program: EnvProgram, saved: list[np.ndarray]) -> list[np.ndarray]:
    """Format version 1 may hold a costly env's state with all its scratch leaves, and with no stream for starts."""
    kept = jax.tree.leaves(program.batched.kept)
    own, totals, (stream, *rest) = saved[: len(kept)], saved[len(kept) :][:2], saved[len(kept) + 2 :] or [np.zeros(0)]
    if not program.batched.hints.costly_reset or (stream.shape, stream.dtype) != ((2,), np.uint32):
        return []
    return [*(x for x, keep in zip(own, kept, strict=True) if keep), *totals, stream, far_from(stream), *rest]
