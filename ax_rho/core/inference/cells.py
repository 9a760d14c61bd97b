"""Each rule's estimate within each batch, and the weights that combine them across batches."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ax_rho.core.inference.scores import ScoreSums
from ax_rho.core.inference.two_way import TwoWayFit, fit_two_way, ratio

# With fewer effective units than this, a batch's estimate is far from normal. Stabilising its
# variance would hand single units a large part of the answer, so its weight falls faster.
NORMAL_UNITS = 10.0
# A batch that has fewer even over all rules still counts if it keeps this share of its units.
OVERLAP = 0.05
# A false alarm costs only width, so the test for changing effects need not be strict.
CHANGE_SIGNIFICANCE = 0.05
# Relative error of a mean. Without it, rounding in noise-free outcomes would count as change.
ROUNDING = 1e-12


@dataclass(frozen=True)
class Cells:
    """Shapes are (..., n_batches, n_rules).

    Attributes:
        sums: the batches' totals, stacked.
        prediction: mean prediction over the batch.
        expected_units: (..., n_rules) effective units that the logged probabilities promised.
        changing: (...,) whether effects differ between batches, so that all units count alike.
        level_gap: (..., 1) how much higher means would be if the batches left out for want of
            overlap were counted on the working model's word. It may be drift or the model's error.
        fit: the two-way fit of `prediction` plus the weighted mean of the residuals.
    """

    sums: ScoreSums
    prediction: Tensor
    expected_units: Tensor
    changing: Tensor
    level_gap: Tensor
    fit: TwoWayFit


def combine_batches(batches: Sequence[ScoreSums], *, paced_by: int | None = None) -> Cells:
    """Weight every cell by what was known before its draw, and fit batch levels and rule effects.

    A rule's *rate* in a batch is its effective units per unit, `1 / mean(1 / probability)` for an
    arm. Weighting by the rate's square root gives each unit the same variance whatever earlier
    outcomes did to the probabilities, which is what makes the estimate normal (Hadad, Hirshberg,
    Zhan, Wager and Athey 2021; Zhan, Hadad, Hirshberg and Athey 2021). We add the batch levels:
    rules lean on different batches, so drift would otherwise pass for an effect. If the effects
    themselves are seen to change, only equal weights aim at the average over all units, so those
    are used.

    Args:
        batches: each batch's totals.
        paced_by: give all rules the weights of the difference between the first `paced_by`. For
            rules that change from batch to batch, and so have no constant effect.
    """
    sums = ScoreSums(
        *(torch.stack([getattr(b, f.name) for b in batches], -2) for f in fields(ScoreSums))
    )
    prediction = ratio(sums.prediction, sums.units)
    value = prediction + ratio(sums.weighted_residual, sums.weight)
    rate = ratio(sums.units, sums.expected_square)
    uniform_rate = ratio(sums.uniform_share, sums.units)

    def stabilising(rate: Tensor) -> Tensor:
        knee = torch.minimum(NORMAL_UNITS / sums.units, uniform_rate)
        return ratio(rate, torch.maximum(rate, knee).sqrt())

    if paced_by is None:
        # Where no rule reached all kinds of unit, the gain from targeting would be read as drift.
        needed = torch.minimum(NORMAL_UNITS / sums.units, OVERLAP * uniform_rate * rate.shape[-1])
        batch_weight = (rate.sum(-1, keepdim=True) >= needed).to(rate)
        reached = batch_weight * (rate > 0)
        changing = _effects_change(sums, prediction, value, reached * rate)
        unit_weight = torch.where(changing[..., None, None], 1.0, stabilising(rate)) * reached
    else:
        pace = ratio(sums.units, sums.expected_square[..., :paced_by].mean(-1, keepdim=True))
        batch_weight = stabilising(pace)
        changing = torch.zeros_like(rate[..., 0, 0], dtype=torch.bool)
        unit_weight = batch_weight * (rate > 0)

    weight = unit_weight * sums.weight
    batch_weight = batch_weight * sums.units * (weight.sum(-1, keepdim=True) > 0)
    batch_share = ratio(batch_weight, batch_weight.sum(-2, keepdim=True))
    left_out = ratio(sums.units, sums.units.sum(-2, keepdim=True)) - batch_share
    model_level = prediction.mean(-1, keepdim=True) + ratio(sums.residual, sums.units)
    expected = unit_weight * sums.units
    return Cells(
        sums=sums,
        prediction=prediction,
        expected_units=ratio(
            expected.sum(-2).square(), ratio(expected * unit_weight, rate).sum(-2)
        ),
        changing=changing,
        level_gap=(left_out * model_level).sum(-2) * (paced_by is None),
        fit=fit_two_way(value, weight, batch_share),
    )


def _effects_change(sums: ScoreSums, prediction: Tensor, value: Tensor, rate: Tensor) -> Tensor:
    """(...,) whether rules' differences vary between batches beyond chance (Cochran's Q)."""
    # Only cells large enough to be normal: one rare success in a small cell is no evidence.
    counted = (rate * sums.units >= NORMAL_UNITS) & (sums.matched > 1)
    within = sums.weighted_square - ratio(sums.weighted_residual.square(), sums.weight)
    noise = ratio((within * counted).sum(-2, True), (sums.weight * counted).sum(-2, True))
    advantage = prediction - prediction.mean(-1, keepdim=True)
    sampling = (ratio(sums.advantage_square, sums.units) - advantage.square()).clamp(min=0)
    variance = noise * ratio(sums.weight_square, sums.weight.square()) + ratio(sampling, sums.units)
    variance = variance + (ROUNDING * value.abs().amax((-2, -1), keepdim=True)).square()
    precision = ratio(counted.to(variance), variance)
    fit = fit_two_way(value, precision, torch.zeros_like(sums.units))
    misfit = (precision * (value - fit.fitted).square()).sum((-2, -1))
    degrees = ((1 - fit.leverage) * (precision > 0)).sum((-2, -1)).round()
    chance = torch.special.gammaincc(degrees.clamp(min=1) / 2, misfit / 2)
    return (degrees >= 1) & (chance < CHANGE_SIGNIFICANCE)
