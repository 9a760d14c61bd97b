"""How each arm stands with the constraints, if everyone gets it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.data.goals import Constraint
from ax_rho.data.people import People
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.bounds import budgets_of
from ax_rho.limits.guardrails import Guardrail


@dataclass(frozen=True)
class Standing:
    """What is known of a guardrail if a whole population gets one arm.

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
    for budget in budgets_of(snapshot, people):
        affordable = affordable & (
            people.mean(budget.values(people)) <= budget.rate + 1e-12 * abs(budget.rate)
        )
    return affordable


def standings(
    snapshot: Snapshot, guardrails: Sequence[Guardrail], people: People | None = None
) -> list[Standing]:
    """One for each guardrail, for the target population or for these `people`."""
    if people is not None:
        weight = people.size / people.size.sum()
        guardrails = [each.for_all(each.by_person(people.design), weight) for each in guardrails]
    learned = (constraint for constraint in snapshot.goals.constraints if not constraint.known)
    return [_standing(snapshot, *pair) for pair in zip(learned, guardrails, strict=True)]


def _standing(snapshot: Snapshot, constraint: Constraint, guardrail: Guardrail) -> Standing:
    least, most = guardrail.by_arm()
    keeps, breaks = most <= 0, least > 0
    if constraint.change is not None:  # The status quo is its own baseline, so it needs no data.
        keeps[snapshot.arms.status_quo] = constraint.sign * constraint.change >= 0
        breaks[snapshot.arms.status_quo] = constraint.sign * constraint.change < 0
    return Standing(constraint, keeps, breaks)
