"""Gaussian paths through the periods of a run: one for each arm, and one that all arms share.

    residual[a, t] = own[a, t] + shared[t] + noise

Given the shared path the arms are independent, so the cost is linear in their number.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ax_rho.linalg import identity_like


@dataclass(frozen=True)
class Law:
    """A path is the sum of its steps so far, which last, and of a wobble, which does not."""

    steps: Tensor  # (..., n_periods): the variance of where it starts, then of each step
    wobbles: Tensor  # (..., n_periods)

    @cached_property
    def covariance(self) -> Tensor:
        reached = self.steps.cumsum(-1)
        return reached[..., None].minimum(reached[..., None, :]) + torch.diag_embed(self.wobbles)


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


class Levels(NamedTuple):
    mean: Tensor  # (..., n_arms)
    variance: Tensor  # (..., n_arms): apart from what is common
    common_variance: Tensor  # (...,): that the shared path leaves in a mixture of the arms


class Paths:
    """The posterior of the paths, from the arms' `cells` (..., n_arms) under the two laws."""

    def __init__(self, cells: Likelihood, own: Law, shared: Law) -> None:
        self.own = own
        self.by_arm = cells.without(own.covariance)  # of the shared path
        self.together = self.by_arm.pooled()
        damping = shared.covariance @ self.together.precision + identity_like(shared.covariance)
        self.shared_covariance = torch.linalg.solve_ex(damping, shared.covariance).result
        self.shared_mean = self.shared_covariance @ self.together.score
        # The log evidence's slope in each cell. Any variable's mean is its prior covariance with
        # the cells times this.
        self.pull = self.by_arm.score - self.by_arm.precision @ self.shared_mean.unsqueeze(-3)

    def levels(self, own: Tensor, shared: Tensor, mixture: Tensor) -> Levels:
        """The posterior of `own' path + shared' shared path` for each arm.

        The weights `own` and `shared` are (..., n_periods), and `mixture` is (..., 1, n_arms).
        """
        own, shared = own[..., None, :, None], shared[..., None, :]
        with_cells = self.own.covariance @ own
        gain = self.by_arm.precision @ with_cells
        mean = (with_cells * self.pull).sum((-2, -1)) + (shared @ self.shared_mean)[..., 0]
        loadings = shared - gain[..., 0]  # on the shared path's error
        common = mixture @ loadings
        apart, together = (
            (x @ self.shared_covariance * x).sum(-1) for x in (loadings - common, common)
        )
        return Levels(mean, ((own - gain) * with_cells).sum((-2, -1)) + apart, together[..., 0])

    def own_steps(self) -> Tensor:
        """The posterior mean of each arm's steps: their variance times the later cells' pull."""
        return self.own.steps * self.pull[..., 0].flip(-1).cumsum(-1).flip(-1)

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
        return (after.T @ self.pull)[..., 0], precision, cross
