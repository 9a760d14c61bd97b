"""One pass over a Dask table: its size, what its features hold, and a sample to plan on."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ax_rho.errors import InputError
from ax_rho.experiment import workers
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.partitioned.table import Table
from ax_rho.tables.encoding import MAX_CATEGORIES
from ax_rho.tables.frames import holds_numbers, levels, numbers
from ax_rho.tables.ids import UNIT_ID, keys_of, mix

# Limits are priced on the sample, whose means are then off by 0.4% of a standard deviation.
SAMPLE_SIZE = 65_536
_MERGED_AT_ONCE = 8


@dataclass(frozen=True)
class Column:
    """The moments of a feature's numbers, or its labels."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # about the mean
    labels: frozenset[str] = frozenset()  # "" for a missing value, of either kind

    @classmethod
    def of(cls, column: pd.Series, is_number: bool | None) -> "Column":
        if not (holds_numbers(column) if is_number is None else is_number):
            return cls(labels=frozenset(levels(column, MAX_CATEGORIES)[1]))
        values = numbers(column)
        present = values[~np.isnan(values)]
        labels = frozenset([""] if len(present) < len(values) else [])
        if len(present) == 0:
            return cls(labels=labels)
        # Measured from one of the values, so that a constant column stays exactly constant.
        mean = present[0] + (present - present[0]).mean()
        return cls(len(present), mean, np.square(present - mean).sum(), labels)

    def __add__(self, other: "Column") -> "Column":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        squares = self.squares + other.squares + gap**2 * self.count * share
        return Column(count, self.mean + gap * share, squares, self.labels | other.labels)

    def stand_in(self, name: str, n_rows: int) -> np.ndarray:
        """Values with the same mean, spread and labels. `n_rows` is even."""
        if self.count and self.labels - {""}:
            raise InputError(f"Column {name!r} holds numbers in some partitions, text in others.")
        if not self.count:
            return np.resize(np.array([x or None for x in sorted(self.labels)] or [None]), n_rows)
        sd = (self.squares / self.count) ** 0.5
        values = np.resize([self.mean - sd, self.mean + sd], n_rows)
        if self.labels:
            values[:2] = np.nan
        return values


@dataclass(frozen=True)
class Survey:
    n_rows: int
    columns: dict[str, Column]
    id_sum: int = 0  # see `id_sum`
    sample: pd.DataFrame | None = None
    rank: np.ndarray | None = None  # for each row of the sample

    @property
    def outline(self) -> pd.DataFrame:
        """A few rows from which the features are encoded as they would be from all."""
        n_rows = 4 + 2 * max((len(column.labels) for column in self.columns.values()), default=0)
        return pd.DataFrame({name: c.stand_in(name, n_rows) for name, c in self.columns.items()})


def id_sum(keys: np.ndarray) -> int:
    """A checksum of ids that adds up, modulo 2 ** 64, over any split of them."""
    return int(mix(keys, 1).sum())


def survey(snapshot: Snapshot, table: Table, salt: int | None = None) -> Survey:
    """With a `salt`, also sample the units or clusters that it puts first."""
    import dask

    kinds = {feature.name: feature.is_number for feature in snapshot.encoding.features}
    features, drawn_by, size = snapshot.features, snapshot.settings.cluster or UNIT_ID, SAMPLE_SIZE

    def of_part(frame: pd.DataFrame) -> Survey:
        columns = {name: Column.of(frame[name], kinds.get(name)) for name in features}
        if salt is None:
            return Survey(len(frame), columns)
        keys = keys_of(frame[UNIT_ID])
        rank = mix(keys if drawn_by == UNIT_ID else keys_of(frame[drawn_by]), salt)
        return Survey(len(frame), columns, id_sum(keys), *_first(frame, rank, size))

    task = workers.shipped(of_part)
    found = [task(part) for part in table.parts]
    while len(found) > 1:
        starts = range(0, len(found), _MERGED_AT_ONCE)
        found = [dask.delayed(_merged)(found[i : i + _MERGED_AT_ONCE], size) for i in starts]
    return workers.compute(found)[0]


def _first(frame: pd.DataFrame, rank: np.ndarray, size: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The `size` rows of lowest rank, and any that tie with them, so that clusters stay whole."""
    if len(rank) <= size:
        return frame, rank
    kept = rank <= np.partition(rank, size - 1)[size - 1]
    return frame[kept], rank[kept]


def _merged(parts: list[Survey], size: int) -> Survey:
    n_rows = sum(part.n_rows for part in parts)
    columns = {
        name: functools.reduce(Column.__add__, (part.columns[name] for part in parts))
        for name in parts[0].columns
    }
    ranks = [part.rank for part in parts if part.rank is not None]
    if not ranks:
        return Survey(n_rows, columns)
    sample = _first(pd.concat([part.sample for part in parts]), np.concatenate(ranks), size)
    return Survey(n_rows, columns, sum(part.id_sum for part in parts) % 2**64, *sample)
