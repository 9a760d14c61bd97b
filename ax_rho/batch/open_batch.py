"""More units for a batch that is running. Its limits hold for all of its units so far."""

from dataclasses import replace

import numpy as np
import torch

from ax_rho.batch.assign import SPARE, UnitTable, draw_part, stored_policy, unprotected_units
from ax_rho.batch.policy import BatchPolicy
from ax_rho.batch.terms import batch_budgets, under_policy
from ax_rho.data.batches import Batch, BatchPart
from ax_rho.data.id_index import all_parts, id_index
from ax_rho.data.people import People, PeopleReader, require_an_arm
from ax_rho.data.population import later_units
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import UNIT_ID, first_row
from ax_rho.data.tables.ids import keys_of
from ax_rho.errors import InputError
from ax_rho.limits.budgets import Budget, Room
from ax_rho.limits.strata import require_new_strata
from ax_rho.models.fitting import check_size


def add_part(snapshot: Snapshot, batch: Batch, units: UnitTable) -> Batch:
    """Assign more units under a batch's policy, within the limits as they now stand."""
    if not batch.trial.status.is_running:
        raise InputError(
            f"Trial {batch.index} is {batch.trial.status.name.lower()}. To keep a batch open "
            "for more units, give get_next_batch `expected_units`."
        )
    policy, n_units = stored_policy(snapshot, batch), len(units.frame)
    _require_new(snapshot, batch, units)
    if snapshot.settings.strata:
        require_new_strata(snapshot.settings, batch, units.frame)
    check_size(enrolling := snapshot.enrolling(units.frame))
    changes = {"encoding": codec.dumps(enrolling.encoding)}
    view = _as_planned(enrolling, policy, units)
    people = _within_trial(view, batch, PeopleReader.of(view).read(units.frame), units)

    # For each budget: the units assigned under it, and what they have used.
    totals = batch.stored.get("totals") or {
        budget.name: [batch.n_units, batch.used(budget.name)] for budget in policy.budgets
    }
    budgets = _budgets_now(view, batch, policy, people)
    if list(map(id, budgets)) != list(map(id, policy.budgets)):
        policy = replace(policy, budgets=tuple(budgets))
        changes["policy"] = codec.dumps(replace(policy, arm_names=(), arm_parameters=()))
    totals = {budget.name: totals.get(budget.name, [0, 0.0]) for budget in budgets}
    rooms = [Room.of(b, totals[b.name][0] + n_units, totals[b.name][1]) for b in budgets]
    usage = batch.parts[-1].usage.items()
    spare = {name.removeprefix(SPARE): left for name, left in usage if name.startswith(SPARE)}

    place, protection = (batch.index, len(batch.parts)), under_policy(view, policy, batch.index)
    part = draw_part(view, policy, units, rooms, place, protection, spare, people=people)
    snapshot.cache.put(("keys", place), part["token"], units.keys.copy())
    used = BatchPart(part, snapshot.cache, place).usage
    unprotected = batch.stored["unprotected_share"] * batch.n_units + unprotected_units([part])
    return batch.revised(
        pieces=[*batch.stored["pieces"], part],
        totals={name: [n + n_units, total + used[name]] for name, (n, total) in totals.items()},
        unprotected_share=unprotected / (batch.n_units + n_units),
        **changes,
    )


def _require_new(snapshot: Snapshot, batch: Batch, units: UnitTable) -> None:
    index, parts = id_index(snapshot), all_parts(snapshot)
    first, count = index.span(units.keys)
    latest = index.part[(first + count - 1).clip(min=0)]
    again = (count > 0) & (latest >= len(parts) - len(batch.parts))  # The batch is the latest.
    if again.any():
        raise InputError(
            f"{first_row(units.frame[UNIT_ID], again)}, which is already in the batch."
        )
    if (column := snapshot.settings.cluster) is not None:

        def add(seen: np.ndarray, position: int) -> np.ndarray:
            rows = batch.parts[position].units
            return np.append(seen, keys_of(rows[column])) if column in rows else seen

        tokens = [part.token for part in batch.parts]
        seen = snapshot.cache.fold(("open clusters", column), tokens, add, np.empty(0, "uint64"))
        if (split := np.isin(keys_of(units.frame[column]), seen)).any():
            raise InputError(
                f"{first_row(units.frame[column], split)}, a cluster that already has its arm. "
                "Hand over each cluster whole."
            )


def _as_planned(snapshot: Snapshot, policy: BatchPolicy, units: UnitTable) -> Snapshot:
    """A view that encodes features as the policy expects, though they may have been rescaled."""
    planned, now = policy.reader.encoding, snapshot.encoding
    if planned.scales == now.scales and planned.columns == now.columns[: len(planned.columns)]:
        return snapshot
    return replace(snapshot, encoding=planned).covering(units.frame)


def _within_trial(snapshot: Snapshot, batch: Batch, people: People, units: UnitTable) -> People:
    """Arms that were added since the batch began wait for the next one."""
    names = batch.trial.arms_by_name
    in_trial = torch.tensor([name in names for name in snapshot.arms.names])
    allowed = people.allowed & in_trial.to(people.allowed)
    require_an_arm(torch.atleast_2d(allowed), units.frame)
    return people.limited_to(allowed)


def _budgets_now(
    snapshot: Snapshot, batch: Batch, policy: BatchPolicy, people: People
) -> list[Budget]:
    """Those that the policy has keep their pace. A new one is spread over the units to come."""
    expected = batch.stored.get("expected_units", 0)
    n_left, n_later = max(expected - batch.n_units, len(people)), 0.0
    if snapshot.settings.total_budget and (batches := snapshot.settings.batches) is not None:
        batches_left = max(1, batches - snapshot.batches_run() + 1)
        n_later, coming = later_units(snapshot, batch.n_units + n_left, batches_left)
        n_later += float(coming.size.sum()) if coming else 0
    planned, budgets = {budget.name: budget for budget in policy.budgets}, []
    for budget in batch_budgets(snapshot, people, n_left, n_later):
        if budget.name in planned and planned[budget.name].baseline == budget.baseline:
            budget = planned[budget.name]
        elif budget.arms is not None:  # A capacity is for the whole batch.
            given = sum(int(budget.arms[part.arm].sum()) for part in batch.parts)
            left = max(0.0, budget.total - given)
            budget = replace(budget, rate=left / n_left, total=left)
        budgets.append(budget)
    return budgets
