"""One pass over a Dask table: its size, what its features hold, and a sample to plan on."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ax_rho.batch.partitioned.table import Table, with_categories
from ax_rho.data import workers
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.features import Feature, outline
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.ids import keys_of, mix
from ax_rho.data.tables.samples import lowest

# Limits are priced on the sample, whose means are then off by 0.4% of a standard deviation.
SAMPLE_SIZE = 65_536
_MERGED_AT_ONCE = 8


@dataclass(frozen=True)
class Survey:
    n_rows: int
    outline: pd.DataFrame  # rows from which the features are encoded as they would be from all
    id_sum: int = 0  # see `id_sum`
    sample: pd.DataFrame | None = None
    rank: np.ndarray | None = None  # for each row of the sample


def id_sum(keys: np.ndarray) -> int:
    """A checksum of ids that adds up, modulo 2 ** 64, over any split of them."""
    return int(mix(keys, 1).sum())


def survey(snapshot: Snapshot, table: Table, salt: int | None = None) -> Survey:
    """With a `salt`, also sample the units or clusters that it puts first."""
    known, size = snapshot.known_features, SAMPLE_SIZE
    drawn_by, categories = snapshot.settings.cluster or UNIT_ID, table.categories

    def of_part(frame: pd.DataFrame) -> Survey:
        found = Survey(len(frame), outline(with_categories(frame, categories), known))
        if salt is None:
            return found
        keys = keys_of(frame[UNIT_ID])
        rank = mix(keys if drawn_by == UNIT_ID else keys_of(frame[drawn_by]), salt)
        kept = lowest(rank, size)
        return replace(found, id_sum=id_sum(keys), sample=frame[kept], rank=rank[kept])

    task = workers.shipped(of_part)
    found = [task(part) for part in table.parts]
    merged = workers.shipped(lambda parts: _merged(parts, known, categories, size))
    while len(found) > 1:
        starts = range(0, len(found), _MERGED_AT_ONCE)
        found = [merged(found[start : start + _MERGED_AT_ONCE]) for start in starts]
    return workers.compute(found)[0]


def _merged(
    parts: list[Survey], known: dict[str, Feature | None], categories: dict, size: int
) -> Survey:
    rows = outline(with_categories(pd.concat([p.outline for p in parts]), categories), known)
    found = Survey(sum(part.n_rows for part in parts), rows, sum(p.id_sum for p in parts) % 2**64)
    if not (ranks := [part.rank for part in parts if part.rank is not None]):
        return found
    kept = lowest(rank := np.concatenate(ranks), size)
    return replace(found, sample=pd.concat([part.sample for part in parts])[kept], rank=rank[kept])
