"""The stored batches as tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ax_rho.batch.assign import assignment_table
from ax_rho.batch.sticky import MOVED, RETURNING
from ax_rho.data.batches import Batch
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.waiting import waiting_batches


def _chosen(snapshot: Snapshot, trial_index: int | None) -> Sequence[Batch]:
    if trial_index is None and snapshot.all_batches:
        return snapshot.all_batches
    return [snapshot.batch(trial_index)]


def assignments(snapshot: Snapshot, trial_index: int | None) -> pd.DataFrame:
    parts = (part for batch in _chosen(snapshot, trial_index) for part in batch.parts)
    return pd.concat([assignment_table(snapshot.arms, part) for part in parts], ignore_index=True)


def probabilities(snapshot: Snapshot, trial_index: int | None) -> pd.DataFrame:
    tables = []
    for batch in _chosen(snapshot, trial_index):
        for part in batch.parts:
            values, ids = part.probabilities().contiguous().numpy(), part.units[UNIT_ID]
            if part.propensity_only:
                given = part.arm.numpy()[:, None] == np.arange(values.shape[1])
                values = np.where(given, part.propensity().numpy()[:, None], np.nan)
            index = pd.MultiIndex.from_arrays(
                [np.full(len(ids), batch.index), ids], names=["trial_index", UNIT_ID]
            )
            names = list(snapshot.arms.names[: values.shape[1]])
            tables.append(pd.DataFrame(values, index, names, copy=False))
    if len(tables) == 1:
        return tables[0]
    widest = max(tables, key=lambda table: table.shape[1]).columns
    return pd.concat([table.reindex(columns=widest, fill_value=0.0) for table in tables])


def plans(snapshot: Snapshot) -> pd.DataFrame:
    first = {plan.trial.index: plan for plan in reversed(snapshot.plans)}
    rows, waiting = [], {found.trial_index: found for found in waiting_batches(snapshot)}
    sticky = snapshot.settings.sticky or any(b.used(RETURNING) for b in snapshot.all_batches)
    returning = {"n_returning": RETURNING, "n_moved": MOVED} if sticky else {}
    for batch in snapshot.all_batches:
        plan = first[batch.index]
        report = {name: x for name, x in plan.report.items() if not name.startswith("ax_rho")}
        awaited = waiting.get(batch.index)
        rows.append(
            {
                "trial_index": batch.index,
                "key": batch.stored["pieces"][0]["key"],
                "node": plan.node or "Log" * ("log" in batch.stored),
                "n_units": batch.n_units,
                **report,
            }
            | {"unprotected_share": batch.stored["unprotected_share"]}
            | {name: round(batch.used(total)) for name, total in returning.items()}
            | {"n_waiting": max(awaited.missing.values()) if awaited else 0}
            | {"waiting": awaited.message if awaited else ""}
        )
    return pd.DataFrame(rows)
