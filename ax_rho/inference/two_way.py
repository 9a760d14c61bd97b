"""Weighted least squares for `cell[batch, rule] = level[batch] + effect[rule]`."""

from dataclasses import dataclass, replace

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
        doubt: (..., n_rules, n_rules) the covariance that an assumption adds to the means.
    """

    weight: Tensor
    share: Tensor
    batch_share: Tensor
    projection: Tensor
    fitted: Tensor
    leverage: Tensor
    mean: Tensor
    identified: Tensor
    doubt: Tensor | float = 0.0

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


def anchored(fit: TwoWayFit, cells: Tensor, variance: Tensor, passing: Tensor) -> TwoWayFit:
    """`fit`, with its levels tied to the rules that come and go, where no rule stays to tie them.

    Levels are otherwise handed on from batch to batch, and so are their errors. Here the `passing`
    rules (..., n_rules) are taken to be alike a priori, but for a multiple of g, the plain mean of
    the batches that each was in:

        effects ~ N(any mean, spread * I + g g'),   spread = the variance of their plain means.

    So a rise in the batches' means may be owed to the weeks or to later rules, and the overlaps say
    which. The prior serves only for the levels: a rule's mean is that of its cells less those.
    `variance` is each cell's.
    """
    weight, total = fit.weight, fit.weight.sum(-2, keepdim=True)
    member = (passing.unsqueeze(-2) & (total > 0)).to(cells)  # (..., 1, n_rules), as is the rest
    count = member.sum(-1, keepdim=True)
    centring = torch.diag_embed(member[..., 0, :]) - ratio(member.mT @ member, count)
    batch_mean = (fit.share * cells).sum(-1, keepdim=True)
    own, period = (ratio((weight * v).sum(-2, True), total) @ centring for v in (cells, batch_mean))
    spread = ratio(own @ own.mT, count - 1)
    precision = ratio(centring - ratio(period.mT @ period, spread + period @ period.mT), spread)
    # The weights are not precisions: this is the variance of a cell that weighs 1.
    unit = ratio((weight.square() * variance).sum((-2, -1), True), total.sum(-1, keepdim=True))
    penalty = unit * precision

    information = torch.diag_embed(total[..., 0, :]) - weight.mT @ fit.share + penalty
    inverse = torch.linalg.pinv(
        information, hermitian=True, atol=RANK_TOLERANCE * total.amax((-2, -1))
    )
    identity = torch.eye(cells.shape[-1]).to(cells)
    average_share = (fit.batch_share * fit.share).sum(-2, keepdim=True)
    projection = (identity + ratio(penalty, total.mT) - average_share) @ inverse
    deviations = (weight * (cells - batch_mean)).sum(-2, keepdim=True)
    mean = deviations @ projection.mT + (fit.batch_share * batch_mean).sum(-2, keepdim=True)
    # How far true effects that are drawn from the prior would move the means.
    pull = projection - ratio(identity, total)
    return replace(
        fit, projection=projection, mean=mean[..., 0, :], doubt=unit * pull @ penalty @ pull.mT
    )
