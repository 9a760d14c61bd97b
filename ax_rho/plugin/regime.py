"""The terms on which a batch is assigned: protected by its guardrails, or as a pilot."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.core.limits import FeasibleSet, Guard, InfeasibleLimits, Limit
from ax_rho.plugin import rules
from ax_rho.plugin.caps import Cap, HardLimits, harden
from ax_rho.plugin.cohort import Cohort
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.rules import Reserve


@dataclass(frozen=True)
class Regime:
    rows: Cohort  # the batch with barred arms marked; one row if its units are all alike
    reserve: Reserve
    hard: HardLimits
    shares: list[Limit]
    guards: list[Guard]
    even: Tensor  # (n_arms,): the most even shares on these terms
    unprotected_share: float = 0.0

    def feasible(self) -> FeasibleSet:
        limits = [*self.hard.limits, *self.shares]
        return rules.feasible_set(self.rows, self.reserve, limits, self.guards)


def _regime(
    ledger: Ledger,
    cohort: Cohort,
    caps: list[Cap],
    floor: float,
    guards: list[Guard],
    control_share: float | None,
    rounded: bool,
) -> Regime:
    n_units = float(cohort.size.sum())
    allowances = [cap.allowance(n_units) for cap in caps]
    # A guard holds for the drawn arms too, so the draw is balanced on its means.
    design = cohort.design[0] if cohort.alike else cohort.design
    means = [design @ guard.posterior.mean.T for guard in guards]
    hard = harden(caps, allowances, cohort, means, rounded=rounded)
    guards = [replace(g, slack=slack) for g, slack in zip(guards, hard.extra_slack, strict=True)]
    rows = replace(cohort, allowed=hard.allowed)
    if not rows.allowed.any(-1).all():
        names = "; ".join(cap.name for cap in caps)
        raise InfeasibleLimits(f"These limits leave no arm for so small a batch: {names}.")
    rows = rows.take(torch.arange(1), n_units) if rows.alike else rows
    shares = rules.share_limits(ledger, rows)
    empty = torch.zeros(len(ledger.arms), dtype=torch.float64)
    reserve = Reserve(empty, ledger.arms.status_quo or 0, control_share)
    limits = [*hard.limits, *shares]
    if limits or guards or control_share is not None:
        reserve, even = rules.floored(rows, reserve, limits, guards, floor)
    else:
        offered = torch.atleast_2d(rows.allowed).any(0).double()
        even = offered / offered.sum()
        reserve = replace(reserve, floor=floor * even.cpu())
    return Regime(rows, reserve, hard, shares, guards, even)


def choose_regime(
    ledger: Ledger, cohort: Cohort, caps: list[Cap], floor: float, *, rounded: bool = True
) -> Regime:
    """Protect the batch if that leaves room to learn; otherwise expose only the pilot share.

    `rounded` is False where no units are drawn, so that limits hold for the shares alone.
    """
    settings, control = ledger.settings, ledger.arms.status_quo

    def regime(people: Cohort, guards: list[Guard], control_share: float | None) -> Regime:
        return _regime(ledger, people, caps, floor, guards, control_share, rounded)

    if all(bound.known for bound in ledger.goals.bounds):
        return regime(cohort, [], settings.control_share)
    if not settings.protect:
        return replace(regime(cohort, [], settings.control_share), unprotected_share=1.0)

    context = cohort.mean(cohort.design)
    found = rules.guards_for(ledger, context)
    guards = [guard for guard in found if guard is not None]
    offered = torch.atleast_2d(cohort.allowed).any(0)
    in_doubt = offered & ~rules.shown_unsafe(guards, context, len(offered))
    has_haven = control is not None and bool(in_doubt[control])
    explorers = in_doubt.clone()
    if has_haven:
        explorers[control] = False
    protected = None
    if len(guards) == len(found):
        with suppress(InfeasibleLimits):
            protected = regime(cohort, guards, settings.control_share)
    explored = float(protected.even[explorers].sum()) if protected else 0.0
    # Arms still in doubt are owed their part of the pilot, as far as other limits afford one.
    owed_part = has_haven * float(explorers.sum()) / float(offered.sum())
    if protected and explored >= owed_part * settings.pilot_share:
        return protected
    if not in_doubt.any():
        raise rules.unreachable(guards, context, offered)

    allowed = cohort.allowed & in_doubt
    people = cohort.limited_to(allowed.where(allowed.any(-1, keepdim=True), cohort.allowed))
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
