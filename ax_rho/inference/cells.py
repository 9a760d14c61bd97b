"""Each rule's estimate within each batch, and the weights that combine them across batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ax_rho.inference.scores import ScoreSums
from ax_rho.inference.sums import stack_sums
from ax_rho.inference.two_way import TwoWayFit, anchored, fit_two_way, ratio

# With fewer effective units than this, a batch's estimate is far from normal. Stabilising its
# variance would hand single units a large part of the answer, so its weight falls faster.
NORMAL_UNITS = 10.0
# A batch that has fewer even over all rules still counts if it keeps this share of its units.
OVERLAP = 0.05
# Intervals allow for a change that is not seen, so the test for one can be strict.
CHANGE_SIGNIFICANCE = 0.01
# Relative error of a mean. Without it, rounding in noise-free outcomes would count as change.
ROUNDING = 1e-12
# An estimate speaks for the whole run only if its rule could be given to all but this share of it.
MOST_ABSENT = 0.05
# Counting all units alike multiplies a rule's variance. Up to the first factor, it makes no
# difference; up to the second, the rule was given about evenly; past the third, an interval that
# covered that average would throw away most of what is known.
SAME_WEIGHTS, EVEN_ENOUGH, TOO_UNEVEN = 1.01, 1.5, 10.0
# An average that leans on a few heavily weighted units needs this many in all to be about normal.
UNEVEN_UNITS = 25.0


@dataclass(frozen=True)
class Cells:
    """Shapes are (..., n_batches, n_rules).

    Attributes:
        sums: the batches' totals, stacked.
        prediction: mean prediction over the batch.
        value: `prediction` plus the weighted mean of the residuals.
        expected_units: (..., n_rules) effective units that the logged probabilities promised.
        changing: (...,) whether differences vary between batches, so that all units count alike.
        level_gap: (..., 1) how much higher means would be if the batches left out for want of
            overlap were counted on the working model's word. It may be drift or the model's error.
        fit: the two-way fit of `value`.
        whole_run: (..., n_rules) whether the rule was given enough throughout to tell its average
            over the run, even if its effect changed unseen.
        uneven: (..., n_rules) whether the weights differ from those of that average.
        even: the same with all units counted alike; None if no rule is `uneven`.
        labels: the batches, as `estimate` was given them.
    """

    sums: ScoreSums
    prediction: Tensor
    value: Tensor
    expected_units: Tensor
    changing: Tensor
    level_gap: Tensor
    fit: TwoWayFit
    whole_run: Tensor
    uneven: Tensor
    even: "Cells | None" = None
    labels: tuple[Any, ...] = ()


def combine_batches(batches: Sequence[ScoreSums], *, paced_by: int | None = None) -> Cells:
    """Weight every cell by what was known before its draw, and fit batch levels and rule effects.

    A rule's *rate* in a batch is its effective units per unit, `1 / mean(1 / probability)` for an
    arm. Weighting by the rate's square root gives each unit the same variance whatever earlier
    outcomes did to the probabilities, which is what makes the estimate normal (Hadad, Hirshberg,
    Zhan, Wager and Athey 2021; Zhan, Hadad, Hirshberg and Athey 2021). We add the batch levels:
    rules lean on different batches, so drift would otherwise pass for an effect. If the effects
    themselves are seen to change, only equal weights aim at the average over all units, so those
    are used. A change can also go unseen, so intervals consult `Cells.even` in any case.

    Args:
        batches: each batch's totals.
        paced_by: give all rules the weights of the difference between the first `paced_by`. For
            rules that change from batch to batch, and so have no constant effect.
    """
    sums = stack_sums(batches, -2)
    prediction = ratio(sums.prediction, sums.units)
    value = prediction + ratio(sums.weighted_residual, sums.weight)
    rate = ratio(sums.units, sums.expected_square)
    uniform_rate = ratio(sums.uniform_share, sums.units)

    def stabilising(rate: Tensor) -> Tensor:
        knee = torch.minimum(NORMAL_UNITS / sums.units, uniform_rate)
        return ratio(rate, torch.maximum(rate, knee).sqrt())

    def weighted(unit_weight: Tensor, batch_weight: Tensor) -> Cells:
        return _weighted(sums, prediction, value, rate, unit_weight, batch_weight)

    if paced_by is not None:
        pace = ratio(sums.units, sums.expected_square[..., :paced_by].mean(-1, keepdim=True))
        cells = weighted(stabilising(pace) * (rate > 0), stabilising(pace))
        return replace(cells, level_gap=torch.zeros_like(cells.level_gap))

    # Where no rule reached all kinds of unit, the gain from targeting would be read as drift.
    needed = torch.minimum(NORMAL_UNITS / sums.units, OVERLAP * uniform_rate * rate.shape[-1])
    overlaps = (rate.sum(-1, keepdim=True) >= needed).to(rate)
    reached = overlaps * (rate > 0)
    # Only cells large enough to be normal: one rare success in a small cell is no evidence.
    normal = (reached * rate * sums.units >= NORMAL_UNITS) & (sums.matched > 1)
    variance = _variances(sums, prediction, value, normal)
    changing = _differ_by_batch(value, ratio(normal.to(variance), variance))
    stable = stabilising(rate) * reached
    cells = weighted(torch.where(changing[..., None, None], reached, stable), overlaps)

    even_units = _expected_units(sums, rate, reached)
    cost = ratio(_expected_units(sums, rate, stable), even_units)
    affordable = (even_units >= UNEVEN_UNITS) & (changing.unsqueeze(-1) | (cost <= TOO_UNEVEN))
    present = (reached * sums.units).sum(-2) >= (1 - MOST_ABSENT) * sums.units.sum(-2)
    uneven = (cost > SAME_WEIGHTS) & ~changing.unsqueeze(-1)
    whole_run = present & ((cost <= EVEN_ENOUGH) | affordable)
    if (passing := ~present & ~whole_run.any(-1, keepdim=True)).any():
        cells = replace(cells, fit=anchored(cells.fit, value, variance, passing))
    return replace(
        cells,
        changing=changing,
        whole_run=whole_run,
        uneven=uneven,
        even=weighted(reached, overlaps) if uneven.any() else None,
    )


def _expected_units(sums: ScoreSums, rate: Tensor, unit_weight: Tensor) -> Tensor:
    """(..., n_rules) `(sum of weights) ** 2 / sum of (weight ** 2 / rate)` over units."""
    total = unit_weight * sums.units
    return ratio(total.sum(-2).square(), ratio(total * unit_weight, rate).sum(-2))


def _weighted(
    sums: ScoreSums,
    prediction: Tensor,
    value: Tensor,
    rate: Tensor,
    unit_weight: Tensor,
    batch_weight: Tensor,
) -> Cells:
    """The fit in which a unit counts `unit_weight` for a rule, and `batch_weight` for the level."""
    weight = unit_weight * sums.weight
    batch_weight = batch_weight * sums.units * (weight.sum(-1, keepdim=True) > 0)
    batch_share = ratio(batch_weight, batch_weight.sum(-2, keepdim=True))
    left_out = ratio(sums.units, sums.units.sum(-2, keepdim=True)) - batch_share
    model_level = prediction.mean(-1, keepdim=True) + ratio(sums.residual, sums.units)
    no = torch.zeros_like(rate[..., 0, :], dtype=torch.bool)
    return Cells(
        sums=sums,
        prediction=prediction,
        value=value,
        expected_units=_expected_units(sums, rate, unit_weight),
        changing=no[..., 0],
        level_gap=(left_out * model_level).sum(-2),
        fit=fit_two_way(value, weight, batch_share),
        whole_run=~no,
        uneven=no,
    )


def _variances(sums: ScoreSums, prediction: Tensor, value: Tensor, counted: Tensor) -> Tensor:
    """Each cell's, from the noise in the `counted` cells of its rule."""
    within = sums.weighted_square - ratio(sums.weighted_residual.square(), sums.weight)
    noise = ratio((within * counted).sum(-2, True), (sums.weight * counted).sum(-2, True))
    advantage = prediction - prediction.mean(-1, keepdim=True)
    sampling = (ratio(sums.advantage_square, sums.units) - advantage.square()).clamp(min=0)
    variance = noise * ratio(sums.weight_square, sums.weight.square()) + ratio(sampling, sums.units)
    return variance + (ROUNDING * value.abs().amax((-2, -1), keepdim=True)).square()


def _differ_by_batch(value: Tensor, precision: Tensor) -> Tensor:
    """(...,) by Cochran's Q. It serves only to weight the batches: a new mix of people moves it."""
    fit = fit_two_way(value, precision, torch.zeros_like(value[..., :1]))
    misfit = (precision * (value - fit.fitted).square()).sum((-2, -1))
    degrees = ((1 - fit.leverage) * (precision > 0)).sum((-2, -1)).round()
    chance = torch.special.gammaincc(degrees.clamp(min=1) / 2, misfit / 2)
    return (chance < CHANGE_SIGNIFICANCE) & (degrees >= 1)
