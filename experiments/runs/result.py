"""What a finished run gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from tandemrl.experiments.evaluation.evaluator import Scores


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run, as `train` and `resume` return it."""

    policy: "nn.Module"
    """The trained policy: a batch of observations in, greedy actions out."""
    eval: "Scores"
    """The scores of its final evaluation."""
    run_dir: Path
    """The run's folder."""
