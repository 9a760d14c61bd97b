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
from ax_rho.inference.exposure import Cells, Exposure, exposure_of
from ax_rho.inference.forecast import arm_forecast, arm_structure
from ax_rho.inference.plan_check import Check
from ax_rho.inference.two_way import ratio
from ax_rho.limits.budgets import Budget, constraint_budgets
from ax_rho.limits.guardrails import Guardrail
from ax_rho.limits.shares import Causes, Floor, linear_in
from ax_rho.limits.solver import Limits
from ax_rho.linalg import on_device
from ax_rho.models.belief import Basis, LinearBelief
from ax_rho.models.fitting import linear_belief, target_context
from ax_rho.models.hierarchical import Structure
from ax_rho.models.posterior import Posterior

# A guardrail's `basis` and `slopes`, and what the target population adds to the logged one's means.
_Steering = tuple[Basis | None, Tensor | None, Posterior | None]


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
    units, risk = cells.units.sum(0), 1 - log.settings.confidence
    if (units > 0).sum() > 2:  # A choice among arms leans on those whose data were lucky.
        risk /= 2
        guardrail = replace(guardrail, sigmas=-float(ndtri(risk)))

    def fit() -> tuple[LinearBelief, Tensor, Check | None, _Steering]:
        noise, steering = cells.noise(guardrail.harmful, risk), _steering(evidence, exposure)
        check, (basis, slopes, _) = None, steering
        if sample is not None:
            design = sample.people.design
            left = sample.residuals(None if slopes is None else linear_in(basis, slopes, design))
            noise = noise * sample.design_effect(left)
            check = None if sample.people.alike else Check(sample, left, ratio(noise, units))
        return arm_forecast(cells, noise, structure, risk), noise, check, steering

    found = evidence.kept(("forecast", constraint), fit, given=guardrail.harmful.tolist())
    forecast, noise, check, (basis, slopes, to_target) = found
    means = forecast.ahead(ahead).posterior
    means = means if to_target is None else _sum_of(means, to_target)
    guardrail = guardrail.given(means, noise, (units == 0) & (structure == Structure()))
    if slopes is not None:
        guardrail = replace(guardrail, slopes=guardrail.net(slopes), basis=basis)
    if ahead:  # A harm that has been growing is expected to go on growing.
        growth = cells.worsening(guardrail.sign, noise, log.arms.status_quo)
        guardrail = replace(guardrail, feared=growth)
    if isinstance(metric := log.derived.get(constraint.target[0][0]), Ratio) and metric.sizes:
        # An error in the status quo's ratio weighs on each arm by that arm's own denominator.
        shared = guardrail.shared.clone()
        shared[:, -1] *= shared.new_tensor(metric.sizes) if guardrail.ratio else 1
        guardrail = replace(guardrail, shared=shared)
    return replace(guardrail, log=check)


def _steering(evidence: Evidence, exposure: Exposure) -> _Steering:
    """The outcome model's departures from the arms' means, and its way to any stated target."""
    log, sample = evidence.log, exposure.sample
    if log.encoding.width == 1:
        return None, None, None
    belief, to_target = linear_belief(evidence), None
    basis, slopes, context = (
        belief.basis,
        belief.posterior.mean.clone(),
        target_context(log, belief),
    )
    if sample is not None:
        logged = belief.context(exposure.context, sample.people.design, 1 / sample.chance)
        if stated_target(log) is None:
            context = logged
        else:
            to_target = belief.posterior.at(context - logged)
        if log.cluster is not None and basis is not None:
            # A cluster is a row of mean features, and a curve at the mean is not the curve's mean.
            design = sample.people.design.cpu()
            curves = linear_in(basis, slopes, sample.people.design).cpu()
            straight = torch.linalg.lstsq(design, curves, driver="gelsd").solution.T
            basis, slopes, context = None, straight.to(slopes), context[: design.shape[1]]
    slopes[:, 0] -= slopes @ context
    return basis, slopes, to_target


def _sum_of(first: Posterior, second: Posterior) -> Posterior:
    """Of two independent beliefs of the arms' means."""
    second = on_device(second, first.mean.device)
    own = torch.cat([first.own, second.own], -1).norm(dim=-1, keepdim=True)
    shared = torch.cat([first.shared, second.shared], -1)
    return replace(first, mean=first.mean + second.mean, own=own, shared=shared)
