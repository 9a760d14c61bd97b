"""How the arms stand with the constraints, and the search for the best choice within them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.data.goals import Constraint
from ax_rho.data.log import once
from ax_rho.data.people import People
from ax_rho.data.population import mean_context, target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.best_within import BestWithin
from ax_rho.limits.budgets import constraint_budgets
from ax_rho.limits.guardrails import guardrail_for, guardrails_for, logged_bounds
from ax_rho.limits.logged_bound import LoggedBound
from ax_rho.limits.projection import InfeasibleLimits


@dataclass(frozen=True)
class Standing:
    """What is known of a guardrail if the whole target population gets one arm.

    Attributes:
        constraint: The guardrail.
        keeps: (n_arms,) whether the arm is shown to keep it.
        breaks: (n_arms,) whether it is shown to break it. Of some arms, neither is known.
    """

    constraint: Constraint
    keeps: Tensor
    breaks: Tensor


def affordable_arms(snapshot: Snapshot, people: People) -> Tensor:
    """The arms (n_arms,) that keep the constraints on known metrics if everyone gets them."""
    affordable = torch.atleast_2d(people.allowed).any(0)
    for budget in constraint_budgets(snapshot, people):
        affordable = affordable & (
            people.mean(budget.values(people)) <= budget.rate + 1e-12 * abs(budget.rate)
        )
    return affordable


@once
def standings(snapshot: Snapshot) -> list[Standing]:
    """One for each constraint on a learned metric."""
    return [_standing(snapshot, c) for c in snapshot.goals.constraints if not c.known]


def _standing(snapshot: Snapshot, constraint: Constraint) -> Standing:
    people, _ = target_population(snapshot, None, costs=False)
    keeps, breaks = torch.zeros(2, len(snapshot.arms), dtype=torch.bool)
    if (
        modelled := guardrail_for(snapshot, constraint, people, mean_context(snapshot))
    ) is not None:
        least, most = (ends.cpu() for ends in modelled.by_arm())
        breaks = least > 0
        for logged in logged_bounds(snapshot, [modelled], advice=True) or ():
            keeps = (most <= 0) & (logged.by_arm()[1].cpu() <= 0)
    if constraint.change is not None:  # The status quo is its own baseline, so it needs no data.
        keeps[snapshot.arms.status_quo] = constraint.sign * constraint.change >= 0
        breaks[snapshot.arms.status_quo] = constraint.sign * constraint.change < 0
    return Standing(constraint, keeps, breaks)


def search(
    snapshot: Snapshot,
    values: Tensor,
    people: People,
    value_of: Callable[[Tensor], Tensor] | None,
    logged: Sequence[LoggedBound] | None,
) -> BestWithin | None:
    """The choice of highest `values` within the constraints; None if no guardrail is shown kept.

    Raises:
        InfeasibleLimits: If all constraints are on known metrics, and nothing meets them.
    """
    try:
        best = BestWithin(snapshot, values, value_of, people)
        if logged is None:
            best.confirm()
        else:
            best.solve(logged)
    except InfeasibleLimits:
        if all(constraint.known for constraint in snapshot.goals.constraints):
            raise
        return None
    return best


def fit_for(snapshot: Snapshot, people: People) -> Tensor:
    """The arms (n_arms,) that suit these people too, who may be unlike the target population."""
    fit = affordable_arms(snapshot, people).cpu()
    is_control = torch.arange(len(fit)) == (snapshot.arms.status_quo or 0)
    for guardrail in guardrails_for(snapshot, people)[0]:
        fit = fit & ((guardrail.by_arm()[1].cpu() <= 0) | is_control)
    return fit
