"""Gaussian paths through the periods of a run: one for each arm, and one that all arms share.

    residual[a, t] = own[a, t] + shared[t] + noise

Given the shared path the arms are independent, so the cost is linear in their number.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ax_rho.linalg import identity_like


@dataclass(frozen=True)
class Law:
    """A path is the sum of its steps so far, which last, and of a wobble, which does not."""

    steps: Tensor  # (..., n_periods): the variance of where it starts, then of each step
    wobbles: Tensor  # (..., n_periods)

    @cached_property
    def lasting(self) -> Tensor:
        """The covariance of the steps' sums, (..., n_periods, n_periods)."""
        reached = self.steps.cumsum(-1)
        return reached[..., None].minimum(reached[..., None, :])

    @cached_property
    def covariance(self) -> Tensor:
        return self.lasting + torch.diag_embed(self.wobbles)


@dataclass(frozen=True)
class Likelihood:
    """Of a path x: `exp(constant + score' x - x' precision x / 2)`."""

    precision: Tensor  # (..., n_periods, n_periods)
    score: Tensor  # (..., n_periods, 1)
    constant: Tensor  # (..., 1, 1)

    @classmethod
    def of(cls, residual: Tensor, precision: Tensor) -> "Likelihood":
        """From independent measurements (..., n_periods). A precision of 0 is a gap."""
        score = (precision * residual)[..., None]
        return cls(torch.diag_embed(precision), score, torch.zeros_like(score[..., :1, :]))

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.precision, self.score, self.constant

    def pooled(self) -> "Likelihood":
        """The product over the last of the leading axes, which is that of the arms."""
        return Likelihood(*(part.sum(-3) for part in self.parts))

    def without(self, covariance: Tensor, *, constant_only: bool = False) -> "Likelihood":
        """The likelihood of the rest of x, once a part with this covariance K is integrated out.

        With `M = I + precision K`, the precision and the score are divided by M, and the constant
        gains `(score' K M^-1 score - log det M) / 2`. K may be singular.
        """
        factor, pivots, _ = torch.linalg.lu_factor_ex(
            self.precision @ covariance + identity_like(covariance)
        )
        right = self.score if constant_only else torch.cat([self.precision, self.score], -1)
        solved = torch.linalg.lu_solve(factor, pivots, right)
        log_det = factor.diagonal(0, -2, -1).abs().log().sum(-1)[..., None, None]
        fit = ((covariance @ self.score) * solved[..., -1:]).sum(-2, keepdim=True)
        return Likelihood(solved[..., :-1], solved[..., -1:], self.constant + (fit - log_det) / 2)


class Paths:
    """The posterior of the paths, from the arms' `cells` (..., n_arms) under the two laws."""

    def __init__(self, cells: Likelihood, own: Law, shared: Law) -> None:
        self.own, self.shared = own, shared
        self.by_arm = cells.without(own.covariance)  # of the shared path
        self.together = self.by_arm.pooled()
        damping = shared.covariance @ self.together.precision + identity_like(shared.covariance)
        self.shared_covariance = torch.linalg.solve_ex(damping, shared.covariance).result
        shared_mean = (self.shared_covariance @ self.together.score).unsqueeze(-3)
        # The log evidence's slope in each cell. Any variable's mean is its prior covariance with
        # the cells times this.
        self.pull = self.by_arm.score - self.by_arm.precision @ shared_mean

    def levels(self, own: Tensor, shared: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The posterior of `weights' path` for each arm, plus the shared path's counterpart.

        Args:
            own: The covariance of the part of an arm's path that is meant.
            shared: The weights (..., n_periods) on the shared path.
            weights: The weights on each arm's path.

        Returns:
            The mean (..., n_arms); the variance given the shared path; the loadings on that path's
            error, (..., n_arms, n_periods).
        """
        weights = weights[..., None, :, None]
        with_cells = own @ weights
        gain = self.by_arm.precision @ with_cells
        variance = ((weights - gain) * with_cells).sum((-2, -1))
        common = shared[..., None, :] @ self.shared_covariance @ self.together.score
        mean = (with_cells * self.pull).sum((-2, -1)) + common[..., 0]
        return mean, variance, shared[..., None, :] - gain[..., 0]

    def shared_variance(self, loadings: Tensor) -> Tensor:
        """The variance (..., n) of `loadings` (..., n, n_periods) times the shared path."""
        return (loadings @ self.shared_covariance * loadings).sum(-1)

    def step_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """What the data say of one more step into each period, in one arm.

        A step of the shared path is the same step in every arm, so its terms are sums of these.

        Returns:
            The score and the precision (..., n_arms, n_periods), and the precision between it and
            a shared step into any period, (..., n_arms, n_periods, n_periods).
        """
        after = torch.ones_like(identity_like(self.shared_covariance)).tril()
        left = after.T @ self.by_arm.precision
        taken = left @ self.shared_covariance.unsqueeze(-3)
        precision = (left * (after.T - taken)).sum(-1)
        cross = (left - taken @ self.together.precision.unsqueeze(-3)) @ after
        return (after.T @ self.pull)[..., 0], precision.clamp_min(0), cross
