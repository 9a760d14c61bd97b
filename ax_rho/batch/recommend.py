"""The decision at the end: the best arm for everyone, or for each person, within the bounds."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from ax.exceptions.core import DataRequiredError
from torch import Tensor

from ax_rho.allocators.lookahead import Decision
from ax_rho.allocators.rho_solver import sample_sizes
from ax_rho.core.posterior import Belief
from ax_rho.experiment.people import People, PeopleReader
from ax_rho.experiment.population import mean_context, target_population
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.limits import rules
from ax_rho.limits.budgets import constraint_budgets, harden
from ax_rho.limits.draw import draw
from ax_rho.limits.projection import Guardrail, InfeasibleLimits, MeanLimit
from ax_rho.limits.rules import Floor
from ax_rho.models import linear
from ax_rho.models.fitting import belief
from ax_rho.tables.ids import UNIT_ID, keys_of, mix

# Draws for each target from which the final decision's prices are estimated, and how sharply.
PRICE_DRAWS, PRICE_SHARPNESS = 512, 10.0


@dataclass(frozen=True)
class Standing:
    """Each arm (n_arms,) if everyone got it."""

    mean: Tensor  # of the objective; larger is better
    affordable: Tensor  # in use, and within the bounds on known metrics
    safe: Tensor  # within the other bounds, at the stated confidence

    def ranking(self) -> Tensor:
        """The arms that meet every bound, best first."""
        order = self.mean.argsort(descending=True, stable=True)
        return order[(self.affordable & self.safe)[order]]


def require_evidence(snapshot: Snapshot) -> None:
    if not linear.has_evidence(snapshot, snapshot.goals.objective):
        raise DataRequiredError(
            "There is no evidence yet: no outcome of the objective is attached."
        )


def _no_reserve(snapshot: Snapshot) -> Floor:
    return Floor(torch.zeros(len(snapshot.arms), dtype=torch.float64))


def _affordable(snapshot: Snapshot, people: People) -> Tensor:
    affordable = torch.atleast_2d(people.allowed).any(0)
    for budget in constraint_budgets(snapshot, people):
        affordable = affordable & (
            people.mean(budget.values(people)) <= budget.rate + 1e-12 * abs(budget.rate)
        )
    return affordable


def standing(snapshot: Snapshot, fitted: Belief, people: People, context: Tensor) -> Standing:
    safe = torch.ones(len(snapshot.arms), dtype=torch.bool, device=context.device)
    for guardrail in rules.guardrails_for(snapshot, context):
        if guardrail is None:
            safe[:] = False
        else:
            excess, sd = guardrail.by_arm(context)
            safe &= excess + guardrail.sigmas * sd <= 0
    affordable = _affordable(snapshot, people)
    if snapshot.arms.status_quo is not None and not (affordable & safe).any():
        safe[snapshot.arms.status_quo] = True  # Nothing is shown safe, so nothing should change.
    return Standing(fitted.mean.to(context) @ context, affordable, safe)


def ranked_arms(snapshot: Snapshot, fitted: Belief | None = None) -> Tensor:
    """The arms that meet every bound for the target population, best first."""
    if fitted is None:
        require_evidence(snapshot)
        fitted = belief(snapshot, snapshot.goals.objective)
    people, _ = target_population(snapshot, None)
    context = mean_context(snapshot).to(people.design)
    found = standing(snapshot, fitted, people, context)
    if len(ranking := found.ranking()):
        return ranking
    guardrails = [
        guardrail for guardrail in rules.guardrails_for(snapshot, context) if guardrail is not None
    ]
    if found.affordable.any() and guardrails:
        raise rules.unreachable(guardrails, context, found.affordable)
    names = "; ".join(bound.name for bound in snapshot.goals.bounds)
    raise InfeasibleLimits(f"No single arm is known to meet {names}.")


def choose(
    snapshot: Snapshot, fitted: Belief, people: People, order: Tensor | None = None
) -> Tensor:
    """The recommended arm (n_rows,) for each of `people`, who together keep to the bounds.

    A binding budget is filled from units of about equal gain at random, in `order`.
    """
    if snapshot.settings.goal == "best_arm":
        ranking = ranked_arms(snapshot, fitted)
        rank = torch.full((len(snapshot.arms),), -math.inf, device=ranking.device)
        rank[ranking] = -torch.arange(len(ranking)).to(rank)
        best = rank.where(people.allowed, -math.inf).max(-1)
        if not best.values.isfinite().all():
            raise InfeasibleLimits("Some people may get none of the arms that meet the bounds.")
        return best.indices.expand(len(people))
    values = people.design @ fitted.mean.to(people.design).T
    if not snapshot.goals.bounds:
        return _greedy(values, people)

    found = rules.guardrails_for(snapshot, people.mean(people.design))
    guardrails = [guardrail for guardrail in found if guardrail is not None]
    try:
        if len(guardrails) < len(found):
            raise InfeasibleLimits("A constrained metric has no outcome yet.")
        return _best_within(snapshot, values, people, guardrails, order)
    except InfeasibleLimits:
        control = snapshot.arms.status_quo
        if not found or control is None or not people.allowed[..., control].all():
            raise
        if not _affordable(snapshot, people)[control]:
            raise
        return torch.full((len(people),), control, device=values.device)


def recommendations(snapshot: Snapshot, fitted: Belief, frame: pd.DataFrame) -> pd.DataFrame:
    """`choose` for a table of people, as `BatchClient.recommend` returns it."""
    people = PeopleReader.of(snapshot).read(frame)
    order = None
    if snapshot.goals.bounds and UNIT_ID in frame:
        order = torch.from_numpy(np.argsort(mix(keys_of(frame[UNIT_ID]), snapshot.salt("people"))))
    design, sign = people.design.to(fitted.mean), snapshot.goals.reporting_sign
    arm = choose(snapshot, fitted, people, order) if len(frame) else design[:, 0].long()
    variance = fitted.variance_of(design, arm)
    table = snapshot.arms.table.take(arm.cpu().numpy()).set_axis(frame.index)
    if UNIT_ID in frame:
        table.insert(0, UNIT_ID, frame[UNIT_ID].array)
    mean = (design * fitted.mean[arm]).sum(-1)
    return table.assign(
        mean=sign * mean.cpu().numpy(), sem=abs(sign) * variance.sqrt().cpu().numpy()
    )


def _greedy(values: Tensor, people: People) -> Tensor:
    return (values if people.mask is None else values.where(people.allowed, -math.inf)).argmax(-1)


def _best_within(
    snapshot: Snapshot,
    values: Tensor,
    people: People,
    guardrails: list[Guardrail],
    order: Tensor | None,
) -> Tensor:
    n_units, budgets = float(people.size.sum()), constraint_budgets(snapshot, people)
    greedy = _greedy(values, people)
    chosen = torch.zeros_like(values).scatter_(1, greedy[:, None], 1.0)
    weight = people.size / n_units
    within = all(
        weight @ (chosen * budget.values(people)).sum(-1) <= budget.rate for budget in budgets
    )
    if within and all(
        guardrail.cut(people.design, weight, chosen) is None for guardrail in guardrails
    ):
        return greedy
    means = [people.design @ guardrail.posterior.mean.T for guardrail in guardrails]
    hard = harden(budgets, [budget.allowance(n_units) for budget in budgets], people, means)
    guardrails = [
        replace(g, slack=slack) for g, slack in zip(guardrails, hard.extra_slack, strict=True)
    ]
    people = people.limited_to(hard.allowed)
    probabilities, _ = rules.feasible_set(
        people, _no_reserve(snapshot), hard.limits, guardrails
    ).maximise(values)
    order = torch.arange(len(people), device=values.device) if order is None else order
    return draw(probabilities, order, snapshot.generator("recommend"), hard.balanced)


def decision_to_improve(snapshot: Snapshot, planned: People | None) -> Decision:
    """The final decision as the planner sees it: barred arms left out, and bounds as prices."""
    people, context = target_population(snapshot, planned)
    guardrails = [
        guardrail for guardrail in rules.guardrails_for(snapshot, context) if guardrail is not None
    ]
    if snapshot.settings.goal == "best_arm":
        candidates = _affordable(snapshot, people)
        candidates = candidates & ~rules.shown_unsafe(guardrails, context, len(candidates))
        offset = None if candidates.all() else candidates.to(context).log()[None]
        return Decision(context[None], offset=offset, best_k=snapshot.settings.best_k)
    people = people.resampled(sample_sizes(len(snapshot.arms))[1])
    offset = None if people.mask is None else people.mask.to(context).log()
    if (prices := _prices(snapshot, people, guardrails)) is not None:
        offset = -prices if offset is None else offset - prices
    return Decision(people.design, people.size / people.size.sum(), offset)


def _prices(snapshot: Snapshot, people: People, guardrails: list[Guardrail]) -> Tensor | None:
    """The Lagrange charges (n_rows, n_arms) at which the final policy would meet the bounds."""
    budgets = constraint_budgets(snapshot, people)
    if not budgets and not guardrails:
        return None
    posterior = linear.posterior(snapshot, snapshot.goals.objective)
    copies = math.ceil(PRICE_DRAWS / len(people))
    rows = people.take(torch.arange(len(people)).repeat(copies))
    limits = [MeanLimit(budget.name, budget.values(rows), budget.rate) for budget in budgets]
    for guardrail in guardrails:
        means = guardrail.sign * rows.design @ guardrail.posterior.mean.T
        limits.append(
            MeanLimit(
                guardrail.name,
                means - guardrail.ratio * means[:, guardrail.baseline, None],
                guardrail.bound,
            )
        )
    noise = torch.randn(len(rows), len(snapshot.arms), generator=snapshot.generator("prices"))
    sd = (rows.design @ posterior.own).square().sum(-1).sqrt().T
    values = rows.design @ posterior.mean.T + sd * noise.to(sd)
    scale = PRICE_SHARPNESS / (float(values.std(-1).mean()) or 1.0)
    feasible = rules.feasible_set(rows, _no_reserve(snapshot), limits)
    if feasible.try_project(values * scale, tolerance=1e-4) is None:
        return None
    return feasible.charges()[: len(people)] / (scale * (feasible.temper or 1))
