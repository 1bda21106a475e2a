"""Steps the envs of an evaluation: a JAX env as one compiled batch, and Gymnasium's own on the host."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from tandemrl.bridge.envs.host_envs import HostVectorEnv
from tandemrl.bridge.envs.numpy_batch import HostSlots
from tandemrl.bridge.interop.devices import jax_device
from tandemrl.bridge.interop.dlpack import to_torch
from tandemrl.experiments.evaluation.actions import placeholders
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched, BatchedState

Outcome = tuple[Any, Any, Any, Any]
"""For each env: whether its episode ended, whether it terminated, and its return and length."""


class JaxPlayer:
    def __init__(self, env: Env, slots: int, limit: int, device: torch.device) -> None:
        self.renders = getattr(env.render, "__func__", None) is not Env.render
        self._env, self._slots, self._device = env, slots, device
        batched = Batched(env, slots, limit)

        def step(state: BatchedState, actions: Any) -> tuple[BatchedState, Any, Outcome]:
            state, t = batched.step(state, actions)
            return state, t.obs, (t.terminated | t.truncated, t.terminated, t.episode_return, t.episode_length)

        self._reset, self._step = jax.jit(batched.reset), jax.jit(step)

    def compile(self) -> None:
        self._step(self._start(0)[0], placeholders(self._env.action_space, self._slots))

    @contextlib.contextmanager
    def started(self, seed: int, film: bool) -> Iterator[Any]:
        self._state, obs = self._start(seed)
        yield to_torch(obs)

    def step(self, actions: Any) -> tuple[Any, Outcome]:
        self._state, obs, outcome = self._step(self._state, actions)
        return to_torch(obs), outcome

    def snapshot(self) -> Any:
        """The first env's state. Only the snapshots that reach `frames` are drawn."""
        return jax.tree.map(lambda rows: np.asarray(rows)[0].copy(), self._state.episodes.env_state)

    def frames(self, snapshots: list[Any]) -> Iterator[np.ndarray]:
        layout, _ = jax.eval_shape(lambda: self._env.reset(jax.random.key(0, impl=self._env._key_impl)))
        return (np.asarray(self._env.render(jax.tree.map(_as_reset_gave_it, layout, state))) for state in snapshots)

    def _start(self, seed: int) -> tuple[BatchedState, Any]:
        return self._reset(jax.device_put(seed_data(seed), jax_device(self._device)))


class HostPlayer:
    def __init__(self, env: HostEnv, slots: int, limit: int, device: torch.device) -> None:
        self.renders = env.renders
        self._arguments, self._device = (env, slots, limit), device

    def compile(self) -> None:
        pass

    @contextlib.contextmanager
    def started(self, seed: int, film: bool) -> Iterator[Any]:
        self._slots = HostSlots(*self._arguments, filmed=film)
        with contextlib.closing(HostVectorEnv(self._slots, self._device)) as self._envs:
            yield self._envs.reset(seed=seed)[0]

    def step(self, actions: Any) -> tuple[Any, Outcome]:
        obs, _, terminated, _, info = self._envs.step(actions)
        return obs, (info["_episode"].cpu(), terminated.cpu(), info["episode"]["r"].cpu(), info["episode"]["l"].cpu())

    def snapshot(self) -> np.ndarray:
        return self._slots.render(0).copy()

    def frames(self, snapshots: list[Any]) -> Iterator[np.ndarray]:
        return iter(snapshots)


def _as_reset_gave_it(layout: Any, leaf: Any) -> Any:
    """`Batched` keeps the keys in a state as raw words."""
    is_key = jax.dtypes.issubdtype(layout.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(leaf, dtype=layout.dtype) if is_key else leaf
