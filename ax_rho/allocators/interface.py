"""What an allocator is given, and the plan that it returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ax_rho.allocators.contenders import Contenders
from ax_rho.allocators.lookahead import FinalChoice
from ax_rho.data.population import PLANNING_TARGETS, PLANNING_UNITS
from ax_rho.data.settings import Goal
from ax_rho.data.tables import codec
from ax_rho.limits.projection import FeasibleSet
from ax_rho.linalg import by_columns, by_row_blocks, exp_in_place, quadratic_form, row_softmax
from ax_rho.models.belief import Basis, LinearBelief, Observations, OutcomeModel

LEAST_SCORE = -700.0  # Its exponential is still above zero.
# A basis is worked out for a few thousand rows at a time, as if each had this width.
BASIS_BLOCK_WIDTH = 64
# A plan that gains less than this share of the standard error of the leader's margin is not worth
# the wider intervals that it gives the other arms.
NEGLIGIBLE_GAIN = 0.002


@runtime_checkable
class Allocator(Protocol):
    """Plans a batch. `make_strategy` turns one into an Ax strategy.

    It is a frozen dataclass of settings, marked with `register`, and keeps no state. It need not
    know of limits: its policy is projected onto them. It may have the attributes `earn`, from 0
    to 1, which lowers the default floor, and `default_model`, which `model=` overrides. Where
    there are several objectives, it is given another weighted sum of them for each batch.
    """

    def plan(self, batch: "NextBatch", generator: torch.Generator) -> "Plan":
        """The policy for `batch`. Any random numbers come from `generator`."""


class Policy(Protocol):
    """A frozen dataclass, marked with `register`, of tensors, numbers and beliefs."""

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        """Unnormalised log probabilities (..., n_units, n_arms), each from its unit's row alone.

        `allowed` is a mask of that shape or None. Scores of barred arms are ignored.
        """


@codec.registered("SoftmaxPolicy")
@dataclass(frozen=True)
class SoftmaxPolicy:
    """Scores `z' W_a z + x' slopes_a`; with one column, fixed arm shares.

    z is the leading columns of a unit's row x, or else `x @ columns`.
    """

    weights: Tensor  # (..., n_arms, width, width)
    columns: Tensor | None = None  # (..., n_columns, width)
    slopes: Tensor | None = None  # (..., n_arms, n_columns)

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        width = self.weights.shape[-1]
        rows = design[..., :width] if self.columns is None else design @ self.columns
        scores = quadratic_form(rows, self.weights)
        return scores if self.slopes is None else scores.add_(design @ self.slopes.mT)


@codec.registered("PolicyInBasis")
@dataclass(frozen=True)
class PolicyInBasis:
    """A policy that reads the columns of a belief's basis."""

    policy: Policy
    basis: Basis

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        def compute(rows: Tensor, mask: Tensor | None) -> Tensor:
            return self.policy.log_weights(self.basis(rows), mask)

        return by_row_blocks(compute, BASIS_BLOCK_WIDTH, design, allowed)


@codec.registered("MeasuringPolicy")
@dataclass(frozen=True)
class MeasuringPolicy:
    """A policy under which the two `kept` arms have at least their even share, for every unit.

    With q the inner policy's probabilities and m the number of arms that a unit may get, an arm
    has `c q_a`, and a kept arm `max(1 / m, c q_a)`, for the c at which these sum to one.
    """

    policy: Policy
    kept: Tensor  # (..., 2), long
    charges: Tensor | None = None  # (..., n_arms): what limits would take from the scores anyway

    def _raised(self, scores: Tensor, allowed: Tensor | None) -> Tensor:
        scores = scores if self.charges is None else scores - self.charges.unsqueeze(-2)
        # Arms come before units here, so that every step is vectorised.
        kept = self.kept.unsqueeze(-1).expand(*scores.shape[:-2], 2, scores.shape[-2])
        least = scores.new_full((2, 1), 1 / scores.shape[-1])
        if allowed is not None:
            scores, allowed = scores.where(allowed, -math.inf), allowed.expand_as(scores).mT
            least = allowed.gather(-2, kept) / allowed.sum(-2, keepdim=True).to(scores)
        scores = by_columns(scores).mT
        scores = scores - scores.amax(-2, keepdim=True)
        weights = exp_in_place(scores.clamp_min_(LEAST_SCORE).clone())
        total = weights.sum(-2, keepdim=True)
        # Raise one kept arm, the other or both: the smallest c of these is the one that fits.
        raised = scores.new_tensor([[1, 0], [0, 1], [1, 1]])
        rest = (1 - raised @ weights.gather(-2, kept).div_(total)).clamp_min_(1e-12)
        scale = ((1 - raised @ least) / rest).amin(-2, keepdim=True).clamp_(1e-12, 1)
        at_least = scores.add_(scale.div_(total).log_()).gather(-2, kept).maximum(least.log())
        return scores.scatter_(-2, kept, at_least).mT

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        scores = self.policy.log_weights(design, allowed)
        return by_row_blocks(self._raised, 2 * scores.shape[-1], scores, allowed, out=scores)


@dataclass(frozen=True)
class _EvenWhere:
    """For simulations side by side: a policy, or else equal shares in those marked `even`."""

    policy: Policy
    even: Tensor  # (...,), bool

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        return self.policy.log_weights(design, allowed).masked_fill(self.even[..., None, None], 0)


def in_basis(policy: Policy, belief: LinearBelief) -> Policy:
    return policy if belief.basis is None else PolicyInBasis(policy, belief.basis)


def fixed_policy(log_weights: Tensor) -> SoftmaxPolicy:
    """The same weights (..., n_arms) for every unit."""
    return SoftmaxPolicy(log_weights.clamp_min(LEAST_SCORE)[..., None, None])


def uniform_policy(n_arms: int, like: Tensor) -> SoftmaxPolicy:
    return fixed_policy(like.new_zeros(n_arms))


@dataclass(frozen=True)
class Plan:
    """An allocator's answer: the policy, what to report, and what to keep for the next batch.

    Attributes:
        policy: Scores every arm for any person.
        diagnostics: Columns for the batch's row in `get_plans`.
        memory: Comes back as `NextBatch.memory`. If it is empty, the last one still holds.
    """

    policy: Policy
    diagnostics: dict[str, float | int | str] = field(default_factory=dict)
    memory: dict[str, Tensor] = field(default_factory=dict)


def default_floor(batch_number: int, earn: float = 0.0) -> float:
    """The share of batch 1, 2, ... that is assigned evenly, so that no probability is zero.

    It fades as the run goes on, and is far lower where outcomes earned in the run count.
    """
    return (1 - earn) * 0.1 / batch_number**0.5 + earn * 0.01 / batch_number


def with_floor(log_weights: Tensor, floor: float) -> Tensor:
    """Probabilities (..., n_units, n_arms) where no other limit applies."""
    return row_softmax(log_weights).mul_(1 - floor).add_(floor / log_weights.shape[-1])


@dataclass(frozen=True)
class PlanningSample:
    """A sample of this batch's units, then of those forecast for later, in the belief's basis."""

    design: Tensor  # (..., n_rows, n_columns)
    units_now: Tensor  # (..., n_rows): how many of this batch's units a row stands for
    units_later: Tensor  # (..., n_rows): the same for all later batches
    decision: FinalChoice  # for goal "best_arm", one target: the population's mean
    goal: Goal = "policy"
    floor: float = 0.0
    feasible: FeasibleSet | None = None  # includes the floor
    pending: Tensor | None = None  # (..., n_arms, n_columns, n_columns)


def steady_sample(
    design: Tensor,
    batches_left: int,
    *,
    batch_size: float | None = None,
    goal: Goal = "policy",
    floor: float = 0.0,
) -> PlanningSample:
    """A batch (..., n_units, n_columns) that later ones, and the target population, resemble.

    `batches_left` counts this one. `batch_size` is given where `design` is only a sample.
    """
    sample = design[..., : PLANNING_UNITS if design.shape[-1] > 1 else 1, :]
    now = torch.full_like(sample[..., 0], (batch_size or design.shape[-2]) / sample.shape[-2])
    targets = sample[..., :PLANNING_TARGETS, :]
    if goal == "best_arm":
        targets = design.mean(-2, keepdim=True)
    return PlanningSample(sample, now, now * (batches_left - 1), FinalChoice(targets), goal, floor)


def _no_rows() -> Observations:
    raise NotImplementedError("This batch was made from a belief alone.")


@dataclass(frozen=True, kw_only=True)
class NextBatch:
    """The batch to plan, and what is known before it. Larger outcomes are better.

    `belief`, `sample` and `observations` are worked out when they are first read.

    Attributes:
        live: The arms in use, (n_arms,).
        n_units: The size of the whole batch.
        batches_left: Counting this one; None without a horizon.
        informed: Whether any outcome or prior tells the arms apart yet.
        known: The objective's given part, such as a cost, (n_arms, n_columns) on the design.
        memory: What the allocator last asked to keep.
        reports: The diagnostics of earlier plans, each with the label of its batch's rows.
        control: The status quo's position, unless `control_share` has settled its share.
    """

    live: Tensor
    n_units: float
    batches_left: int | None
    known: Tensor
    fit: Callable[[], LinearBelief]
    draw_sample: Callable[[LinearBelief], PlanningSample]
    read: Callable[[], Observations] = _no_rows
    informed: bool = True
    model: OutcomeModel | None = None
    memory: Mapping[str, Tensor] = field(default_factory=dict)
    reports: Sequence[tuple[int, Mapping[str, Any]]] = ()
    control: int | None = None

    @classmethod
    def of(cls, belief: LinearBelief, sample: PlanningSample) -> "NextBatch":
        """A batch without an experiment, such as one of many simulated side by side."""
        now, later = (
            float(units.sum(-1).mean()) for units in (sample.units_now, sample.units_later)
        )
        known = sample.design.new_zeros(belief.posterior.mean.shape[-2:])
        return cls(
            live=torch.ones(len(known), dtype=torch.bool),
            n_units=now,
            batches_left=1 + round(later / now),
            known=known,
            fit=lambda: belief,
            draw_sample=lambda _: sample,
        )

    @cached_property
    def belief(self) -> LinearBelief:
        """The model's belief of the objective, in a form that a policy may hold."""
        return self.fit()

    @cached_property
    def sample(self) -> PlanningSample:
        return self.draw_sample(self.belief)

    @cached_property
    def observations(self) -> Observations:
        """The outcomes of the objective, less its `known` part."""
        return self.read()

    def even_plan(self, **diagnostics: float | str) -> Plan:
        """Equal shares for everyone, as far as the limits allow."""
        return Plan(uniform_policy(len(self.live), self.known), diagnostics)

    def foregone(self) -> Plan | None:
        """The even plan if there is nothing to plan on, or nothing to decide."""
        if not self.informed:
            return self.even_plan(stop_reason="no evidence yet")
        offset, best_k = self.sample.decision.offset, self.sample.decision.best_k
        choices = len(self.live) if offset is None else offset.isfinite().sum(-1).max()
        return self.even_plan(stop_reason="no choice") if choices <= best_k else None

    def even_where(self, even: Tensor, plan: Plan) -> Plan:
        """`plan`, or the even plan where planning gains next to nothing; `even` is (...,)."""
        if even.all():
            return self.even_plan(**plan.diagnostics | {"stop_reason": "next to nothing to gain"})
        return replace(plan, policy=_EvenWhere(plan.policy, even)) if even.any() else plan

    def measuring(
        self, plan: Plan, charges: Tensor | None = None, contenders: Contenders | None = None
    ) -> Plan:
        """`plan`, with at least an even share for the status quo and for the leading other arm.

        The variance of a lift is the sum of one over each arm's share, so the winner's is then
        measured at least as tightly as by an even split. Limits are applied afterwards, and win.
        """
        if self.control is None:
            return plan
        if contenders is None:
            leader = self.sample.decision.leader(self.belief.posterior, besides=self.control)
        else:
            leader = contenders.leader(besides=self.control)
        kept = torch.stack([torch.full_like(leader, self.control), leader], -1)
        return replace(plan, policy=MeasuringPolicy(plan.policy, kept, charges))


@codec.registered("Uniform")
@dataclass(frozen=True)
class Uniform:
    """Equal shares, whatever the data."""

    def plan(self, batch: NextBatch, generator: torch.Generator) -> Plan:
        return batch.even_plan()
