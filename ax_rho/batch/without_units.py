"""Plans for loops that show no units: arm weights, or one arm drawn from them."""

from collections.abc import Sequence
from typing import Any

import torch
from ax.core.trial import Trial
from ax.exceptions.core import UnsupportedError
from torch import Tensor

from ax_rho.batch.plan import Planned, plan_batch
from ax_rho.data.arm_readings import exact_arms
from ax_rho.data.batches import counts
from ax_rho.data.evidence import evidence_of
from ax_rho.data.observations import PAST
from ax_rho.data.population import average_unit
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.bounds import budgets_of
from ax_rho.limits.projection import InfeasibleLimits


def _batch_size(snapshot: Snapshot) -> float:
    """The stated size, or else the mean of the batches so far in the units that the model sees."""
    if snapshot.settings.batch_size is not None:
        return snapshot.settings.batch_size
    total = 0.0
    for source in evidence_of(snapshot, snapshot.goals.objective).batches:
        if source.label > PAST:
            weight = source.parts[0]().weight if source.label not in _with_rows(snapshot) else None
            total += source.n_rows if weight is None else float(weight.sum())
    return max(1.0, total / max(1, snapshot.batches_run()))


def _with_rows(snapshot: Snapshot) -> set[int]:
    return {batch.index for batch in snapshot.batches}


def require_no_units(snapshot: Snapshot) -> None:
    """Refuse the options that a loop without units cannot honour."""
    settings = snapshot.settings
    by_unit = {
        "eligible": settings.eligible,
        "unit_costs": settings.unit_costs,
        "capacity": settings.capacity,
        "total_budget": settings.total_budget,
        "cluster": settings.cluster,
        "sticky": settings.sticky,
        "strata": settings.strata,
        "Share(within=...)": settings.group_columns,
    }
    if given := [name for name, value in by_unit.items() if value]:
        raise UnsupportedError(f"{given[0]} needs the units: use BatchClient or a UnitRunner.")


def _spent(snapshot: Snapshot, drawn: Sequence[int] = ()) -> Tensor:
    """(n_arms,) those measured without noise; and if there are any, those being measured."""
    spent = torch.zeros_like(snapshot.arms.live)
    if exact := exact_arms(evidence_of(snapshot, snapshot.goals.objective).readings):
        running = (arm for t in snapshot.trials if not t.status.is_terminal for arm in t.arms)
        spent[[*exact, *drawn, *(snapshot.arms.index(arm.parameters) for arm in running)]] = True
    return spent


def without_exact_arms(snapshot: Snapshot) -> Snapshot:
    """A view without the arms of which a repeat would tell nothing, unless that is all of them."""
    arms, spent = snapshot.arms, _spent(snapshot)
    if not (spent.any() and (arms.live & ~spent).any()):
        return snapshot
    if arms.status_quo is not None:
        spent[arms.status_quo] = False  # Ax puts it in every batch.
    return snapshot.offering(arms.live & ~spent)


def plan_weights(
    snapshot: Snapshot,
    batches_left: int | None,
    most_arms: int | None = None,
    *,
    one_arm: bool = False,
) -> Planned:
    require_no_units(snapshot)
    people = average_unit(snapshot, _batch_size(snapshot))
    return plan_batch(
        snapshot,
        people,
        torch.arange(1),
        batches_left,
        most_arms=most_arms,
        rounded=False,
        one_arm=one_arm,
    )


def draw_one_arm(
    snapshot: Snapshot, planned: Planned, drawn_in_call: list[int]
) -> tuple[Tensor, dict[str, Any]]:
    """Weight 1 on an arm drawn from the plan, and a report with the probability that it had."""
    shares, people = planned.shares.cpu(), average_unit(snapshot, 1.0)
    budgets = budgets_of(snapshot, people)
    if budgets:  # The mean over one-arm trials so far must never pass a known bound.
        trials = (t for t in snapshot.trials if isinstance(t, Trial) and counts(t))
        earlier = [snapshot.arms.index(arm.parameters) for trial in trials for arm in trial.arms]
        earlier += drawn_in_call
        for budget in budgets:
            values = budget.values(people).cpu()
            shares = shares * (values[earlier].sum() + values <= budget.allowance(len(earlier) + 1))
        if not shares.any():
            raise InfeasibleLimits(
                f"No arm keeps to {'; '.join(budget.name for budget in budgets)}."
            )
    if (fresh := shares * ~_spent(snapshot, drawn_in_call)).any():
        shares = fresh
    shares = shares / shares.sum()
    generator = snapshot.generator("one arm", snapshot.next_index + len(drawn_in_call))
    arm = torch.multinomial(shares, 1, generator=generator)
    report = planned.report | {"propensity": float(shares[arm])}
    return torch.zeros_like(shares).index_fill_(0, arm, 1.0), report
