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
from ax_rho.core.posterior import Posterior, Update, condition
from ax_rho.core.statistics import Statistics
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
# Gaussian observations' worth of pull from an arm's noise towards the pooled noise.
NOISE_POOLING = 20.0
# Noise-free data would otherwise make the precision infinite.
LEAST_NOISE_SHARE = 1e-7
CAUTIOUS_WIDENING = 5.0
MAX_ITERATIONS = 30
SETTLED_LOG_CHANGE = 0.1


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
class Structure:
    """Which terms the model has. None means every column after the constant."""

    terms: tuple[SharedTerms, ...] = ()
    shared_columns: tuple[int, ...] | None = None
    arm_columns: tuple[int, ...] | None = None
    arm_effects: bool = True


DEFAULT_STRUCTURE = Structure()


class _Layout:
    """The prior's loadings at unit scale, and the group whose scale each one takes."""

    LEVEL, BATCH, SHARED_SLOPES, ARM_EFFECTS, ARM_SLOPES = range(5)

    def __init__(self, structure: Structure, data: Statistics) -> None:
        n_arms, n_columns = data.moment.shape[-2:]
        self.data = data
        identity = identity_like(data.gram)
        slopes = tuple(range(1, n_columns))
        shared = slopes if structure.shared_columns is None else structure.shared_columns
        own = slopes if structure.arm_columns is None else structure.arm_columns
        every_arm = identity.new_ones(n_arms, 1)
        groups = [
            (self.LEVEL, SharedTerms(every_arm)),
            (self.SHARED_SLOPES, SharedTerms(every_arm, shared)),
            *enumerate(structure.terms, start=5),
        ]
        blocks = [
            (identity[:, list(terms.columns), None] * terms.loading.to(identity)[:, None, None])
            for _, terms in groups
        ]
        self.shared = torch.cat([block.flatten(-2) for block in blocks], -1)
        self.own = identity * identity[[0] * structure.arm_effects + list(own)].sum(0)
        factor_group = [
            group
            for (group, _), block in zip(groups, blocks, strict=True)
            for _ in range(block.shape[-2] * block.shape[-1])
        ]
        self.n_factors = len(factor_group)
        n_batches = data.batch_outcome.shape[-1]
        own_group = [self.ARM_EFFECTS] + [self.ARM_SLOPES] * (n_columns - 1)
        self.group = torch.tensor(
            own_group + factor_group + [self.BATCH] * n_batches, device=identity.device
        )
        self.columns = [(0,), (0,), shared, (0,), own, *(t.columns for t in structure.terms)]
        self.typical = [VAGUE_LEVEL_SD, TYPICAL_BATCH_EFFECT, TYPICAL_SHARED_SLOPE]
        self.typical += [TYPICAL_ARM_EFFECT, TYPICAL_INTERACTION]
        main = [0 in terms.columns and not terms.is_interaction for terms in structure.terms]
        self.is_main = [False] * len(self.typical) + main
        self.typical += [TYPICAL_ARM_EFFECT if m else TYPICAL_INTERACTION for m in main]

    def prior(self, sd: Tensor, noise: Tensor, mean: Tensor, basis: Tensor) -> Posterior:
        """The prior for group scales `sd` (..., n_groups) on the columns `design @ basis`."""
        n_columns = self.own.shape[-1]
        scale = sd[..., self.group[: n_columns + self.n_factors]][..., None, None, :]
        basis = basis.unsqueeze(-3)
        coefficients = torch.zeros_like(self.data.moment)
        coefficients[..., 0] = mean[..., None]
        return Posterior(
            mean=coefficients,
            own=(basis @ self.own * scale[..., :n_columns]).expand_as(self.data.gram),
            shared=basis @ self.shared * scale[..., n_columns:],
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
    layout = _Layout(structure, data)
    reference = data.batch_design[..., 0, :].sum(-2)
    if past_batches < reference.shape[-1]:
        reference[..., :past_batches] = 0
    if prior is None:
        return _learn(layout, reference, cautious, noise_variance)
    variances = [prior.level, prior.batch_effects, prior.shared_slopes, prior.arm_effects]
    variances += [prior.arm_slopes] + [prior.shared_terms] * len(structure.terms)
    stated = layout.prior(
        data.gram.new_tensor(variances).sqrt().expand(*data.centre.shape, -1),
        torch.full_like(data.square, prior.noise_variance),
        torch.full_like(data.centre, prior.mean),
        identity_like(data.gram),
    )
    posterior = condition(stated, data, reference).posterior
    # Factors that the prior leaves out would only slow the planner.
    used = posterior.shared.flatten(0, -2).any(0)
    return replace(posterior, shared=posterior.shared[..., used])


def _standardising_basis(data: Statistics) -> tuple[Tensor, Tensor]:
    """A map (..., p, p) that centres the columns and caps their spread at 1; their variances."""
    second = data.gram.sum(-3) / data.weight.sum(-1).clamp_min(1e-300)[..., None, None]
    mean = second[..., 0, :].clone()
    mean[..., 0] = 0
    variance = (second.diagonal(dim1=-2, dim2=-1) - mean**2).clamp_min(0)
    basis = identity_like(second).expand_as(second).clone()
    basis[..., 0, :] -= mean
    return basis / variance.clamp_min(1).sqrt().unsqueeze(-2), variance.clamp_max(1)


def _outcome_variance(data: Statistics) -> Tensor:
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
    layout: _Layout, reference: Tensor, cautious: bool, known_noise: float | None
) -> Posterior:
    """Fisher scoring on the log variances of the groups, alternating with the noise."""
    data = layout.data
    variance = _outcome_variance(data)
    basis, column_variance = _standardising_basis(data)
    typical = layout.typical
    # A group's typical size is shared out among its columns.
    widths = torch.stack([column_variance[..., list(c)].sum(-1) for c in layout.columns], -1)
    centre = (variance[..., None] * variance.new_tensor(typical) ** 2 / widths.clamp_min(1)).log()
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
        prior = layout.prior((log_variance / 2).exp(), noise, data.centre, basis)
        return condition(prior, data, reference)

    for _ in range(MAX_ITERATIONS):
        update = update_at(log_variance, noise)
        own_learned, factor_learned = 1 - update.own_variance, 1 - update.factor_variance
        slope = layout.by_group(
            update.own_mean**2 - own_learned, update.factor_mean**2 - factor_learned
        )
        curvature = layout.by_group(own_learned**2, factor_learned**2) + slope.clamp_min(0) / 2
        pull = slope / 2 - (log_variance - centre) @ stiffness
        hessian = torch.diag_embed(curvature / 2) + stiffness
        proposal = torch.linalg.solve(hessian, pull[..., None])[..., 0]
        proposal[..., layout.LEVEL] = 0
        # The curvature is approximate, so a reversal shortens that group's stride.
        reach = torch.where(proposal * step < 0, (step.abs() / 2).clamp_min(0.02), reach * 1.3)
        step = proposal.clamp(-reach.clamp_max(2), reach.clamp_max(2))
        new_noise = _noise(update, data, variance) if known_noise is None else noise
        change = torch.cat([step, 5 * (new_noise / noise).log()], -1).abs().amax(-1, keepdim=True)
        settled = settled | (change < SETTLED_LOG_CHANGE)
        if settled.all():
            break
        log_variance = torch.where(settled, log_variance, log_variance + step)
        noise = torch.where(settled, noise, new_noise)
    if cautious:
        widened = log_variance.maximum(centre) + 2 * math.log(CAUTIOUS_WIDENING)
        kept = [layout.BATCH, layout.ARM_SLOPES]
        widened[..., kept] = log_variance[..., kept]
        posterior = update_at(widened, noise).posterior
        # One batch shows nothing of drift, and a guess at it would swamp any absolute bound.
        return replace(
            posterior, batch_variance=posterior.batch_variance * (reference.shape[-1] > 1)
        )
    return update.posterior
