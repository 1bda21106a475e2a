"""What an agent's loop yields, and the metrics that several agents put in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl.bridge.interop import reads

_EPISODES = "charts/episodes"


class Mean(NamedTuple):
    """A metric that is `total / weight`. With a weight of 0 there was nothing to measure, and it is not logged."""

    total: Tensor | float
    weight: Tensor | float


Metrics = dict[str, Tensor | float | Mean]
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


def as_floats(metrics: Mapping[str, Tensor | float | Mean]) -> dict[str, float]:
    """The metrics as Python's numbers. It reads from the device only once."""
    means = {name: value if isinstance(value, Mean) else Mean(value, 1) for name, value in metrics.items()}
    read = iter(reads.read([number for mean in means.values() for number in mean if isinstance(number, Tensor)]))
    floats = {}
    for name, mean in means.items():
        total, weight = (next(read) if isinstance(number, Tensor) else number for number in mean)
        if weight:
            floats[name] = int(total) if name == _EPISODES else total / weight
    return floats


def episodes(rollout: TensorDict) -> Metrics:
    """The count, mean return and mean length of the episodes that ended in a rollout, before they are read."""
    ended = rollout["terminated"] | rollout["truncated"]
    count = ended.sum()
    return {
        _EPISODES: Mean(count, count.clamp(max=1)),
        "charts/episodic_return": Mean(rollout["episode_return"].where(ended, 0).sum(), count),
        "charts/episodic_length": Mean(rollout["episode_length"].where(ended, 0).sum(), count),
    }


def round_metrics(rollout: TensorDict, metrics: Mapping[str, Tensor | float | Mean]) -> dict[str, float]:
    """The `episode_metrics` of a rollout and then `metrics`, as floats. It reads from the device only once."""
    return as_floats({**episodes(rollout), **metrics})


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
