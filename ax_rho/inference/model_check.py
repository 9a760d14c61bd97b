"""A model's belief of the arms' means, held to what the design says of them.

The fit is valid for whatever is no feature. But if the model is wrong about the features, and arms
went to different kinds of people, its means are still biased. Its errors, weighted by one over
their probabilities, show that bias whatever the model.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.data.blocks import LoggedUnits, map_blocks
from ax_rho.data.evidence import Evidence
from ax_rho.data.visits import related_keys
from ax_rho.inference.cells import NORMAL_UNITS
from ax_rho.inference.estimator import estimate_in_parts, sum_batches
from ax_rho.inference.forecast import arm_structure
from ax_rho.inference.scores import Scores, ScoreSums, score_arms
from ax_rho.inference.sums import stack_sums
from ax_rho.inference.two_way import ratio
from ax_rho.linalg import identity_like
from ax_rho.models.belief import LinearBelief
from ax_rho.models.default import fit_in_time
from ax_rho.models.fitting import linear_belief, target_context
from ax_rho.models.posterior import Posterior
from ax_rho.models.statistics import combine, summarise

# The check costs the cube of the arms. With more than these, the model alone ranks them.
MOST_CHECKED_ARMS = 1024
# However sure a model is, its bias is weighed on a scale of at least this share of the design's
# variance. A model that rules a difference out could otherwise never be contradicted about it.
LEAST_DOUBT = 0.002
# Two fits to the same data differ a little even where neither knows more: this is that variance,
# as a share of the model's.
FITTING_NOISE = 0.25
# The median bias, in the model's standard errors. A model that is surer than the design on the same
# rows owes that to its assumptions, and gets little say. One that has seen more rows gets more.
BIAS_ON_SAME_ROWS, BIAS_WITH_MORE_ROWS = 5.0, 1.5
BIAS_GRID = torch.logspace(-1.5, 3, 46, dtype=torch.float64)


@dataclass(frozen=True)
class Correction:
    """What to add to a model's belief of the arms' means.

    Attributes:
        shift: (n_arms,) for the means.
        covariance: (n_arms, n_arms) for their covariance.
        p_value: the chance of so large a disagreement if the model were right.
    """

    shift: Tensor
    covariance: Tensor
    p_value: float


def model_check(evidence: Evidence) -> Correction | None:
    """What the design would change in the model's arm means; None if it has nothing to say."""
    if not evidence.units or len(evidence.log.arms) > MOST_CHECKED_ARMS:
        return None
    own = replace(evidence, target=evidence.learned)
    fitted = linear_belief(own).over_run()
    context = target_context(evidence.log, fitted)
    found = own.kept("check", lambda: _checked(own, fitted, context), given=context.tolist())
    scale = evidence.scale
    return found and Correction(scale * found.shift, scale**2 * found.covariance, found.p_value)


def _checked(evidence: Evidence, fitted: LinearBelief, context: Tensor) -> Correction | None:
    each_part = _errors(evidence, fitted)
    by_batch = sum_batches(each_part)[None]
    sums = stack_sums([by_batch[label] for label in sorted(by_batch)])
    # Units of low probability may not have been drawn, and yet an arm's mean lacks them.
    drawn = ratio(sums.weight.square(), sums.weight_square)
    units = drawn.minimum(ratio(sums.units.square(), sums.expected_square))
    noise = _noise(sums, drawn)
    if len(related_keys(evidence.log)):
        noise = noise * _design_effect(each_part, noise)
    units = units * ((units > 0).sum(1, keepdim=True) > 1)  # An arm alone shows only the level.
    if len(seen := units.any(0).nonzero()[:, 0]) < 2:
        return None
    mean, model = (
        (fitted.posterior.mean @ context).cpu(),
        fitted.posterior.covariance(context).cpu(),
    )
    design = _over_batches(
        evidence, mean + ratio(sums.weighted_residual, sums.weight), units, noise
    )
    gap, among = design.mean[:, 0] - mean, (seen[:, None], seen)
    covariance = design.covariance(mean.new_ones(1))
    more_rows = bool(sums.units.sum() < sum(rows.n_rows for rows in evidence.batches))
    found = correct_by_design(gap[seen], model[among], covariance[among], more_rows=more_rows)
    # An arm that the design says nothing of keeps its place among the others.
    shift = torch.full_like(mean, float(found.shift.mean())).index_put((seen,), found.shift)
    doubt = torch.zeros_like(model).index_put(among, found.covariance)
    return Correction(shift, doubt, found.p_value)


def _noise(sums: ScoreSums, drawn: Tensor) -> Tensor:
    """(n_arms,) the errors' variance within batches, drawn a little toward that of all arms."""
    spread = sums.weighted_square - ratio(sums.weighted_residual.square(), sums.weight)
    squares = (ratio(spread, sums.weight) * drawn).sum(0).clamp(min=0)
    freedom = (drawn - 1).clamp(min=0).sum(0)
    overall = ratio(sums.weighted_square.sum(), sums.weight.sum())
    pooled = (squares.sum() + overall) / (freedom.sum() + 1)
    return (squares + NORMAL_UNITS * pooled) / (freedom + NORMAL_UNITS)


def _over_batches(evidence: Evidence, means: Tensor, units: Tensor, noise: Tensor) -> Posterior:
    """The default model of nothing but arms, given their `means` (n_batches, n_arms)."""
    sums = []
    for mean, size in zip(means, units, strict=True):
        if len(arm := size.nonzero()[:, 0]):
            ones = mean.new_ones(len(arm), 1)
            sums.append(summarise(ones, arm, mean[arm], len(mean), size[arm], noise[arm]))
    return fit_in_time(combine(sums), structure=arm_structure(evidence)).over_run().posterior


def _design_effect(each_part: Callable, noise: Tensor) -> float:
    """How many times clusters and returning people multiply the variance of an arm's mean."""
    found = estimate_in_parts(each_part, noise.new_empty(0, len(noise)))[None]
    factors = ratio(found.variance * found.cells.expected_units, noise)[found.trusted]
    return max(1.0, float(factors.mean().nan_to_num(1.0)))


def _errors(evidence: Evidence, fitted: LinearBelief) -> Callable[[Callable], list]:
    """The outcomes less their predictions, scored by arm, as `estimate_in_parts` reads them."""
    log, target, predict = evidence.log, evidence.target, replace(fitted, bounds=None).predict

    def scored(blocks: Iterator[LoggedUnits]) -> Iterator[tuple[None, int, Scores]]:
        for block in blocks:
            logged = block.logged(target, torch.zeros_like(block.probabilities))
            outcome = logged.outcome
            if fitted.amounts is not None:  # One huge order must not swing the design either.
                outcome = fitted.amounts(outcome.nan_to_num()) + 0 * outcome
            error = outcome - predict(block.design).cpu().gather(1, block.arm[:, None])[:, 0]
            # Arms are compared among those who could get them all, brought to everyone's level.
            is_open = block.probabilities > 0
            compared = error.where((is_open == is_open.any(0)).all(1), torch.nan)
            compared = compared + (error.nanmean() - compared.nanmean())
            yield None, block.trial_index, score_arms(replace(logged, outcome=compared))

    labels = {rows.label for rows in evidence.units}
    batches = [batch for batch in log.batches if batch.index in labels]

    return lambda total: map_blocks(log, [target], lambda blocks: total(scored(blocks)), batches)


def correct_by_design(
    gap: Tensor, model: Tensor, design: Tensor, *, more_rows: bool = False
) -> Correction:
    """Start from the design's estimates, and lean on the model as far as the two agree.

    Take the contrasts between arms in which the model's covariance is the identity and the design's
    is diagonal, `1 + s`. If the model's bias has standard deviation `b` in each, then
    `gap ~ N(0, s + b^2)`, and the model's mean should move by `gap * b^2 / (b^2 + s)`. That is all
    the way where the design is as precise as the model, or contradicts it. `b` is averaged over its
    posterior from a half-Cauchy prior, so the model's word is never taken for certain.

    Args:
        gap: (n_arms,) the design's estimates less the model's.
        model: (n_arms, n_arms) covariance of the model's.
        design: (n_arms, n_arms) covariance of the design's.
        more_rows: whether the model has also seen outcomes without probabilities, such as history.
    """
    n_arms = len(gap)
    # Orthonormal columns that each sum to zero: what all arms share cannot change their order.
    contrasts = torch.linalg.qr((identity_like(model) - 1 / n_arms)[:, 1:]).Q
    own, other = (contrasts.T @ covariance @ contrasts for covariance in (model, design))
    scale = own + LEAST_DOUBT * other
    jitter = 1e-10 * scale.diagonal().amax() + 1e-300
    root = torch.linalg.cholesky(scale + jitter * identity_like(scale))
    whiten = torch.linalg.solve_triangular(root, identity_like(root), upper=False)
    excess, rotation = torch.linalg.eigh(whiten @ (other - own) @ whiten.T)
    excess, back = excess.clamp(min=0), contrasts @ root @ rotation
    seen = rotation.T @ whiten @ contrasts.T @ gap

    typical = BIAS_WITH_MORE_ROWS if more_rows else BIAS_ON_SAME_ROWS
    bias = (typical * BIAS_GRID).square().unsqueeze(-1)
    spread = excess + FITTING_NOISE + bias
    log_prior = (BIAS_GRID / (1 + BIAS_GRID.square())).log()
    weight = (log_prior - (spread.log() + seen.square() / spread).sum(-1) / 2).softmax(0)
    trust = bias / (bias + excess)
    moves = trust * seen
    move = weight @ moves
    doubt = torch.diag(weight @ trust * excess) + (moves - move).T * weight @ (moves - move)

    shift = back @ move
    # The level is the design's, read from the arms whose differences it knows best.
    precision = 1 / ((contrasts @ other @ contrasts.T).diagonal() + jitter)
    shift = shift + precision @ (gap - shift) / precision.sum()
    misfit = (seen.square() / (excess + 1)).sum()
    p_value = torch.special.gammaincc(misfit.new_tensor((n_arms - 1) / 2), misfit / 2)
    return Correction(shift, back @ doubt @ back.T, float(p_value))
