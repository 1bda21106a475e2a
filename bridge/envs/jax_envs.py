"""JAX environments behind Gymnasium's vector API, with torch tensors in and out."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import torch

from tandemrl._errors import InputError
from tandemrl.bridge.envs.base import Hooks, VectorEnv, begin_reset
from tandemrl.bridge.interop.devices import jax_device
from tandemrl.bridge.interop.dlpack import export_array, export_tree, to_jax, to_torch
from tandemrl.bridge.interop.programs import IN_SEQUENCE, compile_for
from tandemrl.bridge.interop.transport import Staging
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched, BatchedState

_GPU_STEPS_BETWEEN_CHECKS = 64  # reading the invalid-action flag waits for the GPU


class VectorState(NamedTuple):
    """Its arrays are never handed out, so nothing that a user writes can reach them."""

    batched: BatchedState
    obs: Any
    episodes: jax.Array
    fault: jax.Array
    """An invalid action that has not been reported yet; see `Actions.fault`."""


class _Same:
    """Equal for the same object, which need not be hashable itself."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


class JaxVectorEnv(VectorEnv):
    def __init__(self, batched: Batched, device: torch.device, hooks: Hooks) -> None:
        super().__init__(batched.env, batched.num_envs, batched.max_episode_steps, device, hooks=hooks)
        self._batched = batched
        self._state: VectorState | None = None
        self._programs: dict[Any, Callable[..., Any]] = {}
        self._staging, self._unchecked = Staging(device), 0
        self._check_every = 1 if device.type == "cpu" else _GPU_STEPS_BETWEEN_CHECKS

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts a new episode in every env. Without a seed, the random stream goes on, or starts at random."""
        begin_reset(self, seed, options)
        if seed is not None:
            words: Any = seed_data(seed)
        else:
            words = seed_data(np.random.SeedSequence().entropy) if self._state is None else self._state.batched.stream  # type: ignore[arg-type]
        episodes = np.zeros(self.num_envs, np.int32) if self._state is None else self._state.episodes
        self._raise_fault()
        self._state, obs = self._run("reset", self._reset, words, episodes)
        return export_tree(obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        state, array = self._current(), self._actions.take(actions, self._staging)
        state, results = self._run(array.dtype, self._step, state, array)
        obs, final_obs, numbers, flags, lengths, info = map(export_tree, results)
        (reward, returns), (terminated, truncated, ended) = numbers.unbind(), flags.unbind()
        self._advance(state, steps=1)
        info |= {"final_obs": final_obs, "episode": {"r": returns, "l": lengths}, "_episode": ended}
        return obs, reward, terminated, truncated, info

    def render(self) -> tuple[np.ndarray, ...]:
        """One RGB frame for each env."""
        states = jax.device_get(self._current().batched.episodes.env_state)
        return tuple(self.env.render(jax.tree.map(itemgetter(row), states)) for row in range(self.num_envs))

    def state_dict(self) -> dict[str, Any]:
        """A copy of every env's state and of their random stream."""
        self._raise_fault()
        return {"arrays": to_torch(jax.tree.leaves(self._state), copy=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state["arrays"]:
            self._state = None
            return
        spec, _ = jax.eval_shape(self._reset, seed_data(0), np.zeros(self.num_envs, np.int32))
        expected, structure = jax.tree.flatten(spec)
        arrays = to_jax([tensor.to(self.device) for tensor in state["arrays"]], copy=True)
        if [(x.shape, x.dtype) for x in arrays] != [(x.shape, x.dtype) for x in expected]:
            raise InputError(f"This state was not saved from {self.num_envs} envs of {type(self.env).__name__}.")
        # Later states lie in JAX's memory, so this one must too. `SharedTensor` gives the reason.
        owned = jax.device_put(arrays, jax_device(self.device), may_alias=False)
        self._state = jax.tree.unflatten(structure, jax.block_until_ready(owned))

    def close_extras(self, **kwargs: Any) -> None:
        self._raise_fault()

    def _reset(self, words: jax.Array, episodes: jax.Array) -> tuple[VectorState, Any]:
        batched, obs = self._batched.reset(words)
        return VectorState(batched, obs, episodes + 1, jnp.zeros((), jnp.float32)), obs

    def _step(self, state: VectorState, actions: jax.Array) -> tuple[VectorState, Any]:
        batched, step = self._batched.step(state.batched, self._actions.cast(actions))
        ended = step.terminated | step.truncated
        fault = jnp.where(state.fault == 0, self._actions.fault(actions), state.fault)
        # Each array costs one hand-over, so the small ones travel together.
        numbers = jnp.stack([step.reward, step.episode_return])
        flags = jnp.stack([step.terminated, step.truncated, ended])
        results = step.obs, step.final_obs, numbers, flags, step.episode_length, step.info
        return VectorState(batched, step.obs, state.episodes + ended, fault), results

    def _run(self, key: Any, function: Callable[..., Any], *args: Any) -> Any:
        if key not in self._programs:
            work = self._work(key)
            self._programs[key] = compile_for(self.device, function, *args, cpu_options=IN_SEQUENCE, work=work)
        return self._programs[key](*args)

    def _work(self, *details: Any) -> tuple[Any, ...]:
        """Tells a program on these envs from one on any others."""
        return _Same(self.env), self.num_envs, self.max_episode_steps, *details

    def _current(self) -> VectorState:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call envs.reset() first.")
        return self._state

    def _started(self) -> bool:
        return self._state is not None

    def _episode_counts(self) -> torch.Tensor:
        return export_array(self._current().episodes)

    def _observation(self) -> Any:
        return to_torch(self._current().obs, copy=True)

    def _advance(self, state: VectorState, steps: int | None = None) -> None:
        """Moves on to `state`, unless it is time for a check (always, without `steps`) and an action was invalid."""
        self._unchecked += steps or self._check_every
        if self._unchecked >= self._check_every:
            self._raise_fault(state)
        self._state = state

    def _raise_fault(self, state: VectorState | None = None) -> None:
        self._unchecked = 0
        try:
            if state := state or self._state:
                self._actions.raise_for(state.fault)
        except InputError:
            if self._state is not None:  # report it once
                self._state = self._state._replace(fault=jnp.zeros_like(self._state.fault))
            raise
