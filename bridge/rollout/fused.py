"""A whole rollout as one compiled scan, with the torch policy inside."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.envs.program import EnvProgram, ProgramState
from tandemrl.bridge.interop import trees
from tandemrl.bridge.interop.dlpack import export_array, export_tree
from tandemrl.bridge.interop.programs import compile_for
from tandemrl.bridge.interop.transport import SharedTensor, Staging
from tandemrl.bridge.lowering.emit.interpret import Arrays, interpret
from tandemrl.bridge.lowering.function import Cache, Lowered, is_enabled
from tandemrl.bridge.lowering.graph import Graph
from tandemrl.bridge.lowering.packing import Packing
from tandemrl.bridge.lowering.recording import Call
from tandemrl.bridge.rollout.policy import ENV_ENTRIES, Policy, Rollout

_ADVICE = (
    "Pass a number that changes to collect() as a keyword, which the policy gets as a tensor. In place of branching on "
    "it, choose with torch.where."
)


class ScanInputs(NamedTuple):
    """The arguments of `scan_rollout` that change from one rollout to the next."""

    state: ProgramState
    fixed: Arrays  # the tensors that the policy only reads, such as its weights
    mutable: Arrays  # the tensors that it updates in place
    carry: Arrays
    initial_carry: Arrays
    keywords: Arrays
    noise: Arrays  # the policy's random draws, with a leading axis of steps


class ScanResults(NamedTuple):
    """What `scan_rollout` returns. The last three have a leading axis of steps."""

    state: ProgramState
    mutable: Arrays  # packed by `Packing`
    carry: Arrays
    entries: dict[str, Any]  # the batch's entries that come from the envs
    outputs: Arrays  # the policy's actions, then its extras
    given_carry: Arrays


def scan_rollout(
    program: EnvProgram, graph: Graph, returned: int, steps: int, names: Sequence[str], inputs: ScanInputs
) -> ScanResults:
    """Plays a recorded policy on an env program. It is pure, so it can be part of a larger compiled program.

    Args:
        program: The envs.
        graph: The policy. It takes the observations, the carry and the keywords, and returns the actions, the extras
            and the next carry.
        returned: How many of the graph's outputs those are.
        steps: The rollout's length.
        names: Which of `ENV_ENTRIES` to return. They must include "terminated" and "truncated".
        inputs: The state of the envs and of the policy.
    """
    recorded = returned - len(inputs.carry)

    def step(running: tuple[ProgramState, Arrays, Arrays], noise: Arrays) -> Any:
        state, mutable, carry = running
        policy_inputs = [*jax.tree.leaves(state.obs), *carry, *inputs.keywords]
        outputs, mutable = interpret(graph, inputs.fixed, mutable, policy_inputs, noise)
        next_state, transition = program.step_untallied(state, outputs[0])
        next_carry = [
            jnp.where(transition.ended.reshape(-1, *[1] * (start.ndim - 1)), start, value)
            for start, value in zip(inputs.initial_carry, outputs[recorded:returned], strict=True)
        ]
        row = transition._asdict() | {"obs": state.obs, "next_obs": transition.final_obs}
        entries = {name: row[name] for name in names if name != "info" or transition.info}
        return (next_state, mutable, next_carry), (entries, outputs[:recorded], carry)

    start = (inputs.state, list(inputs.mutable), list(inputs.carry))
    (state, mutable, carry), (entries, outputs, given_carry) = lax.scan(step, start, inputs.noise, length=steps)
    state = program.tally(state, outputs[0], entries["terminated"] | entries["truncated"])
    return ScanResults(state, Packing(graph).pack(mutable), carry, entries, outputs, given_carry)


def _first_update(graph: Graph, inputs: ScanInputs) -> Arrays:
    """The packed tensors that the policy updates, after one step. A whole rollout gives only their last values."""
    policy_inputs = [*jax.tree.leaves(inputs.state.obs), *inputs.carry, *inputs.keywords]
    _, mutable = interpret(graph, inputs.fixed, inputs.mutable, policy_inputs, [noise[0] for noise in inputs.noise])
    return Packing(graph).pack(mutable)


class _Programs(NamedTuple):
    """What is compiled for one recording of a policy."""

    rollout: Callable[[ScanInputs], ScanResults]
    first_update: Callable[[ScanInputs], Arrays] | None  # for checking a policy that updates tensors


class FusedRollouts:
    """Rollouts of `steps` steps, each of them one call of a compiled `scan_rollout`.

    Args:
        envs: They hold the env state between rollouts.
        policy: It is recorded at the first rollout, and again when a Python value that it reads has changed.
        steps: The length of a rollout.
        names: Which of `ENV_ENTRIES` a rollout keeps.
    """

    def __init__(self, envs: JaxVectorEnv, policy: Policy, steps: int, names: tuple[str, ...] = ENV_ENTRIES) -> None:
        self._envs = envs
        self._policy = policy
        self._steps = steps
        self._names = names
        self._staging = Staging(envs.device)
        self._cache: Cache[_Programs] = Cache(policy.function, _ADVICE)

    def prepare(self, carry: list[Tensor], keywords: dict[str, Tensor]) -> tuple[Lowered, _Programs]:
        """Records, compiles and checks the policy, unless that has been done and still holds. The envs do not move."""
        if not is_enabled():
            raise LoweringError("TANDEMRL_JIT=0 has turned compiling off.")

        def inputs() -> list[Tensor]:
            return [*jax.tree.leaves(self._envs.observation()), *carry, *keywords.values()]

        def call(tensors: list[Tensor]) -> Any:
            structure: Any = jax.tree.structure(self._envs.state.obs)
            obs = structure.unflatten(tensors[: structure.num_leaves])
            rest = tensors[structure.num_leaves :]
            return self._policy(obs, rest[: len(carry)], dict(zip(keywords, rest[len(carry) :], strict=True)))

        def check(lowered: Lowered, programs: _Programs) -> None:
            self._check(lowered, programs, call, inputs(), carry, keywords)

        key = tuple((name, tensor.shape, tensor.dtype) for name, tensor in keywords.items())
        return self._cache.get(key, call, inputs, (), lambda lowered: self._compile(lowered, carry, keywords), check)

    def run(self, carry: list[Tensor], keywords: dict[str, Tensor], generator: torch.Generator) -> Rollout:
        """The next rollout. The policy's random numbers come from `generator`."""
        lowered, programs = self.prepare(carry, keywords)
        with lowered.running():
            results = programs.rollout(self._inputs(lowered, carry, keywords, self._draw_noise(lowered, generator)))
            entries = export_tree(results.entries)
            self._envs.hooks.check_rollout(entries)
            self._envs.commit(results.state)
            lowered.store(results.mutable)

        # The policy's result ends with the next carry, whose place the given one takes in the batch.
        leaves = _tensors(results.outputs, lowered.graph.outputs) + _tensors(results.given_carry, carry)
        action, extras, given_carry = trees.unflatten(lowered.recording.spec, leaves, lead=(self._steps,))
        entries["action"] = action.to(self._envs.actions.dtype)
        return Rollout(entries | self._policy.recorded(extras, given_carry), _tensors(results.carry, carry))

    def _compile(self, lowered: Lowered, carry: list[Tensor], keywords: dict[str, Tensor]) -> _Programs:
        if lowered.device != self._envs.device:
            raise LoweringError(f"The policy has tensors on {lowered.device}, but the envs are on {self._envs.device}.")
        graph = lowered.graph
        inputs = self._inputs(lowered, carry, keywords, [buffer.array() for buffer in self._noise_buffers(lowered)])
        # The graph's last outputs are inputs that the policy wrote to.
        returned = len(graph.outputs) - len(lowered.recording.written_inputs)
        program = self._envs.program
        scan = functools.partial(scan_rollout, program, graph, returned, self._steps, self._names)
        work = (program.identity, graph.signature, returned, self._steps, self._names)
        rollout = compile_for(lowered.device, scan, inputs, work=work)
        if not graph.mutable:
            return _Programs(rollout, None)
        first_update = functools.partial(_first_update, graph)
        return _Programs(rollout, compile_for(lowered.device, first_update, inputs, work=(*work, "first update")))

    def _check(
        self,
        lowered: Lowered,
        programs: _Programs,
        call: Call,
        arguments: list[Tensor],
        carry: list[Tensor],
        keywords: dict[str, Tensor],
    ) -> None:
        """Compares a rollout's first step with one call of the policy in torch."""
        ended = torch.zeros(self._envs.num_envs, dtype=torch.bool, device=lowered.device)

        def compiled() -> Any:
            buffers = self._noise_buffers(lowered)
            for draw, buffer in zip(lowered.recording.draws, buffers, strict=True):
                buffer.tensor.copy_(draw.tensor())
            inputs = self._inputs(lowered, carry, keywords, [buffer.array() for buffer in buffers])
            results = programs.rollout(inputs)
            ended.copy_(export_array(results.entries["terminated"])[0] | export_array(results.entries["truncated"])[0])
            leaves = [output[0] for output in _tensors(results.outputs, lowered.graph.outputs)]
            if self._steps == 1:
                leaves += _tensors(results.carry, carry)
            else:
                leaves += [given[1] for given in _tensors(results.given_carry, carry)]
            lowered.store(programs.first_update(inputs) if programs.first_update else [])
            return trees.unflatten(lowered.recording.spec, leaves)

        def untouched() -> Any:
            action, extras, next_carry = call([tensor.clone() for tensor in arguments])
            return action, extras, self._policy.restarted(next_carry, ended)

        lowered.check(arguments, compiled, untouched)

    def _noise_buffers(self, lowered: Lowered) -> list[SharedTensor]:
        draws = enumerate(lowered.recording.draws)
        return [self._staging.reserve(("noise", i), (self._steps, *draw.shape), draw.dtype) for i, draw in draws]

    def _draw_noise(self, lowered: Lowered, generator: torch.Generator) -> Arrays:
        """Makes in torch all the random draws that the policy needs for one rollout."""
        noise = []
        for draw, buffer in zip(lowered.recording.draws, self._noise_buffers(lowered), strict=True):
            source = (draw.generator or generator).device
            if source.type == lowered.device.type:
                draw.fill(buffer.tensor, generator)
            else:
                buffer.tensor.copy_(draw.fill(torch.empty_like(buffer.tensor, device=source), generator))
            noise.append(buffer.array())
        return noise

    def _inputs(self, lowered: Lowered, carry: list[Tensor], keywords: dict[str, Tensor], noise: Arrays) -> ScanInputs:
        fixed, mutable = lowered.load()
        return ScanInputs(
            state=self._envs.state,
            fixed=fixed,
            mutable=mutable,
            carry=self._stage("carry", carry),
            initial_carry=self._stage("initial carry", self._policy.initial_carry),
            keywords=self._stage("keywords", list(keywords.values())),
            noise=noise,
        )

    def _stage(self, name: str, tensors: list[Tensor]) -> list[jax.Array]:
        return [self._staging.put((name, index), tensor) for index, tensor in enumerate(tensors)]


def _tensors(arrays: Arrays, models: Sequence[Any]) -> list[Tensor]:
    """`arrays` in torch, each with the dtype of its model, which JAX may have narrowed."""
    return [export_array(array).to(model.dtype) for array, model in zip(arrays, models, strict=False)]
