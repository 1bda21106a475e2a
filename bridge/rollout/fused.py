"""A whole rollout as one compiled scan, with the torch policy inside."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.bridge.envs.jax_envs import JaxVectorEnv, VectorState
from tandemrl.bridge.interop import trees
from tandemrl.bridge.interop.dlpack import export_array, export_tree
from tandemrl.bridge.interop.programs import compile_for
from tandemrl.bridge.interop.transport import Staging
from tandemrl.bridge.lowering.emit.interpret import Arrays, interpret
from tandemrl.bridge.lowering.function import Cache, Lowered
from tandemrl.bridge.lowering.graph import Graph
from tandemrl.bridge.lowering.packing import Packing
from tandemrl.bridge.rollout.policy import Policy

Rollout = tuple[dict[str, Any], list[Tensor]]  # the batch's entries, and the carry after it


class FusedRollouts:
    def __init__(self, envs: JaxVectorEnv, policy: Policy, steps: int) -> None:
        self._envs, self._policy, self._steps = envs, policy, steps
        self._staging = Staging(envs.device)
        self._cache: Cache[Any] = Cache(policy.function, "Pass values that change to collect() as keywords.")

    def prepare(self, carry: list[Tensor], keywords: dict[str, Tensor]) -> tuple[Lowered, Any]:
        """Records and compiles the policy, unless that has been done and still holds."""

        def inputs() -> list[Tensor]:
            return [*jax.tree.leaves(self._envs._observation()), *carry, *keywords.values()]

        def call(tensors: list[Tensor]) -> Any:
            structure: Any = jax.tree.structure(self._envs._current().obs)
            obs, rest = structure.unflatten(tensors[: structure.num_leaves]), tensors[structure.num_leaves :]
            return self._policy(obs, rest[: len(carry)], dict(zip(keywords, rest[len(carry) :], strict=True)))

        def build(lowered: Lowered, example: list[Tensor]) -> Any:
            if lowered.device != self._envs.device:
                raise LoweringError(
                    f"The policy has tensors on {lowered.device}, but the envs are on {self._envs.device}."
                )
            assert lowered.recording.sample is not None
            noise = [x.to(lowered.device).expand(self._steps, *x.shape) for x in lowered.recording.sample.noise]
            arguments = self._arguments(lowered, carry, keywords, self._put("noise", noise))
            scan = functools.partial(self._scan, lowered.graph, _returned(lowered))
            work = self._envs._work(lowered.graph.signature, _returned(lowered), self._steps)
            program = compile_for(lowered.device, scan, *arguments, work=work)
            *_, outputs, _ = program(*arguments)
            lowered.verify([export_array(array)[0] for array in outputs])
            return program

        key = tuple((name, tensor.shape, tensor.dtype) for name, tensor in keywords.items())
        return self._cache.get(key, call, inputs, (), build)

    def run(self, carry: list[Tensor], keywords: dict[str, Tensor], generator: torch.Generator) -> Rollout:
        lowered, program = self.prepare(carry, keywords)
        noise = []
        for index, draw in enumerate(lowered.recording.draws):
            mirror = self._staging.reserve(("noise", index), (self._steps, *draw.shape), draw.dtype)
            if (source := (draw.generator or generator).device).type == lowered.device.type:
                draw.fill(mirror.tensor, generator)
            else:
                mirror.tensor.copy_(draw.fill(torch.empty_like(mirror.tensor, device=source), generator))
            noise.append(mirror.array())
        arguments = self._arguments(lowered, carry, keywords, noise)
        state, packed, next_carry, entries, outputs, given_carry = program(*arguments)
        entries = export_tree(entries)
        self._envs.hooks.check_rollout(entries)
        self._envs._advance(state)
        lowered.store(packed)

        def restored(arrays: Arrays, like: Any) -> list[Tensor]:
            return [export_array(array).to(model.dtype) for array, model in zip(arrays, like, strict=False)]

        # The spec ends with the next carry, whose place the given one takes in the batch.
        leaves = restored(outputs, lowered.graph.outputs) + restored(given_carry, carry)
        action, extras, given = trees.unflatten(lowered.recording.spec, leaves, lead=(self._steps,))
        entries["action"] = action.to(self._envs._actions.dtype)
        return entries | self._policy.recorded(extras, given), restored(next_carry, carry)

    def _arguments(self, lowered: Lowered, carry: list[Tensor], keywords: dict[str, Tensor], noise: Arrays) -> Any:
        inputs = {"carry": carry, "initial": self._policy.initial_carry, "keywords": list(keywords.values())}
        return self._envs._current(), *lowered.load(), *(self._put(*group) for group in inputs.items()), noise

    def _put(self, name: str, tensors: list[Tensor]) -> list[jax.Array]:
        return [self._staging.put((name, index), tensor) for index, tensor in enumerate(tensors)]

    def _scan(
        self,
        graph: Graph,
        returned: int,
        state: VectorState,
        fixed: Arrays,
        mutable: Arrays,
        carry: Arrays,
        initial: Arrays,
        keywords: Arrays,
        noise: Arrays,
    ) -> Any:
        envs, recorded = self._envs, returned - len(carry)

        def step(carried: Any, drawn: Arrays) -> Any:
            batched, obs, mutable, carry = carried
            outputs, mutable = interpret(graph, fixed, mutable, [*jax.tree.leaves(obs), *carry, *keywords], drawn)
            batched, result = envs._batched.step(batched, envs._actions.cast(outputs[0]))
            ended = result.terminated | result.truncated
            next_carry = [
                jnp.where(ended.reshape(-1, *[1] * (start.ndim - 1)), start, value)
                for start, value in zip(initial, outputs[recorded:returned], strict=True)
            ]
            entries = {"obs": obs, "next_obs": result.final_obs} | {
                name: getattr(result, name)
                for name in ("reward", "terminated", "truncated", "episode_return", "episode_length")
            }
            if result.info:
                entries["info"] = result.info
            return (batched, result.obs, mutable, next_carry), (entries, outputs[:recorded], carry)

        start = state.batched, state.obs, list(mutable), list(carry)
        (batched, obs, mutable, carry), (entries, outputs, given) = lax.scan(step, start, noise, length=self._steps)
        episodes = state.episodes + (entries["terminated"] | entries["truncated"]).sum(0, dtype=jnp.int32)
        fault = jnp.where(state.fault == 0, envs._actions.fault(outputs[0]), state.fault)
        return VectorState(batched, obs, episodes, fault), Packing(graph).pack(mutable), carry, entries, outputs, given


def _returned(lowered: Lowered) -> int:
    """How many of the graph's outputs the policy returns; the others are inputs that it wrote to."""
    return len(lowered.graph.outputs) - len(lowered.recording.written_inputs)
