"""Statistics for few, noisy seeds. Agarwal et al., "Deep RL at the edge of the statistical precipice", 2021."""

from collections.abc import Callable

import numpy as np
from scipy import stats

FEWEST_SEEDS = 5
"""With fewer seeds, a bootstrap interval covers the truth far less often than it claims."""
_RESAMPLES = 5000

Interval = tuple[float, float]


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without its lowest and highest quarter. A quarter's size is rounded down."""
    return stats.trim_mean(scores, 0.25, axis=-1)


def chance_of_beating(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The share of pairs in which a run of ours scores above one of theirs, along the last axes. A tie counts half."""
    wins = sum((np.sign(ours - theirs[..., [index]]) + 1).mean(-1) for index in range(theirs.shape[-1]))
    return np.asarray(wins) / (2 * theirs.shape[-1])


def interval(statistic: Callable[..., np.ndarray], *groups: np.ndarray) -> Interval:
    """The 95% percentile bootstrap interval of a statistic of these groups' scores. It is the same at every call."""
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
