"""What an agent's loop yields, and the metrics that several agents put in it."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl.bridge.interop import reads
from tandemrl.bridge.lowering.capture import nesting

_EPISODES = "charts/episodes"
_OF_EPISODES = "charts/episodic_return", "charts/episodic_length"


class Mean(NamedTuple):
    """A metric that is `total / weight`. With a weight of 0 there was nothing to measure, and it is not logged."""

    total: Tensor | float
    weight: Tensor | float


Metrics = dict[str, Tensor | float | Mean]
"""What a round has measured, before its tensors are read."""


class OverRounds(float):
    """A metric's mean over a block. For the log, it keeps each round's value, or None where there was none."""

    rounds: Sequence[float | None]

    def __new__(cls, mean: float, rounds: Sequence[float | None] = ()) -> "OverRounds":
        value = super().__new__(cls, mean)
        value.rounds = rounds
        return value


@dataclass(frozen=True, kw_only=True)
class Progress:
    """A report of where a run stands, which an agent's `train` yields.

    `policy` and `state_dict` follow the live run, so use them before asking for the next report.
    """

    step: int
    """Transitions collected so far, summed over envs."""
    updates: int
    """Gradient updates so far."""
    metrics: dict[str, Any]
    """What was measured since the previous report, as floats under CleanRL's names.

    The agent may also give an array with a value for each round of its block, which becomes their mean.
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
        arrays = {name: x.tolist() for name, x in self.metrics.items() if isinstance(x, np.ndarray) and x.ndim == 1}
        if arrays:
            means = {name: OverRounds(sum(x) / len(x), x) if len(x) > 1 else x[0] for name, x in arrays.items()}
            object.__setattr__(self, "metrics", self.metrics | means)


def by_round(progress: Progress, first_step: int) -> list[tuple[int, dict[str, float]]]:
    """The step and the metrics of each round since `first_step`. A plain number belongs to the last round."""
    columns = {name: value.rounds for name, value in progress.metrics.items() if isinstance(value, OverRounds)}
    count = max(map(len, columns.values()), default=1)
    if count == 1:
        return [(progress.step, progress.metrics)]
    padding = [None] * (count - 1)
    whole = {name: column for name, column in columns.items() if len(column) == count}
    rows = zip(*(whole.get(name) or [*padding, value] for name, value in progress.metrics.items()), strict=True)
    steps = (first_step + (progress.step - first_step) * number // count for number in range(1, count + 1))
    rounds = ({name: x for name, x in zip(progress.metrics, row, strict=True) if x is not None} for row in rows)
    return list(zip(steps, rounds, strict=True))


def as_floats(metrics: Mapping[str, Tensor | float | Mean]) -> dict[str, float]:
    """The metrics as Python's numbers. It reads from the device only once."""
    means = {name: value if isinstance(value, Mean) else Mean(value, 1) for name, value in metrics.items()}
    read = iter(reads.read([number for mean in means.values() for number in mean if isinstance(number, Tensor)]))
    pairs = ([next(read) if isinstance(number, Tensor) else number for number in mean] for mean in means.values())
    return measured(zip(means, pairs, strict=True))


def measured(means: Iterable[tuple[str, Sequence[float]]]) -> dict[str, float]:
    """The metrics, from each one's total and weight."""
    return {name: int(total) if name == _EPISODES else total / weight for name, (total, weight) in means if weight}


def over_rounds(rounds: list[dict[str, float]]) -> dict[str, float]:
    """The metrics of a block, from those of each of its rounds."""
    if len(rounds) == 1:
        return rounds[0]
    metrics: dict[str, float] = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(rounds)):
        values = [each.get(name) for each in rounds]
        weights = [each.get(_EPISODES, 1) if name in _OF_EPISODES else 1 for each in rounds]
        total = sum(value * weight for value, weight in zip(values, weights, strict=True) if value is not None)
        count = sum(weight for value, weight in zip(values, weights, strict=True) if value is not None)
        metrics[name] = OverRounds(total if name == _EPISODES else total / count, values)
    return metrics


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
