"""Unit ids as 64-bit keys, equal whether a file gave the id as a number or as text."""

import datetime
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
from pandas.api import types

from ax_rho.data.tables.frames import UNIT_ID as UNIT_ID
from ax_rho.data.tables.frames import as_text, first_row, folded, ordinary
from ax_rho.errors import InputError

_WHOLE_NUMBER = r"-?(?:0|[1-9]\d{0,17})(?:\.0+)?"
_LONGEST_WHOLE_NUMBER = 10**18
_TOTALS = ("total", "totals", "total:", "grand total", "sum")


def mix(keys: np.ndarray, salt: int) -> np.ndarray:
    """A one-to-one scramble of uint64 keys that differs with the salt."""
    return pd.util.hash_array(keys ^ np.uint64(salt))


def _spelled(value: object) -> str:
    """An id as the text that a file would hold, with every digit of a long number."""
    if isinstance(value, datetime.date | np.datetime64):
        moment = pd.Timestamp(value)
        moment = moment if moment.tz is None else moment.tz_convert("UTC")
        return str(moment).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    # `str` refuses an integer of thousands of digits.
    return as_text(Decimal(value) if type(value) is int else value)


def keys_of(column: pd.Series) -> np.ndarray:
    """One uint64 key for each id, whatever the others in its column."""
    column = ordinary(column)
    if column.hasnans:
        raise InputError(f"{first_row(column, column.isna())}; every row needs one.")
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = ordinary(column.astype(column.cat.categories.dtype))
    if types.is_object_dtype(column) and types.infer_dtype(column) in ("floating", "integer"):
        column = column.infer_objects()
    if column.dtype.kind == "f":
        values = column.to_numpy()
        if (rounded := np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
            raise InputError(
                f"{first_row(column, rounded)}, too long for a float to hold exactly. "
                "Read ids as text, for example with dtype=str."
            )
        if (values == values.round()).all():
            column = column.astype("int64")
    if column.dtype.kind in "iu":
        values = column.to_numpy()
        if ((values < _LONGEST_WHOLE_NUMBER) & (values > -_LONGEST_WHOLE_NUMBER)).all():
            return column.to_numpy("int64").view("uint64")
    elif types.infer_dtype(column) != "string":
        # One by one: pandas would spell a value to suit the others in its column.
        column = pd.Series(
            list(map(_spelled, column.to_numpy())), column.index, object, column.name
        )
    text = column.astype("str").astype("string[pyarrow]").str.strip()
    if (blank := (text == "").to_numpy(bool)).any():
        raise InputError(f"{first_row(column, blank)}; every row needs one.")
    whole = text.str.fullmatch(_WHOLE_NUMBER).to_numpy(bool)
    keys = np.empty(len(text), "uint64")
    digits = text[whole].str.replace(r"\.0+$", "", regex=True)
    keys[whole] = digits.astype("int64[pyarrow]").to_numpy("int64").view("uint64")
    keys[~whole] = pd.util.hash_array(text[~whole].to_numpy(object), categorize=False)
    return keys


def require_distinct(keys: np.ndarray, column: pd.Series, advice: str) -> None:
    """Refuse an id that stands twice, and a spreadsheet's last row, which stands for them all."""
    if len(column) and isinstance(last := column.iloc[-1], str) and folded(last) in _TOTALS:
        flagged = np.arange(len(column)) == len(column) - 1
        raise InputError(f"{first_row(column, flagged)}, which looks like a row of totals.")
    ordered = np.sort(keys)
    if (ordered[1:] == ordered[:-1]).any():
        raise InputError(f"{first_row(column, pd.Index(keys).duplicated())} again. {advice}")


def smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """Positions of the `count` smallest keys, in their order: a sample that ignores row order."""
    chosen = np.argpartition(keys, count)[:count] if len(keys) > count else np.arange(len(keys))
    return chosen[np.argsort(keys[chosen])]


def joint_keys(frame: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """One uint64 key for each row, the same for rows that agree in all of `columns`."""
    keys = np.zeros(len(frame), "uint64")
    for column in columns:
        keys = mix(keys, 0) + keys_of(frame[column])
    return keys
