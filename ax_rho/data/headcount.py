"""The people enrolled, each counted once however often they came."""

import numpy as np
import pandas as pd

from ax_rho.data.batches import BatchPart
from ax_rho.data.id_index import repeating_trials
from ax_rho.data.log import Log, each_part, once
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.ids import keys_of, mix

SAMPLE_PEOPLE = 2000


@once
def n_people(log: Log) -> int:
    """How many different ids the batches that count hold."""
    if not repeating_trials(log):
        return sum(map(len, log.parts))
    return len(np.unique(np.concatenate(each_part(lambda part: part.keys, log.parts))))


def sample_rows(log: Log, size: int) -> pd.DataFrame:
    """All the units enrolled, or from `size` to twice that many, indexed by their batch."""
    one_in, salt = max(1, sum(map(len, log.parts)) // size), log.salt("sample")

    def sample(part: BatchPart) -> pd.DataFrame:
        rows = part.units[mix(part.keys, salt + part.slot[0]) % one_in == 0]
        return rows.set_axis(np.full(len(rows), part.slot[0]))

    found = log.per_part(("sample", size), sample, given=(one_in, salt), outcomes=False)
    units = pd.concat(found) if found else pd.DataFrame()
    # Batches from before an option was set lack its columns.
    return units.dropna(subset=[name for name in log.rule_columns if name in units])


def each_once(units: pd.DataFrame) -> pd.DataFrame:
    """The last row of each id. In a table without ids, every row is a person."""
    if UNIT_ID in units:
        units = units[~pd.Index(keys_of(units[UNIT_ID])).duplicated("last")]
    return units.reset_index(drop=True)


@once
def sample_people(log: Log) -> pd.DataFrame:
    """Some thousands of the people enrolled. What ten of these rows share, ten people share."""
    return each_once(sample_rows(log, SAMPLE_PEOPLE))
