"""Counts, means and squares about the mean, which pool exactly across parts of a table."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# Squares below this share of the squared mean are rounding error.
ROUNDING = 1e-20


def moments_by_group(group: np.ndarray, values: np.ndarray, n_groups: int) -> np.ndarray:
    """(3, n_groups): each group's count of values, their mean, and their squares about it."""
    group, values = group[~np.isnan(values)], values[~np.isnan(values)]
    count = np.bincount(group, minlength=n_groups)
    mean = np.bincount(group, values, n_groups) / np.maximum(count, 1)
    return np.stack([count, mean, np.bincount(group, (values - mean[group]) ** 2, n_groups)])


def about(sums: Sequence[Any], gap: Any) -> list[Any]:
    """Sums of the powers 0, 1, ... of `x + gap`, from those of x, by the binomial theorem."""
    return [
        sum(math.comb(power, k) * sums[k] * gap ** (power - k) for k in range(power + 1))
        for power in range(len(sums))
    ]


def pooled(moments: np.ndarray) -> np.ndarray:
    """The moments (3, ...) of several groups (3, n_groups, ...) taken together."""
    counts, means, squares = moments
    mean = (counts / np.maximum(counts.sum(0), 1) * means).sum(0)
    return np.stack([counts.sum(0), mean, about([counts, 0, squares], means - mean)[2].sum(0)])


def noisy_variances(by_arm: np.ndarray) -> np.ndarray:
    """Each arm's sample variance from its moments (3, n_arms), but never 0.

    To Ax a sem of 0 means no noise, which one unit or no success yet does not show. Such an arm
    gets the variance within all arms; failing that, of all values; failing that, 1 / n.
    """
    count, mean, squares = by_arm
    variance, least = squares / np.maximum(count - 1, 1), ROUNDING * mean**2
    n_values, overall_mean, overall = pooled(by_arm)
    fallback = squares.sum() / max(n_values - np.count_nonzero(count), 1)
    if fallback <= least.max():
        varies = overall > ROUNDING * n_values * overall_mean**2
        fallback = (overall if varies else 1) / n_values
    return np.where(variance > least, variance, fallback)
