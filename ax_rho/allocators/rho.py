"""Residual Horizon Optimization (Che, Wang and Namkoong), solved by mirror ascent.

The gradient in a unit's probability of arm a is a quadratic form in its features, so ascent
from uniform keeps the plan a softmax of one: a small policy that applies to any unit.
"""

import copy
import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ax_rho.allocators.base import (
    NEGLIGIBLE_GAIN,
    NextBatch,
    Plan,
    SoftmaxPolicy,
    in_basis,
    with_floor,
)
from ax_rho.allocators.few_columns import in_few_columns
from ax_rho.allocators.lookahead import Decision, Lookahead
from ax_rho.core.linalg import narrowed, quadratic_form, weighted_gram
from ax_rho.core.posterior import Posterior
from ax_rho.errors import InputError
from ax_rho.limits.projection import FeasibleSet
from ax_rho.limits.stacked import StackedLimits
from ax_rho.tables import codec

STOP_REASONS = ("step limit", "converged", "no better plan than uniform")
# A step's length is the spread of the change that it makes in the log probabilities.
FIRST_STEP = 0.8
GROWTH, RETREAT = 2.5, 0.3
PROJECTION_TOLERANCE = 1e-5
RESTART_ARMS, RESTART_TARGETS = 8, 4
# Of problems solved together, the finished ones are set aside once this share is left.
STILL_ACTIVE = 0.8
# On a sample of targets, further steps would mostly fit that sample.
TOLERANCE, TOLERANCE_ON_SAMPLE = 0.003, 0.02
# Planning is exact up to this many arms times columns squared. Beyond it, it is done in a few
# mixtures of the columns: this many, or fewer to keep that product within the last figure.
EXACT_SIZE, PLANNING_COLUMNS, PLANNING_SIZE = 20_000, 32, 1_000_000


@dataclass(frozen=True)
class Solution:
    policy: SoftmaxPolicy
    value: Tensor  # (...,): the objective; with no earnings, the final decision's mean outcome
    uniform_value: Tensor  # (...,): the same for the most even plan that the limits allow
    steps: Tensor  # (...,): accepted
    stop: Tensor  # (...,): index into STOP_REASONS
    margin_sd: Tensor  # (...,): the standard error of the decision's closest margin, as of now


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


class _Problem:
    """The planning objective as a function of a policy.

    A policy, or a change in one, is a flat vector: its scores on the sampled units, then what
    gives them: a quadratic form, and a multiple of the units' expected outcomes.
    """

    def __init__(
        self,
        noise_variance: Tensor,
        design: Tensor,
        means: Tensor,
        units: Tensor,
        lookahead: Lookahead,
        feasible: FeasibleSet | None,
        floor: float,
        earnings_weight: float,
    ) -> None:
        self.design, self.units, self.lookahead = design, units[..., None], lookahead
        self.feasible, self.floor = feasible, floor
        self.precision = noise_variance.reciprocal()[..., None, None]
        self.learning = 1 - earnings_weight
        self.share = self.units / self.units.sum(-2, keepdim=True)
        self.means, self.earnings_weight = means, earnings_weight
        self.earnings = means * (earnings_weight * self.share)
        self.n_scores = means.shape[-2:].numel()

    def narrowed(self, rows: Tensor) -> Self:
        axes = dict(design=2, units=2, share=2, means=2, earnings=2, precision=3)
        part = narrowed(self, rows, axes)
        part.lookahead = self.lookahead.narrowed(rows)
        if isinstance(self.feasible, StackedLimits):
            part.feasible = self.feasible.narrowed(rows)
        return part

    def vector(self, form: Tensor, on_means: float = 0.0) -> Tensor:
        scores = quadratic_form(self.design, form).add_(self.means, alpha=on_means).flatten(-2)
        return torch.cat([scores, form.flatten(-3), torch.full_like(scores[..., :1], on_means)], -1)

    def scores(self, vector: Tensor) -> Tensor:
        return vector[..., : self.n_scores].unflatten(-1, self.means.shape[-2:])

    def form(self, vector: Tensor) -> Tensor:
        return vector[..., self.n_scores : -1].unflatten(-1, self.lookahead.own.shape[-3:])

    def move_to(self, policy: Tensor) -> None:
        if self.feasible is None:
            self.probabilities = with_floor(self.scores(policy), self.floor)
        else:
            self.probabilities = self.feasible.project(self.scores(policy), PROJECTION_TOLERANCE)

    def evaluate(self, policy: Tensor) -> Tensor:
        """Move to `policy`, and return the softened objective there."""
        self.move_to(policy)
        gram = weighted_gram(self.design, self.probabilities * self.units)
        self.outlook = self.lookahead(gram * self.precision)
        self.earned = (self.probabilities * self.earnings).sum((-2, -1))
        return self.learning * self.outlook.soft_gain + self.earned

    def value(self) -> Tensor:
        return self.learning * self.lookahead.value(self.outlook) + self.earned

    def gradient(self) -> Tensor:
        scale = self.learning * self.precision * self.units.sum(-2)[..., None, None]
        return self.vector(self.lookahead.gradient(self.outlook) * scale, self.earnings_weight)

    def giving_up_smallest_arm(self) -> Tensor:
        """A move that all but drops the least of the arms that are not yet at the floor."""
        shares = (self.free() * self.share).sum(-2)
        smallest = shares.where(shares > 0.02, 2.0).argmin(-1, keepdim=True)
        form = torch.zeros_like(self.lookahead.own)
        form[..., 0, 0] = torch.zeros_like(shares).scatter(-1, smallest, -7.0)
        return self.vector(form)

    def free(self) -> Tensor:
        """The probabilities that the policy can move."""
        n_arms = self.probabilities.shape[-1]
        reserved = self.floor / n_arms if self.feasible is None else self.feasible.reserved
        return (self.probabilities - reserved).clamp_min(0)

    def products(self, vectors: Tensor) -> Tensor:
        """Inner products (..., m, m) of vectors (..., m, size), by how far they move the plan.

        This is Fisher's metric: the mean over units of the covariance of two vectors' scores
        under the unit's probabilities, less the part that the limits' prices would undo.
        """
        free = self.free().unsqueeze(-3)
        scores = self.scores(vectors)
        n_vectors = scores.shape[-3]
        if self.feasible is not None:
            scores = torch.cat([scores, self.feasible.binding_values()], -3)
        mean = (free * scores).sum(-1, keepdim=True) / (free.sum(-1, keepdim=True) + 1e-300)
        moves = ((scores - mean) * (free * self.share.unsqueeze(-3)).sqrt()).flatten(-2)
        own, normals = moves[..., :n_vectors, :], moves[..., n_vectors:, :]
        products = own @ own.mT
        if normals.shape[-2]:
            # Prices undo a move across a binding limit. A little is kept: it may stop binding.
            normals = torch.nn.functional.normalize(normals, dim=-1, eps=1e-150)
            across = normals @ own.mT
            inverse = torch.linalg.pinv(normals @ normals.mT, hermitian=True, rtol=1e-8)
            products -= 0.999 * across.mT @ inverse @ across
        return products


def _next_move(
    problem: _Problem, gradient: Tensor, last_move: Tensor, last_gradient: Tensor, reach: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A one-pair quasi-Newton move of length at most `reach`: the move, length and linear gain.

    Plain mirror steps zigzag: an arm's total share is stiff, while who gets it is slack. With
    gradient g, last move s and the fall y in the gradient over that move, BFGS gives

        move = (s.y / y.y) (g - (g.s / s.y) y) + (2 g.s / s.y - g.y / y.y) s,

    in the inner product of `_Problem.products`. Without curvature (s.y <= 0) it is along g.
    """
    vectors = torch.stack([gradient, last_move, last_gradient - gradient], -2)
    products = problem.products(vectors)
    _, gs, gy, _, _, sy, _, _, yy = products.flatten(-2).unbind(-1)
    along = gs / sy
    scale = sy / yy
    mix = torch.stack([scale, 2 * along - gy / yy, -scale * along], -1)
    curved = (sy > 0) & (yy > 0)
    mix = torch.where(curved[..., None], mix, mix.new_tensor([1.0, 0.0, 0.0])).unsqueeze(-2)
    pulled = (mix @ products).squeeze(-2)
    length = (pulled * mix.squeeze(-2)).sum(-1).clamp_min(0).sqrt()
    # Equal gradients differ by rounding alone, which must not be scaled up into a step.
    rounding = 1e-9 * problem.scores(gradient).abs().amax((-2, -1)) + 1e-300
    factor = torch.where(curved, (reach / length).clamp_max(1), reach / length.maximum(rounding))
    return (mix @ vectors).squeeze(-2) * factor[..., None], length * factor, pulled[..., 0] * factor


class _Climb(NamedTuple):
    """Where the ascent stands. Each field has the problem's leading dimensions."""

    policy: Tensor
    best: Tensor  # the softened objective there
    start: Tensor  # the same for the uniform plan
    value: Tensor
    gradient: Tensor
    move: Tensor  # the next to try, with its length and linear gain
    length: Tensor
    promise: Tensor
    steps: Tensor  # accepted
    small_moves: Tensor  # in a row
    active: Tensor


def _tried(problem: _Problem, at: _Climb, tolerance: float) -> _Climb:
    """Take the next move if the objective rises, and shorten it otherwise."""
    policy = at.policy + at.move
    reached = problem.evaluate(policy)
    accepted = at.active & (reached > at.best)
    new = at._replace(
        move=RETREAT * at.move, length=RETREAT * at.length, promise=RETREAT * at.promise
    )
    if accepted.any():
        gradient = problem.gradient()
        move, length, promise = _next_move(
            problem, gradient, at.move, at.gradient, GROWTH * at.length
        )
        there = at._replace(
            policy=policy,
            best=reached,
            value=problem.value(),
            gradient=gradient,
            move=move,
            length=length,
            promise=promise,
            steps=at.steps + 1,
        )
        new = _either(accepted, there, new)
    small = (new.promise <= tolerance * (new.best - new.start)) | (new.length < 1e-3)
    small_moves = (at.small_moves + 1) * small
    return new._replace(small_moves=small_moves, active=at.active & (small_moves < 2))


def _either(condition: Tensor, first: _Climb, second: _Climb) -> _Climb:
    if condition.all():
        return first
    shaped = (condition[..., None] if a.dim() > condition.dim() else condition for a in first)
    return _Climb(*map(torch.where, shaped, first, second))


def _continued(problem: _Problem, at: _Climb, max_steps: int, tolerance: float) -> _Climb:
    for steps_left in range(max_steps, 0, -1):
        if not at.active.any():
            break
        if at.active.dim() == 1 and at.active.sum() <= STILL_ACTIVE * len(at.active):
            rows = at.active.nonzero()[:, 0]
            part = _Climb(*(field[rows] for field in at))
            part = _continued(problem.narrowed(rows), part, steps_left, tolerance)
            return _Climb(*(a.index_copy(0, rows, b) for a, b in zip(at, part, strict=True)))
        at = _tried(problem, at, tolerance)
    return at


def _ascend(
    problem: _Problem, policy: Tensor, best: Tensor, start: Tensor, max_steps: int, tolerance: float
) -> _Climb:
    """Climb from `policy`, where the problem stands with objective `best`, by rising moves only."""
    gradient, none = problem.gradient(), torch.zeros_like(best, dtype=torch.long)
    first = _next_move(problem, gradient, policy, gradient, torch.full_like(best, FIRST_STEP))
    at = _Climb(policy, best, start, problem.value(), gradient, *first, none, none, first[2] > 0)
    return _continued(problem, at, max_steps, tolerance)


def _best_climb(problem: _Problem, max_steps: int, tolerance: float) -> tuple[_Climb, Tensor]:
    """The climb from the most even plan, or from a second start; and the even plan's value."""
    policy = problem.vector(torch.zeros_like(problem.lookahead.own))
    start = problem.evaluate(policy)
    uniform_value, limits = problem.value(), copy.copy(problem.feasible)
    climb = _ascend(problem, policy, start, start, max_steps, tolerance)
    n_targets, n_arms = problem.lookahead.gaps.shape[-2:]
    if n_targets <= RESTART_TARGETS and 2 < n_arms <= RESTART_ARMS:
        # Information is worth little until there is enough of it to change the decision, so
        # giving up on a small arm can beat the local optimum that keeps it.
        problem.feasible = limits  # Its prices then owe nothing to how long others climbed.
        problem.move_to(climb.policy)
        restart = climb.policy + problem.giving_up_smallest_arm()
        other = _ascend(problem, restart, problem.evaluate(restart), start, max_steps, tolerance)
        climb = _either(other.best > climb.best, other, climb)
    return climb, uniform_value


@torch.inference_mode()  # Planning is many small steps, and this trims the overhead of each.
def solve(
    posterior: Posterior,
    design: Tensor,
    units: Tensor,
    decision: Decision,
    generator: torch.Generator,
    *,
    floor: float = 0.0,
    feasible: FeasibleSet | None = None,
    pending: Tensor | None = None,
    earnings_weight: float = 0.0,
    max_steps: int = 40,
    tolerance: float | None = None,
) -> Solution:
    """The fixed allocation of the coming units that most improves `decision`.

    Args:
        design: Sampled units, (..., n_units, n_columns).
        units: How many coming units each row stands for, (..., n_units).
        floor: The share assigned evenly, where there is no `feasible` set.
        feasible: Limits on the sampled units; with a leading axis, `StackedLimits`.
        pending: Gram matrices of units whose outcomes are on their way, (..., n_arms, p, p).
        earnings_weight: Weight of the planned units' own mean outcome.
        tolerance: Stop after two moves that promise less than this share of the gain so far.
    """
    n_arms, n_columns = posterior.mean.shape[-2:]
    average = posterior.mean.mean(-2, keepdim=True)  # Left in, it would cost the scores digits.
    advantage, columns = posterior.mean - average, None
    means = design @ advantage.mT
    earned_anyway = ((design @ average.mT)[..., 0] * units).sum(-1) / units.sum(-1)
    width = min(PLANNING_COLUMNS, math.isqrt(PLANNING_SIZE // n_arms))
    if n_arms * n_columns**2 > EXACT_SIZE and n_columns > 1.25 * width:
        columns, posterior, decision = in_few_columns(posterior, design, decision, width)
        design = design @ columns
        if pending is not None:
            pending = columns.mT.unsqueeze(-3) @ pending @ columns.unsqueeze(-3)
    noise = posterior.noise_variance
    pending = None if pending is None else pending / noise[..., None, None]
    lookahead = Lookahead(posterior, decision, generator, pending)
    if tolerance is None:
        tolerance = TOLERANCE if lookahead.n_groups == 1 else TOLERANCE_ON_SAMPLE
    problem = _Problem(noise, design, means, units, lookahead, feasible, floor, earnings_weight)
    climb, uniform_value = _best_climb(problem, max_steps, tolerance)
    uniform = (climb.best <= climb.start) | (climb.value < uniform_value)
    policy = climb.policy * ~uniform[..., None]
    slopes = policy[..., -1, None, None] * advantage if earnings_weight else None
    return Solution(
        policy=SoftmaxPolicy(problem.form(policy), columns, slopes),
        value=climb.value.maximum(uniform_value) + earnings_weight * earned_anyway,
        uniform_value=uniform_value + earnings_weight * earned_anyway,
        steps=climb.steps * ~uniform,
        stop=torch.where(uniform, 2, (~climb.active).long()),
        margin_sd=decision.doubt(posterior)[0],
    )


@codec.registered("Rho")
@dataclass(frozen=True, kw_only=True)
class Rho:
    """Plans all remaining batches; with `myopic`, this one as if it were the last."""

    myopic: bool = False
    earn: float = 0.0
    max_steps: int = 40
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
        posterior, sample = batch.belief.posterior, batch.sample
        now, later = sample.units_now, sample.units_later
        sizes = [float(units.sum(-1).mean()) for units in (now, later)]
        noise = posterior.noise_variance / follow_up(*sizes, earn=self.earn)
        solution = solve(
            replace(posterior, noise_variance=noise),
            sample.design,
            now + self.later_share * later,
            sample.decision,
            generator,
            floor=sample.floor,
            feasible=sample.feasible,
            pending=sample.pending,
            earnings_weight=earnings_weight(*sizes, earn=self.earn),
            max_steps=self.max_steps,
        )
        plan = Plan(in_basis(solution.policy, batch.belief), _diagnostics(solution))
        if self.earn:
            return plan
        gain = solution.value - solution.uniform_value
        if self.myopic:  # Each later batch would gain about as much again.
            gain = gain * sum(sizes) / sizes[0]
        plan = batch.measuring(plan, _charges(solution.policy, batch))
        return batch.even_where(gain <= NEGLIGIBLE_GAIN * solution.margin_sd, plan)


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
