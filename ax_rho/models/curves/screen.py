"""Score tests for curves. They cost a small part of a fit, and most often end the matter."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import chdtrc, chdtri
from torch import Tensor

from ax_rho.linalg import identity_like
from ax_rho.models.curves.basis import matern, whitening
from ax_rho.models.curves.residuals import Residuals

LANDMARKS, FEW_ROWS = 32, 1024
# Lengthscale, as a share of the features' total spread, before anything is learned of it.
USUAL_LENGTHSCALE = 0.4
# Waves over a standardised feature: a U or a bump, a step, and a narrow bump.
FREQUENCIES, PHASES = (1.2, 2.2, 3.0), (np.pi / 2, 0.0, np.pi / 2)


@dataclass(frozen=True)
class Signs:
    """What the tests saw of one kind of curve."""

    p_value: float
    relevance: Tensor  # (n_features,): each feature's chi-square beyond what chance allows


def _single_terms(rows: Residuals) -> list[tuple[Tensor, Tensor]]:
    """Scores and their variances by arm: for waves in each feature, and for products of two."""
    x, weight = rows.features, rows.weight
    phases, frequencies = (x.new_tensor(values)[:, None] for values in (PHASES, FREQUENCIES))
    waves = torch.addcmul(phases, frequencies, x[:, None]).sin_()
    # What a straight line can follow is taken out. It need not be exact: residuals hold little.
    few, few_x = waves[rows.shuffled[:FEW_ROWS]], x[rows.shuffled[:FEW_ROWS], None]
    level = few.mean(0)
    along = ((few - level) * few_x).sum(0) / few_x.square().sum(0).clamp_min(1e-6)
    waves = waves.sub_(level).addcmul_(along, x[:, None], value=-1).flatten(1)
    score = (weight * rows.residual)[:, None]
    # Neither guess at a row's noise is safe alone: one misses large outcomes, the other is
    # near zero wherever a rare event has not happened yet.
    noise = (weight * (rows.residual.square() + rows.variance) / 2)[:, None]
    squares = x.square()
    by_wave = rows.products(score, waves), rows.products(noise, waves.square_())
    by_pair = rows.products(x * score, x), rows.products(squares * noise, squares)
    floor = rows.variance  # One row's worth, for columns that are zero but for rounding.
    return [(by_wave[0], by_wave[1] + floor), (by_pair[0], by_pair[1] + floor)]


def _kernel_sums(rows: Residuals) -> tuple[Tensor, Tensor]:
    """Each arm's sums of products of [features, kernel columns, residual], and a correction."""
    values, vectors = rows.local_spread
    metric = vectors * values.rsqrt()
    points = rows.features @ metric
    metric = metric / (USUAL_LENGTHSCALE * points.square().sum(-1).mean().sqrt())
    landmarks = rows.landmarks(metric, LANDMARKS, passes=1) @ metric
    columns = matern(rows.features @ metric, landmarks) @ whitening(landmarks, 1e-3)
    columns -= columns.mean(0)
    # A row's product with itself says nothing of curves, and is wild under heavy tails.
    excess = rows.weight.square() * (rows.residual.square() - rows.variance)
    lengths = columns.norm(dim=-1).square()
    own = torch.bincount(rows.arm, excess * lengths) / (rows.weight @ lengths).clamp_min(1e-30)
    return rows.gram(rows.features, columns, rows.residual[:, None]), own


def _beyond_slopes(sums: Tensor, n_features: int, ratio: float) -> Tensor:
    """The sums of the other columns, less what slopes of variance `ratio` would fit of them."""
    linear, cross = sums[:, :n_features, :n_features], sums[:, :n_features, n_features:]
    fitted = cross.mT @ torch.linalg.solve(ratio * linear + identity_like(linear), cross)
    return sums[:, n_features:, n_features:] - ratio * fitted


def _kernel_test(
    rows: Residuals, score: Tensor, gram: Tensor, own: Tensor, form: Tensor
) -> tuple[float, float]:
    """`sum_ab form_ab score_a' score_b` as a scaled chi-square (Satterthwaite), with its freedom.

    Each score has the covariance `gram` times the noise, and `own` is the excess in its rows'
    products with themselves, for each unit of all the grams' trace.
    """
    mean = float(gram.diagonal(dim1=1, dim2=2).sum(-1) @ form.diagonal())
    if mean < 1e-3 * float(rows.weight.sum()):  # Straight lines can say all that the kernel can.
        return 0.0, 1.0
    square = float((gram.flatten(1) @ gram.flatten(1).T * form.square()).sum())
    excess = own @ form.diagonal() * gram.diagonal(0, 1, 2).sum()
    statistic = float(((score @ score.T * form).sum() - excess) / rows.variance)
    return max(statistic, 0.0) * mean / square, mean**2 / square


def _signs(waves: Tensor, pairs: Tensor, freedom: int, kernel: tuple[float, float]) -> Signs:
    p = len(pairs)
    waves, pairs = waves.view(len(FREQUENCIES), p).amax(0), pairs.amax(1)
    tries = np.array([len(FREQUENCIES) * p, p * (p + 1) / 2, 1])
    statistics = np.array([float(waves.max()), float(pairs.max()), kernel[0]]).clip(0)
    freedoms = np.array([freedom, freedom, kernel[1]])
    by_chance = chdtri(freedom, 0.1 / tries[:2])
    return Signs(
        p_value=float((chdtrc(freedoms, statistics) * tries * len(tries)).min()),
        relevance=(waves - by_chance[0]).clamp_min(0) + (pairs - by_chance[1]).clamp_min(0),
    )


def screen(rows: Residuals) -> tuple[Signs, Signs]:
    """Signs of curves that all arms share, and of curves in the differences between arms.

    Each is the best of three tests, with Bonferroni's correction: a wave in one feature, a
    product of two, and a kernel over all of them, which adds up many faint effects.
    """
    singles, (sums, own) = _single_terms(rows), _kernel_sums(rows)
    pooled = [score.sum(0).square() / variance.sum(0) for score, variance in singles]
    each = [(score.square() / variance).sum(0) for score, variance in singles]
    size = torch.bincount(rows.arm, rows.weight)
    free = 1e4 / float(size.sum())  # Shared slopes are as good as unshrunk.
    p = rows.features.shape[1]
    left = _beyond_slopes(sums.sum(0, True), p, free)
    together = _kernel_test(
        rows, left[:, :-1, -1], left[:, :-1, :-1], own.sum(0, True), own.new_ones(1, 1)
    )
    contrasts = torch.eye(len(size), dtype=size.dtype) - (size / size.sum())[:, None]
    gram = _beyond_slopes(sums, p, rows.slope_ratio)[:, :-1, :-1]
    apart = _kernel_test(rows, sums[:, p:-1, -1], gram, own, contrasts.T @ contrasts)
    return (
        _signs(pooled[0], pooled[1], 1, together),
        _signs(each[0] - pooled[0], each[1] - pooled[1], max(len(size) - 1, 1), apart),
    )
