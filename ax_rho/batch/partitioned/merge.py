"""Merging a Dask table of outcomes: rows meet their ids by bucket, then go to their parts."""

from typing import Any

import numpy as np
import pandas as pd

from ax_rho.batch.attach import upload as pandas_path
from ax_rho.batch.attach.upload import Merged, Upload
from ax_rho.batch.partitioned.table import Table
from ax_rho.data import workers
from ax_rho.data.batches import Batch
from ax_rho.data.id_index import IdIndex, all_parts, spread_index
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID, columns_of

_ROW = "ax_rho row"


def merge_outcomes(
    snapshot: Snapshot, outcomes: Any, upload: Upload
) -> tuple[list[Batch], pd.Series]:
    """As the pandas function, for a Dask table or for batches that came from one."""
    if workers.is_dask(outcomes):
        optional = pandas_path.optional_columns(snapshot)
        table = Table.of(outcomes, [UNIT_ID], "The outcomes table", optional)
        labels = list(outcomes.columns)
        pandas_path.checked(snapshot, pd.DataFrame(columns=labels))  # Its errors list every column.
        table = table.mapped(lambda frame: pandas_path.checked(snapshot, frame))
    else:
        labels = columns_of(outcomes, "The outcomes table")
        table = Table.of_pandas(pandas_path.checked(snapshot, outcomes))
    lengths = list(map(workers.shipped(len), table.parts))
    table = table.mapped(lambda frame: pandas_path.with_ids(frame, upload))

    def locate(frame: pd.DataFrame, entries: pd.DataFrame) -> pd.DataFrame:
        frame, position, row = pandas_path.locate(snapshot, frame, IdIndex.of(entries), upload)
        return workers.addressed(frame.assign(**{_ROW: row}), position)

    def merge(position: int, frame: pd.DataFrame) -> Merged | None:
        if len(frame) == 0:
            return None
        frame, part = frame.sort_index(kind="stable"), all_parts(snapshot)[position]
        return pandas_path.merged(snapshot, part, frame, frame[_ROW].to_numpy(), upload)

    index = spread_index(snapshot)
    located = list(map(workers.shipped(locate), table.by_key(UNIT_ID, len(index)), index))
    empty = table.empty.assign(**{_ROW: np.empty(0, "int32")})
    by_part = workers.regroup(located, empty, len(all_parts(snapshot)))
    merging = list(map(workers.shipped(merge), range(len(by_part)), by_part))
    found, lengths = workers.compute([merging, lengths])
    return pandas_path.store(snapshot, [*filter(None, found)], sum(lengths), labels)
