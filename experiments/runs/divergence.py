"""Checks that find a NaN or infinity in a run, and name it and its step."""

import functools
import math
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from tandemrl._errors import DivergedError, RunError
from tandemrl.agents import ranks
from tandemrl.bridge.interop import reads

_QUANTITIES = {"obs": "observation", "reward": "reward", "next_obs": "observation"}
_MAY_BE_UNDEFINED = {"losses/explained_variance"}


class RolloutCheck:
    """Raises at the first observation or reward that is not finite.

    Attributes:
        step: The transitions before the next rollout. It counts those of the rollouts that it sees.
        agents: How many transitions one step of the env gives.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.agents = 1

    def __call__(self, rollout: Mapping[str, Any]) -> None:
        parts = [(quantity, *part) for key, quantity in _QUANTITIES.items() for part in _floats(rollout.get(key, None))]
        check = functools.partial(_check_sums, self.step, self.agents, parts)
        reads.check([tensor.sum() for _, _, tensor in parts], check)
        if "reward" in rollout:
            self.step += rollout["reward"].numel()


def _check_sums(step: int, agents: int, parts: list[tuple[str, str, Tensor]], *sums: float) -> None:
    """A sum is the quickest look. It may merely have overflowed, so a search of its tensor decides."""
    found = []
    for (quantity, path, tensor), total in zip(parts, sums, strict=True):
        if not math.isfinite(total):
            rows = tensor.reshape(tensor.shape[0] * tensor.shape[1], -1)
            for row, column in (~rows.isfinite()).nonzero()[:1].tolist():
                name = f"{quantity} {path!r}" if path else quantity
                found.append((row, f"the {name} of env {row % tensor.shape[1] // agents} is {rows[row, column]:g}"))
    if found:
        row, fault = min(found, key=lambda entry: entry[0])
        raise _diverged((step + row) // agents + 1, fault)


def first_faulty_loss(
    rounds: list[tuple[int, dict[str, float]]], ignored: Set[str]
) -> tuple[int, DivergedError | None]:
    """The number of the first round in which a metric with "loss" in its name is not finite, and the error for it."""
    names = {name: None for _, metrics in rounds for name in metrics}
    losses = [name for name in names if "loss" in name and name not in _MAY_BE_UNDEFINED and name not in ignored]
    for number, (step, metrics) in enumerate(rounds):
        for name in losses:
            if not math.isfinite(metrics.get(name, 0)):
                return number, _diverged(step, f"{name} is {metrics[name]:g}")
    return len(rounds), None


def check_weights(step: int, policy: nn.Module) -> None:
    """Raises if one of the policy's weights is not finite."""
    for name, weight in policy.named_parameters():
        if not weight.isfinite().all():
            raise _diverged(step, f"the policy's {name} is not finite")


def check_state(step: int, state: dict[str, Any]) -> None:
    """Raises if a network or optimizer in the agent's state holds a NaN.

    The last update can spoil one after its loss was taken. Infinity passes, since an action's bounds may be infinite.
    """
    for path, tensor in _floats({name: part for name, part in state.items() if name not in ("replay", "collector")}):
        if tensor.isnan().any():
            raise _diverged(step, f"{path} is nan")


def check_ranks_agree(policy: nn.Module) -> None:
    """Raises if torchrun's ranks no longer have the same weights."""
    if ranks.size > 1:
        weights = torch.cat([weight.detach().flatten() for weight in policy.parameters()])
        if not (ranks.joined(weights[None]) == weights).all():
            raise RunError("The ranks' weights differ. Under torchrun, an agent must step by `learning.descend`.")


def _floats(tree: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each float tensor in nested mappings, with its dotted path."""
    if isinstance(tree, Tensor):
        if torch.is_floating_point(tree):
            yield path, tree
    elif hasattr(tree, "items"):
        for key, part in tree.items():
            yield from _floats(part, f"{path}.{key}" if path else str(key))


def _diverged(step: int, fault: str) -> DivergedError:
    return DivergedError(f"The run diverged at step {step:,}: {fault}.")
