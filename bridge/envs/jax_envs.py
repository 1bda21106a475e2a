"""JAX environments behind Gymnasium's vector API, with torch tensors in and out."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import torch

from tandemrl._errors import InputError
from tandemrl.bridge.envs.base import Hooks, VectorEnv, begin_reset
from tandemrl.bridge.envs.program import EnvProgram, ProgramState
from tandemrl.bridge.interop.devices import jax_device
from tandemrl.bridge.interop.dlpack import export_array, export_tree, to_jax, to_torch
from tandemrl.bridge.interop.programs import IN_SEQUENCE, compile_for
from tandemrl.bridge.interop.transport import Staging
from tandemrl.jaxenvs.keys import random_seed, seed_data

_GPU_STEPS_BETWEEN_CHECKS = 64  # reading the invalid-action flag waits for the GPU


class JaxVectorEnv(VectorEnv):
    """A vector env that holds the state of an `EnvProgram`, and runs that program a step at a time.

    A fused rollout takes `state`, runs `program` on it for many steps, and hands the result to `commit`.
    """

    def __init__(self, program: EnvProgram, device: torch.device, hooks: Hooks | None = None) -> None:
        batched = program.batched
        super().__init__(batched.env, batched.num_envs, batched.max_episode_steps, device, hooks=hooks)
        self.program = program
        self._state: ProgramState | None = None
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._staging = Staging(device)
        self._unchecked_steps = 0
        self._check_every = 1 if device.type == "cpu" else _GPU_STEPS_BETWEEN_CHECKS

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts a new episode in every env. Without a seed, the random stream goes on, or starts at random."""
        begin_reset(self, seed, options)
        stream: np.ndarray | jax.Array
        if seed is None and self._state is not None:
            stream = self._state.batched.stream
        else:
            stream = seed_data(random_seed() if seed is None else seed)
        counts = self._no_episodes() if self._state is None else self._state.episode_counts
        self.check_actions()
        self._state, obs = self._run("reset", self._reset, stream, counts)
        return export_tree(obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Steps every env by its row of `actions`, and starts a new episode wherever one ends."""
        state = self.state
        array = self.actions.to_device(actions, self._staging)
        state, results, info = self._run(array.dtype, self._step, state, array)
        obs, final_obs, floats, flags, lengths = map(export_tree, results)
        reward, returns = floats.unbind()
        terminated, truncated, ended = flags.unbind()
        info = jax.tree.map(export_array, info) if info else {}
        self._unchecked_steps += 1
        if self._unchecked_steps >= self._check_every:
            self._report_invalid_action(state)
        self._state = state
        info |= {"final_obs": final_obs, "episode": {"r": returns, "l": lengths}, "_episode": ended}
        return obs, reward, terminated, truncated, info

    def render(self) -> tuple[np.ndarray, ...]:
        """One RGB frame for each env."""
        return tuple(map(self.env.render, self.env_states(range(self.num_envs))))

    def env_states(self, indices: Iterable[int]) -> list[Any]:
        """Copies of some envs' own states, as `Env.render` takes them."""
        return self.program.batched.env_states(self.state.batched, indices)

    def state_dict(self) -> dict[str, Any]:
        """A copy of every env's state and of their random stream."""
        self.check_actions()
        return {"arrays": to_torch(jax.tree.leaves(self._state), copy=True)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues from a `state_dict` of the same number of the same env."""
        if not state["arrays"]:
            self._state = None
            return
        expected, structure = jax.tree.flatten(jax.eval_shape(self.program.reset, seed_data(0), self._no_episodes()))
        arrays = to_jax([tensor.to(self.device) for tensor in state["arrays"]], copy=True)
        if [(x.shape, x.dtype) for x in arrays] != [(x.shape, x.dtype) for x in expected]:
            raise InputError(f"This state was not saved from {self.num_envs} envs of {type(self.env).__name__}.")
        # Later states lie in JAX's memory, so this one must too. `SharedTensor` gives the reason.
        owned = jax.device_put(arrays, jax_device(self.device), may_alias=False)
        self._state = jax.tree.unflatten(structure, jax.block_until_ready(owned))

    def close_extras(self, **kwargs: Any) -> None:
        self.check_actions()

    def compile(self) -> None:
        """Compiles `reset` and `step` ahead of their first use. It changes no state, and runs nothing in torch."""
        state, _ = self._run("reset", self._reset, seed_data(0), self._no_episodes())
        actions = np.zeros(self.actions.shape, np.int32 if self.actions.discrete else np.float32)
        self._run(actions.dtype, self._step, state, actions)

    @property
    def state(self) -> ProgramState:
        """The program's current state. Its arrays must never reach torch, where a user could write into them."""
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call envs.reset() first.")
        return self._state

    def commit(self, state: ProgramState) -> None:
        """Moves on to `state`. If an invalid action led to it, raises and stays where it was."""
        self._report_invalid_action(state)
        self._state = state

    @property
    def started(self) -> bool:
        return self._state is not None

    def observation(self) -> Any:
        return to_torch(self.state.obs, copy=True)

    def episode_counts(self) -> torch.Tensor:
        return export_array(self.state.episode_counts).clone()

    def check_actions(self) -> None:
        if self._state is not None:
            self._report_invalid_action(self._state)

    def _report_invalid_action(self, state: ProgramState) -> None:
        self._unchecked_steps = 0
        try:
            self.actions.raise_if_invalid(state.invalid_action)
        except InputError:
            if self._state is not None:  # report it once
                self._state = self._state._replace(invalid_action=jnp.zeros_like(self._state.invalid_action))
            raise

    def _no_episodes(self) -> np.ndarray:
        return np.zeros(self.num_envs, np.int32)

    def _reset(self, stream: jax.Array, episode_counts: jax.Array) -> tuple[ProgramState, Any]:
        state = self.program.reset(stream, episode_counts)
        return state, state.obs  # as a result of its own, it gets a buffer that can be handed out

    def _step(self, state: ProgramState, actions: jax.Array) -> tuple[ProgramState, tuple[Any, ...], dict[str, Any]]:
        state, step = self.program.step(state, actions)
        # Each array costs one hand-over, so the small ones travel together.
        floats = jnp.stack([step.reward, step.episode_return])
        flags = jnp.stack([step.terminated, step.truncated, step.ended])
        return state, (step.obs, step.final_obs, floats, flags, step.episode_length), step.info

    def _run(self, key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function`, which is compiled once for each `key`."""
        if key not in self._compiled:
            work = (self.program.identity, key)
            self._compiled[key] = compile_for(self.device, function, *args, cpu_options=IN_SEQUENCE, work=work)
        return self._compiled[key](*args)
