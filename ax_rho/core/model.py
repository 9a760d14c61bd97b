"""The outcome model, with its scales learned from the data or given.

    outcome = level + batch effect + shared slopes' x + arm effect + arm slopes' x + noise

Kernels and formulas add further groups of shared terms. docs/methods.md has the mathematics.
"""

import math
from dataclasses import dataclass, fields, replace
from numbers import Real

import torch
from torch import Tensor

from ax_rho.core.linalg import identity_like
from ax_rho.core.posterior import Posterior, Scales, Update, condition
from ax_rho.core.statistics import Statistics, in_periods
from ax_rho.errors import InputError

# Log-normal hyperpriors on each group's standard deviation, in units of the outcome's own.
TYPICAL_ARM_EFFECT = 0.15
TYPICAL_INTERACTION = 0.05
TYPICAL_SHARED_SLOPE = 0.3
TYPICAL_BATCH_EFFECT = 0.1
LOG_SD_SPREAD = 1.25
# Between the log scales of the parameters' main effects: a few levels say little of one scale.
MAIN_EFFECT_CORRELATION = 0.7
VAGUE_LEVEL_SD = 10.0
MOST_SHARED_CURVES = 48
# Gaussian observations' worth of pull from an arm's noise towards the pooled noise.
NOISE_POOLING = 20.0
# Noise-free data would otherwise make the precision infinite.
LEAST_NOISE_SHARE = 1e-7
CAUTIOUS_WIDENING = 5.0
MAX_ITERATIONS = 30
# Iterations on curves, or on this many arms times columns cubed, are dear, so they stop sooner.
SETTLED_LOG_CHANGE, SETTLED_IF_DEAR, DEAR = 0.1, 0.5, 10**8


@dataclass(frozen=True, kw_only=True)
class Prior:
    """A Gaussian prior and noise stated outright, in the data's own units.

    Each group's field is the variance of one of its coefficients; zero leaves the group out.
    `Prior(noise_variance=0.2, arm_slopes=0.001)` gives every arm independent slopes only.
    """

    noise_variance: float
    mean: float = 0.0
    level: float = 0.0
    batch_effects: float = 0.0
    shared_slopes: float = 0.0
    arm_effects: float = 0.0
    arm_slopes: float = 0.0
    shared_terms: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            finite = isinstance(value, Real) and math.isfinite(value)
            if not finite or (value < 0 and field.name != "mean"):
                raise InputError(f"Prior.{field.name} is {value}; give a finite variance >= 0.")
        if self.noise_variance == 0:
            raise InputError("Prior.noise_variance must be above 0.")


@dataclass(frozen=True)
class SharedTerms:
    """Coefficients with one learned scale: term j adds `x[column] * loading[a, j]`, by column."""

    loading: Tensor  # (n_arms, n_loadings)
    columns: tuple[int, ...] = (0,)
    is_interaction: bool = False  # among arm descriptors; those are expected to be smaller


@dataclass(frozen=True)
class CurveTerms:
    """Columns with one learned scale for what all arms share, and one for what each arm adds."""

    width: int
    # Typical standard deviations, in units of the outcome's own.
    shared_size: float | Tensor
    arm_size: float | Tensor
    by_arm: Tensor | None = (
        None  # (..., n_arms): multiples of `arm_size`, which is then not learned
    )


@dataclass(frozen=True)
class Structure:
    """Which terms the model has. None means every column after the constant, up to the curves."""

    terms: tuple[SharedTerms, ...] = ()
    shared_columns: tuple[int, ...] | None = None
    arm_columns: tuple[int, ...] | None = None
    arm_effects: bool = True
    curves: tuple[CurveTerms, ...] = ()  # on the last columns, in order


DEFAULT_STRUCTURE = Structure()


class _Layout:
    """The prior's loadings at unit scale, and the group whose scale each one takes."""

    LEVEL, BATCH, SHARED_SLOPES, ARM_EFFECTS, ARM_SLOPES = range(5)

    def __init__(self, structure: Structure, data: Statistics) -> None:
        n_arms, n_columns = data.moment.shape[-2:]
        identity = identity_like(data.gram)
        n_plain = n_columns - sum(curves.width for curves in structure.curves)
        slopes = tuple(range(1, n_plain))
        shared = slopes if structure.shared_columns is None else structure.shared_columns
        own = slopes if structure.arm_columns is None else structure.arm_columns
        every_arm = identity.new_ones(n_arms, 1)
        groups = [
            (self.LEVEL, SharedTerms(every_arm)),
            (self.SHARED_SLOPES, SharedTerms(every_arm, shared)),
            *enumerate(structure.terms, start=5),
        ]
        own_group = [self.ARM_EFFECTS] + [self.ARM_SLOPES] * (n_plain - 1)
        self.columns = [(0,), (0,), shared, (0,), own, *(t.columns for t in structure.terms)]
        self.typical: list[float | Tensor] = [
            VAGUE_LEVEL_SD,
            TYPICAL_BATCH_EFFECT,
            TYPICAL_SHARED_SLOPE,
        ]
        self.typical += [TYPICAL_ARM_EFFECT, TYPICAL_INTERACTION]
        main = [0 in terms.columns and not terms.is_interaction for terms in structure.terms]
        self.is_main = [False] * len(self.typical) + main + [False] * 2 * len(structure.curves)
        self.typical += [TYPICAL_ARM_EFFECT if m else TYPICAL_INTERACTION for m in main]
        is_dear = structure.curves or n_arms * n_columns**3 > DEAR
        self.tolerance = SETTLED_IF_DEAR if is_dear else SETTLED_LOG_CHANGE
        self.held = [self.LEVEL]  # groups whose scale is not learned
        self.kept = [self.BATCH, self.ARM_SLOPES]  # and those that caution does not widen
        self.kept += range(len(self.columns), len(self.is_main))
        for curves in structure.curves:
            columns = tuple(range(len(own_group), len(own_group) + curves.width))
            groups.append((len(self.columns), SharedTerms(every_arm, columns[:MOST_SHARED_CURVES])))
            own_group += [len(self.columns) + 1] * curves.width
            self.held += [len(self.columns) + 1] * (curves.by_arm is not None)
            self.columns += [columns, columns]
            self.typical += [curves.shared_size, curves.arm_size]
        blocks = [
            (identity[:, list(terms.columns), None] * terms.loading.to(identity)[:, None, None])
            for _, terms in groups
        ]
        self.shared = torch.cat([block.flatten(-2) for block in blocks], -1)
        own_columns = [0] * structure.arm_effects + [*own, *range(n_plain, n_columns)]
        self.own, end = identity[own_columns].sum(0, keepdim=True), n_plain
        for curves in structure.curves:
            end += curves.width
            if curves.by_arm is not None:
                inside = identity[end - curves.width : end].any(0)
                self.own = torch.where(inside, curves.by_arm[..., None], self.own)
        factor_group = [
            group
            for (group, _), block in zip(groups, blocks, strict=True)
            for _ in range(block.shape[-2] * block.shape[-1])
        ]
        self.n_factors = len(factor_group)
        n_batches = data.batch_outcome.shape[-1]
        self.group = torch.tensor(
            own_group + factor_group + [self.BATCH] * n_batches, device=identity.device
        )

    def prior(self, sd: Tensor, noise: Tensor, level: Tensor) -> Scales:
        """The prior for group scales `sd` (..., n_groups)."""
        n_columns = self.own.shape[-1]
        scale = sd[..., self.group[: n_columns + self.n_factors]]
        return Scales(
            level=level,
            own=self.own * scale[..., None, :n_columns],
            shared=self.shared * scale[..., None, None, n_columns:],
            noise_variance=noise,
            batch_variance=sd[..., self.BATCH] ** 2,
        )

    def by_group(self, own: Tensor, factors: Tensor) -> Tensor:
        totals = own.new_zeros(*own.shape[:-2], len(self.columns))
        return totals.index_add(-1, self.group, torch.cat([own.sum(-2), factors], -1))


def no_data(n_arms: int, n_columns: int, like: Tensor, *leading: int) -> Statistics:
    """Statistics of no batch at all, with the dtype and device of `like`."""

    def zeros(*shape: int) -> Tensor:
        return like.new_zeros((*leading, *shape))

    return Statistics(
        centre=zeros(),
        gram=zeros(n_arms, n_columns, n_columns),
        moment=zeros(n_arms, n_columns),
        square=zeros(n_arms),
        count=zeros(n_arms),
        batch_design=zeros(n_arms, n_columns, 0),
        batch_outcome=zeros(n_arms, 0),
        spread=zeros(2),
    )


def fit(
    data: Statistics,
    *,
    prior: Prior | None = None,
    structure: Structure = DEFAULT_STRUCTURE,
    past_batches: int = 0,
    cautious: bool = False,
    noise_variance: float | None = None,
) -> Posterior:
    """The posterior given `data`, under `prior` or under scales learned by marginal likelihood.

    The first `past_batches` batches come from another experiment, and set the reported level
    only while there is no other. `cautious` widens the learned scales before the last update:
    a guardrail must not take an arm for safe because the others are. With `noise_variance`,
    only the scales are learned.
    """
    shifts = prior is None or prior.batch_effects > 0
    data = in_periods(data, past_batches, shifts=shifts)[0]
    layout = _Layout(structure, data)
    reference = data.batch_design[..., 0, :].sum(-2)
    if past_batches < reference.shape[-1]:
        reference[..., :past_batches] = 0
    if prior is None:
        standard, mean, scale, variance = _standardised(data)
        fitted = _learn(layout, standard, variance, reference, cautious, noise_variance)
        del standard
        parts = fitted.mean[..., None], fitted.own, fitted.shared
        coefficients, own, shared = (_in_own_units(part, mean, scale) for part in parts)
        return replace(fitted, mean=coefficients[..., 0], own=own, shared=shared)
    variances = [prior.level, prior.batch_effects, prior.shared_slopes, prior.arm_effects]
    variances += [prior.arm_slopes] + [prior.shared_terms] * len(structure.terms)
    stated = layout.prior(
        data.gram.new_tensor(variances).sqrt().expand(*data.centre.shape, -1),
        torch.full_like(data.square, prior.noise_variance),
        torch.full_like(data.centre, prior.mean),
    )
    posterior = condition(stated, data, reference).posterior
    # Factors that the prior leaves out would only slow the planner.
    used = posterior.shared.flatten(0, -2).any(0)
    return replace(posterior, shared=posterior.shared[..., used])


def _standardised(data: Statistics) -> tuple[Statistics, Tensor, Tensor, Tensor]:
    """The sums for columns `(x - mean) * scale`, which are centred with a spread of at most 1.

    Returns them with `mean` and `scale` (..., 1, n_columns, 1), and the columns' new variances.
    """
    total = data.weight.sum(-1, keepdim=True).clamp_min(1e-300)
    mean = data.gram[..., 0, :].sum(-2) / total
    mean[..., 0] = 0
    variance = (data.gram.diagonal(dim1=-2, dim2=-1).sum(-2) / total - mean**2).clamp_min(0)
    mean, scale = mean[..., None, :, None], variance.clamp_min(1).rsqrt()[..., None, :, None]

    def by_rows(sums: Tensor) -> Tensor:
        return torch.addcmul(sums, mean, sums[..., :1, :], value=-1).mul_(scale)

    if data.gram.shape[-1] > 1:
        data = replace(
            data,
            gram=by_rows(by_rows(data.gram).mT).mT,
            moment=by_rows(data.moment[..., None])[..., 0],
            batch_design=by_rows(data.batch_design),
        )
    return data, mean, scale, variance.clamp_max(1)


def _in_own_units(coefficients: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Coefficients (..., n_arms, n_columns, any) on standardised columns, for the original ones."""
    coefficients = coefficients * scale
    if coefficients.shape[-2] > 1:
        coefficients[..., :1, :] -= mean.mT @ coefficients
    return coefficients


def outcome_variance(data: Statistics) -> Tensor:
    """Variance within batches; failing that overall; failing that the level sets the unit."""
    count = data.count.sum(-1).clamp_min(1)
    overall = data.square.sum(-1) / count
    within = data.spread[..., 0] / count
    variance = torch.where(within > 1e-8 * overall, within, overall)
    constant = variance <= (1e-14 * data.centre) ** 2
    return torch.where(constant, torch.where(data.centre == 0, 1.0, data.centre**2), variance)


def _noise(update: Update, data: Statistics, variance: Tensor) -> Tensor:
    """Each arm's residual variance, pulled towards the pooled one, (..., n_arms)."""
    freedom = (data.count - update.fitted_freedom).clamp_min(0)
    count = data.count.sum(-1).clamp_min(1)
    anchor = (10 / count).clamp_max(1)  # Decides only when the residuals say next to nothing.
    pooled = (update.residual_square.sum(-1) + anchor * variance) / (freedom.sum(-1) + anchor)
    # Rare or heavy-tailed outcomes say less about their own variance: an arm with no success
    # yet is not a quiet one.
    kurtosis = data.spread[..., 1] / count / variance**2
    pull = (NOISE_POOLING * ((kurtosis - 1) / 2).clamp_min(1))[..., None]
    noise = (update.residual_square + pull * pooled[..., None]) / (freedom + pull)
    return noise.maximum(LEAST_NOISE_SHARE * variance[..., None])


def _learn(
    layout: _Layout,
    data: Statistics,
    column_variance: Tensor,
    reference: Tensor,
    cautious: bool,
    known_noise: float | None,
) -> Posterior:
    """Fisher scoring on the log variances of the groups, alternating with the noise."""
    variance = outcome_variance(data)
    sizes = (
        torch.as_tensor(s, dtype=variance.dtype, device=variance.device) for s in layout.typical
    )
    typical = torch.stack(torch.broadcast_tensors(*sizes), -1)
    # A group's typical size is shared out among its columns.
    widths = torch.stack([column_variance[..., list(c)].sum(-1) for c in layout.columns], -1)
    centre = (variance[..., None] * typical**2 / widths.clamp_min(1)).log()
    main = centre.new_tensor(layout.is_main)
    correlation = (MAIN_EFFECT_CORRELATION * main.outer(main)).fill_diagonal_(1)
    stiffness = torch.linalg.inv(correlation) / (2 * LOG_SD_SPREAD) ** 2

    log_variance = centre.clone()
    between = (data.square.sum(-1) - data.spread[..., 0]) / data.count.sum(-1).clamp_min(1)
    log_variance[..., layout.BATCH] = between.maximum(centre[..., layout.BATCH].exp()).log()
    noise = variance[..., None].expand_as(data.square)
    if known_noise is not None:
        noise = torch.full_like(noise, known_noise)
    reach = torch.full_like(centre, 2.0)
    step = torch.zeros_like(centre)
    settled = torch.zeros_like(variance, dtype=torch.bool)[..., None]

    def update_at(log_variance: Tensor, noise: Tensor) -> Update:
        prior = layout.prior((log_variance / 2).exp(), noise, data.centre)
        return condition(prior, data, reference)

    for _ in range(MAX_ITERATIONS):
        update = None  # Frees the last one's matrices.
        update = update_at(log_variance, noise)
        own_learned, factor_learned = 1 - update.own_variance, 1 - update.factor_variance
        slope = layout.by_group(
            update.own_mean**2 - own_learned, update.factor_mean**2 - factor_learned
        )
        curvature = layout.by_group(own_learned**2, factor_learned**2) + slope.clamp_min(0) / 2
        pull = slope / 2 - (log_variance - centre) @ stiffness
        hessian = torch.diag_embed(curvature / 2) + stiffness
        proposal = torch.linalg.solve(hessian, pull[..., None])[..., 0]
        proposal[..., layout.held] = 0
        # The curvature is approximate, so a reversal shortens that group's stride.
        reach = torch.where(proposal * step < 0, (step.abs() / 2).clamp_min(0.02), reach * 1.3)
        step = proposal.clamp(-reach.clamp_max(2), reach.clamp_max(2))
        new_noise = _noise(update, data, variance) if known_noise is None else noise
        change = torch.cat([step, 5 * (new_noise / noise).log()], -1).abs().amax(-1, keepdim=True)
        settled = settled | (change < layout.tolerance)
        if settled.all():
            break
        log_variance = torch.where(settled, log_variance, log_variance + step)
        noise = torch.where(settled, noise, new_noise)
    if cautious:
        widened = log_variance.maximum(centre) + 2 * math.log(CAUTIOUS_WIDENING)
        widened[..., layout.kept] = log_variance[..., layout.kept]
        posterior = update_at(widened, noise).posterior
        # One batch shows nothing of drift, and a guess at it would swamp any absolute bound.
        return replace(
            posterior, batch_variance=posterior.batch_variance * (reference.shape[-1] > 1)
        )
    return update.posterior
