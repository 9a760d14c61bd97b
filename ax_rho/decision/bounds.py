"""An experiment's constraints and the evidence on them, as the frozen values that limits take."""

from dataclasses import replace

import torch
from scipy.special import ndtri

from ax_rho.data.evidence import Evidence, evidence_of
from ax_rho.data.goals import Constraint
from ax_rho.data.log import once
from ax_rho.data.people import People
from ax_rho.data.population import stated_target
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.waiting import as_arrived
from ax_rho.inference.exposure import arm_forecast, arm_structure, exposure_of
from ax_rho.limits.budgets import Budget, constraint_budgets
from ax_rho.limits.guardrails import Check, Guardrail
from ax_rho.limits.shares import Causes, Floor
from ax_rho.limits.solver import Limits
from ax_rho.models.fitting import linear_belief, target_context
from ax_rho.models.hierarchical import Structure
from ax_rho.models.posterior import Posterior
from ax_rho.linalg import on_device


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
def guardrails_of(snapshot: Snapshot) -> list[Guardrail]:
    """A bound for each constraint on a learned metric."""
    learned = (constraint for constraint in snapshot.goals.constraints if not constraint.known)
    return [_with_alarm(evidence_of(snapshot, c.target), c) for c in learned]


def _with_alarm(evidence: Evidence, constraint: Constraint) -> Guardrail:
    """Outcomes that have arrived but do not count yet vouch for nothing, but can raise an alarm."""
    log = evidence.log
    control, risk = log.arms.status_quo, 1 - log.settings.confidence
    guardrail = evidence.kept(
        ("guardrail", constraint), lambda: _guardrail(evidence, constraint), given=control
    )
    if (waiting := as_arrived(log, evidence.learned)) is None:
        return guardrail
    only_those = replace(evidence, log=waiting, readings=evidence.readings[:0], history=())
    if (arrived := exposure_of(only_those)) is None:
        return guardrail
    if guardrail.means is None:
        guardrail = Guardrail.unproven(constraint, guardrail.sigmas, control, arrived.cells.mean[-1])
    # The alarm rests on the end of each interval that does no harm.
    return guardrail.alarmed(arrived.cells, arrived.cells.noise(-guardrail.harmful, risk))


def _guardrail(evidence: Evidence, constraint: Constraint) -> Guardrail:
    log = evidence.log
    control, risk = log.arms.status_quo, 1 - log.settings.confidence
    sigmas = -float(ndtri(risk))
    if (exposure := exposure_of(evidence)) is None:
        return Guardrail.unproven(constraint, sigmas, control, torch.zeros(len(log.arms)).double())
    cells, sample, structure = exposure.cells, exposure.sample, arm_structure(evidence)
    units = cells.units.sum(0)
    guardrail = Guardrail.unproven(constraint, sigmas, control, (cells.units * cells.mean).sum(0))
    belief, noise = linear_belief(evidence), cells.noise(guardrail.harmful, risk)
    if sample is not None:
        residual = sample.residuals(belief)
        noise = noise * sample.design_effect(residual)
    means, slopes = arm_forecast(cells, noise, structure, risk), None
    if log.encoding.width > 1:
        context = exposure.context.to(belief.posterior.mean)
        if sample is not None:
            context = belief.context(context, sample.people.design, 1 / sample.chance)
        if stated_target(log) is not None:  # The model carries the means over to those people.
            logged, context = context, target_context(log, belief)
            means = _sum_of(means, belief.posterior.at(context - logged))
        slopes = belief.posterior.mean.clone()
        slopes[:, 0] -= belief.posterior.mean @ context
        slopes = guardrail.net(slopes)
    unknown = (units == 0) & (structure == Structure())
    guardrail = replace(guardrail.given(means, noise, unknown), belief=belief, slopes=slopes)
    if sample is None or sample.people.alike:
        return guardrail
    return replace(guardrail, log=Check(sample, residual, units, guardrail))


def _sum_of(first: Posterior, second: Posterior) -> Posterior:
    """Of two independent beliefs of the arms' means."""
    second = on_device(second, first.mean.device)
    own = torch.cat([first.own, second.own], -1).norm(dim=-1, keepdim=True)
    shared = torch.cat([first.shared, second.shared], -1)
    return replace(first, mean=first.mean + second.mean, own=own, shared=shared)
