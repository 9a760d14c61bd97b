"""Effects that change: each arm's level takes a random step between batches.

The variance of a step is learned, and is next to nothing unless the data show change.
"""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from ax_rho.core.linalg import identity_like, pad_to
from ax_rho.core.model import DEFAULT_STRUCTURE, CurveTerms, Structure, fit, outcome_variance
from ax_rho.core.posterior import Posterior
from ax_rho.core.statistics import Statistics, in_periods

# Standard deviations that are weighed, in units of the outcome's own: of an arm's step, which
# lasts, or of a wobble, which is gone by the next batch; and the same for what all arms share.
ARM_SIZES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
SHARED_SIZES = (0.003, 0.02, 0.12, 0.8)
CHANCE_OF_STEPS, CHANCE_OF_WOBBLES = 0.2, 0.1
MOST_ARMS = 32  # The arms with most units set the rate for all.
# Change is left out while a whole run's worth is under this share of the runner-up's variance.
NEGLIGIBLE = 0.2


@dataclass(frozen=True)
class ChangingFit:
    now: Posterior  # for the next batch
    overall: Posterior  # averaged over the units of the run
    change_variance: Tensor  # (...,): of an arm's step from one batch to the next


def _log_evidence(score: Tensor, precision: Tensor, arm_roots: Tensor, roots: Tensor) -> Tensor:
    """Log likelihood (..., n_arm_laws, n_shared_laws) of arm paths `L u_a + M z`, u and z normal.

    With D an arm's precisions and `A = I + L' D L`, integrating out u_a leaves z the precision
    `D - D L A^-1 L' D` and a like score, which are summed over arms.

    Args:
        score: Precision times mean residual, (..., n_arm_laws, n_arms, n_periods).
        precision: The same shape.
        arm_roots: L, (n_arm_laws, n_periods, n_periods).
        roots: M, (n_shared_laws, n_periods, n_periods).
    """

    def integrated(form: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        factor = torch.linalg.cholesky_ex(form + identity_like(form)).L
        solved = torch.linalg.solve_triangular(factor, right, upper=False)
        return solved, solved[..., -1].square().sum(-1) / 2 - factor.diagonal(0, -2, -1).log().sum(
            -1
        )

    paths = arm_roots[:, None].mT
    weighted = paths * precision[..., None, :]
    solved, own = integrated(
        weighted @ paths.mT, torch.cat([weighted, paths @ score[..., None]], -1)
    )
    solved = solved.flatten(-3, -2)
    left = torch.cat([torch.diag_embed(precision.sum(-2)), score.sum(-2)[..., None]], -1)
    left = roots.mT @ (left - solved[..., :-1].mT @ solved).unsqueeze(-3)
    return own.sum(-1, keepdim=True) + integrated(left[..., :-1] @ roots, left[..., -1:])[1]


def _step_sizes(data: Statistics, fitted: Posterior, span: Tensor) -> tuple[Tensor, Tensor]:
    """Posterior mean sizes (...,) of an arm's step and of a shared one, in units of the outcome's.

    They are judged on the residuals of a fit without change, in the last `len(span)` periods.
    """
    variance = outcome_variance(data)[..., None, None]
    design, total = data.batch_design[..., -len(span) :], data.batch_outcome[..., -len(span) :]
    units = design[..., 0, :]
    total = total + data.centre[..., None, None] * units - (fitted.mean[..., None] * design).sum(-2)
    # One rare event or large order in a small cell is no sign of change.
    kurtosis = (data.spread[..., 1] / data.count.sum(-1).clamp_min(1))[
        ..., None, None
    ] / variance**2
    noise = fitted.noise_variance[..., None] * (
        1 + (kurtosis - 3).clamp_min(0) / units.clamp_min(1)
    )
    score, precision = total * variance.sqrt() / noise, units * variance / noise
    if units.shape[-2] > MOST_ARMS:
        largest = units.sum(-1, keepdim=True).argsort(dim=-2, descending=True, stable=True)
        score, precision = (
            t.take_along_dim(largest[..., :MOST_ARMS, :], -2) for t in (score, precision)
        )

    sizes, shared = span.new_tensor(ARM_SIZES), span.new_tensor(SHARED_SIZES)
    steps = torch.cat([sizes[:1] * 0, sizes, sizes * 0])
    wobbles = torch.cat([sizes[:1] * 0, sizes * 0, sizes])
    damping = 1 + precision.unsqueeze(-3) * (wobbles.square()[:, None, None] / span)
    walk = torch.cat([span[:1] * 0, _gaps(span)]).sqrt().expand(len(span), -1).tril()
    arm_roots = steps[:, None, None] * walk
    arm_roots[..., 0] = 1  # Each arm's level is as good as unknown.
    # The shared path wobbles; or it walks, with wobbles of the next size down.
    wobble, shared = torch.diag(span.rsqrt()), shared[:, None, None]
    walking = torch.linalg.cholesky(walk @ walk.T + wobble.square() / 36)
    evidence = _log_evidence(
        score.unsqueeze(-3) / damping,
        precision.unsqueeze(-3) / damping,
        arm_roots,
        torch.cat([shared * wobble, shared * walking]),
    )
    chance = ((steps > 0) * CHANCE_OF_STEPS + (wobbles > 0) * CHANCE_OF_WOBBLES).to(span) / len(
        sizes
    )
    chance[0] = 1 - CHANCE_OF_STEPS - CHANCE_OF_WOBBLES
    weight = (evidence + chance.log()[:, None]).flatten(-2).softmax(-1).view_as(evidence)
    return weight.sum(-1) @ steps, weight.sum(-2)[..., len(shared) :] @ shared.flatten()


def _gaps(span: Tensor) -> Tensor:
    """Batches from the middle of each period to that of the next."""
    return (span[:-1] + span[1:]) / 2


def _with_steps(data: Statistics, steps: Tensor) -> Statistics:
    """The sums with more columns, whose values in each period are `steps` (n, n_periods)."""
    steps = steps.unsqueeze(-3)
    cross, by_period = data.batch_design @ steps.mT, steps * data.batch_design[..., :1, :]
    top, bottom = torch.cat([data.gram, cross], -1), torch.cat([cross.mT, by_period @ steps.mT], -1)
    return replace(
        data,
        gram=torch.cat([top, bottom], -2),
        moment=torch.cat([data.moment, (steps @ data.batch_outcome[..., None])[..., 0]], -1),
        batch_design=torch.cat([data.batch_design, by_period], -2),
    )


def _at(fitted: Posterior, steps: Tensor) -> Posterior:
    """The posterior of the other columns, where the last ones have the values `steps` (..., n)."""
    n_steps = steps.shape[-1]

    def fixed(coefficients: Tensor) -> Tensor:
        others = coefficients[..., :-n_steps, :].clone()
        others[..., :1, :] += steps[..., None, None, :] @ coefficients[..., -n_steps:, :]
        return others

    mean = fixed(fitted.mean[..., None])[..., 0]
    return replace(fitted, mean=mean, own=fixed(fitted.own), shared=fixed(fitted.shared))


def _fit_with_steps(
    data: Statistics, span: Tensor, size: Tensor, structure: Structure, cautious: bool
) -> ChangingFit:
    """Column j is on in the periods before step j, so that all are off now."""
    gaps, n_periods = _gaps(span), data.batch_outcome.shape[-1]
    past, length = n_periods - len(span), gaps.sum().sqrt()
    steps = (gaps.sqrt() / length)[:, None].expand(-1, n_periods).tril(past)
    terms = CurveTerms(len(gaps), size[1] * length, size[0] * length, arm_size_is_known=True)
    fitted = fit(
        _with_steps(data, steps),
        structure=replace(structure, curves=(*structure.curves, terms)),
        past_batches=past,
        cautious=cautious,
    )
    units = data.batch_design[..., 0, past:].sum(-2)
    average = units @ steps[:, past:].T / units.sum(-1, keepdim=True)
    variance = size[0] ** 2 * outcome_variance(data)
    now, overall = _at(fitted, 0 * average), _at(fitted, average)
    return ChangingFit(now.widened(variance), overall.widened(0 * variance), variance)


def _placed(static: Posterior, changing: Posterior, rows: Tensor) -> Posterior:
    """`static`, with `changing` in the places of its leading dimensions where `rows` holds."""
    static = replace(static, shared=pad_to(static.shared, changing.shared.shape[-1]))
    parts = (
        getattr(static, field.name).index_put((rows,), getattr(changing, field.name))
        for field in fields(static)
    )
    return Posterior(*parts)


def fit_changing(
    data: Statistics,
    *,
    structure: Structure = DEFAULT_STRUCTURE,
    past_batches: int = 0,
    cautious: bool = False,
) -> ChangingFit:
    """The model of `core.model.fit`, with learned scales, in which the arms' levels may move.

    Args:
        data: Sums by arm and batch, oldest batch first, with any leading dimensions.
        structure: The model's other terms.
        past_batches: How many of the first batches come from another experiment.
        cautious: Whether the fit is for a guardrail.

    Returns:
        The posterior now and over the run, which are one object if no change shows.

    Example:
        >>> import torch
        >>> from ax_rho.core.statistics import combine, summarise
        >>> arm, noise = torch.arange(400) % 2, torch.arange(400).double().sin()
        >>> batches = [
        ...     summarise(torch.ones(400, 1).double(), arm, noise + gain * arm, 2)
        ...     for gain in (-1, -1, -1, -1, 1, 1)
        ... ]
        >>> fitted = fit_changing(combine(batches))
        >>> [round(float(p.mean[1] - p.mean[0]), 1) for p in (fitted.overall, fitted.now)]
        [-0.3, 1.0]
    """
    data, span = in_periods(data, past_batches)
    static = fit(data, structure=structure, past_batches=past_batches, cautious=cautious)
    unchanged = ChangingFit(static, static, torch.zeros_like(data.centre))
    if len(span) < 2 or data.weight.shape[-1] < 2:
        return unchanged
    size = torch.stack(_step_sizes(data, static, span))
    size[1] = size[1].maximum(size[0] / 3)
    information = (data.weight / static.noise_variance).topk(2).values[..., 1]
    moves = size[0] ** 2 * outcome_variance(data) * span.sum() * information > NEGLIGIBLE
    if not moves.any():
        return unchanged
    if moves.all():
        return _fit_with_steps(data, span, size, structure, cautious)
    part = Statistics(*(getattr(data, field.name)[moves] for field in fields(data)))
    found = _fit_with_steps(part, span, size[:, moves], structure, cautious)
    return ChangingFit(
        _placed(static, found.now, moves),
        _placed(static, found.overall, moves),
        unchanged.change_variance.index_put((moves,), found.change_variance),
    )
