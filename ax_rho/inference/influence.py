"""Each unit's pull on the estimates, summed into a covariance that allows for clusters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.inference.cells import Cells
from ax_rho.inference.scores import Scores
from ax_rho.inference.sums import Sums
from ax_rho.inference.two_way import ratio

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
            values = torch.stack([t[..., grouped, :] for t in (error, scores.spread(share))])
            self._add_to_clusters(cluster[grouped], values @ coefficients)
            error, share = error[..., ~grouped, :], share * ~grouped.unsqueeze(-1)
        counted = error if count is None else error * count.unsqueeze(-1)
        covariance = coefficients.mT @ (counted.mT @ error) @ coefficients
        by_rule = coefficients @ self._targets.mT
        if scores.rule is not None:  # A unit's part is then its share times its own rule's row.
            square = share.square_()
            parts = _parts(by_rule, scores.total(square), scores.total(square.square()))
        else:
            if share.dim() == 2 and count is None:  # Most units match no rule, and have no part.
                matched = share.amax(1).nonzero().T
                share = share.T.gather(1, matched.expand(share.shape[1], -1)).T
            parts = _parts((by_rule.mT @ share.mT).mT, count, count)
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

    signed = part.abs().mul_(part)
    with_sign, square = total(signed, second), signed.abs_()
    return torch.stack([total(square, second), with_sign, total(square.square_(), fourth)], -2)


def _unit_errors(cells: Cells, batch: int, scores: Scores) -> tuple[Tensor, Tensor, Tensor]:
    """Each unit's error in each of its batch's cells, its share like `weight`, and residuals."""
    fit, row, beside = cells.fit, slice(batch, batch + 1), scores.beside_weight
    used = (fit.weight[..., row, :] > 0).to(scores.weight)
    share = scores.weight * beside(ratio(used, cells.sums.weight[..., row, :]))
    prediction = cells.prediction[..., row, :]
    # Arms are drawn in nearly fixed numbers, so a residual's mean adds no variance: remove it.
    residual = scores.residual + beside(prediction - fit.fitted[..., row, :])
    residual *= share.sign()
    kept = torch.addcmul(share.new_ones(()), share, beside(fit.leverage[..., row, :]), value=-1)
    overfit = torch.as_tensor(scores.logged.overfit).to(share)[..., None, None]
    own = kept.clamp_(min=1 - MAX_LEVERAGE).rsqrt_().mul_(share).mul_(residual).mul_(overfit)
    # Other units could have enrolled: their mean prediction would have differed.
    per_unit = scores.count.sign() * ratio(used.new_ones(()), cells.sums.units[..., row, :])
    error = scores.spread(own, onto=(scores.prediction - prediction).mul_(per_unit))

    square = residual.square()
    moments = [scores.total(square), scores.total(square.mul_(residual))]
    return error, share, torch.stack(moments, -1)
