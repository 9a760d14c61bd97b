"""Merging a Dask table of outcomes: rows meet their ids by bucket, then go to their pieces."""

from typing import Any

import numpy as np
import pandas as pd

from ax_rho.partitioned.table import Table
from ax_rho.plugin import outcomes as pandas_path
from ax_rho.plugin import workers
from ax_rho.plugin.id_index import IdIndex, all_pieces, spread_index
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.records import Record
from ax_rho.tables.ids import UNIT_ID

_ROW = "ax_rho row"


def merge_outcomes(ledger: Ledger, outcomes: Any, *, correct: bool = False) -> list[Record]:
    """As the pandas function, for a Dask table or for batches that came from one."""
    optional = [pandas_path.TRIAL_INDEX, *pandas_path.observed_metrics(ledger)]
    if workers.is_dask(outcomes):
        table = Table.of(outcomes, [UNIT_ID], "The outcomes table", optional)
        table = table.mapped(lambda frame: pandas_path.checked(ledger, frame))
    else:
        table = Table.of_pandas(pandas_path.checked(ledger, outcomes))

    def locate(frame: pd.DataFrame, entries: pd.DataFrame) -> pd.DataFrame:
        position, row = pandas_path.locate(ledger, frame, IdIndex.of(entries))
        return workers.addressed(frame.assign(**{_ROW: row}), position)

    def merge(position: int, frame: pd.DataFrame) -> pandas_path.Changes:
        places, rows = np.full(len(frame), position), frame[_ROW].to_numpy()
        return pandas_path.merged(ledger, frame.drop(columns=_ROW), places, rows, correct)

    index = spread_index(ledger)
    located = list(map(workers.shipped(locate), table.by_key(UNIT_ID, len(index)), index))
    empty = table.empty.assign(**{_ROW: np.empty(0, "int32")})
    by_piece = workers.regroup(located, empty, len(all_pieces(ledger)))
    found = workers.compute(list(map(workers.shipped(merge), range(len(by_piece)), by_piece)))
    return pandas_path.store(ledger, {slot: p for part in found for slot, p in part.items()})
