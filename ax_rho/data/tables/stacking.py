"""One table after another, with every value as it was. `pd.concat` would round long integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ax_rho.data.tables.frames import ordinary

_EXACT_IN_A_FLOAT = 2**53


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The tables' rows, under a new index. A column that a table lacks is missing there."""
    if all(table.dtypes.equals(tables[0].dtypes) for table in tables[1:]):
        return pd.concat(tables, ignore_index=True)
    types = common_types([extremes(table) for table in tables])
    return pd.concat([with_types(table, types) for table in tables], ignore_index=True)


def extremes(table: pd.DataFrame) -> pd.DataFrame:
    """A few rows that show what types a table's columns need."""
    rows = {0}
    for _, column in table.items():
        rows |= {column.isna().argmin(), column.isna().argmax()}
        if column.dtype.kind in "iu" and column.count():
            rows |= {column.argmin(), column.argmax()}
    return table.iloc[sorted(rows)].copy()


def common_types(samples: Sequence[pd.DataFrame]) -> dict[Any, Any]:
    """For each column, a type that holds its values in all the tables with these `extremes`."""
    types = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        columns = [sample[name] for sample in samples if name in sample]
        # Where a column is empty, its type was only a guess.
        filled = [column for column in columns if column.count()] or columns[:1]
        types[name] = _common_type(filled, len(filled) < len(samples))
    return types


def _common_type(columns: list[pd.Series], with_gaps: bool) -> Any:
    dtypes = list(dict.fromkeys(column.dtype for column in columns))
    if len(dtypes) == 1 and not (with_gaps and dtypes[0].kind in "biu"):
        return dtypes[0]
    if all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes):
        listed = np.concatenate([dtype.categories.to_numpy(object) for dtype in dtypes])
        return pd.CategoricalDtype(pd.unique(listed).tolist())
    columns = list(map(ordinary, columns))
    kinds = {column.dtype.kind for column in columns}
    whole = [int(x) for column in columns if column.dtype.kind in "iu" for x in column.dropna()]
    if kinds == {"b"}:
        return "boolean"
    if kinds <= {"i", "u"} and (max(whole, default=0) < 2**63 or min(whole) >= 0):
        name = "Int64" if max(whole, default=0) < 2**63 else "UInt64"
        return name if with_gaps or any(column.hasnans for column in columns) else name.lower()
    if max(map(abs, whole), default=0) > _EXACT_IN_A_FLOAT:
        return object
    return float if kinds <= set("biuf") else pd.concat(columns).dtype


def with_types(table: pd.DataFrame, types: dict[Any, Any]) -> pd.DataFrame:
    """The table with the columns of `common_types`, under a new index."""

    def typed(name: Any, dtype: Any) -> pd.Series:
        if name in table and table[name].dtype == dtype:
            return table[name]
        if name not in table or table[name].isna().all():
            return pd.Series(None, table.index, dtype)
        return ordinary(table[name]).astype(dtype)

    table = table.reset_index(drop=True)
    return pd.DataFrame({name: typed(name, dtype) for name, dtype in types.items()}, copy=False)
