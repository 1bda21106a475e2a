"""Batches of envs with NumPy in and out, which reset only on request. The Gymnasium and CleanRL envs sit on them."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.bridge.envs.actions import Actions
from tandemrl.bridge.interop.devices import wait_for_torch
from tandemrl.bridge.interop.packing import TreePacking
from tandemrl.bridge.interop.programs import IN_SEQUENCE, compile_for
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.keys import random_seed, seed_data
from tandemrl.jaxenvs.parameters import integer, step_limit
from tandemrl.jaxenvs.wrappers.batched import Batched
from tandemrl.jaxenvs.wrappers.players import agent_axes, has_turns

_CPU = torch.device("cpu")

Packed = Sequence[jax.Array]


class NumpyStep(NamedTuple):
    """One step of every env, before any reset, in new arrays. Observations have their space's dtype."""

    obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    episode_return: np.ndarray
    episode_length: np.ndarray
    info: dict[str, Any]


class NumpyBatch:
    """Copies of an env that step together on NumPy actions, and reset only on request.

    Args:
        env: The env to copy.
        num_envs: How many copies there are.
        limit: The time limit, or `None` for no limit at all.
    """

    def __init__(self, env: Env, num_envs: int, limit: int | None) -> None:
        self.env = env
        self.num_envs = integer("num_envs", num_envs, minimum=1)
        self.limit = step_limit(limit)
        self.actions = Actions(env.action_space, self.num_envs)
        self.started = False

    def reset(self, seed: int | None = None, mask: np.ndarray | None = None) -> Any:
        """Restarts all the envs, or those that `mask` selects. Returns every env's observation."""
        if mask is not None:
            self._check_started()
        elif seed is None and not self.started:
            seed = random_seed()
        obs = self._reset(None if seed is None else seed_data(seed), mask)
        self.started = True
        return obs

    def step(self, actions: Any) -> NumpyStep:
        """Steps every env by its row of `actions`, and resets none."""
        self._check_started()
        return self._step(self.actions.to_numpy(actions))

    def step_and_restart(self, actions: Any) -> tuple[Any, np.ndarray, NumpyStep]:
        """Steps, then restarts the envs that ended. Returns the next observations, a mask of those, and the step."""
        step = self.step(actions)
        ended = step.terminated | step.truncated
        obs = self.reset(mask=ended) if ended.any() else step.obs
        return obs, ended, step

    def spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        """Copies of one env's observation and action spaces, for callers that seed or change them."""
        return copy.deepcopy((self.env.observation_space, self.env.action_space))

    def render(self, indices: Iterable[int]) -> tuple[np.ndarray, ...]:
        """An RGB frame of each of the envs at `indices`."""
        raise NotImplementedError

    def close(self) -> None:
        """Releases whatever the envs hold."""

    def _reset(self, stream: np.ndarray | None, mask: np.ndarray | None) -> Any:
        """With `stream=None`, the envs' random numbers go on."""
        raise NotImplementedError

    def _step(self, actions: np.ndarray) -> NumpyStep:
        raise NotImplementedError

    def _check_started(self) -> None:
        if not self.started:
            raise gymnasium.error.ResetNeeded("Call reset() first.")


class JaxBatch(NumpyBatch):
    """A `NumpyBatch` of a JAX env, which compiles the `advance` and `restart` of `Batched` separately.

    Each array that enters or leaves a compiled program has a fixed cost, so the state is kept packed.
    """

    def __init__(self, env: Env, num_envs: int, limit: int | None, device: torch.device = _CPU) -> None:
        if agent_axes(env) or has_turns(env):
            raise InputError(f"{type(env).__name__} has several players, which only tandemrl.make_vec can step.")
        super().__init__(env, num_envs, limit)
        self._batched = Batched(env, num_envs, limit, use_env_limit=False)
        self._device = device
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._packing = TreePacking(jax.eval_shape(self._batched.reset, seed_data(0)))
        self._packed: Packed = []  # the batch's state and its latest observations

    def render(self, indices: Iterable[int]) -> tuple[np.ndarray, ...]:
        self._check_started()
        state, _ = self._packing.unpack_tree(jax.device_get(self._packed))
        return tuple(map(self.env.render, self._batched.env_states(state, indices)))

    def _reset(self, stream: np.ndarray | None, mask: np.ndarray | None) -> Any:
        if mask is None and stream is not None:
            self._packed, obs = self._run(self._start, stream)
        else:
            reseed = np.bool_(stream is not None)
            stream = np.zeros(2, np.uint32) if stream is None else stream
            mask = np.ones(self.num_envs, bool) if mask is None else mask
            self._packed, obs = self._run(self._restart, self._packed, mask, stream, reseed)
        return _to_numpy(obs, self.env.observation_space)

    def _step(self, actions: np.ndarray) -> NumpyStep:
        self._packed, obs, table, info = self._run(self._advance, self._packed, actions)
        integers = np.array(table)
        floats = integers.view(np.float32)
        flags = integers.astype(bool)
        return NumpyStep(
            obs=_to_numpy(obs, self.env.observation_space),
            reward=floats[0],
            episode_return=floats[1],
            terminated=flags[2],
            truncated=flags[3],
            episode_length=integers[4],
            info=jax.tree.map(np.array, info) if info else {},
        )

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        name = function.__name__
        if name not in self._compiled:
            self._compiled[name] = compile_for(self._device, function, *args, cpu_options=IN_SEQUENCE)
        wait_for_torch(self._device)  # the results may take the memory of a batch that torch is still reading
        return self._compiled[name](*args)

    def _start(self, stream: jax.Array) -> tuple[Packed, Any]:
        state, obs = self._batched.reset(stream)
        return self._packing.pack_tree((state, obs)), obs

    def _restart(self, packed: Packed, mask: jax.Array, stream: jax.Array, reseed: jax.Array) -> tuple[Packed, Any]:
        state, obs = self._packing.unpack_tree(packed)
        reseeded = self._batched.reseeded(state, stream)
        state = jax.tree.map(lambda new, old: old if new is old else jnp.where(reseed, new, old), reseeded, state)
        state, obs = self._batched.restart(state, obs, mask)
        return self._packing.pack_tree((state, obs)), obs

    def _advance(self, packed: Packed, actions: jax.Array) -> tuple[Packed, Any, jax.Array, dict[str, jax.Array]]:
        state, _ = self._packing.unpack_tree(packed)
        state, step = self._batched.advance(state, actions)
        # The five vectors travel as the rows of one int32 table, the floats as their bits.
        float_bits = [step.reward.view(jnp.int32), step.episode_return.view(jnp.int32)]
        table = jnp.stack([*float_bits, step.terminated, step.truncated, step.episode_length], dtype=jnp.int32)
        return self._packing.pack_tree((state, step.obs)), step.obs, table, step.info


def _to_numpy(obs: Any, space: gymnasium.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _to_numpy(obs[name], part) for name, part in space.spaces.items()}
    return np.array(obs, space.dtype)
