"""The outcome model, with its scales learned from the data or given.

    outcome = level + batch effect + shared slopes' x + arm effect + arm slopes' x + noise

Kernels, formulas and curves add further groups of terms. docs/methods.md has the mathematics.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ax_rho.data.prior import Prior
from ax_rho.linalg import identity_like, pad_to
from ax_rho.models.crossed import CROSSED_CURVES, crossed
from ax_rho.models.loadings import Block, Loadings
from ax_rho.models.posterior import Learning, Posterior, Scales, Update
from ax_rho.models.statistics import Statistics, in_periods
from ax_rho.models.surface import ArmPoints, learn_surface

# Log-normal hyperpriors on each group's standard deviation, in units of the outcome's own.
TYPICAL_ARM_EFFECT = 0.15
TYPICAL_INTERACTION = 0.05
TYPICAL_SHARED_SLOPE = 0.3
TYPICAL_BATCH_EFFECT = 0.1
LOG_SD_SPREAD = 1.25
# Between the log scales of a family, such as the main effects: a few levels say little of one.
FAMILY_CORRELATION = 0.7
VAGUE_LEVEL_SD = 10.0
MOST_SHARED_CURVES = 48
# Gaussian observations' worth of pull from an arm's noise towards the pooled noise.
NOISE_POOLING = 20.0
# Noise-free data would otherwise make the precision infinite.
LEAST_NOISE_SHARE = 1e-7
# Of a rate p, in multiples of p (1 - p). Batches and features explain a part of it.
RATE_VARIANCE = 0.5, 1.1
MAX_ITERATIONS = 30
# Iterations are dear, and stop sooner, on curves or past this cube of columns or of factors.
SETTLED_LOG_CHANGE, SETTLED_IF_DEAR, DEAR = 0.1, 0.5, 3 * 10**7


@dataclass(frozen=True)
class SharedTerms:
    """Coefficients with one learned scale: term j adds `x[column] * loading[a, j]`, by column."""

    loading: Tensor  # (n_arms, n_loadings)
    columns: tuple[int, ...] = (0,)
    is_interaction: bool = False  # among arm descriptors; those are expected to be smaller
    size: float | None = None  # the scale, if it is given, in units of the outcome's own


@dataclass(frozen=True)
class PairTerms:
    """One coefficient for all arms on `x' slopes[a]`, and each arm's own on the columns it owns."""

    slopes: Tensor  # (n_arms, n_columns)
    own: Tensor  # the same shape: 1 or 0

    def standardised(self, mean: Tensor, scale: Tensor) -> "PairTerms":
        """The same for the columns `(x - mean) * scale`, given as (n_columns,)."""
        slopes = pad_to(self.slopes, len(mean)).to(mean)
        return replace(self, slopes=slopes / scale + pad_to(slopes @ mean[:, None], len(mean)))


@dataclass(frozen=True)
class CurveTerms:
    """Columns with one learned scale for what all arms share, and one for what each arm adds."""

    width: int
    # Typical standard deviations, in units of the outcome's own.
    shared_size: float | Tensor | None  # None if the arms share nothing
    arm_size: float | Tensor


@dataclass(frozen=True)
class Structure:
    """Which terms the model has. None means every column after the constant, up to the curves."""

    terms: tuple[SharedTerms, ...] = ()
    shared_columns: tuple[int, ...] | None = None
    arm_columns: tuple[int, ...] | None = None
    arm_effects: bool = True
    curves: tuple[CurveTerms, ...] = ()  # on the last columns, in order
    points: ArmPoints | None = None  # of a searched space, whose kernel is learned first
    arm_sizes: Tensor | None = None  # (n_arms,): like `SharedTerms.size`, for arms' own effects
    # Multiplies the learned variances of the arms' effects, and of the terms that like arms share.
    widening: float = 1.0
    traits: tuple[Tensor, ...] = ()  # of the arms, to be crossed with features and curves
    pairs: tuple[PairTerms, ...] = ()


DEFAULT_STRUCTURE = Structure()


EVERY_ARM = torch.ones(1, 1)  # the loading of a coefficient that all arms share alike


class _Group(NamedTuple):
    """Coefficients with one scale: shared by arms through `loading`, or else each arm's own."""

    columns: tuple[int, ...]
    typical: float | Tensor
    loading: Tensor | None = None  # (n_arms, n_loadings)
    by_arm: Tensor | None = None  # multiples of an own scale, (..., n_arms, n_columns or 1)
    slopes: Tensor | None = None  # (n_arms, n_columns): of one shared coefficient
    family: str | None = None  # Groups of one family are expected to have like scales.
    stated: str = "shared_terms"  # the field of a `Prior` that gives its variance
    is_learned: bool = True
    is_widened: bool = True  # by `Structure.widening`


def _groups(structure: Structure, n_columns: int) -> list[_Group]:
    start = n_columns - sum(curves.width for curves in structure.curves)
    paired = tuple(sorted({column for pair in structure.pairs for column in _owned(pair)}))
    slopes = tuple(column for column in range(1, start) if column not in paired)
    shared = slopes if structure.shared_columns is None else structure.shared_columns
    own = slopes if structure.arm_columns is None else structure.arm_columns
    groups = [
        _Group((0,), VAGUE_LEVEL_SD, EVERY_ARM, is_learned=False, stated="level"),
        _Group((), TYPICAL_BATCH_EFFECT, is_widened=False, stated="batch_effects"),
        _Group(shared, TYPICAL_SHARED_SLOPE, EVERY_ARM, stated="shared_slopes"),
        _Group((0,) * structure.arm_effects, TYPICAL_ARM_EFFECT, stated="arm_effects")
        if structure.arm_sizes is None
        else _Group((0,), 1.0, by_arm=structure.arm_sizes[:, None], is_learned=False),
        _Group(own, TYPICAL_INTERACTION, is_widened=False, stated="arm_slopes"),
    ]
    for terms in structure.terms:
        is_main = 0 in terms.columns and not terms.is_interaction
        typical = TYPICAL_ARM_EFFECT if is_main else TYPICAL_INTERACTION
        family = "main effects" if is_main else None
        groups.append(_Group(terms.columns, typical, terms.loading, family=family))
        if terms.size is not None:
            groups[-1] = groups[-1]._replace(typical=terms.size, is_learned=False)
    if structure.pairs:  # A person's other scores may say how well they do under any arm.
        groups.append(_Group(paired, TYPICAL_INTERACTION, EVERY_ARM, stated="shared_slopes"))
    for pair in structure.pairs:
        groups.append(_Group((), TYPICAL_SHARED_SLOPE, slopes=pair.slopes))
        # An arm has only its own part of the columns, among which a typical size is shared out.
        typical, owned = TYPICAL_INTERACTION * max(len(_owned(pair)), 1) ** 0.5, _owned(pair)
        by_arm = pad_to(pair.own, n_columns)
        groups.append(_Group(owned, typical, by_arm=by_arm, stated="arm_slopes"))
    curved = []
    for curves in structure.curves:
        columns, start = tuple(range(start, start + curves.width)), start + curves.width
        curved.append(columns)
        if curves.shared_size is not None:
            common = columns[:MOST_SHARED_CURVES]
            groups.append(_Group(common, curves.shared_size, EVERY_ARM, is_widened=False))
        groups.append(_Group(columns, curves.arm_size, is_widened=False))
    for loading, columns in crossed(structure.traits, slopes, curved, n_columns):
        groups.append(_Group(columns, TYPICAL_INTERACTION, loading, family=f"with {columns[0]}"))
    return groups


def _owned(pair: PairTerms) -> tuple[int, ...]:
    return tuple(pair.own.any(0).nonzero()[:, 0].tolist())


def _loadings(
    groups: list[_Group], every_arm: Tensor, n_columns: int
) -> tuple[Loadings, list[int]]:
    """The shared groups in as few blocks as will hold them, and the group of each factor."""
    common, by_columns, dense = [], defaultdict(list), {}
    for number, group in enumerate(groups):
        if group.slopes is not None:
            dense[number] = group.slopes.to(every_arm)[..., None]
        elif group.loading is EVERY_ARM:
            common += [(column, number) for column in group.columns]
        elif group.loading is not None:
            by_columns[group.columns].append((number, group.loading.to(every_arm)))
    columns, factor_group = map(list, zip(*common, strict=True))
    blocks = [Block(every_arm, torch.tensor(columns, device=every_arm.device))]
    for chosen, members in by_columns.items():
        loading = torch.cat([each for _, each in members], -1)
        blocks.append(Block(loading, blocks[0].columns.new_tensor(chosen)))
        factor_group += [n for n, each in members for _ in range(each.shape[1])] * len(chosen)
    none = every_arm.new_zeros(len(every_arm), n_columns, 0)
    return Loadings(blocks, torch.cat([none, *dense.values()], -1)), [*factor_group, *dense]


class _Layout:
    """The prior's loadings at unit scale, and the group whose scale each one takes."""

    BATCH = 1

    def __init__(
        self, structure: Structure, data: Statistics, groups: list[_Group] | None = None
    ) -> None:
        n_arms, n_columns = data.moment.shape[-2:]
        identity = identity_like(data.gram)
        self.structure, self.groups = structure, groups or _groups(structure, n_columns)
        self.own, own_group = identity.new_zeros(1, n_columns), [self.BATCH] * n_columns
        for number, group in enumerate(self.groups):
            if group.slopes is None and group.loading is None:
                multiple = 1 if group.by_arm is None else group.by_arm.to(identity)
                self.own = self.own + identity[:, list(group.columns)].sum(-1) * multiple
                for column in group.columns:
                    own_group[column] = number
        self.shared, factor_group = _loadings(self.groups, identity.new_ones(n_arms, 1), n_columns)
        batch_group = [self.BATCH] * data.batch_outcome.shape[-1]
        self.group = torch.tensor(own_group + factor_group + batch_group, device=identity.device)
        self.is_dear = n_arms * n_columns**3 + self.shared.n_factors**3 > DEAR

    def leading(self, data: Statistics) -> "tuple[_Layout, Statistics] | None":
        """The same groups and data on the first few of each set of curves, if that saves much."""
        kept = list(range(end := self.own.shape[-1] - sum(c.width for c in self.structure.curves)))
        for curves in self.structure.curves:
            kept += range(end, end + min(curves.width, CROSSED_CURVES))
            end += curves.width
        if not self.is_dear or 2 * len(kept) > end or self.structure.pairs:
            return None
        place = {column: position for position, column in enumerate(kept)}
        groups = [
            group._replace(columns=tuple(place[c] for c in group.columns if c in place))
            for group in self.groups
        ]
        data = data.reordered(self.group.new_tensor(kept))
        return _Layout(self.structure, data, groups), data

    def hyperprior(self, variance: Tensor, column_variance: Tensor) -> tuple[Tensor, Tensor]:
        """The mean (..., n_groups) and the precision matrix of the groups' log variances."""
        # A group's typical size is shared out among its columns.
        shares = [
            group.typical**2 / column_variance[..., list(group.columns)].sum(-1).clamp_min(1)
            for group in self.groups
        ]
        families = [group.family for group in self.groups]
        alike = variance.new_tensor([[bool(a) and a == b for a in families] for b in families])
        correlation = (FAMILY_CORRELATION * alike).fill_diagonal_(1)
        precision = torch.linalg.inv(correlation) / (2 * LOG_SD_SPREAD) ** 2
        return (variance[..., None] * torch.stack(shares, -1)).log(), precision

    def prior(self, sd: Tensor, noise: Tensor, level: Tensor) -> Scales:
        """The prior for group scales `sd` (..., n_groups)."""
        n_columns = self.own.shape[-1]
        scale = sd[..., self.group[: n_columns + self.shared.n_factors]]
        return Scales(
            level=level,
            own=self.own * scale[..., None, :n_columns],
            shared=self.shared,
            factor_sd=scale[..., n_columns:],
            noise_variance=noise,
            batch_variance=sd[..., self.BATCH] ** 2,
        )

    def by_group(self, own: Tensor, factors: Tensor) -> Tensor:
        totals = own.new_zeros(*own.shape[:-2], len(self.groups))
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
        spread=zeros(3),
    )


def fit(
    data: Statistics,
    *,
    prior: Prior | None = None,
    structure: Structure = DEFAULT_STRUCTURE,
    past_batches: int = 0,
    noise_variance: float | None = None,
    stated: tuple[Tensor, Tensor] | None = None,
) -> Posterior:
    """The posterior given `data`, under `prior` or under scales learned by marginal likelihood.

    The first `past_batches` batches come from another experiment, and set the reported level
    only while there is no other. With `noise_variance`, only the scales are learned.
    `stated` is what `stated_terms` makes of the prior's named coefficients.
    """
    shifts = prior is None or prior.batch_effects > 0
    data = in_periods(data, past_batches, shifts=shifts)[0]
    if structure.points is not None and data.weight.any():
        structure, of_surface = _with_surface(structure, structure.points, data)
        noise_variance = noise_variance or of_surface
        structure = structure if prior is None else replace(structure, arm_sizes=None)
    reference = data.batch_design[..., 0, :].sum(-2)
    if past_batches < reference.shape[-1]:
        reference[..., :past_batches] = 0
    if prior is None:
        standard, mean, scale, variance = _standardised(data)
        pairs = (pair.standardised(mean.flatten(), scale.flatten()) for pair in structure.pairs)
        layout = _Layout(replace(structure, pairs=tuple(pairs)), data)
        with torch.inference_mode():  # It trims the overhead of each of many small steps.
            fitted = _learned(layout, standard, variance, noise_variance).posterior(reference)
        del standard
        parts = fitted.mean[..., None], fitted.own, fitted.shared
        coefficients, own, shared = (_in_own_units(part, mean, scale) for part in parts)
        noise, batch = fitted.noise_variance.clone(), fitted.batch_variance.clone()
        return Posterior(coefficients[..., 0], own, shared, noise, batch)
    layout = _Layout(replace(structure, traits=()), data)
    variances = [getattr(prior, group.stated) for group in layout.groups]
    scales = layout.prior(
        data.gram.new_tensor(variances).sqrt().expand(*data.centre.shape, -1),
        torch.full_like(data.square, prior.noise_variance),
        torch.full_like(data.centre, prior.mean),
    )
    mean = torch.zeros_like(data.moment)
    if stated is not None:
        mean, loadings = (part.to(mean) for part in stated)
        widened = scales.shared.with_dense(loadings)
        factor_sd = pad_to(scales.factor_sd, widened.n_factors, value=1.0)
        scales, data = replace(scales, shared=widened, factor_sd=factor_sd), data.less(mean)
    posterior = Update(scales, data).posterior(reference)
    # Factors that the prior leaves out would only slow the planner.
    used = posterior.shared.flatten(0, -2).any(0)
    return replace(posterior, mean=posterior.mean + mean, shared=posterior.shared[..., used])


def _with_surface(
    structure: Structure, arms: ArmPoints, data: Statistics
) -> tuple[Structure, float | None]:
    """The learned kernel as terms; and the noise, where only the surface can tell it."""
    surface, sd = learn_surface(arms.cells(data)[0]), float(outcome_variance(data)) ** 0.5
    shared, own = surface.loadings(arms.points, data.weight.cpu() > 0)
    terms = SharedTerms(shared / surface.size**0.5, size=surface.size**0.5 / sd)
    learned = replace(structure, terms=(*structure.terms, terms), arm_sizes=own.sqrt() / sd)
    return learned, surface.noise if surface.cells.known_noise is None else None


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


def outcome_kurtosis(data: Statistics, variance: Tensor) -> Tensor:
    """The fourth moment within batches, over `variance` squared.

    Sums made from means, or from condensed rows, have lost it. A rate's follows from its mean,
    and a rate shows itself by having about the variance that its mean implies.
    """
    count, rate = data.count.sum(-1).clamp_min(1), data.centre.abs()
    seen, implied = data.spread[..., 1] / count / variance**2, rate * (1 - rate)
    is_rate = (variance > RATE_VARIANCE[0] * implied) & (variance < RATE_VARIANCE[1] * implied)
    return torch.where(is_rate & (2 * seen < (of_rate := 1 / implied - 3)), of_rate, seen)


def _noise(found: Learning, data: Statistics, variance: Tensor) -> Tensor:
    """Each arm's residual variance, pulled towards the pooled one, (..., n_arms)."""
    freedom = (data.count - found.fitted_freedom).clamp_min(0)
    count = data.count.sum(-1).clamp_min(1)
    anchor = (10 / count).clamp_max(1)  # Decides only when the residuals say next to nothing.
    pooled = (found.residual_square.sum(-1) + anchor * variance) / (freedom.sum(-1) + anchor)
    # Rare or heavy-tailed outcomes say less about their own variance: an arm with no success
    # yet is not a quiet one.
    pull = (NOISE_POOLING * ((outcome_kurtosis(data, variance) - 1) / 2).clamp_min(1))[..., None]
    noise = (found.residual_square + pull * pooled[..., None]) / (freedom + pull)
    return noise.maximum(LEAST_NOISE_SHARE * variance[..., None])


def _learned(
    layout: _Layout, data: Statistics, column_variance: Tensor, known_noise: float | None
) -> Update:
    """The update under the likeliest scales. A few of the curves find where to look for them."""
    variance = outcome_variance(data)
    hyperprior = centre, _ = layout.hyperprior(variance, column_variance)
    log_variance = centre.clone()
    between = (data.square.sum(-1) - data.spread[..., 0]) / data.count.sum(-1).clamp_min(1)
    log_variance[..., layout.BATCH] = between.maximum(centre[..., layout.BATCH].exp()).log()
    noise = variance[..., None].expand_as(data.square)
    if known_noise is not None:
        noise = torch.full_like(noise, known_noise)
    for stage in filter(None, [layout.leading(data), (layout, data)]):
        found = _scored(*stage, hyperprior, log_variance, noise, known_noise is None)
        update, log_variance, noise = found
    if (widening := layout.structure.widening) != 1:
        widened = log_variance.new_tensor([group.is_widened for group in layout.groups])
        log_variance = log_variance + widened * math.log(widening)
        update = Update(layout.prior((log_variance / 2).exp(), noise, data.centre), data)
    return update


def _scored(
    layout: _Layout,
    data: Statistics,
    hyperprior: tuple[Tensor, Tensor],
    log_variance: Tensor,
    noise: Tensor,
    learns_noise: bool,
) -> tuple[Update, Tensor, Tensor]:
    """Fisher scoring on the log variances of the groups, alternating with the noise."""
    variance, (centre, stiffness) = outcome_variance(data), hyperprior
    held = [number for number, group in enumerate(layout.groups) if not group.is_learned]
    is_dear = layout.is_dear or layout.structure.curves
    reach = torch.full_like(centre, 2.0)
    step = torch.zeros_like(centre)
    settled = torch.zeros_like(variance, dtype=torch.bool)[..., None]
    update: Update | None = None
    for iterations_left in reversed(range(MAX_ITERATIONS)):
        update = Update(layout.prior((log_variance / 2).exp(), noise, data.centre), data)
        found = update.learning()
        own_learned, factor_learned = 1 - found.own_variance, 1 - found.factor_variance
        slope = layout.by_group(
            found.own_mean**2 - own_learned, found.factor_mean**2 - factor_learned
        )
        curvature = layout.by_group(own_learned**2, factor_learned**2) + slope.clamp_min(0) / 2
        pull = slope / 2 - (log_variance - centre) @ stiffness
        hessian = torch.diag_embed(curvature / 2) + stiffness
        proposal = torch.linalg.solve(hessian, pull[..., None])[..., 0]
        proposal[..., held] = 0
        # The curvature is approximate, so a reversal shortens that group's stride.
        reach = torch.where(proposal * step < 0, (step.abs() / 2).clamp_min(0.02), reach * 1.3)
        step = proposal.clamp(-reach.clamp_max(2), reach.clamp_max(2))
        new_noise = _noise(found, data, variance) if learns_noise else noise
        change = torch.cat([step, 5 * (new_noise / noise).log()], -1).abs().amax(-1, keepdim=True)
        settled = settled | (change < (SETTLED_IF_DEAR if is_dear else SETTLED_LOG_CHANGE))
        if settled.all() or not iterations_left:
            break
        update = None  # With many arms and columns, two would not fit in memory.
        log_variance = torch.where(settled, log_variance, log_variance + step)
        noise = torch.where(settled, noise, new_noise)
    assert update is not None
    return update, log_variance, noise
