"""Heavy-tailed outcomes, such as revenue, as whether there was an amount times how much it was.

Arms' differences in how often are counted in full. Their differences in how much are counted as
far as the data show them: first in the amounts' logs, and then in what is left, the large orders.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.core.linalg import identity_like
from ax_rho.core.sample import Sample

# Of the outcomes other than zero. A normal law has 3, an exponential one 9.
HEAVY_KURTOSIS = 12.0
FEWEST_AMOUNTS = 10
# The arms' standard deviation in either part of the mean amount, as a share of it, is log-normal.
TYPICAL_DIFFERENCE, LOG_SPREAD, GRID_POINTS = 0.07, 1.25, 33
# What the cap takes from the mean is given back to all amounts, up to this factor.
MOST_RESTORED = 1.25


@dataclass(frozen=True)
class Amounts:
    """Maps y to `base + by_log * asinh(c / scale) + by_size * c`, c being y capped, and 0 to 0.

    The result has the mean of y over all arms, and far less noise.
    """

    low: float
    high: float
    scale: float
    base: float
    by_log: float
    by_size: float
    # Variances that a fit to the result would miss: in each arm's mean, and in what all share.
    arm_doubt: float
    level_doubt: float

    def __call__(self, outcome: Tensor) -> Tensor:
        capped = outcome.clamp(self.low, self.high)
        steadied = self.base + self.by_log * (capped / self.scale).asinh() + self.by_size * capped
        return steadied * (outcome != 0)

    def scaled(self, factor: float) -> "Amounts | None":
        """The same map for `factor` times the outcome."""
        if factor == 0:
            return None
        low, high = sorted([factor * self.low, factor * self.high])
        scale, base, by_log = (factor * value for value in (self.scale, self.base, self.by_log))
        doubts = factor**2 * self.arm_doubt, factor**2 * self.level_doubt
        return Amounts(low, high, scale, base, by_log, self.by_size, *doubts)


def _arm_share(values: Tensor, sample: Sample, unit: float, scale_up: float) -> tuple[float, float]:
    """The expected share w of the arms' differences in `values` that is real; what it leaves out.

    Arms' means are normal with variance `t^2 + v / n_a`, so `w = t^2 / (t^2 + v / n)`, averaged
    over the posterior of t. Shrinking by w hides a variance of `(1 - w)^2 t^2`.
    """
    size = torch.bincount(sample.arm, sample.weight)
    mean = torch.bincount(sample.arm, sample.weight * values) / size.clamp_min(1e-300)
    within = sample.weight @ (values - mean[sample.arm]).square()
    noise = (within / (size.sum() - (size > 0).sum()).clamp_min(1)).clamp_min(1e-12 * unit**2)
    size, mean = size[size > 0], mean[size > 0]
    normal = torch.linspace(-4, 4, GRID_POINTS, dtype=values.dtype)
    between = (unit * TYPICAL_DIFFERENCE * (LOG_SPREAD * normal).exp()).square()
    precision = (between[:, None] + noise / size).reciprocal()
    centre = precision @ mean / precision.sum(-1)
    misfit = (precision * (mean - centre[:, None]).square() - precision.log()).sum(-1)
    chance = (-(misfit + precision.sum(-1).log() + normal.square()) / 2).softmax(0)
    share = between / (between + noise * size.sum() / (scale_up * size @ size))
    return float(chance @ share), float(chance @ ((1 - share).square() * between))


def _feature_share(values: Tensor, sample: Sample) -> float:
    """The same for differences along the features, shared or by arm: James and Stein's factor."""
    features = sample.design[:, 1:] - sample.design[:, 1:].mean(0)
    features = features[:, features.any(0)]
    if features.shape[1] == 0:
        return 0.0
    gram = features.T @ features / len(features)
    root = torch.linalg.cholesky(gram + 1e-6 * gram.max() * identity_like(gram))
    white = torch.linalg.solve_triangular(root.T, features, upper=True, left=False)
    scores = white * (sample.weight * values)[:, None]
    sums = scores.new_zeros(int(sample.arm.max()) + 1, scores.shape[1])
    # Scores are judged by their own squares, so that one large order is worth one chi-square.
    sums, squares = (sums.index_add(0, sample.arm, part) for part in (scores, scores.square()))
    share = 0.0
    for total, square in ((sums, squares), (sums.sum(0), squares.sum(0))):
        statistic, freedom = (total.square() / square).nansum(), int((square > 0).sum())
        share = max(share, float(1 - (freedom + 4 * math.sqrt(2 * freedom)) / statistic))
    return share


def learn_amounts(
    sample: Sample, low: float, high: float, n_amounts: float, n_rows: float
) -> Amounts | None:
    """How far to trust differences in amount, or None if the amounts are not heavy-tailed.

    Args:
        sample: Rows whose outcome is not zero.
        low: The second lowest of all such outcomes. No single one may count for more.
        high: The second highest.
        n_amounts: The number of such outcomes, of which `sample` may hold only some.
        n_rows: The number of all outcomes.
    """
    if len(sample) < FEWEST_AMOUNTS:
        return None
    weight, scale_up = sample.weight / sample.weight.sum(), n_amounts / len(sample)
    low, high = min(low, 0.0) if high > 0 else low, max(high, 0.0) if low < 0 else high
    capped = sample.outcome.clamp(low, high)
    mean, unit, occurrence = (
        float(weight @ capped),
        float(weight @ capped.abs()),
        n_amounts / n_rows,
    )
    scale = float(capped.abs().quantile(0.1))
    logs = (capped / scale).asinh()
    log_mean = float(weight @ logs)
    logs = logs - log_mean
    slope = float(weight @ (logs * capped) / (weight @ logs.square()).clamp_min(1e-12))
    parts = slope * logs, capped - mean - slope * logs
    found = [_arm_share(part, sample, unit, scale_up) for part in parts]
    by_log, by_size = (
        max(share, _feature_share(part, sample))
        for part, (share, _) in zip(parts, found, strict=True)
    )
    # Where nearly everyone has an amount, nothing else can tell the arms apart.
    by_log = max(by_log, by_size, occurrence)
    restored = 1.0
    if low * high >= 0:
        restored = min(max(float(weight @ sample.outcome) / mean, 1.0), MOST_RESTORED)
    doubt = sum(
        hidden * ((1 - used) / max(1 - share, 1e-12)) ** 2
        for used, (share, hidden) in zip((by_log, by_size), found, strict=True)
    )
    unseen = (1 - by_log**2) * parts[0].square() + (1 - by_size**2) * parts[1].square()
    return Amounts(
        low=low,
        high=high,
        scale=scale,
        base=restored * ((1 - by_size) * mean - (by_log - by_size) * slope * log_mean),
        by_log=restored * (by_log - by_size) * slope,
        by_size=restored * by_size,
        arm_doubt=(restored * occurrence) ** 2 * doubt,
        level_doubt=(restored * occurrence) ** 2 * float(weight @ unseen) / n_amounts,
    )
