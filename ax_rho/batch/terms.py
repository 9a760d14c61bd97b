"""The terms on which a batch, or a part of one, is assigned: its budgets and its protection."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from ax.core.batch_trial import BatchTrial

from ax_rho.batch.policy import BatchPolicy
from ax_rho.data.batches import counts
from ax_rho.data.evidence import evidence_of
from ax_rho.data.people import People
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import as_text
from ax_rho.decision.bounds import budgets_of, guardrails_of, latest_of, limits_on
from ax_rho.inference.exposure import exposure_of
from ax_rho.limits.budgets import Budget
from ax_rho.limits.guardrails import Guardrail, unreachable
from ax_rho.limits.protection import Protection
from ax_rho.limits.shares import Floor
from ax_rho.limits.solver import Limits, first_that_fits

# The default floor of a protected run is at least this: the log can vouch for the next plan only
# where people of every kind had a fair chance of each arm, and of the status quo.
PROTECTED_FLOOR = 0.15
# Evidence is stale once more batches than this have gone out since, and have not been answered.
MOST_UNANSWERED = 1


def batch_budgets(
    snapshot: Snapshot, people: People, n_units: float, n_later: float
) -> list[Budget]:
    """Every hard limit on a batch of `n_units`. A total budget is spread over all units left."""
    settings, budgets = snapshot.settings, budgets_of(snapshot, people)
    for arm, most in settings.capacity.items():
        name = f"capacity of {as_text(arm)} <= {most}"
        budgets.append(Budget(name, most / n_units, most, arms=snapshot.arms.select(arm)))
    for metric, budget in settings.total_budget.items():
        # What a failed or abandoned batch cost was spent all the same.
        left = max(0.0, budget - sum(batch.used(metric) for batch in snapshot.all_batches))
        name = f"total {metric} <= {budget:g}"
        budgets.append(Budget(name, left / (n_units + n_later), left, ((metric, 1.0),), paced=True))
    return budgets


def protection_of(snapshot: Snapshot, trial_index: int) -> Protection | None:
    """For a trial's units; None if no guardrail binds the batches."""
    settings, control = snapshot.settings, snapshot.arms.status_quo
    targets = [c.target for c in snapshot.goals.constraints if not c.known]
    if not settings.protect or not targets:
        return None
    seen, latest = [0.0] * len(targets), trial_index
    for position, target in enumerate(targets):
        if (exposure := exposure_of(evidence_of(snapshot, target))) is not None:
            count, latest = exposure.cells.count, min(latest, exposure.cells.labels[-1])
            seen[position] = float((1 - count[:, control or 0] / count.sum(1)).sum())
    since = (trial for trial in snapshot.trials if latest < trial.index < trial_index)
    unanswered = sum(isinstance(trial, BatchTrial) and counts(trial) for trial in since)
    guardrails = guardrails_of(snapshot, 1 + unanswered)
    return Protection(
        *(guardrails, guardrails_of(snapshot), latest_of(snapshot), snapshot.arms.live.cpu()),
        *(control, settings.pilot_share, min(seen)),
        throttles=settings.protect != "on_evidence",
        is_stale=unanswered > MOST_UNANSWERED,
    )


def under_policy(snapshot: Snapshot, policy: BatchPolicy, trial_index: int) -> Protection | None:
    """`protection_of` for the parts of a batch, with the guardrails checked for its policy."""
    if (protection := protection_of(snapshot, trial_index)) is None:
        return None

    def checked(guardrail: Guardrail) -> Guardrail:
        if guardrail.log is None:
            return guardrail
        sample = guardrail.log.sample
        people = replace(sample.people, size=1 / sample.chance.to(sample.people.size))

        def compute() -> Guardrail:
            return guardrail.checked(policy.applied, people, policy.applied(people))

        given = codec.dumps(policy), guardrail.by_arm()[1].tolist()
        evidence = evidence_of(snapshot, guardrail.target)
        return evidence.kept(("under policy", guardrail.name), compute, given=given)

    return replace(protection, guardrails=[checked(bound) for bound in protection.guardrails])


def batch_ways(
    snapshot: Snapshot,
    people: People,
    budgets: list[Budget],
    floor: float,
    protection: Protection | None,
    *,
    rounded: bool = True,
) -> Sequence[Limits]:
    """The ways to assign a whole batch, in order of preference. The first can be met.

    `rounded` is False where no units are drawn, so that limits hold for the shares alone.

    Raises:
        InfeasibleLimits: If there is none.
    """
    settings, limits = snapshot.settings, limits_on(snapshot, people, budgets)
    reserve = Floor(limits.reserve.floor, snapshot.arms.status_quo or 0, settings.control_share)
    if protection is not None:
        if not protection.in_doubt.any():
            raise unreachable(protection.lasting, protection.live)
        if protection.throttles and settings.floor is None and floor:
            floor = max(floor, PROTECTED_FLOOR)
    limits = replace(limits, reserve=reserve, shares=settings.shares, floor=floor, rounded=rounded)
    return first_that_fits(_ways(snapshot, limits, protection))


def part_ways(
    snapshot: Snapshot,
    people: People,
    policy: BatchPolicy,
    allowances: Sequence[float],
    spare: Mapping[str, float],
    protection: Protection | None,
) -> list[Limits]:
    """The ways to assign more units under a batch's policy, within the limits as they now stand.

    A share that these units cannot meet is come near to, and later parts make up for it.
    """
    settings, control, reserve = snapshot.settings, snapshot.arms.status_quo, policy.reserve
    if settings.control_share is not None and control is not None:
        # A pilot may have given the status quo more than was stated.
        planned = (reserve.control_share or 0) * (protection is not None)
        reserve = Floor(reserve.floor, control, max(settings.control_share, planned))
        if policy.reserve.control_share is None:
            reserve = replace(reserve, floor=reserve.floor.index_fill(0, torch.tensor(control), 0))
    limits = replace(
        limits_on(snapshot, people, list(policy.budgets)),
        reserve=reserve,
        allowances=allowances,
        shares=settings.shares,
        spare=spare,
    )
    ways = (way for way in _ways(snapshot, limits, protection) if not way.gives_way)
    return [each for way in ways for each in (way, replace(way, gives_way=True))]


def _ways(snapshot: Snapshot, limits: Limits, protection: Protection | None) -> list[Limits]:
    if protection is not None:
        return protection.ways(limits)
    if all(constraint.known for constraint in snapshot.goals.constraints):
        return [limits]
    return [replace(limits, unprotected=torch.ones(len(snapshot.arms), dtype=torch.bool))]
