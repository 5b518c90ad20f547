"""Statistics over runs, with the stratified bootstrap intervals of Agarwal et al. (2021).

A stratum holds the runs of one task along its last axis. Any axes before that, such as time, are kept.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

Strata: TypeAlias = Sequence[np.ndarray]
Statistic: TypeAlias = Callable[[Strata], np.ndarray]

RESAMPLES = 10_000
_PERCENTILES = (2.5, 97.5)
_VALUES_AT_ONCE = 2_000_000


class Estimate(NamedTuple):
    """`low` and `high` bound the 95% interval. They are NaN if no task has a second run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def iqm(strata: Strata) -> np.ndarray:
    """The interquartile mean: the mean of the middle half of all runs."""
    ordered = np.sort(np.concatenate(strata, axis=-1))
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def median(strata: Strata) -> np.ndarray:
    """The median of the tasks' means."""
    return np.median([runs.mean(axis=-1) for runs in strata], axis=0)


def mean(strata: Strata) -> np.ndarray:
    """The mean of the tasks' means."""
    return np.mean([runs.mean(axis=-1) for runs in strata], axis=0)


def optimality_gap(strata: Strata) -> np.ndarray:
    """How far runs fall short of 1 on average. Those above it count as 1."""
    return 1 - np.minimum(np.concatenate(strata, axis=-1), 1).mean(axis=-1)


def probability_of_improvement(strata: Strata) -> np.ndarray:
    """The chance that a run of one group beats a run of another on the same task, with ties as half, over the tasks.

    The strata are those of the first group, and then those of the second in the same order.
    """
    tasks = len(strata) // 2
    signs = (
        np.sign(ours[..., :, None] - theirs[..., None, :])
        for ours, theirs in zip(strata[:tasks], strata[tasks:], strict=True)
    )
    return np.mean([each.mean(axis=(-2, -1)) for each in signs], axis=0) / 2 + 0.5


def estimate(statistic: Statistic, strata: Strata, resamples: int = RESAMPLES) -> Estimate:
    """Bootstraps the statistic, resampling each task's runs separately. The same scores give the same interval."""
    value = statistic(strata)
    if all(runs.shape[-1] == 1 for runs in strata):
        return Estimate(value, value * np.nan, value * np.nan)
    rng = np.random.default_rng(0)
    at_once = max(1, _VALUES_AT_ONCE // max(1, sum(runs.size for runs in strata)))
    batches = []
    for done in range(0, resamples, at_once):
        count = min(at_once, resamples - done)
        drawn = [runs[..., rng.integers(runs.shape[-1], size=(count, runs.shape[-1]))] for runs in strata]
        batches.append(statistic(drawn))
    low, high = np.percentile(np.concatenate(batches, axis=-1), _PERCENTILES, axis=-1)
    return Estimate(value, low, high)
