"""What an agent's loop yields, and the metrics that several agents put in it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl.bridge.interop import reads
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.jaxenvs.wrappers.players import IN_PLAY, TURN_SIGN

_EPISODES = "charts/episodes"


class Mean(NamedTuple):
    """A metric that is `total / weight`. With a weight of 0 there was nothing to measure, and it is not logged."""

    total: Tensor | float
    weight: Tensor | float


Metrics = dict[str, Tensor | float | Mean]
"""What a round has measured, before its tensors are read."""


class _AfterRounds(float):
    """A metric's value in the last round of a block. For the log, it keeps those of the earlier rounds."""

    earlier: list[float]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """A report of where a run stands, which an agent's `train` yields.

    `policy` and `state_dict` follow the live run, so use them before asking for the next report.
    """

    step: int
    """Transitions collected so far, summed over envs. In a callback, a step of a whole team counts as one."""
    updates: int
    """Gradient updates so far."""
    metrics: dict[str, Any]
    """What was measured since the previous report, as floats under CleanRL's names.

    The agent may also give an array with a value for each round of its block, of which the last is kept here.
    """
    policy: nn.Module
    """The module being trained: a batch of observations in, greedy actions out."""
    state_dict: Callable[[], dict[str, Any]]
    """Returns a copy of the state that, passed to `train` as `state`, continues the run exactly."""
    seed: int | None = None
    """In a callback, the run's seed."""
    run_dir: Path | None = None
    """In a callback, the run's folder."""

    def __post_init__(self) -> None:
        for name, value in self.metrics.items():
            if isinstance(value, np.ndarray) and value.ndim == 1:
                last = value[-1].item()
                if len(value) > 1:
                    last = _AfterRounds(last)
                    last.earlier = value[:-1].tolist()
                object.__setattr__(self, "metrics", self.metrics | {name: last})


def as_floats(metrics: Mapping[str, Tensor | float | Mean]) -> dict[str, float]:
    """The metrics as Python's numbers. It reads from the device only once."""
    means = {name: value if isinstance(value, Mean) else Mean(value, 1) for name, value in metrics.items()}
    read = iter(reads.read([number for mean in means.values() for number in mean if isinstance(number, Tensor)]))
    pairs = ([next(read) if isinstance(number, Tensor) else number for number in mean] for mean in means.values())
    return measured(zip(means, pairs, strict=True))


def measured(means: Iterable[tuple[str, Sequence[float]]]) -> dict[str, float]:
    """The metrics, from each one's total and weight."""
    return {name: int(total) if name == _EPISODES else total / weight for name, (total, weight) in means if weight}


def episodes(rollout: TensorDict) -> Metrics:
    """The count, mean return and mean length of the episodes that ended in a rollout, before they are read."""
    ended = rollout["terminated"] | rollout["truncated"]
    if (in_play := rollout.get(IN_PLAY, None)) is not None:
        ended = ended & in_play
    count = ended.sum()
    metrics: Metrics = {_EPISODES: Mean(count, count.clamp(max=1))}
    if rollout.get(TURN_SIGN, None) is None:  # What a policy wins from itself says nothing of its strength.
        metrics["charts/episodic_return"] = Mean(rollout["episode_return"].where(ended, 0).sum(), count)
    return metrics | {"charts/episodic_length": Mean(rollout["episode_length"].where(ended, 0).sum(), count)}


def round_metrics(rollout: TensorDict, metrics: Mapping[str, Tensor | float | Mean]) -> dict[str, float]:
    """The `episode_metrics` of a rollout and then `metrics`, as floats. It reads from the device only once."""
    if (nest := nesting.current()) and nest.recorder:
        reason = "it reads its numbers from the device. A round returns `episodes(rollout)` of the same module."
        nest.recorder.refuse("episode_metrics", reason)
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
