"""JAX environments behind Gymnasium's vector API, with torch tensors in and out."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
import torch
from torch import Tensor

from tandemrl._errors import counted
from tandemrl.bridge.envs.actions import StagedActions, as_tensor
from tandemrl.bridge.envs.base import Hooks, Infos, VectorEnv, begin_reset
from tandemrl.bridge.envs.lent_state import LentState
from tandemrl.bridge.envs.program import EnvProgram, ProgramState
from tandemrl.bridge.envs.saved_state import restored
from tandemrl.bridge.interop import clock, devices, reads, stock
from tandemrl.bridge.interop.dlpack import export_array, export_tree
from tandemrl.bridge.interop.packing import TreePacking
from tandemrl.bridge.interop.programs import IN_SEQUENCE, Program, compile_for, cpu_options_for_costly_envs
from tandemrl.bridge.interop.transport import Slot, Staging
from tandemrl.jaxenvs.keys import random_seed, seed_data
from tandemrl.jaxenvs.wrappers.players import IN_PLAY

_GPU_STEPS_BETWEEN_CHECKS = 64  # reading the invalid-action flag waits for the GPU
_GPU_STEPS_AHEAD = 2
"""The count of starts that a step reads is that of so many steps before, which a GPU has finished by then."""

Packed = Sequence[jax.Array]


class _Step(NamedTuple):
    """A compiled step, with the buffer for its actions and the layout of its results."""

    program: Program
    actions: StagedActions
    results: TreePacking


class JaxVectorEnv(VectorEnv):
    """A vector env that holds the state of an `EnvProgram`, and runs that program a step at a time.

    A fused rollout runs `program` for many steps, and changes the tensors of `lend_state`.
    """

    def __init__(self, program: EnvProgram, device: torch.device, hooks: Hooks | None = None) -> None:
        batched = program.batched
        super().__init__(batched.env, batched.num_envs, batched.max_episode_steps, device, hooks=hooks)
        self.program = program
        self.marks = batched.marks
        self._packed: Packed | None = None
        self._lent: LentState | None = None
        self._steps: dict[bool, _Step] = {}  # for integer actions, and for any others
        self._asynchronous = devices.is_asynchronous(device)
        self._unchecked_steps = 0
        self._starts_taken: list[Any] = []  # `BatchedState.starts` after each of the last few steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts a new episode in every env. Without a seed, the random stream goes on, or starts at random."""
        begin_reset(self, seed, options)
        self.check_actions()
        program, staging = self._reset
        stream, counts = staging.tensors["start"]
        if seed is None and self.started:
            stream.copy_(self._tensors().batched.stream)
        else:
            stream.copy_(torch.from_numpy(seed_data(random_seed() if seed is None else seed)))
        if self.started:
            counts.copy_(self._tensors().episode_counts)
        else:
            counts.zero_()
        packed, obs, _ = program(staging.send())
        self._move_to(packed)
        if self.hooks.infos:
            self.hooks.infos.restart()
        return export_tree(obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Steps every env by its row of `actions`, and starts a new episode wherever one ends."""
        state = self._packed_state
        actions = as_tensor(actions)
        self.actions.check_shape(actions.shape)
        step = self._step_for(self.actions.discrete and not actions.is_floating_point())
        taken = self._provide_starts()
        state, carriers, starts = step.program(state, step.actions.send(actions), self._stock.arrays() if taken else ())
        results = step.results.export_tree(carriers, self.device)
        obs, final_obs, reward, returns, lengths, terminated, truncated, ended, invalid, info, marks = results
        if self._asynchronous:
            self._unchecked_steps += 1
            if self._unchecked_steps >= _GPU_STEPS_BETWEEN_CHECKS:
                self._check(invalid)
        else:
            self._report(invalid.item())
        self._move_to(state)
        if taken:
            self._starts_taken = [*taken, starts][-_GPU_STEPS_AHEAD if self._asynchronous else -1 :]
        if info:
            self.observe_infos(info, ended)
        just_ended = ended & marks[IN_PLAY] if IN_PLAY in marks else ended
        episode = {"final_obs": final_obs, "episode": {"r": returns, "l": lengths}, "_episode": just_ended}
        return obs, reward, terminated, truncated, info | marks | episode

    def observe_infos(self, infos: Infos, ended: Tensor) -> None:
        """Shows one step or a rollout to the hooks' observer, for whom a team's episode ends with its last agent's."""
        if self.hooks.infos:
            if self.num_agents > 1:
                ended = ended.unflatten(-1, (-1, self.num_agents)).all(-1).repeat_interleave(self.num_agents, -1)
            self.hooks.infos.observe(infos, ended)

    def render(self) -> tuple[np.ndarray, ...]:
        """One RGB frame for each env."""
        return tuple(map(self.env.render, self.env_states(range(self.program.batched.copies))))

    def env_states(self, indices: Iterable[int]) -> list[Any]:
        """Copies of some envs' own states, as `Env.render` takes them."""
        return self.program.batched.env_states(self._arrays().batched, indices)

    def state_dict(self) -> dict[str, Any]:
        """A copy of every env's state and of their random stream."""
        with reads.at_once():
            self.check_actions()
        return {"arrays": [tensor.clone() for tensor in jax.tree.leaves(self._tensors())] if self.started else []}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues from a `state_dict` of the same number of the same env."""
        if not state["arrays"]:
            self._move_to(None)
            return
        self._upload(restored(self.program, state["arrays"]))

    def close_extras(self, **kwargs: Any) -> None:
        self.check_actions()

    def compile(self) -> None:
        """Compiles `reset` and `step` ahead of their first use. It runs neither."""
        _ = self._reset, self._step_for(self.actions.discrete)

    @property
    def _packed_state(self) -> Packed:
        """The program's current state, as `program.packing` lays it out."""
        if self._lent is not None and self._lent.is_ahead:
            self._upload(self._lent.arrays())
            self._lent.is_current = True
        if self._packed is None:
            raise gymnasium.error.ResetNeeded("Call envs.reset() first.")
        return self._packed

    def lend_state(self) -> LentState:
        """The present state, in lasting tensors. Whoever changes them sets `is_ahead`."""
        if self._lent is None:
            self._lent = LentState(self.program, self.device)
        if not self._lent.is_current:
            self._lent.fill(self._tensors())
        return self._lent

    @functools.cached_property
    def starts(self) -> stock.Source | None:
        """If resets are costly, what makes the starts of episodes ahead. It uses the program of `reset`."""

        def make(first: int) -> list[Tensor]:
            program, staging = self._reset
            staging.tensors["start"][0].copy_(torch.from_numpy(stock.as_words(first)))
            return list(map(export_array, program(staging.send())[2]))

        if not self.program.batched.hints.costly_reset:
            return None
        return stock.Source(self.program.start_packing.carriers, self.num_envs, make)

    def __tandemrl_parts__(self) -> tuple[Any, ...]:
        """What a recording has of them, besides `lend_state`."""
        return self.program, self.device, self.hooks.checks_rollouts, bool(self.hooks.infos)

    @property
    def started(self) -> bool:
        return self._packed is not None

    def observation(self) -> Any:
        return jax.tree.map(torch.clone, self._tensors().obs)

    def episode_counts(self) -> Tensor:
        return self._tensors().episode_counts.clone()

    def check_actions(self) -> None:
        if self._unchecked_steps:
            self._check(self._tensors().invalid_action)

    def _move_to(self, state: Packed | None) -> None:
        self._packed = state
        self._starts_taken = []
        if self._lent is not None:
            self._lent.is_current = self._lent.is_ahead = False

    @functools.cached_property
    def _stock(self) -> stock.Stock:
        assert self.starts is not None
        return stock.Stock([self.starts], _GPU_STEPS_AHEAD * self.num_envs, self.device)

    def _provide_starts(self) -> list[Any]:
        """If resets are costly, makes enough starts for every env to end in each step since the earliest count."""
        if self.starts is None:
            return []
        taken = self._starts_taken or [self._arrays().batched.starts]
        self._stock.provide(0, stock.as_number(np.asarray(taken[0])), len(taken) * self.num_envs)
        return taken

    def _check(self, invalid_action: Tensor) -> None:
        self._unchecked_steps = 0
        reads.check([invalid_action], self._report)

    def _report(self, invalid_action: float) -> None:
        if invalid_action != 0 and self.started:  # the state notes it too, and must not report it again
            self._upload(self._arrays()._replace(invalid_action=np.zeros((), np.float32)))
        self.actions.raise_if_invalid(invalid_action)

    def _tensors(self) -> Any:
        """The state as tensors on its own memory. They must never reach a user, who could write into them."""
        return self.program.packing.export_tree(self._packed_state, self.device)

    def _arrays(self) -> Any:
        """The state as NumPy arrays."""
        return self.program.packing.unpack_tree(jax.device_get(self._packed_state))

    def _upload(self, state: ProgramState) -> None:
        """Takes on a state of NumPy arrays. It goes into JAX's own memory, where all later states will lie."""
        devices.wait_for_torch(self.device)
        carriers = self.program.packing.pack_tree(state)
        packed = jax.device_put(carriers, devices.jax_device(self.device), may_alias=False)
        self._move_to(jax.block_until_ready(packed))

    @functools.cached_property
    def _reset(self) -> tuple[Program, Staging]:
        start = [Slot((2,), torch.uint32, on_host=True), Slot((self.num_envs,), torch.int32)]
        staging = Staging(self.device, start=start)

        def reset(sent: Packed) -> tuple[Packed, Any, Packed]:
            state = self.program.reset(*staging.read(sent, "start"))
            starts = self.program.as_starts(state) if self.starts else []
            return self.program.packing.pack_tree(state), state.obs, starts  # Each has memory of its own.

        return self._compile("reset", reset, staging.structs), staging

    def _step_for(self, whole_actions: bool) -> _Step:
        if whole_actions not in self._steps:
            self._steps[whole_actions] = self._compile_step(whole_actions)
        return self._steps[whole_actions]

    def _compile_step(self, whole_actions: bool) -> _Step:
        packing = self.program.packing
        actions = StagedActions(self.actions.shape, whole_actions, self.device)

        @functools.partial(jax.jit, inline=True)  # traced once, for its shapes and for the program
        def step(packed: Packed, sent: Packed, spares: Packed) -> tuple[Packed, tuple[Any, ...], Any]:
            state, new = self.program.step(
                packing.unpack_tree(packed), actions.read(sent), (spares, 0) if spares else None
            )
            numbers = new.reward, new.episode_return, new.episode_length
            flags = new.terminated, new.truncated, new.ended
            results = new.obs, new.final_obs, *numbers, *flags, state.invalid_action, new.info, new.marks
            return packing.pack_tree(state), results, state.batched.starts

        arguments = packing.carriers, actions.structs, self._stock.structs if self.starts else ()
        with clock.section("compile"):
            results = TreePacking(step.eval_shape(*arguments)[1], aligned=True)

        def packed_step(*given: Packed) -> tuple[Packed, Packed, Any]:
            packed, tree, starts = step(*given)
            return packed, results.pack_tree(tree), starts

        program = self._compile("step", packed_step, *arguments, variant=whole_actions)
        return _Step(program, actions, results)

    def _compile(self, name: str, function: Program, *args: Any, variant: object = None) -> Program:
        work = self.program.identity, name, variant
        options = cpu_options_for_costly_envs() if self.starts else IN_SEQUENCE
        with clock.waiting_for(f"the {name} of {counted(self.program.batched.copies, 'env')}"):
            return compile_for(self.device, function, *args, cpu_options=options, work=work)
