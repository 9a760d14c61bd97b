"""Effects that change: each arm's level takes a random step between batches, which lasts.

It may also wobble, by an amount that is gone in the next batch and must not be chased. The sizes
of both are learned, and are next to nothing unless the data show them.
"""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from ax_rho.linalg import identity_like, pad_to
from ax_rho.models.hierarchical import (
    DEFAULT_STRUCTURE,
    CurveTerms,
    Structure,
    fit,
    outcome_kurtosis,
    outcome_variance,
)
from ax_rho.models.posterior import Posterior
from ax_rho.models.statistics import Statistics, in_periods

# Standard deviations of a step or a wobble that are weighed, in units of the outcome's own.
SIZES = (0.002, 0.006, 0.02, 0.06, 0.2, 0.6)
# Prior chances of steps and of wobbles: in all arms, and in some one arm alone.
# Wobbles are common in real experiments, and taking one for a step loses the earlier data.
CHANCES_FOR_ALL, CHANCES_FOR_ONE = (0.1, 0.2), (0.2, 0.2)
# And that what all arms share follows its likeliest law, only that law's wobbles, or stays still.
SHARED_CHANCES = (0.1, 0.2, 0.7)
MOST_ARMS = 16  # Those with most units are judged, and set the rate for the others.
# Change is left out while a whole run's worth is under this share of every arm's own variance.
NEGLIGIBLE = 0.6
# Early in a run little has had time to change, and a false alarm lets one batch's luck pick the
# winner. So change needs this Bayes factor at first, and a tenth of it every so many batches.
FIRST_BAYES_FACTOR, BATCHES_PER_TENTH = 100.0, 5.0


@dataclass(frozen=True)
class ChangingFit:
    now: Posterior  # for the next batch
    overall: Posterior  # averaged over the units of the run
    change_variance: Tensor  # (..., n_arms): of a step from one batch to the next


def _integrated(precision: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """For standard normals whose data have this precision, and the score `right[..., -1]`.

    Returns `F^-1 right`, where `F F' = I + precision`, and the log evidence.
    """
    factor = torch.linalg.cholesky_ex(precision + identity_like(precision)).L
    solved = torch.linalg.solve_triangular(factor, right, upper=False)
    return solved, solved[..., -1].square().sum(-1) / 2 - factor.diagonal(0, -2, -1).log().sum(-1)


def _by_arm(score: Tensor, precision: Tensor, span: Tensor, walk: Tensor) -> tuple[Tensor, Tensor]:
    """Integrate out each arm's path `L u` under each law: none, each step size, each wobble.

    With D the arm's precisions by period and `A = I + L' D L`, the shared path is left with the
    precision `D - D L A^-1 L' D`, and a like score.

    Returns:
        Log evidence (..., n_laws, n_arms), and that precision with the score as a last column.
    """
    sizes = span.new_tensor(SIZES)
    steps = torch.cat([0 * sizes[:1], sizes, 0 * sizes])[:, None, None]
    wobbles = torch.cat([0 * sizes[:1], 0 * sizes, sizes])[:, None, None]
    score, precision = score.unsqueeze(-3), precision.unsqueeze(-3)
    damping = 1 + precision * wobbles.square() / span
    correction = (score.square() * wobbles.square() / span / damping - damping.log()).sum(-1) / 2
    score, precision = (score / damping)[..., None], precision / damping
    paths = (steps * walk.T).unsqueeze(-3)
    paths[..., 0, :] = 1  # Each arm's level is as good as unknown.
    weighted = paths * precision[..., None, :]
    solved, evidence = _integrated(weighted @ paths.mT, torch.cat([weighted, paths @ score], -1))
    left = torch.cat([torch.diag_embed(precision), score], -1) - solved[..., :-1].mT @ solved
    return evidence + correction, left


def _shared_evidence(
    left: Tensor, walks: Tensor, wobbles: Tensor, walk: Tensor, span: Tensor
) -> Tensor:
    """Log evidence (..., n, n_laws) of n sums that `_by_arm` left, for laws (..., n_laws)."""
    variances = walks.square()[..., None, None] * (walk @ walk.T)
    variances = variances + torch.diag_embed(wobbles.square()[..., None] / span)
    roots = torch.linalg.cholesky(variances).unsqueeze(-4)
    left = roots.mT @ left.unsqueeze(-3)
    return _integrated(left[..., :-1] @ roots, left[..., -1:])[1]


def _by_hypothesis(terms: Tensor, arm_axis: int) -> Tensor:
    """Sums over arms: of all under each law; then of one under each law, and the rest still."""
    terms = terms.movedim((arm_axis - 1, arm_axis), (0, 1))
    alike = terms.sum(1)
    alone = terms[1:] + (alike[0] - terms[0])
    return torch.cat([alike, alone.flatten(0, 1)]).movedim(0, arm_axis)


def _expected_sizes(
    score: Tensor, precision: Tensor, span: Tensor, least_factor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Posterior mean sizes of the arms' steps and wobbles.

    Args:
        score: Precision times mean residual, (..., n_arms, n_periods).
        precision: Of those means.
        span: Batches in each period, (n_periods,).
        least_factor: With a smaller Bayes factor for change against none, the sizes are 0.

    Returns:
        Both sizes by arm (..., 2, n_arms) and for any other arm (..., 2, 1); a shared step's.
    """
    sizes, n_arms = span.new_tensor(SIZES), score.shape[-2]
    walk = torch.cat([0 * span[:1], _gaps(span)]).sqrt().expand(len(span), -1).tril()
    evidence, left = _by_arm(score, precision, span, walk)
    evidence, left = _by_hypothesis(evidence, -1), _by_hypothesis(left, -3)

    least = sizes[:1] / 3
    grid = torch.cartesian_prod(torch.cat([0 * least, sizes]), torch.cat([least, sizes]))
    still = _shared_evidence(left[..., :1, :, :], grid[:, 0], grid[:, 1], walk, span)
    likeliest = grid[still[..., 0, :].argmax(-1)]
    walks = likeliest[..., :1] * span.new_tensor([1, 0, 0])
    wobbles = (likeliest[..., 1:] * span.new_tensor([1, 1, 0])).maximum(least)
    evidence = evidence[..., None] + _shared_evidence(left, walks, wobbles, walk, span)

    counts = len(sizes), len(sizes) * n_arms
    prior = [1 - sum(CHANCES_FOR_ALL) - sum(CHANCES_FOR_ONE)]
    for chances, count in zip((CHANCES_FOR_ALL, CHANCES_FOR_ONE), counts, strict=True):
        prior += [chance / count for chance in chances for _ in range(count)]
    evidence = evidence + span.new_tensor(prior).outer(span.new_tensor(SHARED_CHANCES)).log()
    weight = evidence.flatten(-2).softmax(-1).view_as(evidence)
    by_group = weight.sum(-1)[..., 1:].split([2 * count for count in counts], -1)
    every, alone = (sizes @ part.unflatten(-1, (2, len(sizes), -1)) for part in by_group)
    for_change = weight[..., 1:, :].sum((-2, -1)) / (1 - prior[0])
    shown = for_change >= least_factor * weight[..., 0, :].sum(-1) / prior[0]
    shown = shown[..., None, None]
    return shown * (every + alone), shown * every, (weight.sum(-2) * walks).sum(-1)


def _learned_sizes(
    data: Statistics, fitted: Posterior, span: Tensor, cautious: bool
) -> tuple[Tensor, Tensor]:
    """The arms' sizes (..., 2, n_arms) and a shared step's, from a static fit's residuals."""
    variance = outcome_variance(data)[..., None, None]
    design, total = data.batch_design[..., -len(span) :], data.batch_outcome[..., -len(span) :]
    units = design[..., 0, :]
    total = total + data.centre[..., None, None] * units - (fitted.mean[..., None] * design).sum(-2)
    # One rare event or large order in a small cell is no sign of change.
    excess = (outcome_kurtosis(data, variance[..., 0, 0]) - 3).clamp_min(0)[..., None, None]
    noise = fitted.noise_variance[..., None] * (1 + excess / units.clamp_min(1))
    score, precision = total * variance.sqrt() / noise, units * variance / noise
    judged = units.sum(-1).argsort(dim=-1, descending=True, stable=True)[..., :MOST_ARMS]
    score, precision = (part.take_along_dim(judged[..., None], -2) for part in (score, precision))
    needed = (
        0.0
        if cautious
        else FIRST_BAYES_FACTOR / 10 ** min(float(span.sum()) / BATCHES_PER_TENTH, 30)
    )
    own, others, shared = _expected_sizes(score, precision, span, needed)
    others = others.expand(*own.shape[:-1], units.shape[-2])
    return others.scatter(-1, judged.unsqueeze(-2).expand_as(own), own), shared


def _gaps(span: Tensor) -> Tensor:
    """Batches from the middle of each period to that of the next."""
    return (span[:-1] + span[1:]) / 2


def _with_columns(data: Statistics, values: Tensor) -> Statistics:
    """The sums with more columns, whose values in each period are `values` (n, n_periods)."""
    values = values.unsqueeze(-3)
    cross, by_period = data.batch_design @ values.mT, values * data.batch_design[..., :1, :]
    top, bottom = (
        torch.cat([data.gram, cross], -1),
        torch.cat([cross.mT, by_period @ values.mT], -1),
    )
    return replace(
        data,
        gram=torch.cat([top, bottom], -2),
        moment=torch.cat([data.moment, (values @ data.batch_outcome[..., None])[..., 0]], -1),
        batch_design=torch.cat([data.batch_design, by_period], -2),
    )


def _at(fitted: Posterior, values: Tensor) -> Posterior:
    """The posterior of the other columns, where the last ones have the values `values` (..., n)."""
    n_columns = values.shape[-1]

    def fixed(coefficients: Tensor) -> Tensor:
        others = coefficients[..., :-n_columns, :].clone()
        others[..., :1, :] += values[..., None, None, :] @ coefficients[..., -n_columns:, :]
        return others

    mean = fixed(fitted.mean[..., None])[..., 0]
    return replace(fitted, mean=mean, own=fixed(fitted.own), shared=fixed(fitted.shared))


def _fit_with_change(
    data: Statistics,
    span: Tensor,
    own: Tensor,
    shared: Tensor,
    structure: Structure,
    cautious: bool,
) -> ChangingFit:
    """A step's column is on in the periods before it, and a wobble's in one. None is on now."""
    gaps, n_periods = _gaps(span), data.batch_outcome.shape[-1]
    past, length = n_periods - len(span), gaps.sum().sqrt()
    steps = (gaps.sqrt() / length)[:, None].expand(-1, n_periods).tril(past)
    columns = torch.cat([steps, torch.nn.functional.pad(span.rsqrt().diag(), (past, 0))])
    largest = own.amax(-1).clamp_min(1e-3 * SIZES[0])
    (step, wobble), by_arm = largest.unbind(-1), (own / largest[..., None]).unbind(-2)
    terms = (
        CurveTerms(len(gaps), shared.maximum(step / 10) * length, step * length, by_arm[0]),
        CurveTerms(len(span), None, wobble, by_arm[1]),
    )
    fitted = fit(
        _with_columns(data, columns),
        structure=replace(structure, curves=structure.curves + terms),
        past_batches=past,
        cautious=cautious,
    )
    units = data.batch_design[..., 0, past:].sum(-2)
    average = units @ columns[:, past:].T / units.sum(-1, keepdim=True)
    variance = own[..., 0, :] ** 2 * outcome_variance(data)[..., None]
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
    """The model of `hierarchical.fit`, with learned scales, in which the arms' levels may move.

    Args:
        data: Sums by arm and batch, oldest batch first, with any leading dimensions.
        structure: The model's other terms.
        past_batches: How many of the first batches come from another experiment.
        cautious: Whether the fit is for a guardrail.

    Returns:
        The posterior now and over the run, which are one object if no change shows.

    Example:
        >>> import torch
        >>> from ax_rho.models.statistics import combine, summarise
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
    unchanged = ChangingFit(static, static, torch.zeros_like(data.square))
    if len(span) < 2 or data.weight.shape[-1] < 2:
        return unchanged
    own, shared = _learned_sizes(data, static, span, cautious)
    # An arm's change matters beside its error against the others, which their units limit too.
    information = data.weight / static.noise_variance
    information = information * (1 - information / information.sum(-1, keepdim=True))
    added = own[..., 0, :] ** 2 * span.sum() + own[..., 1, :] ** 2 / span.sum()
    moves = (added * information).amax(-1) * outcome_variance(data) > NEGLIGIBLE
    if not moves.any():
        return unchanged
    if moves.all():
        return _fit_with_change(data, span, own, shared, structure, cautious)
    part = Statistics(*(getattr(data, field.name)[moves] for field in fields(data)))
    found = _fit_with_change(part, span, own[moves], shared[moves], structure, cautious)
    return ChangingFit(
        _placed(static, found.now, moves),
        _placed(static, found.overall, moves),
        unchanged.change_variance.index_put((moves,), found.change_variance),
    )
