"""The decision at the end: the best arm for everyone, or for each person, within the bounds."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from ax.exceptions.core import DataRequiredError
from torch import Tensor

from ax_rho.core.draw import draw
from ax_rho.core.limits import Guard, InfeasibleLimits, Limit
from ax_rho.core.lookahead import Decision
from ax_rho.core.posterior import Belief
from ax_rho.core.rho import sample_sizes
from ax_rho.plugin import evidence, rules
from ax_rho.plugin.caps import bound_caps, harden
from ax_rho.plugin.cohort import Cohort, Reader
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.methods import belief
from ax_rho.plugin.population import mean_context, target_population
from ax_rho.plugin.rules import Reserve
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


def require_evidence(ledger: Ledger) -> None:
    if not evidence.has_evidence(ledger, ledger.goals.objective):
        raise DataRequiredError(
            "There is no evidence yet: no outcome of the objective is attached."
        )


def _no_reserve(ledger: Ledger) -> Reserve:
    return Reserve(torch.zeros(len(ledger.arms), dtype=torch.float64))


def _affordable(ledger: Ledger, people: Cohort) -> Tensor:
    affordable = torch.atleast_2d(people.allowed).any(0)
    for cap in bound_caps(ledger, people):
        affordable = affordable & (
            people.mean(cap.values(people)) <= cap.rate + 1e-12 * abs(cap.rate)
        )
    return affordable


def standing(ledger: Ledger, fitted: Belief, people: Cohort, context: Tensor) -> Standing:
    safe = torch.ones(len(ledger.arms), dtype=torch.bool, device=context.device)
    for guard in rules.guards_for(ledger, context):
        if guard is None:
            safe[:] = False
        else:
            excess, sd = guard.by_arm(context)
            safe &= excess + guard.sigmas * sd <= 0
    affordable = _affordable(ledger, people)
    if ledger.arms.status_quo is not None and not (affordable & safe).any():
        safe[ledger.arms.status_quo] = True  # Nothing is shown safe, so nothing should change.
    return Standing(fitted.mean.to(context) @ context, affordable, safe)


def ranked_arms(ledger: Ledger, fitted: Belief | None = None) -> Tensor:
    """The arms that meet every bound for the target population, best first."""
    if fitted is None:
        require_evidence(ledger)
        fitted = belief(ledger, ledger.goals.objective)
    people, _ = target_population(ledger, None)
    context = mean_context(ledger).to(people.design)
    found = standing(ledger, fitted, people, context)
    if len(ranking := found.ranking()):
        return ranking
    guards = [guard for guard in rules.guards_for(ledger, context) if guard is not None]
    if found.affordable.any() and guards:
        raise rules.unreachable(guards, context, found.affordable)
    names = "; ".join(bound.name for bound in ledger.goals.bounds)
    raise InfeasibleLimits(f"No single arm is known to meet {names}.")


def choose(ledger: Ledger, fitted: Belief, people: Cohort, order: Tensor | None = None) -> Tensor:
    """The recommended arm (n_rows,) for each of `people`, who together keep to the bounds.

    A binding budget is filled from units of about equal gain at random, in `order`.
    """
    if ledger.settings.goal == "best_arm":
        ranking = ranked_arms(ledger, fitted)
        rank = torch.full((len(ledger.arms),), -math.inf, device=ranking.device)
        rank[ranking] = -torch.arange(len(ranking)).to(rank)
        best = rank.where(people.allowed, -math.inf).max(-1)
        if not best.values.isfinite().all():
            raise InfeasibleLimits("Some people may get none of the arms that meet the bounds.")
        return best.indices.expand(len(people))
    values = people.design @ fitted.mean.to(people.design).T
    if not ledger.goals.bounds:
        return _greedy(values, people)

    found = rules.guards_for(ledger, people.mean(people.design))
    guards = [guard for guard in found if guard is not None]
    try:
        if len(guards) < len(found):
            raise InfeasibleLimits("A constrained metric has no outcome yet.")
        return _best_within(ledger, values, people, guards, order)
    except InfeasibleLimits:
        control = ledger.arms.status_quo
        if not found or control is None or not people.allowed[..., control].all():
            raise
        if not _affordable(ledger, people)[control]:
            raise
        return torch.full((len(people),), control, device=values.device)


def recommendations(ledger: Ledger, fitted: Belief, frame: pd.DataFrame) -> pd.DataFrame:
    """`choose` for a table of people, as `BatchClient.recommend` returns it."""
    cohort = Reader.of(ledger).read(frame)
    order = None
    if ledger.goals.bounds and UNIT_ID in frame:
        order = torch.from_numpy(np.argsort(mix(keys_of(frame[UNIT_ID]), ledger.salt("people"))))
    design, sign = cohort.design.to(fitted.mean), ledger.goals.reporting_sign
    arm = choose(ledger, fitted, cohort, order) if len(frame) else design[:, 0].long()
    variance = fitted.variance_of(design, arm)
    table = ledger.arms.table.take(arm.cpu().numpy()).set_axis(frame.index)
    if UNIT_ID in frame:
        table.insert(0, UNIT_ID, frame[UNIT_ID].array)
    mean = (design * fitted.mean[arm]).sum(-1)
    return table.assign(
        mean=sign * mean.cpu().numpy(), sem=abs(sign) * variance.sqrt().cpu().numpy()
    )


def _greedy(values: Tensor, people: Cohort) -> Tensor:
    return (values if people.mask is None else values.where(people.allowed, -math.inf)).argmax(-1)


def _best_within(
    ledger: Ledger, values: Tensor, people: Cohort, guards: list[Guard], order: Tensor | None
) -> Tensor:
    n_units, caps = float(people.size.sum()), bound_caps(ledger, people)
    greedy = _greedy(values, people)
    chosen = torch.zeros_like(values).scatter_(1, greedy[:, None], 1.0)
    weight = people.size / n_units
    within = all(weight @ (chosen * cap.values(people)).sum(-1) <= cap.rate for cap in caps)
    if within and all(guard.cut(people.design, weight, chosen) is None for guard in guards):
        return greedy
    means = [people.design @ guard.posterior.mean.T for guard in guards]
    hard = harden(caps, [cap.allowance(n_units) for cap in caps], people, means)
    guards = [replace(g, slack=slack) for g, slack in zip(guards, hard.extra_slack, strict=True)]
    people = people.limited_to(hard.allowed)
    probabilities, _ = rules.feasible_set(
        people, _no_reserve(ledger), hard.limits, guards
    ).maximise(values)
    order = torch.arange(len(people), device=values.device) if order is None else order
    return draw(probabilities, order, ledger.generator("recommend"), hard.balanced)


def decision_to_improve(ledger: Ledger, planned: Cohort | None) -> Decision:
    """The final decision as the planner sees it: barred arms left out, and bounds as prices."""
    people, context = target_population(ledger, planned)
    guards = [guard for guard in rules.guards_for(ledger, context) if guard is not None]
    if ledger.settings.goal == "best_arm":
        candidates = _affordable(ledger, people)
        candidates = candidates & ~rules.shown_unsafe(guards, context, len(candidates))
        offset = None if candidates.all() else candidates.to(context).log()[None]
        return Decision(context[None], offset=offset, best_k=ledger.settings.best_k)
    people = people.resampled(sample_sizes(len(ledger.arms))[1])
    offset = None if people.mask is None else people.mask.to(context).log()
    if (prices := _prices(ledger, people, guards)) is not None:
        offset = -prices if offset is None else offset - prices
    return Decision(people.design, people.size / people.size.sum(), offset)


def _prices(ledger: Ledger, people: Cohort, guards: list[Guard]) -> Tensor | None:
    """The Lagrange charges (n_rows, n_arms) at which the final policy would meet the bounds."""
    caps = bound_caps(ledger, people)
    if not caps and not guards:
        return None
    posterior = evidence.posterior(ledger, ledger.goals.objective)
    copies = math.ceil(PRICE_DRAWS / len(people))
    rows = people.take(torch.arange(len(people)).repeat(copies))
    limits = [Limit(cap.name, cap.values(rows), cap.rate) for cap in caps]
    for guard in guards:
        means = guard.sign * rows.design @ guard.posterior.mean.T
        limits.append(
            Limit(guard.name, means - guard.ratio * means[:, guard.baseline, None], guard.bound)
        )
    noise = torch.randn(len(rows), len(ledger.arms), generator=ledger.generator("prices"))
    sd = (rows.design @ posterior.own).square().sum(-1).sqrt().T
    values = rows.design @ posterior.mean.T + sd * noise.to(sd)
    scale = PRICE_SHARPNESS / (float(values.std(-1).mean()) or 1.0)
    feasible = rules.feasible_set(rows, _no_reserve(ledger), limits)
    if feasible.try_project(values * scale, tolerance=1e-4) is None:
        return None
    return feasible.charges()[: len(people)] / (scale * (feasible.temper or 1))
