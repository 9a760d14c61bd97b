"""People and clusters who have several rows: when they came, and what they got last time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from ax.core.trial_status import TrialStatus

from ax_rho.data.batches import Batch, BatchPart
from ax_rho.data.id_index import id_index, repeats
from ax_rho.data.log import Log, each_part
from ax_rho.data.tables.frames import UNIT_ID


def cluster_keys(log: Log, part: BatchPart) -> np.ndarray:
    """A key for each unit, equal for those that were assigned together."""
    return _keys_in(log, part, log.cluster or UNIT_ID)


def related_keys(log: Log) -> pd.Index:
    """The clusters, or without any the people, that hold more than one row."""
    return _repeated_in(log, log.cluster or UNIT_ID)


def _keys_in(log: Log, part: BatchPart, column: str) -> np.ndarray:
    if column == UNIT_ID:
        return part.keys
    slot = "cluster keys", None if part.partitioned else part.slot
    return log.cache.get(slot, (part.token, column), lambda: part.keys_in(column))


def _repeated_in(log: Log, column: str) -> pd.Index:
    parts = log.parts

    def find() -> pd.Index:
        if any(batch.partitioned for batch in log.all_batches):
            return pd.Index(repeats(log, column).keys)
        if column == UNIT_ID or not parts:
            keys = id_index(log).keys
        else:
            keys = np.sort(np.concatenate([_keys_in(log, part, column) for part in parts]))
        return pd.Index(np.unique(keys[1:][keys[1:] == keys[:-1]]))

    return log.cache.get(("related", column), [part.token for part in parts], find)


@dataclass(frozen=True, eq=False)
class Visits:
    """When each of the `related_keys` was there, in some of the batches.

    Attributes:
        keys: Those keys.
        first: (n_keys,) the index of the first trial that holds the key.
        last: (n_keys,) and of the last.
        n_rows: (n_keys,) its rows in them all.
        n_alone: By trial, the rows whose key stands nowhere else.
        n_returning: The rows whose key an earlier batch holds.
    """

    keys: pd.Index
    first: np.ndarray
    last: np.ndarray
    n_rows: np.ndarray
    n_alone: dict[int, int]
    n_returning: int

    @classmethod
    def of(cls, log: Log, batches: Sequence[Batch], column: str | None = None) -> "Visits":
        """By the ids in a `column`, if not those of the clusters."""
        ids = column or log.cluster or UNIT_ID
        keys = _repeated_in(log, ids)

        def positions(part: BatchPart) -> np.ndarray:
            found = keys.get_indexer(_keys_in(log, part, ids))
            return found[found >= 0]

        def find() -> Visits:
            first, last, n_rows = np.zeros((3, len(keys)), int)
            n_alone = {batch.index: batch.n_units for batch in batches}
            n_returning = 0
            for batch in batches if len(keys) else ():
                found = np.concatenate(each_part(positions, batch.parts))
                n_returning += int((n_rows[found] > 0).sum())
                first[found[n_rows[found] == 0]] = last[found] = batch.index
                np.add.at(n_rows, found, 1)
                n_alone[batch.index] -= len(found)
            return cls(keys, first, last, n_rows, n_alone, n_returning)

        version = [part.token for part in log.parts], [batch.index for batch in batches]
        return log.cache.get(("visits", ids), version, find)

    def at(self, values: np.ndarray, keys: np.ndarray, alone: int) -> np.ndarray:
        """One of the attributes for some rows' `keys`; `alone` for those that stand only once."""
        position = self.keys.get_indexer(keys)
        found = np.full(len(keys), alone)
        found[position >= 0] = values[position[position >= 0]]
        return found


def earlier_batches(log: Log, trial_index: int) -> list[Batch]:
    """Those whose people were treated before a trial, the latest first. A failed batch's were."""
    before = (batch for batch in reversed(log.all_batches) if batch.index < trial_index)
    return [batch for batch in before if batch.trial.status != TrialStatus.ABANDONED]


def last_visits(
    log: Log, trial_index: int, keys: pd.Index
) -> Iterator[tuple[np.ndarray, BatchPart, np.ndarray]]:
    """Where distinct `keys` last stood before a trial: their positions, a part, and its rows."""
    sought = np.ones(len(keys), bool)
    for part in (part for batch in earlier_batches(log, trial_index) for part in batch.parts):
        if not sought.any():
            return
        position = keys.get_indexer(cluster_keys(log, part))
        rows = np.flatnonzero((position >= 0) & sought[position])
        position, one_each = np.unique(position[rows], return_index=True)
        if len(position):
            sought[position] = False
            yield position, part, rows[one_each]
