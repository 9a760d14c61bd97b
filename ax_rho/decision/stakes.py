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
from ax_rho.decision.bounds import budgets_of, guardrails_of
from ax_rho.decision.frontier import objective_beliefs, spreads
from ax_rho.decision.within import affordable_arms
from ax_rho.limits.guardrails import Guardrail, shown_unsafe
from ax_rho.limits.projection import MeanLimit
from ax_rho.limits.shares import Floor, feasible_set
from ax_rho.limits.stacked import StackedLimits
from ax_rho.linalg import on_device
from ax_rho.models.belief import LinearBelief

# Draws for each target from which the final decision's prices are estimated, and how sharply.
PRICE_DRAWS, PRICE_SHARPNESS = 512, 10.0
# Contending policies are found for dozens of worlds, and so on fewer targets.
CONTENDING_TARGETS = 128


def decision_to_improve(
    snapshot: Snapshot,
    fitted: LinearBelief,
    planned: People | None,
    past: Enrolled | None = None,
    *,
    n_units: float = 1.0,
) -> FinalChoice:
    """The final decision in the belief's basis, with barred arms left out.

    Budgets alone become prices. With several objectives, or a guardrail that might bind, it has
    `stakes` instead. `n_units` is the batch's size, which a plan that earns explores by.
    """
    everyone, mean_row = target_population(snapshot, planned, past)
    settings, several = snapshot.settings, snapshot.goals.several
    guardrails = [each for each in guardrails_of(snapshot) if _might_bind(each, everyone)]
    stakes = None
    if (guardrails or several) and settings.best_k == 1:
        earn = getattr(snapshot.allocator, "earn", 0.0)
        objectives = _objectives(snapshot, fitted, everyone, earn, n_units) or [
            Stake(fitted.for_exploring(earn, n_units))
        ]
        rooms, single = (
            [_room(g, everyone) for g in guardrails],
            affordable_arms(snapshot, everyone),
        )
        stakes = Stakes(objectives, rooms, single, status_quo=snapshot.arms.status_quo)
    if settings.goal == "best_arm":
        context = fitted.context(mean_row, everyone.design, everyone.size)
        arms = affordable_arms(snapshot, everyone)
        arms = arms & ~shown_unsafe(guardrails, arms)
        offset = None if arms.all() else arms.to(context).log()[None]
        return FinalChoice(context[None], offset=offset, best_k=settings.best_k, stakes=stakes)

    n_targets = sample_sizes(len(snapshot.arms))[1]
    people = everyone.resampled(min(n_targets, CONTENDING_TARGETS) if stakes else n_targets)
    targets, weight = fitted.columns(people.design), people.size / people.size.sum()
    offset = None if people.mask is None else people.mask.to(mean_row).log()
    if stakes is None:
        if (prices := _prices(snapshot, fitted, people)) is not None:
            offset = -prices if offset is None else offset - prices
        return FinalChoice(targets, weight, offset)
    # Thresholds and bounds are on the population's means, which so few people would miss.
    targets = targets - weight @ targets + fitted.context(mean_row, everyone.design, everyone.size)
    if not (several and people.alike):  # The frontier for people who are all alike is of arms.
        stakes = replace(
            stakes,
            guardrails=[_room(guardrail, people) for guardrail in guardrails],
            single=stakes.single & torch.atleast_2d(people.allowed).all(0),
            mixes=True,
            budgets=[
                budget.values(people) - budget.rate for budget in budgets_of(snapshot, people)
            ],
        )
    return FinalChoice(targets, weight, offset, stakes=stakes)


def _might_bind(guardrail: Guardrail, people: People) -> bool:
    """Whether it has evidence, and does not already allow everyone the arm that is worst for it."""
    if not guardrail.vouches:
        return False
    most, by_person = guardrail.by_arm()[1].to(people.design), guardrail.by_person(people.design)
    most = (most if by_person is None else most + by_person).where(people.allowed, -math.inf)
    return bool((most.amax(-1) * people.size).sum() > 0)


def _room(guardrail: Guardrail, people: People) -> Stake:
    """Minus the guardrail's excess."""
    assert guardrail.means is not None and guardrail.noise is not None
    means = on_device(replace(guardrail.means, noise_variance=guardrail.noise), people.size.device)
    by_person = guardrail.by_person(people.design)
    return Stake(
        scaled(means, -guardrail.sign),
        threshold=-guardrail.bound,
        baseline=guardrail.baseline or 0,
        ratio=guardrail.ratio,
        sigmas=guardrail.sigmas,
        by_person=None if by_person is None else people.mean(by_person) - by_person,
    )


def _objectives(
    snapshot: Snapshot, fitted: LinearBelief, people: People, earn: float, n_units: float
) -> list[Stake]:
    """Each of several objectives, in units of its spread and on the columns of `fitted`."""
    thresholds = {each.target[0][0]: each for each in snapshot.goals.thresholds}
    stakes, control = [], snapshot.arms.status_quo or 0
    for name, belief in objective_beliefs(snapshot).items():
        scale, columns = 1 / spreads(snapshot)[name], belief.columns(people.design)
        stake = Stake(scaled(belief.for_exploring(earn, n_units), scale))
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
    if not (budgets := budgets_of(snapshot, people)):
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
