"""Ordinary regression adjustment, for a batch that has no larger body of data before it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.inference.sums import Sums
from ax_rho.inference.two_way import RANK_TOLERANCE, ratio

# With fewer units than this for each slope, fitting the slopes adds more noise than it is worth.
UNITS_PER_SLOPE = 10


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


def shared_slopes(sums: RegressionSums) -> tuple[Tensor, Tensor]:
    """Least-squares slopes beside an intercept for each arm (analysis of covariance).

    Returns:
        The slopes (..., n_columns, 1), with the overall level first, and the factor (...,) for
        `Logged.overfit`. Its square is the variance that fitted slopes add, times the variance
        that they hide from the residuals.
    """
    count = sums.by_arm[..., :1]
    within = sums.products - sums.by_arm.mT @ ratio(sums.by_arm, count)
    gram, moment = within[..., :-1, :-1], within[..., :-1, -1:]
    floor = RANK_TOLERANCE * sums.products[..., :-1, :-1].amax((-2, -1))
    inverse = torch.linalg.pinv(gram, hermitian=True, atol=floor)
    n_slopes = (inverse * gram).sum((-2, -1)).round()
    free = (count - 1).clamp(min=0).sum((-2, -1))
    worthwhile = (free >= UNITS_PER_SLOPE * n_slopes) & (n_slopes > 0)
    slopes = inverse @ moment * worthwhile[..., None, None]
    average = ratio(sums.products[..., :1, :], sums.products[..., :1, :1])
    slopes[..., :1, :] += average[..., -1:] - average[..., :-1] @ slopes
    return slopes, torch.where(worthwhile, free / (free - n_slopes), 1.0)
