"""Ordinary regression adjustment: least-squares slopes that all arms share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.inference.sums import Sums
from ax_rho.inference.two_way import RANK_TOLERANCE, ratio

# Slopes that use up more than this share of the draws leave too few to judge the fit by.
MOST_LEVERAGE = 0.5


@dataclass(frozen=True)
class RegressionSums(Sums):
    """Totals of `z = (design, outcome)` over the units with known outcomes.

    Attributes:
        products: (..., n_columns + 1, n_columns + 1) sum of `z z'`.
        by_arm: (..., n_arms, n_columns + 1) sum of `z`; column 0 counts the arm's units.
    """

    products: Tensor
    by_arm: Tensor


def sum_regression(design: Tensor, arm: Tensor, outcome: Tensor, n_arms: int) -> RegressionSums:
    """Reduce units, with `design` (..., n_units, n_columns) and the rest (..., n_units)."""
    outcome = outcome.unsqueeze(-1)
    z = torch.cat([design, outcome], -1).masked_fill_(outcome.isnan(), 0.0)
    by_arm = z.new_zeros(*z.shape[:-2], n_arms, z.shape[-1])
    return RegressionSums(z.mT @ z, by_arm.scatter_add_(-2, arm.unsqueeze(-1).expand_as(z), z))


def shared_slopes(sums: RegressionSums, clusters: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Least-squares slopes beside an intercept for each arm (analysis of covariance).

    They are all 0 if fitting them would add more noise than they take out.

    Args:
        sums: The units' totals.
        clusters: (n_clusters, n_columns) the design's totals over units that were drawn together.

    Returns:
        The slopes (..., n_columns, 1), with the overall level first, and the factor (...,) for
        `Logged.overfit`: `1 / (1 - h)`, where h is a draw's mean leverage. Its square is the
        variance that fitted slopes add, times the variance that they hide from the residuals.
    """
    within = _within(sums)
    gram, moment = within[..., :-1, :-1], within[..., :-1, -1:]
    floor = RANK_TOLERANCE * sums.products[..., :-1, :-1].amax((-2, -1))
    inverse = torch.linalg.pinv(gram, hermitian=True, atol=floor)
    average = ratio(sums.products[..., :1, :], sums.products[..., :1, :1])
    free = (sums.by_arm[..., 0] - 1).clamp(min=0).sum(-1)
    leverage = (inverse * gram).sum((-2, -1)).round() / free.clamp(min=1)
    if clusters is not None:
        # A cluster of n units with the centred total s has the leverage s' G^-1 s / n.
        centred = clusters - clusters[:, :1] * average[..., :-1]
        leverage = leverage.maximum((centred @ inverse * centred).sum() / sums.products[0, 0])
    slopes, overfit = inverse @ moment, 1 / (1 - leverage)
    gains = squares_left(sums, slopes, overfit) < within[..., -1, -1]
    worthwhile = gains & (leverage <= MOST_LEVERAGE)
    slopes = slopes * worthwhile[..., None, None]
    slopes[..., :1, :] += average[..., -1:] - average[..., :-1] @ slopes
    return slopes, overfit.where(worthwhile, 1.0)


def squares_left(sums: RegressionSums, slopes: Tensor, overfit: Tensor | float) -> Tensor:
    """(...,) the residuals' sum of squares within arms, as an interval would count it."""
    to_residual = torch.cat([-slopes, torch.ones_like(slopes[..., :1, :])], -2)
    to_residual[..., 0, :] = 0  # The level is the arms' own, and a large one would cost digits.
    return (to_residual.mT @ _within(sums) @ to_residual)[..., 0, 0] * overfit**2


def _within(sums: RegressionSums) -> Tensor:
    return sums.products - sums.by_arm.mT @ ratio(sums.by_arm, sums.by_arm[..., :1])
