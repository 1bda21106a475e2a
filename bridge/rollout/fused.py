"""Fused rollouts: each is one call of a compiled scan, which has the torch policy inside."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.interop import trees
from tandemrl.bridge.interop.dlpack import export_array, export_tree
from tandemrl.bridge.interop.packing import Packing
from tandemrl.bridge.interop.programs import compile_for, cpu_options_for
from tandemrl.bridge.interop.transport import Slot, Staging, copy_in
from tandemrl.bridge.lowering.capture.random_ops import draw_all
from tandemrl.bridge.lowering.emit.interpret import Arrays
from tandemrl.bridge.lowering.recording.record import Call
from tandemrl.bridge.lowering.running.function import Cache, Lowered, is_enabled
from tandemrl.bridge.rollout.policy import ENV_ENTRIES, Policy, Rollout
from tandemrl.bridge.rollout.scan import ScanInputs, first_update, scan_rollout

_ADVICE = (
    "Pass a number that changes to collect() as a keyword, which the policy gets as a tensor. In place of branching on "
    "it, choose with torch.where."
)


class _Played(NamedTuple):
    """One rollout's results, in torch. The last three have a leading axis of steps."""

    env_state: Arrays
    invalid_action: Tensor
    carry: list[Tensor]
    mutable: Arrays  # joined, as `Lowered.store` takes them
    entries: dict[str, Any]
    outputs: list[Tensor]
    given_carry: list[Tensor]


class _Program:
    """One recording of a policy, compiled with the envs into `scan_rollout`.

    Attributes:
        noise: For each of the policy's draws, the tensor to fill before a call, with a leading axis of steps.
    """

    def __init__(
        self,
        envs: JaxVectorEnv,
        lowered: Lowered,
        steps: int,
        names: tuple[str, ...],
        carry: list[Tensor],
        keywords: list[Tensor],
    ) -> None:
        self._envs = envs
        self._graph = graph = lowered.graph
        self._layout = layout = lowered.state.layout
        carry_slots = [Slot(tuple(tensor.shape), tensor.dtype) for tensor in carry]
        keyword_slots = tuple(Slot(tuple(tensor.shape), tensor.dtype, on_host=tensor.is_cpu) for tensor in keywords)
        # A draw that names no generator takes the collector's, which lies where the envs do.
        noise_slots = tuple(
            Slot((steps, *draw.shape), draw.dtype, on_host=bool(draw.generator) and draw.device != envs.device)
            for draw in lowered.recording.draws
        )
        self._staging = Staging(
            envs.device, state=layout.slots, given=[*carry_slots, *carry_slots, *keyword_slots], noise=noise_slots
        )
        self.noise = self._staging.tensors["noise"]
        self._carried = len(carry)
        flag = jax.ShapeDtypeStruct((), "float32")
        self._small = Packing([flag, *(slot.struct() for slot in carry_slots)])
        # The graph's last outputs are inputs that the policy wrote to.
        returned = len(graph.outputs) - len(lowered.recording.written_inputs)

        def rollout(packed: Arrays, sent: Arrays, shared: Arrays) -> tuple[Any, ...]:
            results = scan_rollout(envs.program, graph, returned, steps, names, self._inputs(packed, sent, shared))
            small = self._small.pack([results.state.invalid_action, *results.carry])
            batch = results.entries, results.outputs, results.given_carry
            return envs.program.packing.pack_tree(results.state), small, layout.join(graph, results.mutable), *batch

        def update(packed: Arrays, sent: Arrays, shared: Arrays) -> Arrays:
            return layout.join(graph, first_update(graph, self._inputs(packed, sent, shared)))

        arguments = envs.program.packing.carriers, self._staging.structs, lowered.shared_structs()
        work = envs.program.identity, lowered.signature, keyword_slots, noise_slots, returned, steps, names
        options = cpu_options_for([*graph.sizes, *(carrier.size for carrier in envs.program.packing.carriers)])
        if envs.env.__tandemrl_hints__().costly_reset:  # a physics engine, whose many ops XLA may run side by side
            options = {}
        self._rollout = compile_for(envs.device, rollout, *arguments, cpu_options=options, work=work)
        self._update = compile_for(envs.device, update, *arguments, work=(*work, "update")) if graph.mutable else None

    def play(self, lowered: Lowered, given: list[Tensor]) -> _Played:
        """One rollout from the envs' present state. `given` is the carry, its initial value and the keywords."""
        env_state, small, mutable, entries, outputs, given_carry = self._rollout(*self._arguments(lowered, given))
        invalid_action, *carry = self._small.export(small, self._envs.device)
        return _Played(
            env_state,
            invalid_action,
            _widened(carry, given),
            mutable,
            export_tree(entries),
            _widened(map(export_array, outputs), self._graph.outputs),
            _widened(map(export_array, given_carry), given),
        )

    def first_update(self, lowered: Lowered, given: list[Tensor]) -> Arrays:
        """What `play` gives as `mutable`, but after one step. It is for checking a policy that updates tensors."""
        return [] if self._update is None else self._update(*self._arguments(lowered, given))

    def _arguments(self, lowered: Lowered, given: list[Tensor]) -> tuple[Arrays, Arrays, Arrays]:
        copy_in(self._staging.tensors["given"], given)
        lowered.recording.load()
        shared = lowered.load(self._staging.tensors["state"])
        return self._envs.packed_state, self._staging.send(), shared

    def _inputs(self, packed: Arrays, sent: Arrays, shared: Arrays) -> ScanInputs:
        fixed, mutable = self._layout.split(self._graph, shared, self._staging.read(sent, "state"))
        given = self._staging.read(sent, "given")
        return ScanInputs(
            state=self._envs.program.packing.unpack_tree(packed),
            fixed=fixed,
            mutable=mutable,
            carry=given[: self._carried],
            initial_carry=given[self._carried : 2 * self._carried],
            keywords=given[2 * self._carried :],
            noise=self._staging.read(sent, "noise"),
        )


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
        self._cache: Cache[_Program] = Cache(policy.function, _ADVICE)

    def prepare(self, carry: list[Tensor], keywords: dict[str, Tensor]) -> tuple[Lowered, _Program]:
        """Records, compiles and checks the policy, unless that has been done and still holds. The envs do not move."""
        if not is_enabled():
            raise LoweringError("TANDEMRL_JIT=0 has turned compiling off.")

        def inputs() -> list[Tensor]:
            return [*jax.tree.leaves(self._envs.observation()), *carry, *self._policy.on_device(keywords).values()]

        def call(tensors: list[Tensor]) -> Any:
            structure: Any = jax.tree.structure(self._envs.program.state_structs.obs)
            obs = structure.unflatten(tensors[: structure.num_leaves])
            rest = tensors[structure.num_leaves :]
            return self._policy(obs, rest[: len(carry)], dict(zip(keywords, rest[len(carry) :], strict=True)))

        def build(lowered: Lowered) -> _Program:
            if lowered.recording.proxies or lowered.recording.reports:
                raise LoweringError("The policy uses a collector or a replay memory, which a fused rollout cannot.")
            if lowered.device != self._envs.device:
                where = f"{lowered.device}, but the envs are on {self._envs.device}"
                raise LoweringError(f"The policy has tensors on {where}.")
            return _Program(self._envs, lowered, self._steps, self._names, carry, list(keywords.values()))

        def check(lowered: Lowered, program: _Program) -> None:
            self._check(lowered, program, call, inputs(), self._given(carry, keywords))

        key = tuple((name, tensor.shape, tensor.dtype) for name, tensor in keywords.items())
        return self._cache.get(key, call, inputs, (), build, check)

    def run(self, carry: list[Tensor], keywords: dict[str, Tensor], generator: torch.Generator) -> Rollout:
        """The next rollout. The policy's random numbers come from `generator`."""
        lowered, program = self.prepare(carry, keywords)
        with lowered.running:
            for draw, target in zip(lowered.recording.draws, program.noise, strict=True):
                draw.fill(target, generator)
            played = program.play(lowered, self._given(carry, keywords))
            entries = played.entries
            self._envs.hooks.check_rollout(entries)
            self._envs.commit(played.env_state, played.invalid_action)
            lowered.store(played.mutable, self._steps)
        if "info" in entries and self._envs.hooks.infos:
            self._envs.hooks.infos.observe(entries["info"], entries["terminated"] | entries["truncated"])

        # The policy's result ends with the next carry, whose place the given one takes in the batch.
        leaves = played.outputs + played.given_carry
        action, extras, given_carry = trees.unflatten(lowered.recording.spec, leaves, lead=(self._steps,))
        [action] = _widened([action], [self._envs.actions])
        return Rollout(entries | {"action": action} | self._policy.recorded(extras, given_carry), played.carry)

    def _given(self, carry: list[Tensor], keywords: dict[str, Tensor]) -> list[Tensor]:
        return [*carry, *self._policy.initial_carry, *keywords.values()]

    def _check(
        self, lowered: Lowered, program: _Program, call: Call, arguments: list[Tensor], given: list[Tensor]
    ) -> None:
        """Compares a rollout's first step with one call of the policy in torch."""
        ended = torch.zeros(self._envs.num_envs, dtype=torch.bool, device=lowered.device)

        def compiled() -> Any:
            for numbers, target in zip(draw_all(lowered.recording.draws), program.noise, strict=True):
                target.copy_(numbers)
            played = program.play(lowered, given)
            ended.copy_(played.entries["terminated"][0] | played.entries["truncated"][0])
            leaves = [output[0] for output in played.outputs]
            leaves += played.carry if self._steps == 1 else [carry[1] for carry in played.given_carry]
            lowered.store(program.first_update(lowered, given), 1)
            leaves = [leaf.to(device) for leaf, (device, _) in zip(leaves, lowered.output_types, strict=False)]
            return trees.unflatten(lowered.recording.spec, leaves)

        def untouched() -> Any:
            action, extras, next_carry = call([tensor.clone() for tensor in arguments])
            return action, extras, self._policy.restarted(next_carry, ended)

        lowered.check(arguments, compiled, untouched)


def _widened(tensors: Iterable[Tensor], models: Sequence[Any]) -> list[Tensor]:
    """Each tensor in the dtype of its model, which JAX may have narrowed."""
    return [x if x.dtype is model.dtype else x.to(model.dtype) for x, model in zip(tensors, models, strict=False)]
