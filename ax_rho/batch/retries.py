"""A call that is repeated with its key gets the assignment that was already made."""

import numpy as np
import pandas as pd

from ax_rho.batch.assign import UnitTable, assignment_table
from ax_rho.data.batches import BatchPart, counts
from ax_rho.data.id_index import all_parts
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.errors import InputError


def _in_order(
    snapshot: Snapshot, part: BatchPart, frame: pd.DataFrame, keys: np.ndarray
) -> pd.DataFrame | None:
    """A part's assignment row for row with `frame`; None unless they hold the same units."""
    rows = pd.Index(part.keys).get_indexer(keys)
    if len(rows) != len(part) or (rows < 0).any():
        return None
    table = assignment_table(snapshot.arms, part).take(rows).set_axis(frame.index)
    return table.assign(unit_id=frame[UNIT_ID].array)


def retried(snapshot: Snapshot, key: object, units: UnitTable) -> pd.DataFrame | None:
    """The assignment already made under `key`, in the order of `units`, or None."""
    for part in parts_with_key(snapshot, key):
        if (table := _in_order(snapshot, part, units.frame, units.keys)) is None:
            used_for = "a Dask table" if part.partitioned else "other units"
            raise InputError(f"The key {key!r} was used for {used_for}, in trial {part.slot[0]}.")
        return table
    return None


def parts_with_key(snapshot: Snapshot, key: object) -> list[BatchPart]:
    """What was assigned under `key`. A failed batch's is neither handed out nor drawn again."""
    if key is None:
        return []
    key, parts = str(key), all_parts(snapshot)

    def add(used: set, position: int) -> set:
        used.add(parts[position].stored["key"])
        return used

    if key not in snapshot.cache.fold("batch keys", [part.token for part in parts], add, set()):
        return []
    parts = [part for part in parts if part.stored["key"] == key]
    if parts and not counts(trial := snapshot.batch(parts[0].slot[0]).trial):
        raise InputError(
            f"The key {key!r} belongs to trial {trial.index}, which was marked "
            f"{trial.status.name.lower()}. To assign these units afresh, use a new key; "
            f"get_assignments({trial.index}) shows what they got."
        )
    return parts
