"""What an outcome model is given, and the belief that it returns."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from ax_rho.cache import Cache
from ax_rho.data.arms import Arms
from ax_rho.data.observations import PAST, BatchRows, UnitRows
from ax_rho.data.prior import Prior
from ax_rho.data.tables import codec
from ax_rho.data.tables.encoding import Encoding
from ax_rho.errors import InputError
from ax_rho.linalg import block_rows, by_row_blocks, pad_to
from ax_rho.models.amounts import Amounts
from ax_rho.models.change import Drift, Timeline
from ax_rho.models.hierarchical import Structure
from ax_rho.models.observed_rows import Rows
from ax_rho.models.posterior import Posterior

# Arms times columns squared: the size of a covariance matrix for each arm.
MAX_MODEL_SIZE = 20_000_000

# The share of an outcome's size within which predictions past its range keep their order.
ORDER_MARGIN = 1e-9
# Past this, a few units settle the doubt about an unwatched arm, and more would be wasted.
MOST_DOUBT_RATIO = 4.0

codec.registered("Posterior")(Posterior)
codec.registered("Amounts")(Amounts)
codec.registered("Drift")(Drift)


@runtime_checkable
class Belief(Protocol):
    """What is known of one metric's mean, for any person under every arm.

    A `design` is float64, (n_people, n_columns): the constant 1, then the encoded features.
    """

    def predict(self, design: Tensor) -> Tensor:
        """Each person's expected outcome under each arm, (n_people, n_arms)."""

    def variance(self, design: Tensor) -> Tensor:
        """The uncertainty of `predict`, without the outcomes' noise, (n_people, n_arms)."""

    def draw(self, design: Tensor, n_draws: int, generator: torch.Generator) -> Tensor:
        """Joint draws of the true means, (n_draws, n_people, n_arms)."""


@runtime_checkable
class OutcomeModel(Protocol):
    """Fits one metric. Pass one to any strategy as `model=`; docs/architecture.md has a recipe.

    It is a frozen dataclass of settings, marked with `register`, and keeps no state. A model
    whose `fit` returns a `LinearBelief` that RHO can update says so with `gaussian = True`.
    """

    def fit(self, observations: "Observations", generator: torch.Generator) -> Belief:
        """The belief given `observations`. Any random numbers come from `generator`."""


@dataclass(frozen=True, eq=False)
class Observations:
    """All that is known of one metric. Most models need only `rows()`.

    Attributes:
        batches: The rows by batch, read on demand, for a model that fits sums over them.
        structure: The terms that the arms' parameters or the user's formula call for.
        prior: The prior that the user stated for this metric, if any.
        weight: What this metric is multiplied by in the objective; None if it is another one.
        cautious: Always False; a guardrail takes its bound from the logged units.
        memory: What the allocator last kept, which may serve as a warm start.
        cache: For work that later fits of this metric can reuse. It may be emptied at any time.
    """

    batches: Sequence[BatchRows]
    arms: Arms
    encoding: Encoding
    structure: Structure
    prior: Prior | None = None
    weight: float | None = None
    cautious: bool = False
    device: str = "cpu"
    memory: Mapping[str, Tensor] = field(default_factory=dict)
    cache: Cache = field(default_factory=Cache)

    @property
    def n_arms(self) -> int:
        return len(self.arms)

    @cached_property
    def versions(self) -> list[tuple[int, Hashable]]:
        """Each batch's label and version. Work on a batch holds for as long as these do."""
        return [(batch.label, batch.version) for batch in self.batches]

    @cached_property
    def layout(self) -> object:
        """One object for as long as arms and columns are only appended, and old rows' sums hold."""
        layout = self.encoding.scales, self.encoding.columns, self.arms.parameters
        before = self.cache.peek("layout", None)
        token = before[0] if before and _extends(layout, before[1]) else object()
        self.cache.put("layout", None, (token, layout))
        return token

    @property
    def n_past_batches(self) -> int:
        """How many of the first batches come from another experiment."""
        return sum(batch.label <= PAST for batch in self.batches)

    def rows(self) -> Rows:
        """Every outcome, with its `design`, `arm`, `weight` in units and `batch`, a row each."""
        parts = [(label, p) for label, parts in self._decoded().items() for p in parts]
        design, arm, outcome, weight = (
            torch.cat([getattr(part, name) for _, part in parts])
            for name in ("design", "arm", "outcome", "weight")
        )
        batch = torch.cat([torch.full_like(part.arm, label) for label, part in parts])
        return Rows(design, arm, outcome, weight, batch, self.n_arms, self.n_past_batches)

    def _decoded(self) -> dict[int, list[UnitRows]]:
        kept = self.cache.get("rows", self.encoding, Cache)
        return {b.label: kept.get(b.label, b.version, partial(_decode, b)) for b in self.batches}


def _extends(layout: tuple, earlier: tuple) -> bool:
    return layout[0] == earlier[0] and all(
        a[: len(b)] == b for a, b in zip(layout[1:], earlier[1:], strict=True)
    )


def _decode(batch: BatchRows) -> list[UnitRows]:
    return [as_units(read()) for read in batch.parts]


def as_units(part: UnitRows) -> UnitRows:
    """Rows with weights and no inner variance. A mean becomes four rows with its moments."""
    weight = part.units
    if part.within_variance is None:
        return replace(part, outcome=part.net(part.outcome), weight=weight, levels=None)
    sd = (part.within_variance.nan_to_num() * (1 - 1 / weight).clamp_min(0)).sqrt()
    # Adjacent rows go to different halves of REAL's estimator, so each half gets both signs.
    signs = sd.new_tensor([1, 1, -1, -1])
    outcome = (part.outcome[:, None] + sd[:, None] * signs).flatten()
    design, arm, weight = (t.repeat_interleave(4, dim=0) for t in (part.design, part.arm, weight))
    return UnitRows(design, arm, outcome, weight / 4)


class Basis(Protocol):
    """A registered, frozen dataclass of tensors that appends columns to a design."""

    def __call__(self, design: Tensor) -> Tensor:
        """(..., n_people, n_columns) -> the same columns, then more."""


@codec.registered("Bounds")
@dataclass(frozen=True)
class Bounds:
    """The range in which a mean must lie, once any `known` part, such as a cost, is taken off."""

    low: float
    high: float
    size: float  # of the outcomes
    known: Tensor | None = None  # (n_arms, n_columns) on the design

    def __call__(self, means: Tensor, design: Tensor, arm: Tensor | None = None) -> Tensor:
        """`means` (..., n_people, n_arms), or (n_people,) under `arm`, brought into the range.

        Those from outside it keep their order, so no choice of an arm is changed.
        """
        known: Tensor | float = 0.0
        if self.known is not None:
            costs, design = self.known.to(means), design[..., : self.known.shape[-1]].to(means)
            known = design @ costs.T if arm is None else (design * costs[arm]).sum(-1)
        margin, learned = ORDER_MARGIN * self.size, means - known
        inside = learned.clamp(self.low + margin, self.high - margin)
        beyond = learned - inside
        return inside + margin * beyond / (self.size + beyond.abs()) + known

    def adjusted(self, scale: float, known: Tensor) -> "Bounds | None":
        """The range of `scale * metric + design @ known.T`."""
        if scale == 0:
            return None
        low, high = sorted([scale * self.low, scale * self.high])
        return Bounds(low, high, abs(scale) * self.size, known if known.any() else None)


@codec.registered("LinearBelief")
@dataclass(frozen=True)
class LinearBelief:
    """A `Belief` that is Gaussian, and linear in the columns of a basis.

    It is plain tensors, so a policy may hold one. RHO plans on it, as it can be updated exactly.

    Attributes:
        posterior: Of the coefficients on the basis, as they are now.
        basis: None leaves the design as it is.
        bounds: The range that predictions are kept in. The posterior and its draws ignore it.
        amounts: What the metric's outcomes were mapped by before the fit, if heavy-tailed.
        seen: The mean of the basis's columns over the units with an outcome.
        overall: The posterior averaged over the run, if the model lets effects change.
        change_variance: Not used; stored beliefs have it.
        drift: How the metric has moved between batches, if the model lets it.
        sampler: The state in which the low-rank model left its sampler.
    """

    posterior: Posterior
    basis: Basis | None = None
    bounds: Bounds | None = None
    amounts: Amounts | None = None
    seen: Tensor | None = None
    overall: Posterior | None = None
    change_variance: float = 0.0
    drift: Drift | None = None
    sampler: dict[str, Tensor] | None = None

    @classmethod
    def in_time(cls, steady: Posterior, found: Timeline | None) -> "LinearBelief":
        """A fit that took effects to be `steady`, as corrected by the model of time."""
        if found is None:
            return cls(steady)
        return cls(found.now(steady), overall=found.over_run(steady), drift=found.drift)

    @property
    def has_changed(self) -> bool:
        """Whether the data show that the differences between arms have moved during the run."""
        return self.drift is not None and bool(self.drift.effects_changed.any())

    def over_run(self) -> "LinearBelief":
        """The belief of the effects averaged over the run, in place of those that hold now."""
        return replace(self, posterior=self.overall or self.posterior, overall=None)

    def among(self, arms: Tensor) -> "LinearBelief":
        """The belief of the arms of a mask (n_arms,) as they are now, for a plan."""
        if arms.all():
            return self
        bounds, drift = self.bounds, self.drift and self.drift.among(arms)
        if bounds is not None and bounds.known is not None:
            bounds = replace(bounds, known=bounds.known[arms.to(bounds.known.device)])
        return LinearBelief(
            self.posterior.among(arms), self.basis, bounds, seen=self.seen, drift=drift
        )

    def ahead(self, batches: int = 1) -> "LinearBelief":
        """The belief of the means in a later batch, with the level that all arms will then share.

        With 0 `batches`, it is of what lasts of the latest batch's.
        """
        if self.drift is None:
            return self
        return replace(self, posterior=self.drift.ahead(self.posterior, batches), drift=None)

    def for_exploring(self, more: float, n_units: float) -> Posterior:
        """The posterior in which the doubt that time has added counts several times over.

        A plan that earns needs it: a rare large jump takes fewer units to find than a Gaussian of
        the same variance would, and pays for longer. A look is cheaper in a larger batch. So the
        doubt is added again `more` times its ratio to the variance with which an even split of
        `n_units` would measure a difference.
        """
        if self.drift is None or more == 0:
            return self.posterior
        doubt, noise = self.drift.effect_doubt, self.posterior.noise_variance
        ratio = doubt / (2 * noise * doubt.shape[-1] / n_units)
        return self.posterior.widened(more * ratio.clamp_max(MOST_DOUBT_RATIO) * doubt)

    def of_amounts(self, amounts: Amounts | None) -> "LinearBelief":
        """For a fit to outcomes that `amounts` steadied: with the doubt that they hide."""
        if amounts is None:
            return self
        doubts = amounts.arm_doubt, amounts.level_doubt
        now, overall = (
            self.posterior.widened(*doubts),
            self.overall and self.overall.widened(*doubts),
        )
        return replace(self, posterior=now, overall=overall, amounts=amounts)

    def bounded(self, means: Tensor, design: Tensor, arm: Tensor | None = None) -> Tensor:
        """The posterior's `means` for the people of `design`, within the outcome's range."""
        return means if self.bounds is None else self.bounds(means, design, arm)

    def _by_blocks(self, compute: Callable[[Tensor], Tensor], design: Tensor) -> Tensor:
        """`compute` on the columns, which for many people would not fit in memory at once."""
        if self.basis is None:
            return compute(self.columns(design))
        # Blocks are some thousands of rows, so that work on the posterior alone is not repeated.
        return by_row_blocks(lambda rows: compute(self.columns(rows)), 32, design)

    def columns(self, design: Tensor) -> Tensor:
        design = design.to(self.posterior.mean)
        return design if self.basis is None else self.basis(design)

    def predict(self, design: Tensor) -> Tensor:
        return self.bounded(self._by_blocks(self.posterior.predict, design), design)

    def variance(self, design: Tensor) -> Tensor:
        return self._by_blocks(self.posterior.variance, design)

    def draw(self, design: Tensor, n_draws: int, generator: torch.Generator) -> Tensor:
        fitted = self.posterior
        shapes = (len(fitted.own), fitted.own.shape[-1]), fitted.shared.shape[-1:]
        own, shared = (
            torch.randn(*shape, n_draws, generator=generator, dtype=torch.float64).to(fitted.mean)
            for shape in shapes
        )
        drawn = fitted.mean[..., None] + fitted.deviations(own, shared)
        return self.columns(design) @ drawn.permute(2, 1, 0)

    def covariance(self, design: Tensor, arm: Tensor) -> Tensor:
        """Between the means of people (..., n, n_columns) on given arms (..., n): (..., n, n)."""
        columns = self.columns(design).unsqueeze(-2)
        own, shared = (
            (columns @ root[arm]).squeeze(-2)
            for root in (self.posterior.own, self.posterior.shared)
        )
        return own @ own.mT * (arm.unsqueeze(-1) == arm.unsqueeze(-2)) + shared @ shared.mT

    def unshared_sd(self, design: Tensor) -> Tensor:
        """The part of each arm's uncertainty that can reorder the arms, (n_people, n_arms)."""
        own, shared = self.posterior.own, self.posterior.shared
        root = own if own.shape[-1] else shared - shared.mean(-3, keepdim=True)
        return (self.columns(design) @ root).square().sum(-1).sqrt().mT

    def context(self, mean_row: Tensor, design: Tensor, size: Tensor) -> Tensor:
        """A population's mean in the basis, from its mean design row and a weighted sample."""
        mean_row = mean_row.to(self.posterior.mean)
        if self.basis is None:
            return mean_row
        step = block_rows(mean_row.device)
        parts = zip(size.to(mean_row).split(step), design.split(step), strict=True)
        sums = torch.stack([weight @ self.columns(rows) for weight, rows in parts])
        sampled = sums.sum(0) / float(size.sum())
        # The units seen often are the population, and the plain columns show when that is so.
        found = [sampled] if self.seen is None else [sampled, self.seen.to(sampled)]
        nearest = min(found, key=lambda row: float((row[: len(mean_row)] - mean_row).norm()))
        return torch.cat([mean_row, nearest[len(mean_row) :]])

    def arm_means(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Each arm's mean over a population, and its variance, from that population's `context`."""
        overall = self.posterior.at(context)
        return self.bounded(overall.mean[:, 0], context), overall.variance(context.new_ones(1, 1))[
            0
        ]

    def adjusted(self, scale: float, known: Tensor) -> "LinearBelief":
        """The belief of `scale * metric + design @ known.T`."""

        def adjust(fitted: Posterior) -> Posterior:
            mean = scale * fitted.mean + pad_to(known.to(fitted.mean), fitted.mean.shape[-1])
            if scale == 1:  # Wide covariances are too large to copy for nothing.
                return replace(fitted, mean=mean)
            noise, batch = scale**2 * fitted.noise_variance, scale**2 * fitted.batch_variance
            return Posterior(mean, scale * fitted.own, scale * fitted.shared, noise, batch)

        return replace(
            self,
            posterior=adjust(self.posterior),
            bounds=self.bounds and self.bounds.adjusted(scale, known),
            amounts=self.amounts and self.amounts.scaled(scale),
            overall=self.overall and adjust(self.overall),
            drift=self.drift and self.drift.scaled(scale),
        )


def under_arm(fitted: Belief, design: Tensor, arm: Tensor) -> tuple[Tensor, Tensor]:
    """`predict` and `variance` under one arm (n_people,) for each person."""
    if isinstance(fitted, LinearBelief):  # It can spare the other arms' work.
        posterior, means, variances = fitted.posterior, [], []
        step = max(len(arm), 1) if fitted.basis is None else 4 * block_rows(design.device)
        for rows, arms in zip(design.split(step), arm.split(step), strict=True):
            columns = fitted.columns(rows)
            mean = posterior.mean.index_select(0, arms).mul_(columns).sum(-1)
            means.append(fitted.bounded(mean, rows, arms))
            variances.append(posterior.variance_of(columns, arms))
        return torch.cat(means), torch.cat(variances)
    mean, variance = fitted.predict(design), fitted.variance(design)
    return mean.gather(1, arm[:, None])[:, 0], variance.gather(1, arm[:, None])[:, 0]


def require_small(n_arms: int, n_columns: int) -> None:
    """Refuse a problem in which a covariance matrix for each arm would not fit in memory."""
    if n_arms * n_columns**2 > MAX_MODEL_SIZE:
        raise InputError(
            f"{n_arms:,} arms with {n_columns:,} columns are too many for the linear model, whose "
            f"limit on arms times columns squared is {MAX_MODEL_SIZE:,}. Use real_strategy."
        )
