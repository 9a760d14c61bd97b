"""REAL-Bandit as an allocator: the rows so far in, a policy for the next batch out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Literal

import torch
from torch import Tensor

from ax_rho.core.low_rank.belief import linear_posterior
from ax_rho.core.low_rank.estimator import Estimate, real_estimate
from ax_rho.core.low_rank.forced import GapFilterPolicy, forced_rows_due, gap_from_errors
from ax_rho.core.low_rank.posterior import LARGEST_RANK, fit_low_rank
from ax_rho.core.low_rank.rows import Rows
from ax_rho.core.low_rank.sampling import (
    FactorSamplingPolicy,
    learning_budget,
    sampling_policy,
    tempered_spread,
)
from ax_rho.core.policy import Plan, uniform_policy
from ax_rho.core.posterior import Belief
from ax_rho.core.thompson import top_two_policy

Exploration = Literal["posterior", "forced"]
Memory = dict[str, Tensor]

# With fewer arms or columns than this, low rank saves little, and the exact model is used.
LEAST_SIDE = 6
# A refit waits until the rows have grown by a share that rises with its cost, up to a cap.
# All of a run's refits then cost a few times the last one.
MOST_GROWTH, NUMBERS_PER_GROWTH = 0.4, 4e6


@dataclass(frozen=True)
class Round:
    """A batch to plan. `rows` is called only when a fit is due."""

    rows: Callable[[], Rows]
    n_rows: int  # that `rows` would return
    n_arms: int
    n_columns: int
    batch_size: int
    batch_label: int  # that this batch's rows will carry
    batches_left: int | None = None  # counting this one
    memory: Memory = field(default_factory=dict)  # the latest plan's that was not empty

    @property
    def fingerprint(self) -> Tensor:
        return torch.tensor([self.n_rows, self.n_arms, self.n_columns], dtype=torch.float64)

    @property
    def refit_due(self) -> bool:
        if "fitted" not in self.memory:
            return True
        n_rows, *shape = self.memory["fitted"].tolist()
        growth = min(MOST_GROWTH, n_rows * self.n_columns / NUMBERS_PER_GROWTH)
        # A small fit is simply repeated, so that corrected outcomes count at once.
        waiting = n_rows <= self.n_rows < n_rows * (1 + growth) and growth > MOST_GROWTH / 10
        return not waiting or shape != [self.n_arms, self.n_columns]


def _part(memory: Memory, name: str) -> Memory:
    prefix = f"{name}."
    return {key.removeprefix(prefix): t for key, t in memory.items() if key.startswith(prefix)}


def _named(name: str, part: Memory) -> Memory:
    return {f"{name}.{key}": tensor for key, tensor in part.items()}


def _tensors(policy: FactorSamplingPolicy | GapFilterPolicy) -> Memory:
    values = {f.name: getattr(policy, f.name) for f in fields(policy)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


@dataclass(frozen=True, kw_only=True)
class Real:
    """Maximises outcomes earned during the run. Whatever is left as None is learned."""

    exploration: Exploration = "posterior"
    rank: int | None = None
    noise_variance: float | None = None
    penalty: float | None = None
    gap: float | None = None

    def __post_init__(self) -> None:
        if self.exploration not in ("posterior", "forced"):
            raise ValueError(f"exploration is {self.exploration!r}; use 'posterior' or 'forced'.")
        if self.rank is not None and (
            type(self.rank) is not int or not 1 <= self.rank <= LARGEST_RANK
        ):
            raise ValueError(
                f"rank is {self.rank!r}; give a whole number from 1 to {LARGEST_RANK}, or None."
            )
        for name in ("noise_variance", "penalty", "gap"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"{name} is {value!r}; give a finite number above 0, or None.")
            if value is not None and name != "noise_variance" and self.exploration != "forced":
                raise ValueError(f"{name} applies only with exploration='forced'.")

    def _is_small(self, n_arms: int, n_columns: int) -> bool:
        side = min(n_arms, n_columns)
        return side < LEAST_SIDE if self.rank is None else side <= self.rank

    def belief(self, rows: Rows, generator: torch.Generator, memory: Memory) -> Belief:
        """The posterior given every row, however they were assigned."""
        if self._is_small(rows.n_arms, rows.design.shape[1]):
            return linear_posterior(rows, self.noise_variance)
        return fit_low_rank(
            rows,
            generator,
            rank=self.rank,
            noise_variance=self.noise_variance,
            memory=_part(memory, "chain"),
        ).belief

    def plan(self, batch: Round, generator: torch.Generator) -> Plan:
        """The batch's policy. An empty `Plan.memory` means that the one given still holds."""
        if self.exploration == "forced":
            return self._published(batch)
        if batch.n_rows == 0:
            return Plan(uniform_policy(batch.n_arms, batch.fingerprint))
        spread = tempered_spread(batch.batches_left)
        if self._is_small(batch.n_arms, batch.n_columns):
            exact = linear_posterior(batch.rows(), self.noise_variance)
            exact = replace(exact, own=exact.own * spread, shared=exact.shared * spread)
            return Plan(top_two_policy(exact, generator, coin=1.0), {"spread": spread})

        memory = self._refit(batch, generator) if batch.refit_due else {}
        state = memory or batch.memory
        policy = FactorSamplingPolicy(**_part(state, "policy"), spread=spread)
        diagnostics: dict[str, float | int | str] = {
            "spread": spread,
            "open_arms": int(policy.open_arms.sum()),
            "fitted_rows": int(state["fitted"][0]),
        }
        return Plan(policy, diagnostics, memory)

    def _refit(self, batch: Round, generator: torch.Generator) -> Memory:
        rows = batch.rows()
        fit = fit_low_rank(
            rows,
            generator,
            rank=self.rank,
            noise_variance=self.noise_variance,
            memory=_part(batch.memory, "chain"),
        )
        budget = learning_budget(
            batch.n_rows, batch.n_columns, batch.batch_size, batch.batches_left
        )
        policy = sampling_policy(fit, rows, budget)
        chain = _named("chain", fit.memory)
        return {"fitted": batch.fingerprint, **chain, **_named("policy", _tensors(policy))}

    def _published(self, batch: Round) -> Plan:
        state = batch.memory
        if batch.n_rows > 1 and batch.refit_due:
            state = self._two_estimates(batch)
        # A row for each forced batch: its label and its size.
        forced = state.get("forced_batches", batch.fingerprint.new_zeros(0, 2))
        rank = int(state.get("rank", 0))
        due = forced_rows_due(batch.n_rows + batch.batch_size, rank, batch.n_arms, batch.n_columns)
        if "gap" in state and due - float(forced[:, 1].sum()) < batch.batch_size / 2:
            policy = GapFilterPolicy(**_part(state, "policy"), gap=float(state["gap"]))
            memory = {} if state is batch.memory else state
            return Plan(policy, {"forced": 0, "rank": rank, "gap": policy.gap}, memory)
        forced = torch.cat([forced, forced.new_tensor([[batch.batch_label, batch.batch_size]])])
        uniform = uniform_policy(batch.n_arms, forced)
        return Plan(uniform, {"forced": 1, "rank": rank}, state | {"forced_batches": forced})

    def _two_estimates(self, batch: Round) -> Memory:
        rows, state = batch.rows(), batch.memory
        forced = state.get("forced_batches", batch.fingerprint.new_zeros(0, 2))
        is_forced = torch.isin(rows.batch, forced[:, 0].to(rows.batch))
        if is_forced.sum() < 2:
            return state

        def estimate(subset: Rows, name: str) -> Estimate:
            return real_estimate(
                subset,
                rank=self.rank,
                penalty=self.penalty,
                noise_variance=self.noise_variance,
                memory=_part(state, name),
            )

        overall = estimate(rows, "all")
        screen = overall if is_forced.all() else estimate(rows.subset(is_forced), "forced")
        gap = gap_from_errors(screen, overall, rows) if self.gap is None else self.gap
        return {
            "fitted": batch.fingerprint,
            "forced_batches": forced,
            "rank": forced.new_tensor(overall.basis.shape[1]),
            "gap": forced.new_tensor(gap),
            **_named("all", overall.memory),
            **_named("forced", screen.memory),
            **_named("policy", {"forced": screen.belief.mean, "mean": overall.belief.mean}),
        }
