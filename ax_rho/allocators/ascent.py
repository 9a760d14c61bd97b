"""Mirror ascent on RHO's objective, for one problem or for many side by side."""

import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ax_rho.allocators.interface import with_floor
from ax_rho.allocators.joint import JointLookahead
from ax_rho.allocators.lookahead import Lookahead
from ax_rho.limits.projection import FeasibleSet
from ax_rho.limits.stacked import StackedLimits
from ax_rho.linalg import RepeatedRows, narrowed

# A step's length is the spread of the change that it makes in the log probabilities.
FIRST_STEP = 0.8
GROWTH, RETREAT = 2.5, 0.3
PROJECTION_TOLERANCE = 1e-5
RESTART_ARMS = 8
# Of problems solved together, the finished ones are set aside once this share is left.
STILL_ACTIVE = 0.8


class PlanningProblem:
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
        lookahead: Lookahead | JointLookahead,
        feasible: FeasibleSet | None,
        floor: float,
        earnings_weight: float,
        least_gain: Tensor,
    ) -> None:
        self.least_gain = least_gain  # A move that promises less is not worth its time.
        self.design = RepeatedRows(design, means.shape[-1])
        self.units, self.lookahead = units[..., None], lookahead
        self.feasible, self.floor = feasible, floor
        self.precision = noise_variance.reciprocal()[..., None, None]
        self.learning = 1 - earnings_weight
        self.share = self.units / self.units.sum(-2, keepdim=True)
        self.means, self.earnings_weight = means, earnings_weight
        self.earnings = means * (earnings_weight * self.share)
        self.n_scores = means.shape[-2:].numel()
        self.form_shape = means.shape[-1], design.shape[-1], design.shape[-1]

    def narrowed(self, rows: Tensor) -> Self:
        axes = dict(units=2, share=2, means=2, earnings=2, precision=3, least_gain=0)
        part = narrowed(self, rows, axes)
        assert isinstance(self.lookahead, Lookahead)  # Only those are solved side by side.
        part.design, part.lookahead = self.design.narrowed(rows), self.lookahead.narrowed(rows)
        if isinstance(self.feasible, StackedLimits):
            part.feasible = self.feasible.narrowed(rows)
        return part

    def no_form(self) -> Tensor:
        return self.means.new_zeros(*self.means.shape[:-2], *self.form_shape)

    def vector(self, form: Tensor, on_means: float = 0.0) -> Tensor:
        scores = self.design.quadratic_form(form).add_(self.means, alpha=on_means).flatten(-2)
        return torch.cat([scores, form.flatten(-3), torch.full_like(scores[..., :1], on_means)], -1)

    def scores(self, vector: Tensor) -> Tensor:
        return vector[..., : self.n_scores].unflatten(-1, self.means.shape[-2:])

    def form(self, vector: Tensor) -> Tensor:
        return vector[..., self.n_scores : -1].unflatten(-1, self.form_shape)

    def move_to(self, policy: Tensor) -> None:
        if self.feasible is None:
            self.probabilities = with_floor(self.scores(policy), self.floor)
        else:
            self.probabilities = self.feasible.project(self.scores(policy), PROJECTION_TOLERANCE)

    def evaluate(self, policy: Tensor) -> Tensor:
        """Move to `policy`, and return the softened objective there."""
        self.move_to(policy)
        gram = self.design.weighted_gram(self.probabilities * self.units)
        self.outlook: Any = self.lookahead(gram * self.precision)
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
        form = self.no_form()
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
    problem: PlanningProblem,
    gradient: Tensor,
    last_move: Tensor,
    last_gradient: Tensor,
    reach: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """A one-pair quasi-Newton move of length at most `reach`: the move, length and linear gain.

    Plain mirror steps zigzag: an arm's total share is stiff, while who gets it is slack. With
    gradient g, last move s and the fall y in the gradient over that move, BFGS gives

        move = (s.y / y.y) (g - (g.s / s.y) y) + (2 g.s / s.y - g.y / y.y) s,

    in the inner product of `PlanningProblem.products`. Without curvature (s.y <= 0) it is along g.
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


class Climb(NamedTuple):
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


def _tried(problem: PlanningProblem, at: Climb, tolerance: float) -> Climb:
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
    goes_on = (small_moves < 2) & (new.promise >= problem.least_gain)
    return new._replace(small_moves=small_moves, active=at.active & goes_on)


def _either(condition: Tensor, first: Climb, second: Climb) -> Climb:
    if condition.all():
        return first
    shaped = (condition[..., None] if a.dim() > condition.dim() else condition for a in first)
    return Climb(*map(torch.where, shaped, first, second))


def _continued(problem: PlanningProblem, at: Climb, max_steps: int, tolerance: float) -> Climb:
    for steps_left in range(max_steps, 0, -1):
        if not at.active.any():
            break
        if at.active.dim() == 1 and at.active.sum() <= STILL_ACTIVE * len(at.active):
            rows = at.active.nonzero()[:, 0]
            part = Climb(*(field[rows] for field in at))
            part = _continued(problem.narrowed(rows), part, steps_left, tolerance)
            return Climb(*(a.index_copy(0, rows, b) for a, b in zip(at, part, strict=True)))
        at = _tried(problem, at, tolerance)
    return at


def _ascend(
    problem: PlanningProblem,
    policy: Tensor,
    best: Tensor,
    start: Tensor,
    max_steps: int,
    tolerance: float,
) -> Climb:
    """Climb from `policy`, where the problem stands with objective `best`, by rising moves only."""
    gradient, none = problem.gradient(), torch.zeros_like(best, dtype=torch.long)
    first = _next_move(problem, gradient, policy, gradient, torch.full_like(best, FIRST_STEP))
    at = Climb(policy, best, start, problem.value(), gradient, *first, none, none, first[2] > 0)
    return _continued(problem, at, max_steps, tolerance)


def best_climb(problem: PlanningProblem, max_steps: int, tolerance: float) -> tuple[Climb, Tensor]:
    """The climb from the most even plan, or from a second start; and the even plan's value."""
    policy = problem.vector(problem.no_form())
    start = problem.evaluate(policy)
    uniform_value, limits = problem.value(), copy.copy(problem.feasible)
    climb = _ascend(problem, policy, start, start, max_steps, tolerance)
    if problem.lookahead.restarts and 2 < problem.means.shape[-1] <= RESTART_ARMS:
        # Information is worth little until there is enough of it to change the decision, so
        # giving up on a small arm can beat the local optimum that keeps it.
        problem.feasible = limits  # Its prices then owe nothing to how long others climbed.
        problem.move_to(climb.policy)
        restart = climb.policy + problem.giving_up_smallest_arm()
        other = _ascend(problem, restart, problem.evaluate(restart), start, max_steps, tolerance)
        climb = _either(other.best > climb.best, other, climb)
    return climb, uniform_value
