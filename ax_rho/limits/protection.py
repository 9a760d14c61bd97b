"""The terms on which a batch is assigned: protected by its guardrails, or as a pilot."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.experiment.people import People
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.limits import rules
from ax_rho.limits.budgets import Budget, HardLimits, harden
from ax_rho.limits.projection import FeasibleSet, Guardrail, InfeasibleLimits, MeanLimit
from ax_rho.limits.rules import Floor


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
        return rules.feasible_set(self.rows, self.reserve, limits, self.guardrails)


def _regime(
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
    means = [design @ guardrail.posterior.mean.T for guardrail in guardrails]
    hard = harden(budgets, allowances, people, means, rounded=rounded)
    guardrails = [
        replace(g, slack=slack) for g, slack in zip(guardrails, hard.extra_slack, strict=True)
    ]
    rows = replace(people, allowed=hard.allowed)
    if not rows.allowed.any(-1).all():
        names = "; ".join(budget.name for budget in budgets)
        raise InfeasibleLimits(f"These limits leave no arm for so small a batch: {names}.")
    rows = rows.take(torch.arange(1), n_units) if rows.alike else rows
    shares = rules.share_limits(snapshot, rows)
    empty = torch.zeros(len(snapshot.arms), dtype=torch.float64)
    reserve = Floor(empty, snapshot.arms.status_quo or 0, control_share)
    limits = [*hard.limits, *shares]
    if limits or guardrails or control_share is not None:
        reserve, even = rules.floored(rows, reserve, limits, guardrails, floor)
    else:
        offered = torch.atleast_2d(rows.allowed).any(0).double()
        even = offered / offered.sum()
        reserve = replace(reserve, floor=floor * even.cpu())
    return BatchLimits(rows, reserve, hard, shares, guardrails, even)


def choose_regime(
    snapshot: Snapshot, people: People, budgets: list[Budget], floor: float, *, rounded: bool = True
) -> BatchLimits:
    """Protect the batch if that leaves room to learn; otherwise expose only the pilot share.

    `rounded` is False where no units are drawn, so that limits hold for the shares alone.
    """
    settings, control = snapshot.settings, snapshot.arms.status_quo

    def regime(
        people: People, guardrails: list[Guardrail], control_share: float | None
    ) -> BatchLimits:
        return _regime(snapshot, people, budgets, floor, guardrails, control_share, rounded)

    if all(bound.known for bound in snapshot.goals.bounds):
        return regime(people, [], settings.control_share)
    if not settings.protect:
        return replace(regime(people, [], settings.control_share), unprotected_share=1.0)

    context = people.mean(people.design)
    found = rules.guardrails_for(snapshot, context)
    guardrails = [guardrail for guardrail in found if guardrail is not None]
    offered = torch.atleast_2d(people.allowed).any(0)
    in_doubt = offered & ~rules.shown_unsafe(guardrails, context, len(offered))
    has_haven = control is not None and bool(in_doubt[control])
    explorers = in_doubt.clone()
    if has_haven:
        explorers[control] = False
    protected = None
    if len(guardrails) == len(found):
        with suppress(InfeasibleLimits):
            protected = regime(people, guardrails, settings.control_share)
    explored = float(protected.even[explorers].sum()) if protected else 0.0
    # Arms still in doubt are owed their part of the pilot, as far as other limits afford one.
    owed_part = has_haven * float(explorers.sum()) / float(offered.sum())
    if protected and explored >= owed_part * settings.pilot_share:
        return protected
    if not in_doubt.any():
        raise rules.unreachable(guardrails, context, offered)

    allowed = people.allowed & in_doubt
    people = people.limited_to(allowed.where(allowed.any(-1, keepdim=True), people.allowed))
    if control is None or not has_haven:
        return replace(regime(people, [], settings.control_share), unprotected_share=1.0)
    staying = max(1 - settings.pilot_share, settings.control_share or 0)
    try:
        pilot = regime(people, [], staying or None)
    except InfeasibleLimits as error:
        kept = float(regime(people, [], settings.control_share).even[control])
        if kept < staying:
            raise InfeasibleLimits(
                f"A guardrail's pilot_share of {settings.pilot_share:g} leaves too few units "
                f"to explore; raise it. {error}"
            ) from None
        pilot = regime(people, [], kept + (1 - kept) / 100)  # A budget affords only a part of it.
    exposed = 1 - float(pilot.even[control])
    if protected and explored >= owed_part * exposed:
        return protected
    return replace(pilot, unprotected_share=exposed)
