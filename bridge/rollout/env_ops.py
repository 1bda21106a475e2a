"""The envs as ops of a recorded function, and the lasting tensors in which that function has their state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.envs.lent_state import LentState, as_lent, as_state
from tandemrl.bridge.envs.program import EnvProgram, Shelf
from tandemrl.bridge.interop.dlpack import fresh
from tandemrl.bridge.interop.packing import torch_dtype
from tandemrl.bridge.interop.stock import Source
from tandemrl.bridge.lowering.capture.counterparts import Counterparts
from tandemrl.bridge.lowering.capture.nesting import Nest, Proxy, untraced
from tandemrl.bridge.lowering.graph import Foreign
from tandemrl.bridge.rollout.policy import Memory


class EnvProxy(Proxy):
    """The envs' `LentState`, which all the functions that use these envs share."""

    def __init__(self, envs: JaxVectorEnv) -> None:
        self._envs = envs
        self.state = envs.lend_state()

    def load(self) -> None:
        self._envs.lend_state()

    def store(self) -> None:
        self.state.is_ahead = True

    def supplied(self) -> list[tuple[Tensor, Source]]:
        return [(self.state.tree.batched.starts, self._envs.starts)] if self._envs.starts else []

    def moved(self, other: Counterparts) -> "EnvProxy":
        moved = EnvProxy(other.of(self._envs))
        other.pair_all(self.state.tensors, moved.state.tensors)
        return moved


class MemoryProxy(Proxy):
    """A collector's `Memory`, in its lasting tensors."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def load(self) -> None:
        self._memory.settle()

    def moved(self, other: Counterparts) -> "MemoryProxy":
        memory = other.of(self._memory)
        other.pair_all(self._memory.settle(), memory.settle())
        return MemoryProxy(memory)


class Op(NamedTuple):
    """Two functions of an env program, its lent state and more arrays. Each returns the new state, then its results."""

    name: str
    function: Callable[..., list[Any]]
    stand_in: Callable[..., list[Any]]
    """See `Foreign.stand_in`."""


def call(
    nest: Nest, envs: JaxVectorEnv, op: Op, lent: LentState, inputs: list[Tensor], structs: Any, **known: Any
) -> Any:
    """Calls an op, which changes `lent` and returns a tree like `structs`.

    Recording runs no JAX. The results are then zeros, but for the fields in `known`.
    """
    function, stand_in = (functools.partial(part, envs.program) for part in (op.function, op.stand_in))

    def in_a_check() -> list[Tensor]:
        arrays = stand_in(*(_as_array(tensor) for tensor in (*lent.tensors, *inputs)))
        return [_as_tensor(array).to(envs.device) for array in arrays]

    def placeholders() -> Any:
        tree = jax.tree.map(lambda x: torch.zeros(x.shape, dtype=torch_dtype(x.dtype), device=envs.device), structs)
        return tree._replace(**jax.tree.map(torch.clone, known)) if known else tree

    if nest.recorder is None:
        results = untraced(in_a_check)
        for target in lent.tensors:
            target.copy_(results.pop(0))
        return jax.tree.unflatten(jax.tree.structure(structs), results)
    tree = untraced(placeholders)
    costly = envs.program.batched.hints.costly_reset
    takes = envs.num_envs if costly and op is STEP else 0
    foreign = Foreign(op.name, function, envs.program.identity, costly, envs.program, stand_in, takes)
    nest.recorder.add_foreign(foreign, lent.tensors, inputs, jax.tree.leaves(tree))
    return tree


def _as_array(tensor: Tensor) -> np.ndarray:
    """NumPy has a dtype such as bfloat16 only through JAX."""
    dtype = jnp.dtype(str(fresh(tensor).dtype).removeprefix("torch."))
    return fresh(tensor).cpu().reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _as_tensor(array: np.ndarray) -> Tensor:
    array = np.array(array, order="C")
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(torch_dtype(array.dtype)).view(array.shape)


def _step(program: EnvProgram, *arrays: jax.Array, shelf: Shelf | None = None) -> list[jax.Array]:
    *lent, actions = arrays
    state, transition = program.step_untallied(as_state(program, lent), actions, shelf)
    return [*as_lent(state), *jax.tree.leaves(transition._replace(obs=None))]


def _made_up_step(program: EnvProgram, *arrays: Any) -> list[Any]:
    """Hands each env's observation on to the next env, slightly changed, with rewards and ends of every kind."""
    state = jax.tree.unflatten(jax.tree.structure(program.state_structs), arrays[:-1])
    envs = np.arange(program.batched.num_envs, dtype=np.int32)
    tick = state.episode_counts + envs

    def handed_on(obs: Any) -> Any:
        moved = obs[(envs + 1) % len(envs)]
        if obs.dtype != np.float32:
            return moved
        return moved + ((np.arange(obs.size) % 7 + 1) / 64).astype(np.float32).reshape(obs.shape)

    def filled(struct: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.ones(struct.shape, struct.dtype)

    structs = program.transition_structs
    obs = jax.tree.map(handed_on, state.obs)
    transition = jax.tree.map(filled, structs._replace(obs=None, final_obs=None))._replace(
        final_obs=jax.tree.map(lambda x, like: handed_on(x).astype(like.dtype), obs, structs.obs),
        reward=(tick % 5 - 1).astype(structs.reward.dtype) / np.float32(4),
        terminated=(tick % 4 == 2) & (envs > 0),  # The first env goes on, so that a policy's carry has an effect.
        truncated=(tick % 3 == 1) & (envs > 0),
    )
    return jax.tree.leaves((state._replace(obs=obs, episode_counts=state.episode_counts + 1), transition))


def _tally(program: EnvProgram, *arrays: jax.Array) -> list[jax.Array]:
    """Hands out the note of an invalid action, which the state must then not report again."""
    *lent, actions, ended = arrays
    state = program.tally(as_state(program, lent), actions, ended)
    return [*as_lent(state._replace(invalid_action=jnp.zeros((), jnp.float32))), state.invalid_action]


STEP = Op("step", _step, _made_up_step)
TALLY = Op("tally", _tally, lambda program, *arrays: [*arrays[:-2], np.zeros((), np.float32)])
