"""Heavy-tailed outcomes, such as revenue, as whether there was an amount times how much it was.

Arms' differences in how often are counted in full. Their differences in how much are counted as
far as the data show them: first in the amounts' logs, and then in what is left, the large orders.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.linalg import identity_like
from ax_rho.models.observed_rows import Rows

# Of the outcomes other than zero. A normal law has 3, an exponential one 9.
HEAVY_KURTOSIS = 12.0
FEWEST_AMOUNTS = 10
# The arms' standard deviation is log-normal about these shares of the mean: for either part of the
# amount, and for how often there is one, which treatments move more readily.
TYPICAL_IN_AMOUNT, TYPICAL_IN_RATE = 0.04, 0.06
LOG_SPREAD, GRID_POINTS = 1.25, 33
# Amounts this many times the next ones are as likely as not to be of another kind, such as a yearly
# plan. More than the second figure show their arms' differences without that thought.
KIND_APART, MOST_IN_KIND = 10.0, 50
# What the cap takes from the mean is given back to all amounts, up to this factor.
MOST_RESTORED = 1.25
# The largest amount counts as the second largest, and at most this many standard errors more.
RECORD_ERRORS = 0.5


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


def _real_share(
    mean: Tensor, variance: Tensor, usual: float, scale_up: float = 1.0
) -> tuple[float, float]:
    """The expected share w of the arms' differences in `mean` that is real, and their variance.

    The means are normal with variance `t^2 + variance`, so `w = t^2 / (t^2 + variance)`. It is
    averaged over t, which is about `usual` before the data. The arm meant is a typical one, with
    `scale_up` times the units behind these means.
    """
    normal = torch.linspace(-4, 4, GRID_POINTS, dtype=mean.dtype)
    between = (usual * (LOG_SPREAD * normal).exp()).square()
    variance = variance.clamp_min(1e-12 * usual**2)
    precision = (between[:, None] + variance).reciprocal()
    centre = precision @ mean / precision.sum(-1)
    misfit = (precision * (mean - centre[:, None]).square() - precision.log()).sum(-1)
    chance = (-(misfit + precision.sum(-1).log() + normal.square()) / 2).softmax(0)
    typical = variance.reciprocal().sum() / variance.reciprocal().square().sum() / scale_up
    share = between / (between + typical)
    return float(chance @ share), float(chance @ (share * typical))


def _arm_share(values: Tensor, sample: Rows, unit: float, scale_up: float) -> tuple[float, float]:
    size = torch.bincount(sample.arm, sample.weight)
    mean = torch.bincount(sample.arm, sample.weight * values) / size.clamp_min(1e-300)
    within = sample.weight @ (values - mean[sample.arm]).square()
    noise = within / (size.sum() - (size > 0).sum()).clamp_min(1)
    return _real_share(mean[size > 0], noise / size[size > 0], TYPICAL_IN_AMOUNT * unit, scale_up)


def _own_kind_chance(size: Tensor, arm: Tensor) -> float:
    """The chance that the largest amounts are a kind of their own, which only some arms draw.

    The k largest are such a kind at prior odds of `(log(size_k / size_k+1) / log KIND_APART)^2`.
    Its split among the arms is then Dirichlet, with a weight of 1 about their shares s of all
    amounts. So against an even split, amount i + 1 multiplies the odds by `(s + c) / (s (1 + i))`,
    where c of the i larger ones fell on its arm. Only what that adds to 1 counts, since a split
    that luck explains better is no reason to trust large amounts.
    """
    size, order = size.sort(descending=True, stable=True)
    share, top = torch.bincount(arm).to(size) / len(arm), min(len(arm) // 2, MOST_IN_KIND)
    arm, apart = arm[order[:top]], (size[:top] / size[1 : top + 1]).log() / math.log(KIND_APART)
    before = (arm[:, None] == arm).tril(-1).sum(-1)
    place = torch.arange(1, top + 1)
    log_factor = ((share[arm] + before) / (share[arm] * place)).log().cumsum(0)
    odds = log_factor.expm1().clamp_min(0) @ apart.square()
    return float(1 - 1 / (1 + odds))


def _occurrence_share(sample: Rows, units: Tensor, scale_up: float) -> float:
    amounts = torch.bincount(sample.arm, minlength=len(units)).to(units)[units > 0]
    units = units[units > 0] / scale_up
    rate = float(amounts.sum() / units.sum())
    return _real_share(
        amounts / units, rate * (1 - rate) / units, TYPICAL_IN_RATE * rate, scale_up
    )[0]


def _feature_share(values: Tensor, sample: Rows) -> float:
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


def _with_record(amounts: Amounts, extremes: Sequence[float], error: float) -> Amounts:
    """Caps moved out to where one outcome beyond them adds `error` to its arm's total."""
    reach = RECORD_ERRORS * error / max(amounts.by_size, 1e-12)
    low, high = max(extremes[0], amounts.low - reach), min(extremes[-1], amounts.high + reach)
    return replace(amounts, low=min(low, amounts.low), high=max(high, amounts.high))


def learn_amounts(
    sample: Rows, extremes: Sequence[float], n_amounts: int, units: Tensor
) -> Amounts | None:
    """How far to trust differences in amount; None if there are too few amounts to say.

    Args:
        sample: Rows whose outcome is not zero.
        extremes: The lowest two and the highest two of all such outcomes, in order.
        n_amounts: The number of such outcomes, of which `sample` may hold only some.
        units: The number of all outcomes in each arm, (n_arms,).
    """
    if len(sample) < FEWEST_AMOUNTS:
        return None
    weight, scale_up = sample.weight / sample.weight.sum(), n_amounts / len(sample)
    low, high = extremes[1:3]
    low, high = min(low, 0.0) if high > 0 else low, max(high, 0.0) if low < 0 else high
    capped, occurrence = sample.outcome.clamp(low, high), n_amounts / float(units.sum())
    mean, unit = float(weight @ capped), float(weight @ capped.abs())
    scale = float(capped[capped != 0].abs().quantile(0.1))
    logs = (capped / scale).asinh()
    log_mean = float(weight @ logs)
    logs = logs - log_mean
    slope = float(weight @ (logs * capped) / (weight @ logs.square()).clamp_min(1e-12))
    parts = slope * logs, capped - mean - slope * logs
    found = [_arm_share(part, sample, unit, scale_up) for part in parts]
    shares = [
        max(s, _feature_share(part, sample)) for part, (s, _) in zip(parts, found, strict=True)
    ]
    shares[1] += (1 - shares[1]) * _own_kind_chance(capped.abs(), sample.arm)
    # The model shrinks the result again, so only the shares' ratios to the largest matter.
    surest = max(*shares, (1 - occurrence) * _occurrence_share(sample, units, scale_up))
    by_log, by_size = max(shares) / surest, shares[1] / surest
    restored = 1.0
    if low * high >= 0:
        restored = min(max(float(weight @ sample.outcome) / mean, 1.0), MOST_RESTORED)
    used, size = (by_log, by_size), restored * occurrence
    unseen = sum((1 - share**2) * part.square() for share, part in zip(used, parts, strict=True))
    amounts = Amounts(
        low=low,
        high=high,
        scale=scale,
        base=restored * ((1 - by_size) * mean - (by_log - by_size) * slope * log_mean),
        by_log=restored * (by_log - by_size) * slope,
        by_size=restored * by_size,
        arm_doubt=size**2 * sum((1 - w) * left for w, (_, left) in zip(used, found, strict=True)),
        level_doubt=size**2 * float(weight @ unseen) / n_amounts,
    )
    steadied = amounts(sample.outcome)
    usual = weight @ steadied
    variance = occurrence * (
        weight @ (steadied - usual).square() + max(1 - occurrence, 0) * usual**2
    )
    return _with_record(amounts, extremes, float(variance * units @ units / units.sum()) ** 0.5)
