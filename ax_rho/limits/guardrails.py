"""Guardrails: constraints on learned metrics, which hold with a stated probability.

Each is bounded twice, by the outcome model and by the logged probabilities, and both must agree.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Constraint, Target
from ax_rho.data.observations import PAST
from ax_rho.data.people import People
from ax_rho.data.population import mean_context, target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.inference.exposure import Rule, estimate_exposure
from ax_rho.limits.logged_bound import LoggedBound, logged_bound
from ax_rho.limits.projection import CUT_MARGIN, ChanceLimit, InfeasibleLimits, MeanLimit
from ax_rho.linalg import by_row_blocks
from ax_rho.models.belief import LinearBelief
from ax_rho.models.fitting import linear_belief

MOST_RISK_SHARES = 10
MOST_EXPANDED = 1 << 23  # numbers of a design in a basis that are held at once
# A plan that the log rejects is made again under the log's bound, which moves its people and so
# calls for a new check. So that this ends, ever more of the safest arm's room is held back.
HELD_BACK = (0.01, 0.05, 0.12, 0.25, 0.5, 0.8, 0.95)
# Other limits may put that arm out of reach. What is held back is then cut by each of these.
EASINGS = (0.25, 0.1, 0.0)


@dataclass(frozen=True)
class Guardrail:
    """The model's bound: `sign * (mean - ratio * baseline arm's mean) + sigmas * sd <= bound`."""

    name: str
    belief: LinearBelief
    context: Tensor  # the population's mean in the belief's basis
    sign: float
    bound: float
    sigmas: float
    baseline: int = 0
    ratio: float = 0.0
    slack: float = 0.0
    target: Target = ()

    def columns(self, design: Tensor) -> Tensor:
        """The design in the belief's basis, unless that would take too much memory."""
        return design if len(design) * len(self.context) > MOST_EXPANDED else self._expanded(design)

    def _expanded(self, design: Tensor) -> Tensor:
        return design if design.shape[-1] == len(self.context) else self.belief.columns(design)

    def _exposure(self, design: Tensor, weight: Tensor, probabilities: Tensor) -> Tensor:
        """The weights (n_arms, n_columns) on the coefficients that give the batch's mean."""
        size = max(1, MOST_EXPANDED // len(self.context))
        blocks = zip(*(t.split(size) for t in (design, weight, probabilities)), strict=True)
        return torch.stack([(p.T * w) @ self._expanded(x) for x, w, p in blocks]).sum(0)

    def _at(self, exposure: Tensor) -> tuple[float, float, float, Tensor]:
        """The excess, its sd, the part of its variance that is drift, and the sd's gradient."""
        contrast, fitted = exposure.clone(), self.belief.posterior
        contrast[self.baseline] -= self.ratio * exposure.sum(0)
        pull, drift = (
            fitted.times_covariance(contrast),
            (1 - self.ratio) ** 2 * fitted.batch_variance,
        )
        sd = ((contrast * pull).sum() + drift).clamp_min(1e-300).sqrt()
        most = self.sign * (contrast * fitted.mean).sum() + self.sigmas * sd
        return float(most) + self.slack - self.bound, float(sd), float(drift), pull / sd

    def excess(self, design: Tensor, weight: Tensor, probabilities: Tensor) -> float:
        return self._at(self._exposure(design, weight, probabilities))[0]

    def cut(self, design: Tensor, weight: Tensor, probabilities: Tensor) -> MeanLimit | None:
        exposure = self._exposure(design, weight, probabilities)
        excess, sd, drift, gradient = self._at(exposure)
        if excess <= 0:
            return None
        coefficients = self.sign * self.belief.posterior.mean + self.sigmas * gradient
        baseline = self.ratio * float(exposure.sum(0) @ coefficients[self.baseline])
        return MeanLimit(
            self.name,
            by_row_blocks(lambda x: self._expanded(x) @ coefficients.T, len(self.context), design),
            self.bound + baseline - self.sigmas * (drift / sd + CUT_MARGIN * sd),
            slack=self.slack,
            coefficients=coefficients,
            basis=self.belief.basis,
        )

    def by_arm(self) -> tuple[Tensor, Tensor]:
        at = self.belief.posterior.at(self.context)
        mean, own, shared = at.mean[:, 0], at.own[:, 0, 0], at.shared[:, 0]
        own_variance = own**2 + (self.ratio * own[self.baseline]) ** 2
        own_variance[self.baseline] = ((1 - self.ratio) * own[self.baseline]) ** 2
        variance = own_variance + (shared - self.ratio * shared[self.baseline]).square().sum(-1)
        excess = self.sign * (mean - self.ratio * mean[self.baseline]) - self.bound
        return excess - self.sigmas * variance.sqrt(), excess + self.sigmas * variance.sqrt()


def guardrail_for(
    snapshot: Snapshot, constraint: Constraint, people: People, mean_row: Tensor | None = None
) -> Guardrail | None:
    """The model's bound for a population; None until there is evidence.

    `mean_row` is the population's mean design row, where `people` are only a sample of it.
    """
    if not evidence_of(snapshot, constraint.target).exists:
        return None
    belief = linear_belief(evidence_of(snapshot, constraint.target), cautious=True)
    mean_row = people.mean(people.design) if mean_row is None else mean_row
    context = belief.context(mean_row, people.design, people.size)
    control = snapshot.arms.status_quo or 0
    # A plan leans on whichever arms had lucky data, so the risk is shared out among them.
    risk = (1 - snapshot.settings.confidence) / min(max(len(snapshot.arms), 2), MOST_RISK_SHARES)
    return Guardrail(
        name=constraint.name,
        belief=belief,
        context=context,
        sign=constraint.sign,
        bound=constraint.sign * constraint.value,
        sigmas=-float(ndtri(risk)),
        baseline=control,
        ratio=constraint.ratio(float(belief.arm_means(context)[0][control])),
        target=constraint.target,
    )


def guardrails_for(
    snapshot: Snapshot, people: People, mean_row: Tensor | None = None
) -> tuple[list[Guardrail], bool]:
    """The model's bounds for the guardrails that have evidence, and whether all of them have."""
    learned = (constraint for constraint in snapshot.goals.constraints if not constraint.known)
    found = [guardrail_for(snapshot, constraint, people, mean_row) for constraint in learned]
    return [guardrail for guardrail in found if guardrail is not None], None not in found


def logged_bounds(
    snapshot: Snapshot,
    guardrails: Sequence[Guardrail],
    plan: tuple[Rule, Tensor] | None = None,
    context: Tensor | None = None,
    *,
    advice: bool = False,
) -> list[LoggedBound] | None:
    """The log's bound for each guardrail; None if it has nothing to say of one of them.

    Args:
        snapshot: The experiment.
        guardrails: From `guardrails_for`.
        plan: A rule, and the arms' shares under it. By default, plans that treat all people alike.
        context: The mean design row of the people at hand; by default the target population's.
        advice: Whether the bounds are for a recommendation, and not for a batch.
    """
    mean_row = mean_context(snapshot) if context is None else context

    def bound_for(guardrail: Guardrail) -> LoggedBound | None:
        estimate = partial(estimate_exposure, snapshot, guardrail.target, mean_row, plan)
        if plan is None and context is None:
            key = evidence_key(snapshot, [guardrail])
            exposure = snapshot.cache.get(("arms exposure", guardrail.target), key, estimate)
        else:
            exposure = estimate()
        if exposure is None:
            return None
        return logged_bound(
            guardrail.name,
            exposure,
            float(ndtr(-guardrail.sigmas)),
            sign=guardrail.sign,
            bound=guardrail.bound,
            control=snapshot.arms.status_quo,
            multiple=guardrail.ratio,
            drift_risk=1 - snapshot.settings.confidence,
            advice=advice,
        )

    found = [bound for bound in map(bound_for, guardrails) if bound is not None]
    return found if len(found) == len(guardrails) else None


def evidence_key(snapshot: Snapshot, guardrails: Sequence[Guardrail]) -> tuple:
    """Changes whenever the log's bounds for the target population would."""
    rows = [evidence_of(snapshot, guardrail.target).batches for guardrail in guardrails]
    return (
        [[(batch.label, batch.version) for batch in found if batch.label > PAST] for found in rows],
        [(guardrail.name, guardrail.target) for guardrail in guardrails],
        # Batches without outcomes matter too: they show which people have returned.
        [(batch.index, batch.n_units) for batch in snapshot.batches],
        mean_context(snapshot).tolist(),
        (snapshot.strategy, snapshot.encoding, snapshot.arms.parameters, snapshot.arms.status_quo),
    )


def until_confirmed(
    snapshot: Snapshot,
    guardrails: Sequence[Guardrail],
    people: People,
    solve: Callable[[Sequence[LoggedBound]], tuple[Tensor, Rule]],
    *,
    advice: bool = False,
) -> list[LoggedBound]:
    """Call `solve` until the log agrees that its answer keeps the guardrails.

    A plan may single out the very people whom an arm harms, so what is checked is the plan's own
    rule, applied to the logged units.

    Args:
        snapshot: The experiment.
        guardrails: The model's bounds, which `solve` keeps by itself.
        people: Those whom the plan is for.
        solve: From the log's bounds so far to the people's probabilities within them, and the rule
            that gives those.
        advice: Whether the answer is a recommendation.

    Returns:
        The log's bounds for the last answer.

    Raises:
        InfeasibleLimits: If no answer is confirmed.
    """
    names = "; ".join(guardrail.name for guardrail in guardrails)
    weight = people.size / people.size.sum()
    kept: list[LoggedBound] = []
    found = logged_bounds(snapshot, guardrails, advice=advice) if people.alike else None
    if found is not None and not any(bound.pooled.any() for bound in found):
        solve(found)
        return found
    open_to_all = torch.atleast_2d(people.allowed).all(0).cpu()
    for held in HELD_BACK:
        probabilities, rule = _solve_or_ease(solve, kept)
        plan = rule, weight @ probabilities
        found = logged_bounds(snapshot, guardrails, plan, weight @ people.design, advice=advice)
        if found is None:
            raise InfeasibleLimits(f"No outcome of this experiment bears on {names} yet.")
        excess = [bound.excess(people.design, weight, probabilities) for bound in found]
        if max(excess) <= 0:
            return found
        for bound in (bound for bound, over in zip(found, excess, strict=True) if over > 0):
            most = bound.by_arm()[1]
            room = -float((most[open_to_all] if open_to_all.any() else most).min())
            kept.append(replace(bound, slack=held * max(room, 0)))
    raise InfeasibleLimits(f"The outcomes so far do not confirm that any plan meets {names}.")


def _solve_or_ease(
    solve: Callable[[Sequence[LoggedBound]], tuple[Tensor, Rule]], kept: list[LoggedBound]
) -> tuple[Tensor, Rule]:
    """`solve(kept)`. If the room held back leaves no answer, `kept` is changed to hold less."""
    for factor in EASINGS if any(bound.slack for bound in kept) else ():
        with suppress(InfeasibleLimits):
            return solve(kept)
        kept[:] = [replace(bound, slack=factor * bound.slack) for bound in kept]
    return solve(kept)


def shown_unsafe(bounds: Sequence[ChanceLimit], offered: Tensor) -> Tensor:
    """Those `offered` (n_arms,) that break some guardrail, as surely as a batch must keep it."""
    unsafe = torch.zeros_like(offered)
    for bound in bounds:
        unsafe |= (bound.by_arm()[0] > 0).to(unsafe)
    return unsafe & offered


def shown_safe(snapshot: Snapshot, candidates: Tensor) -> Tensor:
    """Those `candidates` (n_arms,) that keep the guardrails if the target population gets them.

    If none does, the status quo stands in: nothing is shown to be safe, so nothing should change.

    Raises:
        InfeasibleLimits: If there is evidence on a guardrail, and still no arm to name.
    """
    if all(constraint.known for constraint in snapshot.goals.constraints):
        return candidates
    people, _ = target_population(snapshot, None, costs=False)
    guardrails, complete = guardrails_for(snapshot, people, mean_context(snapshot))
    logged = logged_bounds(snapshot, guardrails, advice=True) if complete else None
    safe = candidates & (logged is not None)
    for bound in (*guardrails, *(logged or ())):
        safe &= (bound.by_arm()[1] <= 0).to(safe)
    if (control := snapshot.arms.status_quo) is not None and not safe.any():
        safe[control] = candidates[control]
    if logged and candidates.any() and not safe.any():
        raise unreachable(guardrails, candidates, logged)
    return safe


def unreachable(
    guardrails: Sequence[Guardrail], live: Tensor, logged: Sequence[LoggedBound] = ()
) -> InfeasibleLimits:
    """The error for guardrails that no arm can be trusted to keep, with bounds that one can."""
    remedies = []
    for position, guardrail in enumerate(guardrails):
        most = guardrail.by_arm()[1]
        if logged:
            most = most.maximum(logged[position].by_arm()[1].to(most))
        nearest = guardrail.sign * (guardrail.bound + float(most[live].min()))
        net = " above that multiple of the baseline" if guardrail.ratio else ""
        remedies.append(f"{guardrail.name} is {nearest:.4g}{net}")
    return InfeasibleLimits(
        f"On the data so far, no arm meets {'; '.join(g.name for g in guardrails)}. "
        f"The nearest feasible bound for {', and for '.join(remedies)}."
    )
