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
from tandemrl.bridge.interop.transport import Staging
from tandemrl.bridge.lowering.emit.interpret import Arrays, interpret
from tandemrl.bridge.lowering.function import Cache, Lowered
from tandemrl.bridge.lowering.graph import Graph
from tandemrl.bridge.lowering.packing import Packing
from tandemrl.bridge.rollout.policy import ENV_ENTRIES, Policy, Rollout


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
        self._cache: Cache[Any] = Cache(policy.function, "Pass values that change to collect() as keywords.")

    def prepare(self, carry: list[Tensor], keywords: dict[str, Tensor]) -> tuple[Lowered, Callable[..., ScanResults]]:
        """Records and compiles the policy, unless that has been done and still holds. The envs do not move."""

        def inputs() -> list[Tensor]:
            return [*jax.tree.leaves(self._envs.observation()), *carry, *keywords.values()]

        def call(tensors: list[Tensor]) -> Any:
            structure: Any = jax.tree.structure(self._envs.state.obs)
            obs = structure.unflatten(tensors[: structure.num_leaves])
            rest = tensors[structure.num_leaves :]
            return self._policy(obs, rest[: len(carry)], dict(zip(keywords, rest[len(carry) :], strict=True)))

        key = tuple((name, tensor.shape, tensor.dtype) for name, tensor in keywords.items())
        return self._cache.get(key, call, inputs, (), lambda lowered, _: self._compile(lowered, carry, keywords))

    def run(self, carry: list[Tensor], keywords: dict[str, Tensor], generator: torch.Generator) -> Rollout:
        """The next rollout. The policy's random numbers come from `generator`."""
        lowered, compiled = self.prepare(carry, keywords)
        results = compiled(self._inputs(lowered, carry, keywords, self._draw_noise(lowered, generator)))
        entries = export_tree(results.entries)
        self._envs.hooks.check_rollout(entries)
        self._envs.commit(results.state)
        lowered.store(results.mutable)

        # The policy's result ends with the next carry, whose place the given one takes in the batch.
        leaves = _tensors(results.outputs, lowered.graph.outputs) + _tensors(results.given_carry, carry)
        action, extras, given_carry = trees.unflatten(lowered.recording.spec, leaves, lead=(self._steps,))
        entries["action"] = action.to(self._envs.actions.dtype)
        return Rollout(entries | self._policy.recorded(extras, given_carry), _tensors(results.carry, carry))

    def _compile(self, lowered: Lowered, carry: list[Tensor], keywords: dict[str, Tensor]) -> Callable[..., Any]:
        """Compiles the scan, and checks its first step against what torch computed while recording."""
        if lowered.device != self._envs.device:
            raise LoweringError(f"The policy has tensors on {lowered.device}, but the envs are on {self._envs.device}.")
        assert lowered.recording.sample is not None
        noise = [x.to(lowered.device).expand(self._steps, *x.shape) for x in lowered.recording.sample.noise]
        inputs = self._inputs(lowered, carry, keywords, self._stage("noise", noise))
        # The graph's last outputs are inputs that the policy wrote to.
        returned = len(lowered.graph.outputs) - len(lowered.recording.written_inputs)
        program = self._envs.program
        scan = functools.partial(scan_rollout, program, lowered.graph, returned, self._steps, self._names)
        work = (program.identity, lowered.graph.signature, returned, self._steps, self._names)
        compiled = compile_for(lowered.device, scan, inputs, work=work)
        lowered.verify([export_array(array)[0] for array in compiled(inputs).outputs])
        return compiled

    def _draw_noise(self, lowered: Lowered, generator: torch.Generator) -> Arrays:
        """Makes in torch all the random draws that the policy needs for one rollout."""
        noise = []
        for index, draw in enumerate(lowered.recording.draws):
            mirror = self._staging.reserve(("noise", index), (self._steps, *draw.shape), draw.dtype)
            source = (draw.generator or generator).device
            if source.type == lowered.device.type:
                draw.fill(mirror.tensor, generator)
            else:
                mirror.tensor.copy_(draw.fill(torch.empty_like(mirror.tensor, device=source), generator))
            noise.append(mirror.array())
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
