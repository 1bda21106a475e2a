"""Statistics for few, noisy seeds. Agarwal et al., "Deep RL at the edge of the statistical precipice", 2021."""

import numpy as np

FEWEST_SEEDS = 5
"""With fewer seeds, a bootstrap interval covers the truth far less often than it claims."""
_RESAMPLES = 5000

Interval = tuple[float, float]


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without its lowest and highest quarter. A quarter's size is rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def chance_of_beating(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The share of pairs in which a run of ours scores above one of theirs, along the last axes. A tie counts half."""
    wins = sum((np.sign(ours - theirs[..., [index]]) + 1).mean(-1) for index in range(theirs.shape[-1]))
    return np.asarray(wins) / (2 * theirs.shape[-1])


def interquartile_interval(scores: np.ndarray) -> Interval:
    """The 95% bootstrap interval of `interquartile_mean`. The same scores always give the same interval."""
    return _middle(interquartile_mean(_resampled(scores, 0)))


def beating_interval(ours: np.ndarray, theirs: np.ndarray) -> Interval:
    """The 95% bootstrap interval of `chance_of_beating`."""
    return _middle(chance_of_beating(_resampled(ours, 0), _resampled(theirs, 1)))


def _resampled(scores: np.ndarray, stream: int) -> np.ndarray:
    return np.random.default_rng(stream).choice(np.sort(scores), (_RESAMPLES, len(scores)))


def _middle(values: np.ndarray) -> Interval:
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)
