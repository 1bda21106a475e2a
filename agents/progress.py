"""What an agent's loop yields, and the metrics that several agents put in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl.bridge.interop import reads

Metrics = dict[str, Tensor | float]
"""What a round has measured, before its tensors are read."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """A report of where a run stands, which an agent's `train` yields.

    `policy` and `state_dict` follow the live run, so use them before asking for the next report.
    """

    step: int
    """Transitions collected so far, summed over envs."""
    updates: int
    """Gradient updates so far."""
    metrics: dict[str, float]
    """What was measured since the previous report, under CleanRL's names."""
    policy: nn.Module
    """The module being trained: a batch of observations in, greedy actions out."""
    state_dict: Callable[[], dict[str, Any]]
    """Returns a copy of the state that, passed to `train` as `state`, continues the run exactly."""


def as_floats(metrics: Mapping[str, Tensor | float]) -> dict[str, float]:
    """The metrics as Python's numbers. It reads from the device only once."""
    tensors = {name: value for name, value in metrics.items() if isinstance(value, Tensor)}
    read = dict(zip(tensors, reads.read(list(tensors.values())), strict=True))
    return {name: read[name] if name in read else float(value) for name, value in metrics.items()}


def round_metrics(rollout: TensorDict, metrics: Mapping[str, Tensor | float]) -> dict[str, float]:
    """The `episode_metrics` of a rollout and then `metrics`, as floats. It reads from the device only once."""
    ended = rollout["terminated"] | rollout["truncated"]
    totals = {
        "charts/episodes": ended.sum(),
        "charts/episodic_return": rollout["episode_return"].where(ended, 0).sum(),
        "charts/episodic_length": rollout["episode_length"].where(ended, 0).sum(),
    }
    numbers = as_floats({**totals, **metrics})
    count = int(numbers["charts/episodes"])
    if not count:
        return {name: numbers[name] for name in metrics}
    return numbers | {name: numbers[name] / count for name in totals} | {"charts/episodes": count}


def episode_metrics(batch: TensorDict) -> dict[str, float]:
    """The count, mean return and mean length of the episodes that ended in a rollout. Empty if none did."""
    return round_metrics(batch, {})


def twin_metrics(values: Sequence[Tensor], losses: Sequence[Tensor]) -> dict[str, Tensor]:
    """The mean value and the loss of each of two critics, and their mean loss, under CleanRL's names.

    Args:
        values: Each critic's Q(s, a), of shape [batch].
        losses: Each critic's loss, a scalar.
    """
    metrics = {"losses/qf_loss": (losses[0] + losses[1]).detach() / 2}
    for number, (value, loss) in enumerate(zip(values, losses, strict=True), 1):
        metrics[f"losses/qf{number}_values"] = value.detach().mean()
        metrics[f"losses/qf{number}_loss"] = loss.detach()
    return metrics
