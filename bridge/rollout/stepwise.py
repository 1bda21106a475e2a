"""Rollouts in which the policy runs in torch, between the steps of a vector env."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.envs.base import VectorEnv
from tandemrl.bridge.interop import trees
from tandemrl.bridge.interop.devices import default_generator
from tandemrl.bridge.rollout.policy import Memory, Policy


def play(
    envs: VectorEnv, policy: Policy, carry: list[Tensor], keywords: dict[str, Tensor], *, copies: bool = True
) -> Iterator[tuple[dict[str, Any], list[Tensor]]]:
    """Takes one step each time that it is advanced, and yields that row of the batch and the carry after it.

    With `copies`, the policy runs on copies of its inputs and its results are copied, so that the rows stay true even
    if it writes into its inputs, or returns a buffer that it reuses.
    """

    def protected(tree: Any) -> Any:
        return trees.map_tensors(torch.clone, tree) if copies else tree

    obs = envs.observation()
    while True:
        action, extras, next_carry = protected(policy(*protected((obs, carry, keywords))))
        next_obs, reward, terminated, truncated, info = envs.step(action)
        totals = info.pop("episode")
        ended = info.pop("_episode")
        row = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": info.pop("final_obs"),
            "terminated": terminated,
            "truncated": truncated,
            "episode_return": totals["r"],
            "episode_length": totals["l"],
        }
        row |= {name: info.pop(name) for name in envs.marks}
        if info:
            row["info"] = info
        row |= policy.recorded(extras, carry)
        obs = next_obs
        carry = policy.restarted(next_carry, ended)
        yield row, carry


class StepwiseRollouts:
    """Rollouts of `steps` steps, for any policy on any vector env."""

    def __init__(self, envs: VectorEnv, policy: Policy, steps: int) -> None:
        self._envs = envs
        self._policy = policy
        self._steps = steps

    def run(self, memory: Memory, keywords: dict[str, Tensor], generator: torch.Generator) -> dict[str, Any]:
        """The next rollout's entries. The policy's random numbers come from `generator`."""
        envs, carry = self._envs, memory.carry
        if carry:  # `envs.step` or `envs.reset` may have ended episodes since the last rollout
            carry = self._policy.restarted(carry, envs.episode_counts() != memory.episode_counts)
        rows: list[Any] = []
        try:
            with as_default(generator, envs.device):
                steps = play(envs, self._policy, carry, self._policy.on_device(keywords))
                for _ in range(self._steps):
                    row, carry = next(steps)
                    row["action"] = row["action"].to(envs.device, envs.actions.dtype)
                    rows.append(TensorDict(row, envs.num_envs))
        except InputError:  # An invalid action may have a cause that the hook knows, such as a NaN observation.
            for seen in (*rows, {"obs": envs.observation()}):
                envs.hooks.check_rollout(trees.map_tensors(lambda tensor: tensor[None], seen))
            raise
        entries = dict(torch.stack(rows).items())  # type: ignore[attr-defined]
        envs.hooks.check_rollout(entries)
        envs.check_actions()
        if carry:
            memory.carry, memory.episode_counts = carry, envs.episode_counts()
        return entries


@contextmanager
def as_default(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Makes torch's draws on `device` continue `generator`'s stream, and leaves the default stream as it was."""
    default = default_generator(device)
    outer = default.get_state()
    default.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(default.get_state())
        default.set_state(outer)
