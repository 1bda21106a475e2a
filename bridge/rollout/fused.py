"""Fused rollouts. Each is one loop in a graph, whose step holds the policy's ops and the envs'."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.interop import reads, trees
from tandemrl.bridge.interop.packing import torch_dtype
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.capture.nesting import untraced
from tandemrl.bridge.lowering.capture.repeats import Repetition, repeat
from tandemrl.bridge.lowering.graph import CHECKED_ROWS
from tandemrl.bridge.lowering.recording import reports
from tandemrl.bridge.lowering.running import locks
from tandemrl.bridge.lowering.running.calls import PlainCall, name_of
from tandemrl.bridge.lowering.running.function import Cache
from tandemrl.bridge.lowering.running.lowered import Lowered
from tandemrl.bridge.lowering.running.runner import Runner
from tandemrl.bridge.rollout import env_ops
from tandemrl.bridge.rollout.policy import ENV_ENTRIES, Memory, Policy
from tandemrl.bridge.rollout.stepwise import as_default

_CHECKED = "obs", "reward", "next_obs"
_ADVICE = (
    "Pass a number that changes to collect() as a keyword, which the policy gets as a tensor. In place of branching on "
    "it, choose with torch.where."
)


class FusedRollouts:
    """Rollouts of `steps` steps. `run` plays one as a program of its own, and a call adds one to a recorded function.

    Args:
        memory: The policy's, which each rollout goes on with.
        generator: Where the policy's random numbers come from.
        names: Which of `ENV_ENTRIES` a rollout keeps.
    """

    def __init__(
        self,
        envs: JaxVectorEnv,
        policy: Policy,
        steps: int,
        memory: Memory,
        generator: torch.Generator,
        names: tuple[str, ...] = ENV_ENTRIES,
    ) -> None:
        self.steps = steps
        self.__wrapped__, self.__name__ = policy.function, name_of(policy.function)  # for the guards and for messages
        self._envs, self._policy, self._memory, self._generator, self._names = envs, policy, memory, generator, names
        self._cache = Cache(self, _ADVICE)

    def prepare(self, keywords: dict[str, Tensor]) -> tuple[PlainCall, Lowered]:
        """Records, compiles and checks the policy, unless that has been done and still holds. The envs do not move."""
        call = _RolloutCall(self, keywords)
        lowered = self._cache.get(call)
        if lowered.device != self._envs.device:
            raise LoweringError(f"The policy has tensors on {lowered.device}, but the envs are on {self._envs.device}.")
        return call, lowered

    def run(self, keywords: dict[str, Tensor]) -> dict[str, Any]:
        """The next rollout's entries, on JAX's memory."""
        call, lowered = self.prepare(keywords)
        with locks.running([lowered.schedule]):
            return call.run(lowered, lowered.runner, copy=False)

    def __call__(self, keywords: dict[str, Tensor]) -> dict[str, Any]:
        """The same, in a function that is being recorded or checked. The envs' state and the memory change in place."""
        nest = nesting.for_state()
        assert nest is not None
        envs, policy, memory = self._envs, self._policy, self._memory
        lent = nest.proxy(envs, lambda: env_ops.EnvProxy(envs)).state
        if memory.carry:  # `envs.step` or `envs.reset` may have ended episodes since the last rollout
            nest.proxy(memory, lambda: env_ops.MemoryProxy(memory))
            _copy(memory.carry, policy.restarted(memory.carry, lent.tree.episode_counts != memory.episode_counts))
        keywords = policy.on_device(keywords)
        structs = untraced(lambda: envs.program.transition_structs)

        def step(_: list[Tensor]) -> dict[str, Any]:
            obs = jax.tree.map(lambda x, like: x.to(torch_dtype(like.dtype), copy=True), lent.tree.obs, structs.obs)
            carry = [tensor.clone() for tensor in memory.carry]
            action, extras, next_carry = policy(*trees.map_tensors(torch.clone, (obs, carry, keywords)))
            action = action.to(envs.device)
            new = env_ops.call(nest, envs, env_ops.STEP, lent, [action], structs._replace(obs=None), final_obs=obs)
            _copy(memory.carry, policy.restarted(next_carry, new.ended))
            row = new._asdict() | {"obs": obs, "next_obs": new.final_obs}
            row = {name: row[name] for name in self._names if name != "info" or new.info}
            return row | new.marks | {"action": action} | policy.recorded(extras, carry)

        with contextlib.nullcontext() if nest.recorder else as_default(self._generator, envs.device):
            entries = repeat(nest, Repetition(step=step, length=self.steps, generator=self._generator))
        ended = entries["terminated"] | entries["truncated"]
        flag = jax.ShapeDtypeStruct((), jnp.float32)
        invalid_action = env_ops.call(nest, envs, env_ops.TALLY, lent, [entries["action"], ended], flag)
        if memory.carry:
            memory.episode_counts.copy_(lent.tree.episode_counts)
        self._report(entries, ended, invalid_action)
        return entries | {"action": entries["action"].to(envs.actions.dtype)}

    def __tandemrl_parts__(self) -> tuple[Any, ...]:
        """What a recording has of it."""
        return self._envs, self._policy, self.steps, self._memory, self._generator, self._names

    def _report(self, entries: dict[str, Any], ended: Tensor, invalid_action: Tensor) -> None:
        """Leaves the checks and the infos to the host. Of each checked tensor, it gets the first faulty number."""
        hooks = self._envs.hooks
        checked = {name: entries[name] for name in _CHECKED if hooks.checks_rollouts}
        faults = trees.map_tensors(_first_fault, checked)
        faulty = functools.reduce(torch.logical_or, (x[1] != 0 for x in trees.flatten(faults)[0]), invalid_action != 0)
        reports.when(faulty, self._judge, (faults, invalid_action))
        if "info" in entries and hooks.infos:
            reports.when(torch.ones_like(faulty), self._observe, (entries["info"], ended))

    def _judge(self, evidence: tuple[dict[str, Any], Tensor]) -> None:
        def as_rollout(fault: Tensor) -> Tensor:
            values = fault.new_zeros(self.steps, self._envs.num_envs)
            values.view(-1)[int(fault[0])] = fault[1]
            return values

        faults, invalid_action = evidence
        self._envs.hooks.check_rollout(trees.map_tensors(as_rollout, faults))
        reads.check([invalid_action], self._envs.actions.raise_if_invalid)

    def _observe(self, evidence: tuple[Any, Tensor]) -> None:
        self._envs.observe_infos(*evidence)


class _RolloutCall(PlainCall):
    """One rollout. Its check is that of a short one, since a check keeps several copies of the results."""

    def __init__(self, rollouts: FusedRollouts, keywords: dict[str, Tensor]) -> None:
        super().__init__(rollouts, (keywords,), {})
        self._rollouts, self._keywords = rollouts, keywords

    def check(self, lowered: Lowered, make_runner: Callable[[Lowered], Runner]) -> bool:
        short = copy.copy(self._rollouts)
        short.steps = min(short.steps, CHECKED_ROWS)
        call = PlainCall(short, (self._keywords,), {})
        return call.check(call.lower(lowered.name), make_runner)


def _first_fault(tensor: Tensor) -> Tensor:
    """For a tensor of shape [steps, envs, ...], the first transition with a number that is not finite, and that number.

    Both are 0 if there is none.
    """
    if not tensor.is_floating_point() or not tensor.numel():
        return torch.zeros(2, device=tensor.device)
    rows = tensor.reshape(tensor.shape[0] * tensor.shape[1], -1)
    transition = _first_false(rows.isfinite().all(1))
    row = rows.index_select(0, transition)[0]
    value = row.index_select(0, _first_false(row.isfinite())).float()
    return torch.cat([transition.float(), value]).where(~value.isfinite(), 0)


def _first_false(flags: Tensor) -> Tensor:
    """Its index, or else the last one, of shape [1]."""
    return torch.where(flags, len(flags) - 1, torch.arange(len(flags), device=flags.device)).amin()[None]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
