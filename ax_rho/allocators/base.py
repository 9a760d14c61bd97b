"""The linear model's allocators: a posterior and a situation in, a plan out."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ax_rho.allocators import rho_solver
from ax_rho.allocators.lookahead import Decision
from ax_rho.allocators.policy import Plan, uniform_policy
from ax_rho.allocators.top_two import deconfounded_policy, top_two_policy
from ax_rho.core.posterior import Posterior
from ax_rho.limits.projection import FeasibleSet

Goal = Literal["policy", "best_arm"]


@dataclass(frozen=True)
class Situation:
    """A batch to plan. Rows are a sample of its units, then of those forecast for later."""

    design: Tensor  # (..., n_rows, n_columns)
    units_now: Tensor  # (..., n_rows): how many of this batch's units a row stands for
    units_later: Tensor  # (..., n_rows): the same for all later batches
    decision: Decision  # for goal "best_arm", one target: the population's mean
    goal: Goal = "policy"
    floor: float = 0.0
    feasible: FeasibleSet | None = None  # includes the floor
    pending: Tensor | None = None  # (..., n_arms, n_columns, n_columns)


def steady_situation(
    design: Tensor,
    batches_left: int,
    *,
    batch_size: float | None = None,
    goal: Goal = "policy",
    floor: float = 0.0,
) -> Situation:
    """A batch (..., n_units, n_columns) that later ones, and the target population, resemble.

    `batches_left` counts this one. `batch_size` is given where `design` is only a sample.
    """
    sample = design[..., : rho_solver.PLANNING_UNITS if design.shape[-1] > 1 else 1, :]
    now = torch.full_like(sample[..., 0], (batch_size or design.shape[-2]) / sample.shape[-2])
    targets = sample[..., : rho_solver.PLANNING_TARGETS, :]
    if goal == "best_arm":
        targets = design.mean(-2, keepdim=True)
    return Situation(sample, now, now * (batches_left - 1), Decision(targets), goal, floor)


@dataclass(frozen=True, kw_only=True)
class Rho:
    """Plans all remaining batches; with `myopic`, this one as if it were the last."""

    myopic: bool = False
    earn: float = 0.0
    max_steps: int = 40

    def __post_init__(self) -> None:
        if not 0 <= self.earn <= 1:
            raise ValueError(f"earn is {self.earn}; it must lie between 0 and 1.")
        if self.max_steps < 1:
            raise ValueError(f"max_steps is {self.max_steps}; it must be at least 1.")

    @property
    def later_share(self) -> float:
        """The share of the later units whose assignment is planned along with this batch's."""
        return 0.0 if self.myopic else 1 - self.earn

    def plan(self, posterior: Posterior, situation: Situation, generator: torch.Generator) -> Plan:
        now, later = situation.units_now, situation.units_later
        sizes = [float(units.sum(-1).mean()) for units in (now, later)]
        noise = posterior.noise_variance / rho_solver.follow_up(*sizes, earn=self.earn)
        solution = rho_solver.solve(
            replace(posterior, noise_variance=noise),
            situation.design,
            now + self.later_share * later,
            situation.decision,
            generator,
            floor=situation.floor,
            feasible=situation.feasible,
            pending=situation.pending,
            earnings_weight=rho_solver.earnings_weight(*sizes, earn=self.earn),
            max_steps=self.max_steps,
        )
        if solution.value.dim():
            return Plan(solution.policy)
        return Plan(
            solution.policy,
            {
                "value": float(solution.value),
                "uniform_value": float(solution.uniform_value),
                "steps": int(solution.steps),
                "stop_reason": rho_solver.STOP_REASONS[int(solution.stop)],
            },
        )


@dataclass(frozen=True, kw_only=True)
class TopTwo:
    """Gives the sampled best arm with probability `coin`, and otherwise its challenger."""

    coin: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.coin <= 1:
            raise ValueError(f"coin is {self.coin}; it must be above 0 and at most 1.")

    def plan(self, posterior: Posterior, situation: Situation, generator: torch.Generator) -> Plan:
        decision = situation.decision
        allowed = None if decision.offset is None else decision.offset.isfinite().any(-2)
        units_differ = posterior.mean.shape[-1] > 1 or decision.targets.shape[-2] > 1
        if situation.goal == "policy" and units_differ:
            return Plan(top_two_policy(posterior, generator, coin=self.coin))
        context = decision.targets[..., 0, :]
        return Plan(
            deconfounded_policy(
                posterior,
                context,
                generator,
                coin=self.coin,
                best_k=decision.best_k,
                allowed=allowed,
            )
        )


@dataclass(frozen=True)
class Uniform:
    """Equal shares, whatever the data."""

    def plan(self, posterior: Posterior, situation: Situation, generator: torch.Generator) -> Plan:
        return Plan(uniform_policy(posterior.mean.shape[-2], posterior.mean))
