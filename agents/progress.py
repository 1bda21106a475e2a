"""What an agent's loop yields, and the metrics that several agents put in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn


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


def episode_metrics(batch: TensorDict) -> dict[str, float]:
    """The count, mean return and mean length of the episodes that ended in a rollout. Empty if none did."""
    ended = batch["terminated"] | batch["truncated"]
    count = int(ended.sum())
    if not count:
        return {}
    return {
        "charts/episodes": count,
        "charts/episodic_return": float(batch["episode_return"][ended].sum()) / count,
        "charts/episodic_length": float(batch["episode_length"][ended].sum()) / count,
    }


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
