"""Random tables of people, over every type of column that the manual accepts, in every engine."""

import datetime as dt
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from zoneinfo import ZoneInfo

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

ENGINES = ["pandas", "pandas on arrow", "polars", "arrow", "dask"]
LABELS = [
    *("Süd", "İzmir", "ΣΟΦΟΣ", "straße", "日本", "o'neil", 'say "hi"', "a,b;c", "=1+1", "100%_"),
    *("two\nlines", "\ttabbed", "no\u00a0break", " padded ", "back\\slash", "(.*", "<b>", "--"),
]
_START = dt.datetime(2024, 3, 29)


@dataclass(frozen=True)
class Kind:
    """A type of column. `value` gives another value for each whole number from 0, in order."""

    value: Callable[[int], object]
    arrow: pa.DataType | None  # None if only pandas can hold it
    pandas: object = object
    n_values: int = 60  # as a feature
    is_category: bool = False


FEATURES = {
    "int": Kind(lambda n: n - 20, pa.int16(), "Int16"),
    "long int": Kind(lambda n: 2**60 + 1 + n * 2**40, pa.int64(), "Int64"),
    "float": Kind(lambda n: n / 7, pa.float64(), "float64"),
    "single": Kind(lambda n: float(np.float32(n / 10)), pa.float32(), "float32"),
    "skewed": Kind(lambda n: 1.2**n, pa.float64(), "float64"),
    "bool": Kind(bool, pa.bool_(), "boolean", n_values=2),
    "decimal": Kind(lambda n: Decimal(25 * n + 1) / 100, pa.decimal128(12, 2)),
    "date": Kind(lambda n: _START.date() + dt.timedelta(n), pa.date32()),
    "time": Kind(lambda n: _START + dt.timedelta(hours=6 * n), pa.timestamp("us"), "M8[us]"),
    "zoned time": Kind(
        lambda n: (_START + dt.timedelta(hours=5 * n)).replace(tzinfo=ZoneInfo("Asia/Tokyo")),
        pa.timestamp("us", "Asia/Tokyo"),
        "datetime64[us, Asia/Tokyo]",
    ),
    "time of day": Kind(lambda n: dt.time(*divmod(23 * n, 60)), pa.time64("us")),
    "duration": Kind(lambda n: dt.timedelta(hours=12 * n), pa.duration("us"), "m8[us]"),
    "number in text": Kind(lambda n: f"{n}.5", pa.string(), "string"),
    "date in text": Kind(lambda n: str(_START.date() + dt.timedelta(n)), pa.string(), "string"),
    "label": Kind(LABELS.__getitem__, pa.string(), "string", len(LABELS), True),
    "digits": Kind(lambda n: f"{n:03}", pa.string(), "string", 5, True),
    "category": Kind(
        LABELS.__getitem__, pa.dictionary(pa.int32(), pa.string()), "category", 6, True
    ),
}
IDS = {
    "int": Kind(int, pa.int64(), "int64"),
    "hash": Kind(lambda n: 2**63 - 300 + n, pa.uint64(), None),  # pandas picks its type by batch.
    "huge int": Kind(lambda n: 2**70 + n, None),
    "decimal": Kind(lambda n: Decimal(10**24 + n), pa.decimal128(30, 0)),
    "text": Kind(lambda n: f"{LABELS[n % 5]}/{n:05}", pa.string(), "string"),
    "bytes": Kind(lambda n: (2**31 + 37 * n).to_bytes(4), pa.binary()),
    "uuid": Kind(lambda n: uuid.UUID(int=n), None),
}


@dataclass(frozen=True)
class People:
    """`values` has each column as a list, with None for a missing value."""

    kinds: dict[str, Kind]
    values: dict[str, list]
    high: dict[str, np.ndarray]  # by feature, who is in the upper half of its values

    def table(self, engine, rows=slice(None)):
        """Some of the rows as a table of one of the `ENGINES`."""
        values = {name: column[rows] for name, column in self.values.items()}
        if engine == "pandas" or any(kind.arrow is None for kind in self.kinds.values()):
            return pd.DataFrame(
                {name: pd.Series(x, dtype=self.kinds[name].pandas) for name, x in values.items()}
            )
        table = pa.table({name: pa.array(x, self.kinds[name].arrow) for name, x in values.items()})
        if engine == "polars":
            return pytest.importorskip("polars").from_arrow(table)
        if engine == "dask":
            with dask.config.set({"dataframe.convert-string": False}):
                return dd.from_pandas(self.table("pandas", rows), npartitions=3)
        return table if engine == "arrow" else table.to_pandas(types_mapper=pd.ArrowDtype)


def random_people(rng, size, features=None, id_kind=None):
    """People with a column named after each of `features`, by default four of `FEATURES`."""
    features = (
        rng.choice(list(FEATURES), 4, replace=False).tolist() if features is None else features
    )
    kinds = {"unit_id": IDS[id_kind or rng.choice(list(IDS))]}
    values, high = {"unit_id": [kinds["unit_id"].value(n) for n in range(size)]}, {}
    for name in features:
        kinds[name] = kind = FEATURES[name]
        numbers = rng.integers(0, kind.n_values, size)
        # Gaps in the later rows only, so that batches differ in whether they have any.
        missing = (rng.random(size) < rng.choice([0, 0.1])) & (np.arange(size) > size / 2)
        values[name] = [
            None if gap else kind.value(int(n)) for n, gap in zip(numbers, missing, strict=True)
        ]
        high[name] = (numbers >= kind.n_values / 2) & ~missing
    return People(kinds, values, high)


def cells(column):
    """A pandas column as a list, with None for a missing value."""
    return [None if pd.isna(value) else value for value in column.astype(object)]
