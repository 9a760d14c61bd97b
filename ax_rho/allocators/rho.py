"""Residual Horizon Optimization (Che, Wang and Namkoong), solved by mirror ascent.

The gradient in a unit's probability of arm a is a quadratic form in its features, so ascent
from uniform keeps the plan a softmax of one: a small policy that applies to any unit.
"""

import math
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import torch
from torch import Tensor

from ax_rho.allocators.ascent import PROJECTION_TOLERANCE, PlanningProblem, best_climb
from ax_rho.allocators.contenders import Contenders
from ax_rho.allocators.few_columns import in_few_columns
from ax_rho.allocators.interface import (
    NEGLIGIBLE_GAIN,
    NextBatch,
    Plan,
    SoftmaxPolicy,
    in_basis,
)
from ax_rho.allocators.joint import JointLookahead
from ax_rho.allocators.lookahead import FinalChoice, Lookahead
from ax_rho.allocators.roots import gram_root, standardised
from ax_rho.data.tables import codec
from ax_rho.errors import InputError
from ax_rho.limits.projection import FeasibleSet
from ax_rho.models.posterior import Posterior

STOP_REASONS = ("step limit", "converged", "no better plan than uniform")
# The climb stops after two moves that promise less than this share of the gain so far. On a
# sample of targets, further steps would mostly fit that sample.
TOLERANCE, TOLERANCE_ON_SAMPLE = 0.003, 0.02
# Planning is exact up to this many arms times columns squared. Beyond it, it is done in a few
# mixtures of the columns: this many, or fewer to keep that product within the last figure.
EXACT_SIZE, PLANNING_COLUMNS, PLANNING_SIZE = 20_000, 32, 1_000_000
EXACT_TIES = 4000  # Arms times shared factors, past which only a few of the factors tie arms.


@dataclass(frozen=True)
class Solution:
    policy: SoftmaxPolicy
    value: Tensor  # (...,): the objective; with no earnings, the final decision's mean outcome
    uniform_value: Tensor  # (...,): the same for the most even plan that the limits allow
    steps: Tensor  # (...,): accepted
    stop: Tensor  # (...,): index into STOP_REASONS
    is_negligible: Tensor  # (...,): whether the plan gains next to nothing over the even one


def earnings_weight(batch_units: float, later_units: float, *, earn: float) -> float:
    """The weight of the planned units' own outcomes, against that of the final decision.

    A fixed plan for all units would never explore for the sake of earnings. So earnings are
    planned one batch ahead, and the later units profit from what it teaches. Later batches
    also learn, so they count by the square root of their number, which is exact for one.
    """
    planned = batch_units + (1 - earn) * later_units
    profiting = min(later_units, (batch_units * later_units) ** 0.5)
    final = earn * profiting + (1 - earn) * (batch_units + later_units)
    return earn * planned / (earn * planned + final)


def follow_up(batch_units: float, later_units: float, *, earn: float) -> float:
    """How many times over a unit's information counts when planning for earnings.

    An arm that looks good now is tried again by the later batches. A look-ahead that ignores
    this gives large samples to a few arms and none to the rest. The factor is the same root.
    """
    return 1 + earn * max(0.0, (later_units / batch_units) ** 0.5 - 1)


def solve(
    posterior: Posterior,
    design: Tensor,
    units: Tensor,
    decision: FinalChoice,
    generator: torch.Generator,
    *,
    floor: float = 0.0,
    feasible: FeasibleSet | None = None,
    pending: Tensor | None = None,
    contenders: Contenders | None = None,
    repeats: float = 1.0,
    earnings_weight: float = 0.0,
    max_steps: int = 40,
    negligible: float = NEGLIGIBLE_GAIN,
) -> Solution:
    """The fixed allocation of the coming units that most improves `decision`.

    Args:
        design: Sampled units, (..., n_units, n_columns).
        units: How many coming units each row stands for, (..., n_units).
        floor: The share assigned evenly, where there is no `feasible` set.
        feasible: Limits on the sampled units; with a leading axis, `StackedLimits`.
        pending: Gram matrices of units whose outcomes are on their way, (..., n_arms, p, p).
        contenders: Those of a decision with `stakes`, to plan on all its metrics.
        repeats: How many times over a unit's information counts.
        earnings_weight: Weight of the planned units' own mean outcome.
        negligible: A gain that does not matter, in standard errors of the closest margin.
    """
    n_arms, n_columns = posterior.mean.shape[-2:]
    posterior, unit = standardised(posterior)
    decision = decision.in_units(unit)
    average = posterior.mean.mean(-2, keepdim=True)  # Left in, it would cost the scores digits.
    advantage, columns = posterior.mean - average, None
    means = design @ advantage.mT
    earned_anyway = ((design @ average.mT)[..., 0] * units).sum(-1) / units.sum(-1)
    width = min(n_columns, PLANNING_COLUMNS, math.isqrt(PLANNING_SIZE // n_arms))
    is_wide = n_arms * n_columns**2 > EXACT_SIZE and n_columns > 1.25 * width
    if is_wide or (width > 1 and n_arms * posterior.shared.shape[-1] > EXACT_TIES):
        columns, posterior, decision = in_few_columns(posterior, design, decision, width)
        contenders = contenders and contenders.in_columns(columns, design)
        design = design @ columns
        if pending is not None:
            root = columns.mT.unsqueeze(-3) @ gram_root(pending)
            pending = root @ root.mT
    # Each of several metrics has a noise of its own, which their look-ahead applies.
    noise = posterior.noise_variance
    noise = (noise if contenders is None else torch.ones_like(noise)) / repeats
    pending = None if pending is None else pending / noise[..., None, None]
    lookahead = (
        Lookahead(posterior, decision, generator, pending)
        if contenders is None
        else JointLookahead(contenders, unit, pending)
    )
    on_sample, margin_sd = lookahead.on_sample, decision.doubt(posterior)[0]
    tolerance = TOLERANCE_ON_SAMPLE if on_sample else TOLERANCE
    least_gain = margin_sd * (negligible / 10 * on_sample * (1 - earnings_weight))
    problem = PlanningProblem(
        noise, design, means, units, lookahead, feasible, floor, earnings_weight, least_gain
    )
    climb, uniform_value = best_climb(problem, max_steps, tolerance)
    uniform = (climb.best <= climb.start) | (climb.value < uniform_value)
    policy = climb.policy * ~uniform[..., None]
    slopes = policy[..., -1, None, None] * advantage if earnings_weight else None
    return Solution(
        policy=SoftmaxPolicy(problem.form(policy), columns, slopes),
        value=unit * (climb.value.maximum(uniform_value) + earnings_weight * earned_anyway),
        uniform_value=unit * (uniform_value + earnings_weight * earned_anyway),
        steps=climb.steps * ~uniform,
        stop=torch.where(uniform, 2, (~climb.active).long()),
        is_negligible=climb.value - uniform_value <= negligible * margin_sd,
    )


@codec.registered("Rho")
@dataclass(frozen=True, kw_only=True)
class Rho:
    """Plans all remaining batches; with `myopic`, this one as if it were the last."""

    myopic: bool = False
    earn: float = 0.0
    max_steps: int = 40
    plans_frontier: ClassVar[bool] = True
    plans_on: ClassVar[str] = "live"
    needs_gaussian: ClassVar[bool] = True  # It must update the belief on outcomes yet to come.

    def __post_init__(self) -> None:
        if self.myopic not in (True, False):
            raise InputError(f"myopic is {self.myopic!r}; it must be True or False.")
        if not (isinstance(self.earn, Real) and 0 <= self.earn <= 1):
            raise InputError(f"earn is {self.earn!r}; it must lie between 0 and 1.")
        if self.max_steps < 1:
            raise InputError(f"max_steps is {self.max_steps}; it must be at least 1.")

    @property
    def later_share(self) -> float:
        """The share of the later units whose assignment is planned along with this batch's."""
        return 0.0 if self.myopic else 1 - self.earn

    def plan(self, batch: NextBatch, generator: torch.Generator) -> Plan:
        if (plan := batch.foregone()) is not None:
            return plan
        posterior, sample = batch.belief.for_exploring(self.earn, batch.n_units), batch.sample
        now, later = sample.units_now, sample.units_later
        sizes = [float(units.sum(-1).mean()) for units in (now, later)]
        contenders = Contenders.of(sample.decision, generator)
        # Planning is many small steps. Where none needs autograd, this trims their overhead.
        solution = torch.inference_mode(contenders is None)(solve)(
            posterior,
            sample.design,
            now + self.later_share * later,
            sample.decision,
            generator,
            floor=sample.floor,
            feasible=sample.feasible,
            pending=sample.pending,
            contenders=contenders,
            repeats=follow_up(*sizes, earn=self.earn),
            earnings_weight=earnings_weight(*sizes, earn=self.earn),
            max_steps=self.max_steps,
            # Under `myopic`, each later batch would gain about as much again.
            negligible=NEGLIGIBLE_GAIN * (sizes[0] / sum(sizes) if self.myopic else 1),
        )
        plan = Plan(in_basis(solution.policy, batch.belief), _diagnostics(solution))
        if self.earn:
            return plan
        plan = batch.measuring(plan, _charges(solution.policy, batch), contenders)
        return batch.even_where(solution.is_negligible, plan)


def _diagnostics(solution: Solution) -> dict[str, float | int | str]:
    if solution.value.dim():
        return {}
    return {
        "value": float(solution.value),
        "uniform_value": float(solution.uniform_value),
        "steps": int(solution.steps),
        "stop_reason": STOP_REASONS[int(solution.stop)],
    }


def _charges(policy: SoftmaxPolicy, batch: NextBatch) -> Tensor | None:
    """Each arm's mean price under the limits, which the planned scores were made to offset."""
    sample, feasible = batch.sample, batch.sample.feasible
    if batch.control is None or feasible is None or not feasible.limits:
        return None
    feasible.project(policy.log_weights(sample.design, None), PROJECTION_TOLERANCE)
    share = sample.units_now / sample.units_now.sum(-1, keepdim=True)
    return (share[..., None] * feasible.charges()).sum(-2) / (feasible.temper or 1.0)
