"""A whole rollout as one pure scan, with the recorded policy inside."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tandemrl.bridge.envs.program import EnvProgram, ProgramState
from tandemrl.bridge.lowering.emit.interpret import Arrays, interpret
from tandemrl.bridge.lowering.graph import Graph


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
    mutable: Arrays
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
    return ScanResults(state, mutable, carry, entries, outputs, given_carry)


def first_update(graph: Graph, inputs: ScanInputs) -> Arrays:
    """The tensors that the policy updates, after one step. A whole rollout gives only their last values."""
    policy_inputs = [*jax.tree.leaves(inputs.state.obs), *inputs.carry, *inputs.keywords]
    _, mutable = interpret(graph, inputs.fixed, inputs.mutable, policy_inputs, [noise[0] for noise in inputs.noise])
    return mutable
