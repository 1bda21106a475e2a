"""What an agent's loop yields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a run stands. `policy` and `state_dict` follow the live run, so use them before asking for the next one."""

    step: int
    """Transitions collected so far, summed over envs."""
    updates: int
    """Gradient updates so far."""
    metrics: dict[str, float]
    """Values since the previous `Progress`, under CleanRL's names."""
    policy: nn.Module
    """Observations in, greedy actions out."""
    state_dict: Callable[[], dict[str, Any]]
    """Returns a copy of the state that, passed to `train` as `state`, continues the run exactly."""


def episode_metrics(batch: TensorDict) -> dict[str, float]:
    """The count, mean return and mean length of the episodes that ended in `batch`."""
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
    """What CleanRL reports of two critics."""
    metrics = {"losses/qf_loss": (losses[0] + losses[1]).detach() / 2}
    for number, (value, loss) in enumerate(zip(values, losses, strict=True), 1):
        metrics |= {f"losses/qf{number}_values": value.detach().mean(), f"losses/qf{number}_loss": loss.detach()}
    return metrics
