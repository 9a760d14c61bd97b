"""An experiment's constraints and the evidence on them, as the frozen values that limits take."""

from dataclasses import replace
from functools import reduce

import torch
from scipy.special import ndtri
from torch import Tensor

from ax_rho.data.evidence import Evidence, evidence_of
from ax_rho.data.goals import Constraint
from ax_rho.data.log import Log, once
from ax_rho.data.people import People
from ax_rho.data.population import stated_target
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import Ratio
from ax_rho.data.waiting import as_arrived
from ax_rho.inference.exposure import Cells, arm_forecast, arm_structure, exposure_of
from ax_rho.limits.budgets import Budget, constraint_budgets
from ax_rho.limits.guardrails import Check, Guardrail
from ax_rho.limits.shares import Causes, Floor
from ax_rho.limits.solver import Limits
from ax_rho.linalg import on_device
from ax_rho.models.belief import LinearBelief
from ax_rho.models.fitting import linear_belief, target_context
from ax_rho.models.hierarchical import Structure
from ax_rho.models.posterior import Posterior


def budgets_of(snapshot: Snapshot, people: People) -> list[Budget]:
    """The constraints on known metrics."""
    return constraint_budgets(snapshot.goals.constraints, snapshot.arms.status_quo, people)


def limits_on(snapshot: Snapshot, people: People, budgets: list[Budget]) -> Limits:
    """Eligibility and some budgets, for all of these people at once."""
    n_units, arms = float(people.size.sum()), snapshot.arms
    allowances = [budget.allowance(n_units) for budget in budgets]
    causes = Causes.of(snapshot.settings, arms, people)
    return Limits(people, arms, Floor.none(len(arms)), causes, budgets, allowances)


@once
def guardrails_of(snapshot: Snapshot, ahead: int = 0) -> list[Guardrail]:
    """A bound for each constraint on a learned metric.

    It is for a lasting decision, or for the batch so many `ahead` of the latest evidence.
    """
    found = []
    for evidence, constraint in _learned(snapshot):
        guardrail = _guardrail(evidence, constraint, ahead)
        found.append(reduce(Guardrail.alarmed, _waiting(evidence, constraint), guardrail))
    return found


def latest_of(snapshot: Snapshot) -> list[Guardrail]:
    """The same bounds from single batches: the latest that counts, and any that is waiting."""
    found = []
    for (evidence, constraint), guardrail in zip(
        _learned(snapshot), guardrails_of(snapshot), strict=True
    ):
        if (exposure := exposure_of(evidence)) is not None:
            counted = replace(exposure.cells, assigned=exposure.cells.count)
            found.append(
                guardrail.in_batch(counted, -1, _noise_of_alarm(evidence.log, guardrail, counted))
            )
        found += _waiting(evidence, constraint)
    return found


def _learned(snapshot: Snapshot) -> list[tuple[Evidence, Constraint]]:
    return [(evidence_of(snapshot, c.target), c) for c in snapshot.goals.constraints if not c.known]


def _noise_of_alarm(log: Log, guardrail: Guardrail, cells: Cells) -> Tensor:
    """An alarm rests on the end of each interval that does no harm."""
    return cells.noise(-guardrail.harmful, 1 - log.settings.confidence)


def _waiting(evidence: Evidence, constraint: Constraint) -> list[Guardrail]:
    """A bound from each batch whose outcomes have begun to arrive, and do not count yet."""
    if (log := as_arrived(evidence.log, evidence.learned)) is None:
        return []
    arrived = exposure_of(replace(evidence, log=log, readings=evidence.readings[:0], history=()))
    if arrived is None:
        return []
    cells = arrived.cells
    guardrail = _unproven(log, constraint, (cells.units * cells.mean).sum(0))
    noise = _noise_of_alarm(log, guardrail, cells)
    return [guardrail.in_batch(cells, position, noise) for position in range(len(cells.labels))]


def _unproven(log: Log, constraint: Constraint, means: Tensor) -> Guardrail:
    sigmas = float(ndtri(log.settings.confidence))
    return Guardrail.unproven(constraint, sigmas, log.arms.status_quo, means)


def _guardrail(evidence: Evidence, constraint: Constraint, ahead: int) -> Guardrail:
    log = evidence.log
    if (exposure := exposure_of(evidence)) is None:
        return _unproven(log, constraint, torch.zeros(len(log.arms), dtype=torch.float64))
    cells, sample, structure = exposure.cells, exposure.sample, arm_structure(evidence)
    guardrail = _unproven(log, constraint, (cells.units * cells.mean).sum(0))
    belief, units, risk = linear_belief(evidence), cells.units.sum(0), 1 - log.settings.confidence

    def fit() -> tuple[LinearBelief, Tensor, Tensor | None, Tensor]:
        noise, residual = cells.noise(guardrail.harmful, risk), None
        context = exposure.context.to(belief.posterior.mean)
        if sample is not None:
            noise = noise * sample.design_effect(residual := sample.residuals(belief))
            context = belief.context(context, sample.people.design, 1 / sample.chance)
        elif belief.basis is not None:
            context = target_context(log, belief)
        return arm_forecast(cells, noise, structure, risk), noise, residual, context

    given = guardrail.harmful.tolist()
    forecast, noise, residual, context = evidence.kept(("forecast", constraint), fit, given=given)
    means, slopes = forecast.ahead(ahead).posterior, None
    if log.encoding.width > 1:
        if stated_target(log) is not None:  # The model carries the means over to those people.
            logged, context = context, target_context(log, belief)
            means = _sum_of(means, belief.posterior.at(context - logged))
        slopes = belief.posterior.mean.clone()
        slopes[:, 0] -= belief.posterior.mean @ context
        slopes = guardrail.net(slopes)
    unknown = (units == 0) & (structure == Structure())
    guardrail = replace(guardrail.given(means, noise, unknown), belief=belief, slopes=slopes)
    if ahead:  # A harm that has been growing is expected to go on growing.
        guardrail = replace(
            guardrail, feared=cells.worsening(guardrail.sign, noise, log.arms.status_quo)
        )
    if isinstance(metric := log.derived.get(constraint.target[0][0]), Ratio) and metric.sizes:
        # An error in the status quo's ratio weighs on each arm by that arm's own denominator.
        shared = guardrail.shared.clone()
        shared[:, -1] *= shared.new_tensor(metric.sizes) if guardrail.ratio else 1
        guardrail = replace(guardrail, shared=shared)
    if sample is None or residual is None or sample.people.alike:
        return guardrail
    return replace(guardrail, log=Check(sample, residual, units))


def _sum_of(first: Posterior, second: Posterior) -> Posterior:
    """Of two independent beliefs of the arms' means."""
    second = on_device(second, first.mean.device)
    own = torch.cat([first.own, second.own], -1).norm(dim=-1, keepdim=True)
    shared = torch.cat([first.shared, second.shared], -1)
    return replace(first, mean=first.mean + second.mean, own=own, shared=shared)
