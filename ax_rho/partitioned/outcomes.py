"""Merging a Dask table of outcomes: rows meet their ids by bucket, then go to their parts."""

from typing import Any

import numpy as np
import pandas as pd

from ax_rho.batch import outcomes as pandas_path
from ax_rho.experiment import workers
from ax_rho.experiment.batches import Batch
from ax_rho.experiment.id_index import IdIndex, all_parts, spread_index
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.partitioned.table import Table
from ax_rho.tables.ids import UNIT_ID

_ROW = "ax_rho row"


def merge_outcomes(snapshot: Snapshot, outcomes: Any, *, correct: bool = False) -> list[Batch]:
    """As the pandas function, for a Dask table or for batches that came from one."""
    optional = [pandas_path.TRIAL_INDEX, *pandas_path.observed_metrics(snapshot)]
    if workers.is_dask(outcomes):
        table = Table.of(outcomes, [UNIT_ID], "The outcomes table", optional)
        table = table.mapped(lambda frame: pandas_path.checked(snapshot, frame))
    else:
        table = Table.of_pandas(pandas_path.checked(snapshot, outcomes))

    def locate(frame: pd.DataFrame, entries: pd.DataFrame) -> pd.DataFrame:
        position, row = pandas_path.locate(snapshot, frame, IdIndex.of(entries))
        return workers.addressed(frame.assign(**{_ROW: row}), position)

    def merge(position: int, frame: pd.DataFrame) -> pandas_path.Changes:
        places, rows = np.full(len(frame), position), frame[_ROW].to_numpy()
        return pandas_path.merged(snapshot, frame.drop(columns=_ROW), places, rows, correct)

    index = spread_index(snapshot)
    located = list(map(workers.shipped(locate), table.by_key(UNIT_ID, len(index)), index))
    empty = table.empty.assign(**{_ROW: np.empty(0, "int32")})
    by_part = workers.regroup(located, empty, len(all_parts(snapshot)))
    found = workers.compute(list(map(workers.shipped(merge), range(len(by_part)), by_part)))
    return pandas_path.store(snapshot, {slot: p for part in found for slot, p in part.items()})
