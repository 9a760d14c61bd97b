"""Each unit's pull on the estimates, summed into a covariance that allows for clusters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.core.inference.cells import Cells
from ax_rho.core.inference.scores import Scores
from ax_rho.core.inference.sums import Sums
from ax_rho.core.inference.two_way import ratio

# A unit that alone decides its fitted value has no residual to inflate.
MAX_LEVERAGE = 0.99


@dataclass(frozen=True)
class InfluenceSums(Sums):
    """Totals over independent units or clusters.

    A unit's *part* in a target is the derivative of that estimate in the unit's outcome.

    Attributes:
        covariance: (..., n_rules, n_rules) of the means.
        parts: (..., 3, n_targets) sums of part ** 2, the same with the part's sign, and part ** 4.
        residuals: (..., n_rules, 2) sums of the residuals' squares and cubes.
    """

    covariance: Tensor
    parts: Tensor
    residuals: Tensor


class InfluenceTotals:
    """Adds up pieces. Only clusters' totals are kept until the end, as they may span batches."""

    def __init__(self, cells: Cells, targets: Tensor) -> None:
        """`targets` is (n_targets, n_rules): the combinations of means that need an interval."""
        self._cells = cells
        self._targets = targets
        self._sums: list[InfluenceSums] = []
        mean = cells.fit.mean
        self._clusters = mean.new_zeros(2, *mean.shape[:-1], 0, mean.shape[-1])

    def add(self, batch: int, scores: Scores) -> None:
        """Take in a piece of the batch at position `batch` of the fit."""
        error, share, residuals = _unit_errors(self._cells, batch, scores)
        coefficients = self._cells.fit.coefficients(batch)
        cluster, count = scores.logged.cluster, scores.logged.count
        if cluster is not None:
            grouped = cluster >= 0
            values = torch.stack([error[..., grouped, :], share[..., grouped, :]]) @ coefficients
            self._add_to_clusters(cluster[grouped], values)
            error, share = error[..., ~grouped, :], share[..., ~grouped, :]
        counted = error if count is None else error * count.unsqueeze(-1)
        covariance = coefficients.mT @ (counted.mT @ error) @ coefficients
        by_rule = coefficients @ self._targets.mT
        if scores.disjoint:  # A unit's part is then its share times its own rule's row.
            square = share.square_()
            counted = square if count is None else square * count.unsqueeze(-1)
            parts = _parts(by_rule, counted.sum(-2), (counted * square).sum(-2))
        else:
            parts = _parts(share @ by_rule, count, count)
        self._sums = [sum(self._sums, InfluenceSums(covariance, parts, residuals))]

    def total(self) -> InfluenceSums:
        """The totals of everything added."""
        influence, part = self._clusters
        # A large cluster draws the fit toward itself, which hides some of its error.
        influence = influence / (1 - part.abs().clamp(max=MAX_LEVERAGE)).sqrt()
        (alone,) = self._sums
        parts, no_residuals = _parts(part @ self._targets.mT), torch.zeros_like(alone.residuals)
        return alone + InfluenceSums(influence.mT @ influence, parts, no_residuals)

    def _add_to_clusters(self, cluster: Tensor, values: Tensor) -> None:
        held = self._clusters.shape[-2]
        if len(cluster) and (needed := int(cluster.max()) + 1) > held:
            # Growing by half at least keeps the copying linear.
            extra = max(needed - held, held // 2)
            self._clusters = torch.nn.functional.pad(self._clusters, (0, 0, 0, extra))
        self._clusters.index_add_(-2, cluster, values)


def _parts(part: Tensor, second: Tensor | None = None, fourth: Tensor | None = None) -> Tensor:
    """`InfluenceSums.parts` of rows (..., n, n_targets), with a weight for each of the powers."""

    def total(values: Tensor, weight: Tensor | None) -> Tensor:
        return values.sum(-2) if weight is None else (weight.unsqueeze(-2) @ values).squeeze(-2)

    square = part.square()
    sums = [total(square, second), total(square.copysign(part), second)]
    return torch.stack([*sums, total(square.square_(), fourth)], -2)


def _unit_errors(cells: Cells, batch: int, scores: Scores) -> tuple[Tensor, Tensor, Tensor]:
    """Each unit's error in each of its batch's cells, its share in them, and residuals' totals."""
    fit, row = cells.fit, slice(batch, batch + 1)
    known = scores.known.unsqueeze(-1)
    used = (fit.weight[..., row, :] > 0).to(scores.weight)
    share = scores.weight * ratio(used, cells.sums.weight[..., row, :])
    prediction = cells.prediction[..., row, :]
    # Arms are drawn in nearly fixed numbers, so a residual's mean adds no variance: remove it.
    residual = scores.residual.unsqueeze(-1) + (prediction - fit.fitted[..., row, :])
    residual *= share.sign()
    leverage = (share * fit.leverage[..., row, :]).clamp_(max=MAX_LEVERAGE)
    overfit = torch.as_tensor(scores.logged.overfit).to(share)[..., None, None]
    error = leverage.neg_().add_(1).rsqrt_().mul_(share).mul_(residual).mul_(overfit)
    # Other units could have enrolled: their mean prediction would have differed.
    error.addcmul_(scores.prediction - prediction, ratio(known, cells.sums.units[..., row, :]))

    square = residual.square()
    if scores.logged.count is not None:
        square *= scores.logged.count.unsqueeze(-1)
    moments = [square.sum(-2), (square * residual).sum(-2)]
    return error, share, torch.stack(moments, -1)
