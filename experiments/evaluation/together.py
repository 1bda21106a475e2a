"""Scores the policies of a population in one program, each on the episodes that it would play alone."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tandemrl._errors import InputError, LoweringError, RunError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.running import teams
from tandemrl.bridge.lowering.running.calls import PlainCall
from tandemrl.bridge.lowering.running.function import Cache
from tandemrl.experiments.evaluation.evaluator import Evaluator, Scores
from tandemrl.experiments.evaluation.policies import evaluating, may_compile


def score_together(
    evaluator: Evaluator, policies: Sequence[Callable[..., Any]], seeds: Sequence[int]
) -> list[Scores | None]:
    """What `evaluator.run` gives for each policy and seed, up to rounding, or None for one that needs that call.

    Such a policy cannot be compiled, draws random numbers, or has made an error that `run` will raise. It is also
    None for all if they do not fit in memory together.
    """
    scores: list[Scores | None] = [None] * len(policies)
    if not evaluator.pays_to_fuse(len(policies)) or not all(
        may_compile(policy, users_code=True) for policy in policies
    ):
        return scores
    with contextlib.suppress(LoweringError, InputError, RuntimeError), contextlib.ExitStack() as modes:
        games = []
        for policy, seed in zip(policies, seeds, strict=True):
            modes.enter_context(evaluating(policy, seed, evaluator.device))
            games.append(_Game(evaluator, policy, seed))
            if games[-1].lowered.recording.draws:
                return scores
        for team in teams.teams([game.lowered for game in games]):
            playing = [games[place] for place in team]
            teams.form_team([game.lowered for game in playing], evaluator.library, looped=False)
            while playing:
                keys = torch.zeros(len(playing), 2, dtype=torch.int32, device="cpu")
                outputs = [output.cpu() for output in teams.play([game.lowered for game in playing], [], keys)]
                playing = [game for row, game in enumerate(playing) if game.goes_on([x[row] for x in outputs])]
        scores = [game.scores for game in games]
    return scores


class _Game:
    """One policy's evaluation."""

    def __init__(self, evaluator: Evaluator, policy: Callable[..., Any], seed: int) -> None:
        self.scores: Scores | None = None
        self._evaluator = evaluator
        self._board, self._infos, rollouts = evaluator.begin_fused(policy, seed)
        self._call = PlainCall(rollouts, ({},), {})
        self.lowered = Cache(rollouts, "", evaluator.library).get(self._call)

    def goes_on(self, outputs: list[torch.Tensor]) -> bool:
        """Takes a rollout's outputs, and returns whether there are episodes left."""
        try:
            self._call.finish(self.lowered, outputs)
            entries, _ = trees.unflatten(self.lowered.recording.spec, outputs)
            self._evaluator.enter(entries, self._board)
        except (InputError, RunError):
            return False
        if not self._board.remaining:
            self.scores = Scores.of(self._board, self._infos)
        return bool(self._board.remaining)
