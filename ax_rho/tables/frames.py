"""Checks and conversions for columns of users' tables."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from ax_rho.errors import InputError

UNIT_ID = "unit_id"
_NUMBER_LIKE = {"boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty"}
_FIGURE = re.compile(r"[-+$€£]?\d[\d.,' ]*%?")
_MANY_FIGURES = 10
# Up to this many rows, copying a column costs less than making a pandas Series of it.
_SHORT_TABLE = 10_000
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


def _folded(name: object) -> str:
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def select(
    frame: pd.DataFrame, required: Sequence[str], what: str, optional: Iterable[str] = ()
) -> pd.DataFrame:
    """The named columns, found whatever their case or padding, without wholly empty rows."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"{what} must be a pandas DataFrame, not {type(frame).__name__}.")
    labels = frame.columns.tolist()
    names = dict.fromkeys([*required, *optional])
    exact: dict[Any, list[int]] = {}
    for position, label in enumerate(labels):
        exact.setdefault(label, []).append(position)
    positions = {}
    for name in names:
        found = exact.get(name) or [
            i for i, x in enumerate(labels) if _folded(x) == _folded(name) and x not in names
        ]
        if len(found) > 1:
            raise InputError(f"{what} has more than one column named {name!r}.")
        if found:
            positions[name] = found[0]
        elif name in required:
            raise InputError(
                f"{what} has no column {name!r}; its columns are {labels[:30]}. If it came from "
                "a file, check the separator and the header row."
            )
    # Without ids, an empty row may be a person of whom nothing is known.
    if UNIT_ID in positions and frame.iloc[:, positions[UNIT_ID]].hasnans:
        frame = frame.dropna(how="all")
    return frame.iloc[:, list(positions.values())].set_axis(list(positions), axis=1)


def respelled(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """The frame with headers that differ from `names` only in case or padding set to them."""
    wanted = {_folded(name): name for name in names if name not in frame}
    return frame.rename(columns=lambda label: wanted.pop(_folded(label), label))


def first_row(column: pd.Series, flagged: Any) -> str:
    """Words for the first flagged entry of a column."""
    position = int(np.argmax(flagged))
    value = column.iloc[position]
    value = value.item() if isinstance(value, np.generic) else value
    return f"Column {column.name!r} has {value!r} in row {column.index[position]}"


def holds_numbers(column: pd.Series) -> bool:
    if types.is_object_dtype(column):
        return types.infer_dtype(column, skipna=True) in _NUMBER_LIKE
    return column.dtype.kind in "biufMm"


def meant_as_numbers(column: pd.Series) -> bool:
    """Whether a column holds numbers, or is text only because a file spelled some of them oddly.

    Text that is all plain digits is taken for codes, and a pandas category at its word.
    """
    if holds_numbers(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return holds_numbers(column)
    labels = {_folded(value) for value in column.iloc[:10_000].dropna().unique()} - {""}
    figures = sum(bool(_FIGURE.fullmatch(label)) for label in labels)
    mostly_figures = figures >= max(_MANY_FIGURES, 0.8 * len(labels))
    truths = bool(labels) and labels <= {"true", "false"}
    return truths or (mostly_figures and not all(label.isdigit() for label in labels))


def numbers(column: pd.Series, *, complete: bool = False) -> np.ndarray:
    """A column as finite float64, with NaN for a missing value unless it must be `complete`."""
    if column.dtype.kind in "Mm":
        origin = pd.Timestamp(0, tz=column.dt.tz) if column.dtype.kind == "M" else pd.Timedelta(0)
        values = ((column - origin) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
    elif column.dtype.kind in "biuf":
        values = column.to_numpy(float, na_value=np.nan)
    else:
        text = column.astype("str").str.normalize("NFKC").str.strip().str.lower().replace("", None)
        parsed = pd.to_numeric(text, errors="coerce").fillna(text.map(_TRUTH))
        values = parsed.to_numpy(float, na_value=np.nan)
        if (unreadable := np.isnan(values) & text.notna().to_numpy()).any():
            raise InputError(f"{first_row(column, unreadable)}, where a number is needed.")
    if (bad := ~np.isfinite(values) if complete else np.isinf(values)).any():
        raise InputError(f"{first_row(column, bad)}, where a finite number is needed.")
    return np.ascontiguousarray(values)


def plain_columns(frame: pd.DataFrame) -> dict[Any, np.ndarray]:
    """A short table's columns of finite NumPy numbers, read in bulk. Others are left out."""
    positions: dict[np.dtype, list[int]] = {}
    for position, dtype in enumerate(frame.dtypes if len(frame) <= _SHORT_TABLE else ()):
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            positions.setdefault(dtype, []).append(position)
    columns: dict[Any, np.ndarray] = {}
    for alike in positions.values():
        block = frame.take(alike, axis=1)
        values = np.ascontiguousarray(block.to_numpy().T)
        named = zip(block.columns.tolist(), values, strict=True)
        columns.update(itertools.compress(named, np.isfinite(values).all(1)))
    return columns


def flags(column: pd.Series) -> np.ndarray:
    values = numbers(column, complete=True)
    if (bad := (values != 0) & (values != 1)).any():
        raise InputError(f"{first_row(column, bad)}, where true or false is needed.")
    return values == 1


def as_text(value: object) -> str:
    """One spelling for a label, whether a file gave it as 2, 2.0 or " 2"."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()


def levels(column: pd.Series, most: int, *, fold: bool = False) -> tuple[np.ndarray, list[str]]:
    """Each row's position in the column's sorted labels. Missing values have the label "".

    With `fold`, labels that differ only in letter case or Unicode form are one.
    """
    codes, values = pd.factorize(column)
    if len(values) > most:
        raise InputError(
            f"Column {column.name!r} has {len(values):,} different values, such as "
            f"{values[0]!r}, and a category may have {most}. Is it an id, or numbers read as text?"
        )
    labels = [as_text(value) for value in values] + [""] * bool((codes < 0).any())
    labels = [_folded(label) for label in labels] if fold else labels
    distinct, position = np.unique(np.array(labels, dtype=object), return_inverse=True)
    return position[codes], distinct.tolist()


def storable(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with columns of arbitrary objects turned into numbers or text."""
    changed = {}
    for name, dtype in frame.dtypes.items():
        if dtype.kind in "biuf":
            continue
        if types.is_object_dtype(dtype):
            column = frame[name]
            changed[name] = numbers(column) if holds_numbers(column) else column.astype("str")
        elif isinstance(dtype, pd.CategoricalDtype) and dtype.categories.dtype.kind not in "biuf":
            changed[name] = frame[name].cat.rename_categories(str)
    return frame.assign(**changed) if changed else frame
