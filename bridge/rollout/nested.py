"""Rollouts inside a jitted function. Each is one loop in its graph, whose step holds the policy's ops and the envs'."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.envs.lent_state import as_lent, as_state
from tandemrl.bridge.envs.program import EnvProgram
from tandemrl.bridge.interop import reads, trees
from tandemrl.bridge.interop.dlpack import export_array, import_copy
from tandemrl.bridge.interop.packing import torch_dtype
from tandemrl.bridge.lowering.capture.nesting import Nest, Proxy, untraced
from tandemrl.bridge.lowering.capture.repeats import Repetition, repeat
from tandemrl.bridge.lowering.graph import Foreign
from tandemrl.bridge.lowering.recording import reports
from tandemrl.bridge.rollout.policy import Memory, Policy
from tandemrl.bridge.rollout.stepwise import as_default

_CHECKED = "obs", "reward", "next_obs"


class _EnvProxy(Proxy):
    """The envs' `LentState`, which all the functions that use these envs share."""

    def __init__(self, envs: JaxVectorEnv) -> None:
        self._envs = envs
        self.state = envs.lend_state()

    def load(self) -> None:
        self._envs.lend_state()

    def store(self) -> None:
        self.state.is_ahead = True

    def is_loaded(self) -> bool:
        return self.state.is_current


class _MemoryProxy(Proxy):
    """A collector's `Memory`, in its lasting tensors."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def load(self) -> None:
        self._memory.settle()

    def is_loaded(self) -> bool:
        return self._memory.is_settled


class NestedRollouts:
    """Rollouts of `steps` steps, in a function that is being recorded or checked."""

    def __init__(self, envs: JaxVectorEnv, policy: Policy, steps: int) -> None:
        self._envs = envs
        self._policy = policy
        self._steps = steps

    def run(
        self, nest: Nest, memory: Memory, keywords: dict[str, Tensor], generator: torch.Generator
    ) -> dict[str, Any]:
        """The next rollout's entries. The envs' state and `memory` change in place."""
        envs, policy = self._envs, self._policy
        lent = nest.proxy(envs, lambda: _EnvProxy(envs)).state
        if memory.carry:  # `envs.step` or `envs.reset` may have ended episodes since the last rollout
            nest.proxy(memory, lambda: _MemoryProxy(memory))
            _copy(memory.carry, policy.restarted(memory.carry, lent.tree.episode_counts != memory.episode_counts))
        keywords = policy.on_device(keywords)
        structs = untraced(lambda: envs.program.transition_structs)

        def observation() -> Any:
            return jax.tree.map(lambda x, like: x.to(torch_dtype(like.dtype), copy=True), lent.tree.obs, structs.obs)

        def step(_: list[Tensor]) -> dict[str, Any]:
            obs, carry = observation(), [tensor.clone() for tensor in memory.carry]
            action, extras, next_carry = policy(*trees.map_tensors(torch.clone, (obs, carry, keywords)))
            action = action.to(envs.device)
            new = self._call(nest, _step, lent.tensors, [action], structs._replace(obs=None), final_obs=obs)
            _copy(memory.carry, policy.restarted(next_carry, new.ended))
            row = {name: value for name, value in new._asdict().items() if name not in ("obs", "final_obs", "info")}
            row |= {"obs": obs, "next_obs": new.final_obs, "action": action} | ({"info": new.info} if new.info else {})
            return row | policy.recorded(extras, carry)

        with contextlib.nullcontext() if nest.recorder else as_default(generator, envs.device):
            entries = repeat(nest, Repetition(step=step, length=self._steps, generator=generator))
        ended = entries["terminated"] | entries["truncated"]
        flag = jax.ShapeDtypeStruct((), jnp.float32)
        invalid_action = self._call(nest, _tally, lent.tensors, [entries["action"], ended], flag)
        if memory.carry:
            memory.episode_counts.copy_(lent.tree.episode_counts)
        self._report(entries, ended, invalid_action)
        return entries | {"action": entries["action"].to(envs.actions.dtype)}

    def _call(
        self,
        nest: Nest,
        function: Callable[..., Sequence[jax.Array]],
        state: list[Tensor],
        inputs: list[Tensor],
        structs: Any,
        **stand_ins: Any,
    ) -> Any:
        """Calls one of the functions below, which change `state` and return a tree like `structs`.

        Recording runs no JAX. The results are then zeros, but for the fields in `stand_ins`.
        """
        envs = self._envs
        bound = functools.partial(function, envs.program)
        if nest.recorder is None:
            arrays = untraced(lambda: _compiled(function, envs.program)(*map(import_copy, (*state, *inputs))))
            results = untraced(lambda: [export_array(array).clone() for array in arrays])
            _copy(state, results[: len(state)])
            return jax.tree.unflatten(jax.tree.structure(structs), results[len(state) :])

        def placeholders() -> Any:
            tree = jax.tree.map(lambda x: torch.zeros(x.shape, dtype=torch_dtype(x.dtype), device=envs.device), structs)
            return tree._replace(**jax.tree.map(torch.clone, stand_ins)) if stand_ins else tree

        tree = untraced(placeholders)
        costly = envs.env.__tandemrl_hints__().costly_reset
        foreign = Foreign(function.__name__.strip("_"), bound, envs.program.identity, costly)
        nest.recorder.add_foreign(foreign, state, inputs, jax.tree.leaves(tree))
        return tree

    def _report(self, entries: dict[str, Any], ended: Tensor, invalid_action: Tensor) -> None:
        """Leaves to the host what `FusedRollouts.run` does there: the checks and the infos."""
        envs = self._envs
        faulty = invalid_action != 0
        checked = {name: entries[name] for name in _CHECKED if envs.hooks.checks_rollouts}
        for tensor in trees.flatten(checked)[0]:
            if tensor.is_floating_point():
                faulty = faulty | ~tensor.sum().isfinite()
        reports.when(faulty, self._judge, (checked, invalid_action))
        if "info" in entries and envs.hooks.infos:
            reports.when(torch.ones_like(faulty), self._observe, (entries["info"], ended))

    def _judge(self, evidence: tuple[dict[str, Any], Tensor]) -> None:
        rollout, invalid_action = evidence
        self._envs.hooks.check_rollout(rollout)
        reads.check([invalid_action], self._envs.actions.raise_if_invalid)

    def _observe(self, evidence: tuple[Any, Tensor]) -> None:
        if self._envs.hooks.infos:
            self._envs.hooks.infos.observe(*evidence)


def _step(program: EnvProgram, *arrays: jax.Array) -> list[jax.Array]:
    *lent, actions = arrays
    state, transition = program.step_untallied(as_state(program, lent), actions)
    return [*as_lent(state), *jax.tree.leaves(transition._replace(obs=None))]


def _tally(program: EnvProgram, *arrays: jax.Array) -> list[jax.Array]:
    """Hands out the note of an invalid action, which the state must then not report again."""
    *lent, actions, ended = arrays
    state = program.tally(as_state(program, lent), actions, ended)
    return [*as_lent(state._replace(invalid_action=jnp.zeros((), jnp.float32))), state.invalid_action]


@functools.lru_cache(4)
def _compiled(function: Callable[..., Any], program: EnvProgram) -> Callable[..., Any]:
    return jax.jit(functools.partial(function, program))


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
