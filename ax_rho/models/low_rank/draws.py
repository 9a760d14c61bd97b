"""Beliefs about the arms-by-columns matrix that never hold a covariance for each arm."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.linalg import by_row_blocks
from ax_rho.models.hierarchical import fit
from ax_rho.models.observed_rows import Rows
from ax_rho.models.posterior import Posterior
from ax_rho.models.statistics import Statistics, summarise


@dataclass(frozen=True)
class DrawnBelief:
    """A posterior known through its draws."""

    mean: Tensor  # (n_arms, n_columns)
    deviations: Tensor  # (n_arms, n_draws, n_columns): draws less the mean

    def variance(self, design: Tensor) -> Tensor:
        n_arms, n_draws, _ = self.deviations.shape
        flat = self.deviations.flatten(0, 1).T

        def compute(rows: Tensor) -> Tensor:
            return (rows @ flat).square_().unflatten(-1, (n_arms, n_draws)).mean(-1)

        return by_row_blocks(compute, n_arms * n_draws, design)


@dataclass(frozen=True)
class SubspaceBelief:
    """The linear model on `design @ directions`, with the directions taken as known."""

    directions: Tensor  # (n_columns, n_directions)
    posterior: Posterior

    @property
    def mean(self) -> Tensor:
        return self.posterior.mean @ self.directions.T

    def variance(self, design: Tensor) -> Tensor:
        return self.posterior.variance(design @ self.directions)


def statistics_of(rows: Rows) -> Statistics:
    """The sums by arm and batch of rows with few columns or few arms."""
    pooled = summarise(rows.design, rows.arm, rows.outcome, rows.n_arms, rows.weight)
    n_batches = len(rows.batch_weight)
    joint = torch.cat([rows.design, (rows.outcome - pooled.centre)[:, None]], 1)
    cells = joint.new_zeros(rows.n_arms * n_batches, joint.shape[1])
    cells.index_add_(0, rows.arm * n_batches + rows.batch_position, joint * rows.weight[:, None])
    cells = cells.unflatten(0, (rows.n_arms, n_batches)).mT
    square = rows.within_batches(joint[:, -1]).square()
    return replace(
        pooled,
        batch_design=cells[:, :-1],
        batch_outcome=cells[:, -1],
        spread=torch.stack([rows.weight @ square, rows.weight @ square.square()]),
    )


def linear_posterior(rows: Rows, noise_variance: float | None = None) -> Posterior:
    """The linear model, fitted to rows with few columns or few arms."""
    return fit(statistics_of(rows), noise_variance=noise_variance, past_batches=rows.past_batches)
