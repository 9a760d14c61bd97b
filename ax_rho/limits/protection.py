"""The terms on which a batch is assigned: protected by its guardrails, or as a pilot."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.experiment.people import People
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.limits.budgets import Budget, HardLimits, harden
from ax_rho.limits.guardrails import guardrails_for, shown_unsafe, unreachable
from ax_rho.limits.projection import FeasibleSet, Guardrail, InfeasibleLimits, MeanLimit
from ax_rho.limits.shares import Floor, feasible_set, floored, share_limits


@dataclass(frozen=True)
class BatchLimits:
    rows: People  # the batch with barred arms marked; one row if its units are all alike
    reserve: Floor
    hard: HardLimits
    shares: list[MeanLimit]
    guardrails: list[Guardrail]
    even: Tensor  # (n_arms,): the most even shares on these terms
    unprotected_share: float = 0.0

    def feasible(self) -> FeasibleSet:
        limits = [*self.hard.limits, *self.shares]
        return feasible_set(self.rows, self.reserve, limits, self.guardrails)


def _limits_with(
    snapshot: Snapshot,
    people: People,
    budgets: list[Budget],
    floor: float,
    guardrails: list[Guardrail],
    control_share: float | None,
    rounded: bool,
) -> BatchLimits:
    n_units = float(people.size.sum())
    allowances = [budget.allowance(n_units) for budget in budgets]
    # A guardrail holds for the drawn arms too, so the draw is balanced on its means.
    design = people.design[0] if people.alike else people.design
    means = [guardrail.belief.predict(design) for guardrail in guardrails]
    hard = harden(budgets, allowances, people, means, rounded=rounded)
    guardrails = [
        replace(g, slack=slack) for g, slack in zip(guardrails, hard.extra_slack, strict=True)
    ]
    rows = replace(people, allowed=hard.allowed)
    if not rows.allowed.any(-1).all():
        names = "; ".join(budget.name for budget in budgets)
        raise InfeasibleLimits(f"These limits leave no arm for so small a batch: {names}.")
    rows = rows.take(torch.arange(1), n_units) if rows.alike else rows
    shares = share_limits(snapshot, rows)
    empty = torch.zeros(len(snapshot.arms), dtype=torch.float64)
    reserve = Floor(empty, snapshot.arms.status_quo or 0, control_share)
    limits = [*hard.limits, *shares]
    if limits or guardrails or control_share is not None:
        reserve, even = floored(rows, reserve, limits, guardrails, floor)
    else:
        offered = torch.atleast_2d(rows.allowed).any(0).double()
        even = offered / offered.sum()
        reserve = replace(reserve, floor=floor * even.cpu())
    return BatchLimits(rows, reserve, hard, shares, guardrails, even)


def batch_limits(
    snapshot: Snapshot, people: People, budgets: list[Budget], floor: float, *, rounded: bool = True
) -> BatchLimits:
    """Protect the batch if that leaves room to learn; otherwise expose only the pilot share.

    `rounded` is False where no units are drawn, so that limits hold for the shares alone.
    """
    settings, control = snapshot.settings, snapshot.arms.status_quo

    def limits_with(
        people: People, guardrails: list[Guardrail], control_share: float | None
    ) -> BatchLimits:
        return _limits_with(snapshot, people, budgets, floor, guardrails, control_share, rounded)

    if all(constraint.known for constraint in snapshot.goals.constraints):
        return limits_with(people, [], settings.control_share)
    if not settings.protect:
        return replace(limits_with(people, [], settings.control_share), unprotected_share=1.0)

    found = guardrails_for(snapshot, people)
    guardrails = [guardrail for guardrail in found if guardrail is not None]
    offered = torch.atleast_2d(people.allowed).any(0)
    in_doubt = offered & ~shown_unsafe(guardrails, offered)
    has_haven = control is not None and bool(in_doubt[control])
    explorers = in_doubt.clone()
    if has_haven:
        explorers[control] = False
    protected = None
    if len(guardrails) == len(found):
        with suppress(InfeasibleLimits):
            protected = limits_with(people, guardrails, settings.control_share)
    explored = float(protected.even[explorers].sum()) if protected else 0.0
    # Arms still in doubt are owed their part of the pilot, as far as other limits afford one.
    owed_part = has_haven * float(explorers.sum()) / float(offered.sum())
    if protected and explored >= owed_part * settings.pilot_share:
        return protected
    if not in_doubt.any():
        raise unreachable(guardrails, offered)

    allowed = people.allowed & in_doubt
    people = people.limited_to(allowed.where(allowed.any(-1, keepdim=True), people.allowed))
    if control is None or not has_haven:
        return replace(limits_with(people, [], settings.control_share), unprotected_share=1.0)
    staying = max(1 - settings.pilot_share, settings.control_share or 0)
    try:
        pilot = limits_with(people, [], staying or None)
    except InfeasibleLimits as error:
        kept = float(limits_with(people, [], settings.control_share).even[control])
        if kept < staying:
            raise InfeasibleLimits(
                f"A guardrail's pilot_share of {settings.pilot_share:g} leaves too few units "
                f"to explore; raise it. {error}"
            ) from None
        pilot = limits_with(
            people, [], kept + (1 - kept) / 100
        )  # A budget affords only a part of it.
    exposed = 1 - float(pilot.even[control])
    if protected and explored >= owed_part * exposed:
        return protected
    return replace(pilot, unprotected_share=exposed)
