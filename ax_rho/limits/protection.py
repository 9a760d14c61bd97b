"""The terms on which a batch is assigned: protected by its guardrails, or as a pilot."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ax_rho.data.people import People
from ax_rho.data.snapshot import Snapshot
from ax_rho.inference.exposure import Rule
from ax_rho.limits.budgets import Budget, HardLimits, harden
from ax_rho.limits.guardrails import (
    Guardrail,
    guardrails_for,
    logged_bounds,
    shown_unsafe,
    unreachable,
    until_confirmed,
)
from ax_rho.limits.logged_bound import LoggedBound
from ax_rho.limits.projection import ChanceLimit, FeasibleSet, InfeasibleLimits, MeanLimit, listed
from ax_rho.limits.shares import (
    Causes,
    Floor,
    feasible_set,
    floored,
    only_where_possible,
    priced_rule,
    share_limits,
)

# A batch may take this many times as large a share off the status quo as all the batches before
# it did together; more after a small pilot, so that everyone can be reached by the fourth batch.
LEAST_GROWTH = 2.0
# The default floor of a protected batch is at least this: the log can vouch for the next plan only
# where people of every kind had a fair chance of each arm, and of the status quo.
PROTECTED_FLOOR = 0.15
# Where `control_share` leaves too many to protect, this part of them is tried, again and again.
NARROWING = 0.7


@dataclass(frozen=True)
class BatchLimits:
    rows: People  # the batch with barred arms marked; one row if its units are all alike
    reserve: Floor
    hard: HardLimits
    shares: list[MeanLimit]
    even: Tensor  # (n_arms,): the most even shares on these terms
    causes: Causes
    guardrails: Sequence[Guardrail] = ()
    logged: Sequence[LoggedBound] = ()  # for plans that treat all people alike
    steps: Sequence[MeanLimit] = ()
    unprotected_share: float = 0.0
    pilot: Callable[[], "BatchLimits"] | None = None  # the terms if no plan is confirmed

    @property
    def chance_limits(self) -> list[ChanceLimit]:
        """The guardrails' bounds that are known before the plan is."""
        return [*self.guardrails, *(self.logged if self.rows.alike else ())]

    def feasible(self, logged: Sequence[LoggedBound] = ()) -> FeasibleSet:
        limits = [*self.hard.limits, *self.shares, *self.steps]
        bounds: list[ChanceLimit] = [*self.guardrails, *logged]
        return feasible_set(self.rows, self.reserve, limits, bounds, causes=self.causes)


@dataclass(frozen=True)
class _Batch:
    snapshot: Snapshot
    people: People
    budgets: list[Budget]
    floor: float
    rounded: bool
    causes: Causes

    def limits(
        self,
        control_share: float | None,
        guardrails: Sequence[Guardrail] = (),
        logged: Sequence[LoggedBound] = (),
        steps: Sequence[MeanLimit] = (),
    ) -> BatchLimits:
        snapshot, people = self.snapshot, self.people
        n_units, control = float(people.size.sum()), snapshot.arms.status_quo or 0
        allowances = [budget.allowance(n_units) for budget in self.budgets]
        # A guardrail holds for the drawn arms too, so the draw is balanced on its means.
        design = people.design[0] if people.alike else people.design
        means = [guardrail.belief.predict(design) for guardrail in guardrails]
        hard = harden(self.budgets, allowances, people, means, rounded=self.rounded)
        held = zip(guardrails, hard.extra_slack, strict=True)
        guardrails = [replace(guardrail, slack=slack) for guardrail, slack in held]
        names = [name for name, barred in hard.barred.items() if barred[..., control].any()]
        if names and snapshot.settings.control_share is not None:
            raise InfeasibleLimits(listed((), [*names, self.causes.control_share]))
        causes, rows = self.causes.with_barred(hard.barred), people.limited_to(hard.allowed)
        rows = rows.take(torch.arange(1), n_units) if rows.alike else rows
        shares = share_limits(snapshot, rows)
        reserve = Floor(
            torch.zeros(len(snapshot.arms), dtype=torch.float64), control, control_share
        )
        limits = [*hard.limits, *shares, *steps]
        bounds: list[ChanceLimit] = [*guardrails, *logged]
        if limits or bounds or control_share is not None:
            reserve, even = floored(rows, reserve, limits, bounds, self.floor, causes)
        else:
            offered = torch.atleast_2d(rows.allowed).any(0).double()
            even = offered / offered.sum()
            reserve = replace(reserve, floor=self.floor * even.cpu())
        return BatchLimits(rows, reserve, hard, shares, even, causes, guardrails, logged, steps)

    def protected(
        self, guardrails: list[Guardrail], logged: list[LoggedBound]
    ) -> BatchLimits | None:
        steps, stated = exposure_steps(self.snapshot, logged), self.snapshot.settings.control_share
        least = PROTECTED_FLOOR if self.snapshot.settings.floor is None and self.floor else 0
        batch = replace(self, floor=max(self.floor, least))
        for kept in [steps, []] if steps else [steps]:  # Steps yield to what the user stated.
            with suppress(InfeasibleLimits):
                return batch.limits(stated, guardrails, logged, kept)
        # The evidence may vouch for more people than a pilot takes, though not for all the rest.
        exposed = 1 - (stated or 1)
        while (exposed := NARROWING * exposed) > self.snapshot.settings.pilot_share:
            with suppress(InfeasibleLimits):
                return batch.limits(1 - exposed, guardrails, logged, steps)
        return None

    def pilot(self, in_doubt: Tensor) -> BatchLimits:
        """The arms in doubt share a part of the batch, and the rest stays on the status quo."""
        settings, control = self.snapshot.settings, self.snapshot.arms.status_quo
        people = only_where_possible(self.people, in_doubt)
        names = " or ".join(c.name for c in self.snapshot.goals.constraints if not c.known)
        unsafe = {f"{names}, which some arms break": self.people.allowed & ~people.allowed}
        batch = replace(self, people=people, causes=self.causes.with_barred(unsafe))
        if control is None or not in_doubt[control]:
            return replace(batch.limits(settings.control_share), unprotected_share=1.0)
        staying = pilot_control_share(self.snapshot)
        name = f"pilot_share = {settings.pilot_share:g}, until the outcomes confirm {names}"
        causes = replace(batch.causes, control_share=name)
        try:
            stated = staying == settings.control_share
            pilot = (batch if stated else replace(batch, causes=causes)).limits(staying)
        except InfeasibleLimits:
            kept = float(batch.limits(settings.control_share).even[control])
            if kept < (staying or 0):
                raise
            pilot = batch.affordable_pilot(1 - kept)
        return replace(pilot, unprotected_share=exposed_share(pilot.even, control))

    def affordable_pilot(self, exposed: float) -> BatchLimits:
        """A pilot of up to the share that a budget affords when it may pick the cheap units.

        A pilot exposes all units alike, so it may have to be smaller.
        """
        for part in (0.99, 0.9, 0.7, 0.4):
            with suppress(InfeasibleLimits):
                return self.limits(1 - part * exposed)
        return self.limits(1 - exposed / 10)


def pilot_control_share(snapshot: Snapshot) -> float | None:
    return max(1 - snapshot.settings.pilot_share, snapshot.settings.control_share or 0) or None


def exposed_share(shares: Tensor, control: int | None) -> float:
    """The unprotected share of a batch for which no guardrail is confirmed.

    It is the share off the status quo. If that is nobody, it is the status quo that is in doubt.
    """
    exposed = 1.0 if control is None else 1 - float(shares[control])
    return exposed if exposed > 1e-9 else 1.0


def unconfirmed_share(shares: Tensor, control: int | None, logged: Sequence[LoggedBound]) -> float:
    """The unprotected share of a batch that keeps to the log's bounds."""
    if not all(bound.allows_for_drift for bound in logged):
        return exposed_share(shares, control)
    untested = torch.stack([bound.untested for bound in logged]).any(0)
    return float(shares.cpu()[untested].sum())


def exposure_steps(snapshot: Snapshot, logged: Sequence[LoggedBound]) -> list[MeanLimit]:
    """Limits that widen exposure by steps, since a small pilot can miss a rare harm."""
    settings, control = snapshot.settings, snapshot.arms.status_quo
    if control is None:
        return []
    seen = torch.stack([bound.seen for bound in logged]).amin(0).to(settings.device)
    others = snapshot.arms.live.to(seen).index_fill(0, seen.new_tensor(control).long(), 0)
    growth = max(LEAST_GROWTH, settings.pilot_share ** (-1 / 3))
    groups, steps = {"untried arms": others * (seen == 0)}, []
    if settings.control_share is None:
        groups["arms off the status quo"] = others
    for name, arms in groups.items():
        most = max(settings.pilot_share, growth * float(seen @ arms))
        if most < 1 and arms.any():
            steps.append(MeanLimit(f"a step in the share of {name}", arms, most))
    return steps


def arms_in_doubt(
    offered: Tensor, control: int | None, guardrails: list[Guardrail], logged: Sequence[LoggedBound]
) -> Tensor:
    """Those `offered` (n_arms,) that have not been shown to break a guardrail."""
    in_doubt = offered & ~shown_unsafe(guardrails, offered)
    if logged and not in_doubt.any():  # The model may condemn untried arms for the others' sake.
        return offered & torch.stack([bound.untested for bound in logged]).any(0).to(offered)
    # One bad batch can tell against every arm, and must not end the experiment.
    confirmed = in_doubt & ~shown_unsafe(logged, in_doubt)
    if control is not None:
        confirmed[control] = in_doubt[control]
    return confirmed if confirmed.any() else in_doubt


def batch_limits(
    snapshot: Snapshot, people: People, budgets: list[Budget], floor: float, *, rounded: bool = True
) -> BatchLimits:
    """Protect the batch if that leaves room to learn; otherwise expose only the pilot share.

    `rounded` is False where no units are drawn, so that limits hold for the shares alone.
    """
    settings, control = snapshot.settings, snapshot.arms.status_quo
    batch = _Batch(snapshot, people, budgets, floor, rounded, Causes.of(snapshot, people))
    if all(constraint.known for constraint in snapshot.goals.constraints):
        return batch.limits(settings.control_share)
    if not settings.protect:
        return replace(batch.limits(settings.control_share), unprotected_share=1.0)

    guardrails, complete = guardrails_for(snapshot, people)
    logged = logged_bounds(snapshot, guardrails) if complete else None
    offered = torch.atleast_2d(people.allowed).any(0)
    in_doubt = arms_in_doubt(offered, control, guardrails, logged or ())

    def pilot() -> BatchLimits:
        if not in_doubt.any():
            raise unreachable(guardrails, offered, logged or ())
        return batch.pilot(in_doubt)

    if logged is None or (protected := batch.protected(guardrails, logged)) is None:
        return pilot()
    if control is not None and in_doubt[control]:
        # Arms still in doubt are owed their part of the pilot, as far as other limits afford one.
        explored = float(protected.even[in_doubt].sum() - protected.even[control])
        owed_part = (float(in_doubt.sum()) - 1) / float(offered.sum())
        if explored < owed_part * settings.pilot_share:
            with suppress(InfeasibleLimits):
                if explored < owed_part * (terms := pilot()).unprotected_share:
                    return terms
    return replace(protected, pilot=pilot)


def within_limits(
    snapshot: Snapshot, terms: BatchLimits, score: Callable[[People], Tensor]
) -> tuple[BatchLimits, FeasibleSet, Tensor]:
    """The probabilities nearest to `softmax(score(people))` that keep the limits.

    Returns:
        The terms that held in the end, the set with its prices, and the probabilities.
    """
    scores = score(terms.rows)
    if terms.pilot is None:
        feasible = terms.feasible()
        return terms, feasible, feasible.project(scores)

    latest: list[Any] = []

    def solve(logged: Sequence[LoggedBound]) -> tuple[Tensor, Rule]:
        feasible = terms.feasible(logged)
        latest[:] = feasible, feasible.project(scores)
        rule = priced_rule(feasible, terms.rows, terms.reserve, terms.hard.budgets, score)
        return latest[1], rule

    try:
        logged = until_confirmed(snapshot, terms.guardrails, terms.rows, solve)
    except InfeasibleLimits:
        return within_limits(snapshot, terms.pilot(), score)
    feasible, probabilities = latest
    share = unconfirmed_share(terms.rows.mean(probabilities), snapshot.arms.status_quo, logged)
    return replace(terms, unprotected_share=share), feasible, probabilities
