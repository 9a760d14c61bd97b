"""The stored batches as tables."""

import json

import numpy as np
import pandas as pd

from ax_rho.batch.assign import assignment_table
from ax_rho.batch.sticky import MOVED, RETURNING
from ax_rho.data.batches import BatchPart
from ax_rho.data.observations import probability_reader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.memory import explaining_lack_of_memory, require_table
from ax_rho.data.tables.stacking import stacked
from ax_rho.data.waiting import waiting_batches


def _parts(snapshot: Snapshot, trial_index: int | None, n_columns: int) -> list[BatchPart]:
    every = trial_index is None and snapshot.all_batches
    batches = snapshot.all_batches if every else [snapshot.batch(trial_index)]
    n_units = sum(batch.n_units for batch in batches)
    require_table(n_units, n_columns, "Ask for one trial_index at a time, or use export_log.")
    return [part for batch in batches for part in batch.parts]


def assignments(snapshot: Snapshot, trial_index: int | None) -> pd.DataFrame:
    parts = _parts(snapshot, trial_index, len(snapshot.arms.table.columns) + 3)
    return stacked([assignment_table(snapshot.arms, part) for part in parts])


@explaining_lack_of_memory("Ask for one trial_index at a time.")
def probabilities(snapshot: Snapshot, trial_index: int | None) -> pd.DataFrame:
    parts = _parts(snapshot, trial_index, len(snapshot.arms))
    n_arms = len(json.loads(snapshot.batch(parts[-1].slot[0]).stored["arms"]))
    values, start = np.empty((sum(map(len, parts)), n_arms)), 0
    for part in parts:
        rows, start = values[start : start + len(part)], start + len(part)
        rows[:] = probability_reader(snapshot, part)(slice(None))[:, :n_arms].numpy()
        if part.propensity_only:  # Of the other arms, it is known only which were closed.
            rows[rows > 0] = np.nan
            rows[np.arange(len(part)), part.arm.numpy()] = part.propensity().numpy()
    ids = stacked([part.units[[UNIT_ID]] for part in parts])[UNIT_ID]
    trials = np.repeat([part.slot[0] for part in parts], list(map(len, parts)))
    index = pd.MultiIndex.from_arrays([trials, ids], names=["trial_index", UNIT_ID])
    return pd.DataFrame(values, index, list(snapshot.arms.names[:n_arms]), copy=False)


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
