"""REAL-Bandit as an allocator: the rows so far in, a policy for the next batch out."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ax_rho.allocators.base import NextBatch, Plan, in_basis, uniform_policy
from ax_rho.allocators.real_forced import GapFilterPolicy, forced_rows_due, gap_from_errors
from ax_rho.allocators.real_sampling import (
    FactorSamplingPolicy,
    arms_to_open,
    sampling_policy,
    tempered_spread,
)
from ax_rho.allocators.top_two import top_two_policy
from ax_rho.core.low_rank.estimator import Estimate, is_small, real_estimate
from ax_rho.core.low_rank.posterior import LARGEST_RANK, LowRankFit, fit_low_rank
from ax_rho.core.low_rank.rows import Rows
from ax_rho.errors import InputError
from ax_rho.models.base import LinearBelief
from ax_rho.models.low_rank import CHAIN, LowRankModel, section
from ax_rho.tables import codec

Exploration = Literal["posterior", "forced"]
Memory = dict[str, Tensor]
FORCED = "forced"  # in a plan's diagnostics: 1 if the batch is a forced one

# A refit waits until the rows have grown by a share that rises with its cost, up to a cap.
# All of a run's refits then cost a few times the last one.
MOST_GROWTH, NUMBERS_PER_GROWTH = 0.4, 4e6


@dataclass(frozen=True, kw_only=True)
class RowsSoFar:
    """The outcomes that REAL plans a batch on. `rows` is called only when a fit is due."""

    rows: Callable[[], Rows]
    n_units: float  # the total weight of those rows
    known: Tensor  # (n_arms, n_columns): a part of the outcome that is given, not learned
    live: Tensor  # (n_arms,), bool: the arms in use
    batch_size: float
    batches_left: int | None = None  # counting this one
    forced: Mapping[int, float] = field(default_factory=dict)  # units seen, by forced batch's label
    memory: Memory = field(default_factory=dict)  # the latest plan's that was not empty
    low_rank: bool = True  # whether the model is

    @property
    def fingerprint(self) -> Tensor:
        sizes = self.known.new_tensor([self.n_units, self.known.shape[1]])
        return torch.cat([sizes, self.live.to(sizes)])

    @property
    def growth(self) -> float:
        """Units now over units at the last fit; infinite if arms or columns have changed."""
        fitted = self.memory.get("fitted")
        if fitted is None or not torch.equal(fitted[1:], self.fingerprint[1:]):
            return math.inf
        return self.n_units / float(fitted[0])

    @property
    def refit_due(self) -> bool:
        wait = min(MOST_GROWTH, self.n_units * self.known.shape[1] / NUMBERS_PER_GROWTH)
        # A small fit is always repeated, so that corrected outcomes count at once.
        return wait < MOST_GROWTH / 10 or not 1 <= self.growth < 1 + wait


def _named(name: str, part: Memory) -> Memory:
    return {f"{name}.{key}": tensor for key, tensor in part.items()}


@codec.registered("Real")
@dataclass(frozen=True, kw_only=True)
class Real:
    """Maximises outcomes earned during the run. Whatever is left as None is learned."""

    exploration: Exploration = "posterior"
    rank: int | None = None
    noise_variance: float | None = None
    penalty: float | None = None
    gap: float | None = None
    earn: ClassVar[float] = 1.0

    def __post_init__(self) -> None:
        if self.exploration not in ("posterior", "forced"):
            raise InputError(f"exploration is {self.exploration!r}; use 'posterior' or 'forced'.")
        if self.rank is not None and (
            type(self.rank) is not int or not 1 <= self.rank <= LARGEST_RANK
        ):
            raise InputError(
                f"rank is {self.rank!r}; give a whole number from 1 to {LARGEST_RANK}, or None."
            )
        for name in ("noise_variance", "penalty", "gap"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"{name} is {value!r}; give a finite number above 0, or None.")
            if value is not None and name != "noise_variance" and self.exploration != "forced":
                raise InputError(f"{name} applies only with exploration='forced'.")

    @property
    def default_model(self) -> LowRankModel:
        return LowRankModel(self.rank, self.noise_variance)

    def plan(self, batch: NextBatch, generator: torch.Generator) -> Plan:
        units = batch.observations.units
        forced = {label for label, report in batch.reports if report.get(FORCED)}
        seen = RowsSoFar(
            rows=lambda: batch.observations.rows().without_copies(),
            n_units=sum(units.values()),
            known=batch.known,
            live=batch.live,
            batch_size=batch.n_units,
            batches_left=batch.batches_left,
            forced={label: n for label, n in units.items() if label in forced},
            memory=dict(batch.memory),
            low_rank=isinstance(batch.model, LowRankModel),
        )
        return self.plan_on_rows(seen, generator, lambda: batch.belief)

    def fit(
        self, rows: Rows, generator: torch.Generator, memory: Memory, *, thorough: bool = True
    ) -> LowRankFit:
        """The low-rank posterior given every row, however they were assigned."""
        return fit_low_rank(
            rows,
            generator,
            rank=self.rank,
            noise_variance=self.noise_variance,
            memory=section(memory, CHAIN),
            thorough=thorough,
        )

    def plan_on_rows(
        self, batch: RowsSoFar, generator: torch.Generator, linear: Callable[[], LinearBelief]
    ) -> Plan:
        """The batch's policy. An empty `Plan.memory` means that the one given still holds.

        `linear` gives the model's belief, which is sampled where that model is not low rank.
        """
        if self.exploration == "forced":
            return self._published(batch)
        if batch.n_units == 0:
            uniform = uniform_policy(len(batch.live), batch.known)
            return Plan(uniform, {"stop_reason": "no evidence yet"})
        spread = tempered_spread(batch.batches_left)
        if not batch.low_rank or is_small(len(batch.live), batch.known.shape[1], self.rank):
            belief = linear()
            exact = belief.posterior
            exact = replace(exact, own=exact.own * spread, shared=exact.shared * spread)
            return Plan(
                in_basis(top_two_policy(exact, generator, coin=1.0), belief), {"spread": spread}
            )

        memory = self._refit(batch, generator) if batch.refit_due else {}
        state = memory or batch.memory
        policy = FactorSamplingPolicy(**section(state, "policy"), spread=spread, rough=False)
        diagnostics: dict[str, float | int | str] = {
            "spread": spread,
            "open_arms": int((policy.open_arms & batch.live).sum()),
            "fitted_units": float(state["fitted"][0]),
        }
        return Plan(policy, diagnostics, memory)

    def _refit(self, batch: RowsSoFar, generator: torch.Generator) -> Memory:
        rows = batch.rows()
        fit = self.fit(rows, generator, batch.memory, thorough=batch.growth > 1 + 2 * MOST_GROWTH)
        fit = replace(fit, belief=replace(fit.belief, mean=fit.belief.mean + batch.known))
        count = arms_to_open(fit, batch.n_units, batch.batch_size, batch.batches_left)
        policy = vars(sampling_policy(fit, rows, count, batch.live))
        return {
            "fitted": batch.fingerprint,
            **_named(CHAIN, fit.memory),
            **_named("policy", {name: t for name, t in policy.items() if isinstance(t, Tensor)}),
        }

    def _published(self, batch: RowsSoFar) -> Plan:
        n_forced = sum(batch.forced.values())
        memory = self._two_estimates(batch) if n_forced >= 2 and batch.refit_due else {}
        state = memory or batch.memory
        rank = int(state.get("rank", 0))
        due = forced_rows_due(batch.n_units + batch.batch_size, rank, *batch.known.shape)
        if n_forced < 2 or not state or due - n_forced > batch.batch_size / 2:
            return Plan(uniform_policy(len(batch.live), batch.known), {FORCED: 1}, memory)
        policy = GapFilterPolicy(**section(state, "policy"), gap=float(state["gap"]))
        return Plan(policy, {FORCED: 0, "rank": rank, "gap": policy.gap}, memory)

    def _two_estimates(self, batch: RowsSoFar) -> Memory:
        rows = batch.rows()
        is_forced = torch.isin(rows.batch, rows.batch.new_tensor(list(batch.forced)))

        def estimate(subset: Rows, name: str) -> Estimate:
            return real_estimate(
                subset,
                rank=self.rank,
                penalty=self.penalty,
                noise_variance=self.noise_variance,
                memory=section(batch.memory, name),
            )

        overall = estimate(rows, "all")
        screen = overall if is_forced.all() else estimate(rows.subset(is_forced), "forced")
        gap = gap_from_errors(screen, overall, rows) if self.gap is None else self.gap
        means = {"forced": screen.belief.mean, "mean": overall.belief.mean}
        return {
            "fitted": batch.fingerprint,
            "rank": batch.known.new_tensor(overall.basis.shape[1]),
            "gap": batch.known.new_tensor(gap),
            **_named("all", overall.memory),
            **_named("forced", screen.memory),
            **_named("policy", {name: mean + batch.known for name, mean in means.items()}),
        }
