"""A run's evaluations: the final one, those of `--eval-every`, and the best policy that they find."""

import contextlib
import copy
import math
import random
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tandemrl.agents.progress import Progress
from tandemrl.experiments.evaluation.evaluator import Evaluator, Scores
from tandemrl.experiments.runs import divergence
from tandemrl.experiments.runs.member import Exam, Member
from tandemrl.experiments.storage.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from tandemrl.experiments.storage.run_folder import BEST

Summary = dict[str, Any]
"""An evaluation's figures, as result.json holds them under "eval"."""


def evaluation_seed(seed: int, purpose: str = "evaluation") -> int:
    """The seed of a run's evaluations: fixed by the training seed, and never equal to it."""
    derived = zlib.crc32(f"{purpose} {seed}".encode()) >> 1
    return derived + 1 if derived == seed else derived


def as_metrics(summary: Summary) -> dict[str, float]:
    """An evaluation's figures under the names that they are logged by."""
    names = "mean", "std", "mean_length", "terminated", "wins", "draws", "losses"
    scores = {f"eval/{name}": summary[name] for name in names if name in summary}
    return scores | {f"eval/env/{name}": value for name, value in summary.get("info", {}).items() if value is not None}


@contextlib.contextmanager
def aside(policy: nn.Module) -> Iterator[None]:
    """A context for playing the policy, after which training goes on as if that had not happened.

    An `Evaluator` itself puts back the policy's mode and torch's generators. The user's code may also draw from
    Python's and NumPy's, or update a buffer whenever it is called.
    """
    generators = random.getstate(), np.random.get_state()
    buffers = [(buffer, buffer.clone()) for buffer in policy.buffers()]
    try:
        yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        for buffer, before in buffers:
            if buffer.shape == before.shape and not torch.equal(buffer, before):
                buffer.copy_(before)


class Scoring:
    """Scores one run's policy, and keeps the best of those that compete in best.pt.

    All that compete play the same episodes, so that they are compared fairly. The final evaluation plays others.
    """

    def __init__(self, evaluator: Evaluator, seed: int, member: Member | None = None) -> None:
        self._member = member
        self.latest: Summary | None = None
        """The figures of the latest policy that has competed."""
        self.evaluator = evaluator
        self._final_seed = evaluation_seed(seed)
        self._selection_seed = evaluation_seed(seed, "selection")
        self._competed: Progress | None = None
        self._best: Checkpoint | None = None

    def open(self, folder: Path, *, from_the_start: bool) -> None:
        """Takes up the folder's best policy, unless that is left from an attempt that is now made again."""
        self._folder = folder
        if from_the_start:
            (folder / BEST).unlink(missing_ok=True)
        elif (folder / BEST).exists():
            self._best = copy.deepcopy(read_checkpoint(folder, BEST))  # The file that it maps will be replaced.

    def score(self, progress: Progress, *, film: bool = False) -> tuple[Scores, Summary]:
        """Scores the policy on the episodes of the final evaluation."""
        return self._score(progress, self._final_seed, film)

    def compete(self, progress: Progress) -> Summary:
        """Scores the policy, and keeps it unless an earlier one was better."""
        if self.latest is not None and self._competed is progress:
            return self.latest
        _, summary = self._score(progress, self._selection_seed)
        self.latest = summary
        self._competed = progress
        if math.isfinite(summary["mean"]) and (self._best is None or summary["mean"] >= self._best["eval"]["mean"]):
            weights = copy.deepcopy(progress.policy.state_dict())
            self._best = {"step": int(progress.step), "updates": int(progress.updates), "policy": weights}
            self._best["eval"] = summary
            write_checkpoint(self._folder, self._best, BEST)
        return summary

    def best(self, progress: Progress) -> dict[str, Any] | None:
        """The `best` object of result.json, for which the best policy is scored again, on fresh episodes."""
        if self._best is None:
            return None
        policy = progress.policy
        final = copy.deepcopy(policy.state_dict())
        try:
            policy.load_state_dict(self._best["policy"])
            _, summary = self.score(progress)
        finally:
            policy.load_state_dict(final)
        return {"step": self._best["step"], "selected": self._best["eval"], "eval": summary}

    def _score(self, progress: Progress, seed: int, film: bool = False) -> tuple[Scores, Summary]:
        divergence.check_weights(progress.step, progress.policy)
        with aside(progress.policy):
            scores = (
                self._member.score(Exam(self.evaluator, progress.policy, seed)) if self._member and not film else None
            )
            scores = scores or self.evaluator.run(progress.policy, seed, film=film)
        return scores, self.evaluator.summarize(scores, seed)
