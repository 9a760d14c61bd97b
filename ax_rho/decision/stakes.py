"""The final choice as a plan sees it: its targets, the arms open to them, and its prices."""

import math

import torch
from torch import Tensor

from ax_rho.allocators.lookahead import FinalChoice
from ax_rho.data.people import People
from ax_rho.data.population import Enrolled, sample_sizes, target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.bounds import budgets_of, guardrails_of
from ax_rho.decision.within import affordable_arms
from ax_rho.limits.guardrails import (
    Guardrail,
    shown_unsafe,
)
from ax_rho.limits.projection import MeanLimit
from ax_rho.limits.shares import Floor, feasible_set
from ax_rho.limits.stacked import StackedLimits
from ax_rho.models.belief import LinearBelief

# Draws for each target from which the final decision's prices are estimated, and how sharply.
PRICE_DRAWS, PRICE_SHARPNESS = 512, 10.0


def decision_to_improve(
    snapshot: Snapshot, fitted: LinearBelief, planned: People | None, past: Enrolled | None = None
) -> FinalChoice:
    """The final decision in the belief's basis, with barred arms left out and limits as prices."""
    people, mean_row = target_population(snapshot, planned, past)
    guardrails = [guardrail for guardrail in guardrails_of(snapshot) if guardrail.vouches]
    if snapshot.settings.goal == "best_arm":
        context = fitted.context(mean_row, people.design, people.size)
        candidates = affordable_arms(snapshot, people)
        candidates = candidates & ~shown_unsafe(guardrails, candidates)
        offset = None if candidates.all() else candidates.to(context).log()[None]
        return FinalChoice(context[None], offset=offset, best_k=snapshot.settings.best_k)
    people = people.resampled(sample_sizes(len(snapshot.arms))[1])
    offset = None if people.mask is None else people.mask.to(mean_row).log()
    if (prices := _prices(snapshot, fitted, people, guardrails)) is not None:
        offset = -prices if offset is None else offset - prices
    return FinalChoice(fitted.columns(people.design), people.size / people.size.sum(), offset)


def _prices(
    snapshot: Snapshot, fitted: LinearBelief, people: People, guardrails: list[Guardrail]
) -> Tensor | None:
    """The Lagrange charges (..., n_rows, n_arms) at which the final policy meets the limits."""
    budgets = budgets_of(snapshot, people)
    if not budgets and not guardrails:
        return None
    copies = math.ceil(PRICE_DRAWS / len(people))
    rows = people.take(torch.arange(len(people)).repeat(copies))
    limits = [MeanLimit(budget.name, budget.values(rows), budget.rate) for budget in budgets]
    for guardrail in guardrails:
        excess = guardrail.values(guardrail.by_person(rows.design), rows.size)
        limits.append(MeanLimit(guardrail.name, excess, 0.0))
    noise = torch.randn(len(rows), len(snapshot.arms), generator=snapshot.generator("prices"))
    sd = fitted.unshared_sd(rows.design)
    values = fitted.predict(rows.design) + sd * noise.to(sd)
    spread = values.std(-1, keepdim=True).mean(-2, keepdim=True)
    scale = PRICE_SHARPNESS / spread.where(spread > 0, 1.0)
    feasible = feasible_set(rows, Floor.none(len(snapshot.arms)), limits)
    if values.dim() > 2:
        feasible = StackedLimits(feasible, len(values))
    if feasible.try_project(values * scale, tolerance=1e-4) is None:
        return None
    return feasible.charges()[..., : len(people), :] / (scale * (feasible.temper or 1))
