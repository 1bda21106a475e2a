"""Statistics for few, noisy seeds. Agarwal et al., "Deep RL at the edge of the statistical precipice", 2021."""

from collections.abc import Callable

import numpy as np
from scipy import stats

FEWEST_SEEDS = 5
"""With fewer seeds, a bootstrap interval covers the truth far less often than it claims."""
FEWEST_STRATIFIED = 3
"""The same for the seeds on each of several envs."""
_RESAMPLES = 5000

Interval = tuple[float, float]


def interquartile_mean(*envs: np.ndarray) -> np.ndarray:
    """The mean of the scores along the last axes, without their lowest and highest quarter, rounded down.

    Each env counts as much as any other, however many seeds it has.
    """
    scores = np.concatenate(envs, -1)
    count = scores.shape[-1]
    order = scores.argsort(-1)
    weights = np.concatenate([np.full(env.shape[-1], count / len(envs) / env.shape[-1]) for env in envs])
    kept = np.diff(weights[order].cumsum(-1).clip(count // 4, count - count // 4), prepend=count // 4)
    return np.average(np.take_along_axis(scores, order, -1), -1, kept)


def chance_of_beating(*envs: np.ndarray) -> np.ndarray:
    """The share of pairs in which a run of ours scores above one of theirs, as a mean over envs. A tie counts half.

    It takes our scores on each env, and then theirs, along the last axes.
    """
    shares = []
    for ours, theirs in zip(envs[: len(envs) // 2], envs[len(envs) // 2 :], strict=True):
        wins = sum((np.sign(ours - theirs[..., [index]]) + 1).mean(-1) for index in range(theirs.shape[-1]))
        shares.append(wins / (2 * theirs.shape[-1]))
    return np.mean(shares, 0)


def interval(statistic: Callable[..., np.ndarray], *groups: np.ndarray) -> Interval:
    """The 95% percentile bootstrap interval of a statistic of these groups' scores. It is the same at every call.

    Each group is resampled by itself, so with one for each env the bootstrap is stratified.
    """
    result = stats.bootstrap(
        list(map(np.sort, groups)),
        lambda *resamples, axis: statistic(*resamples),
        n_resamples=_RESAMPLES,
        vectorized=True,
        method="percentile",
        rng=0,
    )
    low, high = result.confidence_interval
    return float(low), float(high)
