"""The final choice as a plan sees it: its targets, the arms open to them, and what it rests on."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ax_rho.allocators.lookahead import FinalChoice
from ax_rho.allocators.roots import scaled
from ax_rho.allocators.stake import Stake, Stakes
from ax_rho.data.people import People
from ax_rho.data.population import Enrolled, sample_sizes, target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.frontier import objective_beliefs, spreads
from ax_rho.decision.within import affordable_arms
from ax_rho.limits.budgets import constraint_budgets
from ax_rho.limits.guardrails import Guardrail, guardrails_for, shown_unsafe
from ax_rho.limits.projection import MeanLimit
from ax_rho.limits.shares import Floor, feasible_set
from ax_rho.limits.stacked import StackedLimits
from ax_rho.models.belief import LinearBelief

# Draws for each target from which the final decision's prices are estimated, and how sharply.
PRICE_DRAWS, PRICE_SHARPNESS = 512, 10.0
# Contending policies are found for dozens of worlds, and so on fewer targets.
CONTENDING_TARGETS = 128


def decision_to_improve(
    snapshot: Snapshot, fitted: LinearBelief, planned: People | None, past: Enrolled | None = None
) -> FinalChoice:
    """The final decision in the belief's basis, with barred arms left out.

    Budgets alone become prices. With several objectives, or a guardrail that might bind, it has
    `stakes` instead.
    """
    everyone, mean_row = target_population(snapshot, planned, past)
    settings, several = snapshot.settings, snapshot.goals.several
    guardrails = guardrails_for(snapshot, everyone, mean_row)[0]
    guardrails = [each for each in guardrails if _might_bind(each, everyone)]
    if settings.goal == "best_arm":
        context = fitted.context(mean_row, everyone.design, everyone.size)
        arms, stakes = affordable_arms(snapshot, everyone), None
        if settings.best_k > 1:
            arms = arms & ~shown_unsafe(guardrails, arms)
        elif guardrails or several:
            stakes = _stakes(snapshot, fitted, everyone, guardrails)
        offset = None if arms.all() else arms.to(context).log()[None]
        return FinalChoice(context[None], offset=offset, best_k=settings.best_k, stakes=stakes)
    people = everyone.resampled(sample_sizes(len(snapshot.arms))[1])
    if not (guardrails or several):
        offset = None if people.mask is None else people.mask.to(mean_row).log()
        if (prices := _prices(snapshot, fitted, people)) is not None:
            offset = -prices if offset is None else offset - prices
        return FinalChoice(fitted.columns(people.design), people.size / people.size.sum(), offset)

    people = people.resampled(CONTENDING_TARGETS)
    targets, weight = fitted.columns(people.design), people.size / people.size.sum()
    # A threshold is on the population's mean, which so few people would miss.
    targets = targets - weight @ targets + fitted.context(mean_row, everyone.design, everyone.size)
    stakes = _stakes(snapshot, fitted, everyone, guardrails)
    if not (several and people.alike):  # The frontier of people who are all alike is of arms.
        budgets = [b.values(people) - b.rate for b in constraint_budgets(snapshot, people)]
        single = stakes.single & torch.atleast_2d(people.allowed).all(0)
        stakes = replace(stakes, mixes=True, single=single, budgets=budgets)
    offset = None if people.mask is None else people.mask.to(mean_row).log()
    return FinalChoice(targets, weight, offset, stakes=stakes)


def _might_bind(guardrail: Guardrail, people: People) -> bool:
    most = guardrail.by_arm()[1].to(people.design)
    return bool((most[torch.atleast_2d(people.allowed).any(0)] > 0).any())


def _stakes(
    snapshot: Snapshot, fitted: LinearBelief, people: People, guardrails: list[Guardrail]
) -> Stakes:
    """For a choice among single arms."""
    objectives = _objectives(snapshot, fitted, people) or [Stake(fitted.posterior)]
    rooms = [
        Stake(
            scaled(g.belief.posterior.at(g.context), -g.sign),
            *(-g.bound, g.baseline, g.ratio, g.sigmas),
        )
        for g in guardrails
    ]
    single = affordable_arms(snapshot, people)
    return Stakes(objectives, rooms, single, status_quo=snapshot.arms.status_quo)


def _objectives(snapshot: Snapshot, fitted: LinearBelief, people: People) -> list[Stake]:
    """Each of several objectives, in units of its spread and on the columns of `fitted`."""
    thresholds = {each.target[0][0]: each for each in snapshot.goals.thresholds}
    stakes, control = [], snapshot.arms.status_quo or 0
    for name, belief in objective_beliefs(snapshot).items():
        scale, columns = 1 / spreads(snapshot)[name], belief.columns(people.design)
        stake = Stake(scaled(belief.posterior, scale))
        if (bound := thresholds.get(name)) is not None:
            baseline = float(people.mean(belief.posterior.predict(columns))[control])
            stake = replace(
                stake,
                threshold=-bound.sign * bound.value * scale / bound.target[0][1],
                baseline=control,
                ratio=bound.ratio(-bound.sign * baseline),
            )
        if belief.basis is not None:
            stake = stake.regressed(columns, fitted.columns(people.design))
        stakes.append(stake)
    return stakes


def _prices(snapshot: Snapshot, fitted: LinearBelief, people: People) -> Tensor | None:
    """The Lagrange charges (..., n_rows, n_arms) at which the final policy keeps the budgets."""
    if not (budgets := constraint_budgets(snapshot, people)):
        return None
    copies = math.ceil(PRICE_DRAWS / len(people))
    rows = people.take(torch.arange(len(people)).repeat(copies))
    limits = [MeanLimit(budget.name, budget.values(rows), budget.rate) for budget in budgets]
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
