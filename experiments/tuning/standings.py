"""One order for all of a study's ended trials, although only the complete ones have a final score.

A pruned trial's last score cannot stand in for it: after a ninth of its steps, even the best run scores little. So a
pruned trial is compared with the trials that went further, at the evaluation where it stopped. If it was ahead of n of
them there, it stands above the n that ended worst. A failed trial stands below all others.
"""

import copy
import math
from bisect import bisect_left
from collections.abc import Sequence

from optuna.trial import FrozenTrial, TrialState

from tandemrl.experiments.tuning.trials import state_of


def as_complete(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    """Copies of the complete, pruned and failed trials, each complete and with its rank as its value.

    The worst has rank 0, and equals share a rank. Ranks also keep one very bad score from hiding how the others differ.
    """
    standings = _standings(trials)
    ordered = sorted(standings.values())
    copies = []
    for trial in trials:
        if trial.number in standings:
            ranked = copy.copy(trial)
            ranked.state = TrialState.COMPLETE
            ranked.value = float(bisect_left(ordered, standings[trial.number]))
            copies.append(ranked)
    return copies


def _standings(trials: Sequence[FrozenTrial]) -> dict[int, float]:
    """By trial number, the final score, or else one that puts the trial in its place among the others."""
    scores = {trial.number: trial.intermediate_values for trial in trials}
    standings = {trial.number: trial.value or 0.0 for trial in trials if trial.state == TrialState.COMPLETE}
    pruned = [trial for trial in trials if trial.state == TrialState.PRUNED]
    for last in sorted({max(scores[trial.number]) for trial in pruned if scores[trial.number]}, reverse=True):
        further = [number for number in standings if last in scores[number]]
        then = sorted(scores[number][last] for number in further)
        ends = sorted(standings[number] for number in further)
        for trial in pruned:
            if trial.last_step == last:
                standings[trial.number] = _placed(scores[trial.number][last], then, ends)
    return standings | {trial.number: -math.inf for trial in trials if state_of(trial) == "FAIL" and trial.params}


def _placed(score: float, then: list[float], ends: list[float]) -> float:
    """The standing of a pruned trial with this last score.

    Args:
        then: The scores, at that evaluation, of the trials that went further, in rising order.
        ends: The standings of those trials, in rising order.
    """
    if not then:
        return score
    beaten = bisect_left(then, score)
    if beaten == 0:
        return ends[0] - (then[0] - score)
    return (ends[beaten - 1] + ends[min(beaten, len(ends) - 1)]) / 2
