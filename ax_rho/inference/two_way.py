"""Weighted least squares for `cell[batch, rule] = level[batch] + effect[rule]`."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Below this relative size, an eigenvalue is rounding error around a direction with no data.
RANK_TOLERANCE = 1e-11
# How far from exact a rule's mean may be reproduced and still count as identified.
IDENTIFIED_TOLERANCE = 1e-4


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quotient, or 0 where an empty batch or arm leaves nothing to divide by."""
    return torch.where(denominator > 0, numerator / denominator, 0.0)


@dataclass(frozen=True)
class TwoWayFit:
    """The fit, with the linear map from cells to means that a covariance needs.

    Attributes:
        weight: (..., n_batches, n_rules) each cell's weight.
        share: (..., n_batches, n_rules) the same, summing to 1 within a batch.
        batch_share: (..., n_batches, 1) each batch's part in the level that means are stated at.
        projection: (..., n_rules, n_rules) from weighted within-batch deviations to means.
        fitted: (..., n_batches, n_rules).
        leverage: (..., n_batches, n_rules) derivative of a fitted value in its own cell.
        mean: (..., n_rules) effect plus average level.
        identified: (..., n_rules) whether shared batches link the rule to all those levels.
    """

    weight: Tensor
    share: Tensor
    batch_share: Tensor
    projection: Tensor
    fitted: Tensor
    leverage: Tensor
    mean: Tensor
    identified: Tensor

    def coefficients(self, batch: int) -> Tensor:
        """(..., n_rules, n_rules): derivative of each mean (column) in the batch's cells (row)."""
        weight = self.weight[..., batch, :, None]
        share = self.share[..., batch, :, None]
        within = self.projection.mT - share.mT @ self.projection.mT
        return weight * within + self.batch_share[..., batch, :, None] * share


def fit_two_way(cells: Tensor, weight: Tensor, batch_share: Tensor) -> TwoWayFit:
    """Fit `cells` (..., n_batches, n_rules). Levels are eliminated: cost is linear in batches."""
    share = ratio(weight, weight.sum(-1, keepdim=True))
    total = weight.sum(-2)
    information = torch.diag_embed(total) - weight.mT @ share
    floor = RANK_TOLERANCE * total.amax(-1)
    inverse = torch.linalg.pinv(information, hermitian=True, atol=floor)

    deviation = cells - (share * cells).sum(-1, keepdim=True)
    effect = (weight * deviation).sum(-2, keepdim=True) @ inverse
    level = (share * (cells - effect)).sum(-1, keepdim=True)

    identity = torch.eye(cells.shape[-1], dtype=cells.dtype, device=cells.device)
    average_share = (batch_share * share).sum(-2, keepdim=True)
    projection = (identity - average_share) @ inverse
    error = projection @ information + average_share - identity

    pulled = share @ inverse
    spread = inverse.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) - 2 * pulled
    return TwoWayFit(
        weight=weight,
        share=share,
        batch_share=batch_share,
        projection=projection,
        fitted=level + effect,
        leverage=share + weight * (spread + (pulled * share).sum(-1, keepdim=True)),
        mean=effect.squeeze(-2) + (batch_share * level).sum(-2),
        identified=error.abs().amax(-1) < IDENTIFIED_TOLERANCE,
    )
