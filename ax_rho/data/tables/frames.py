"""Checks and conversions for columns of users' tables."""

import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from ax_rho.data.tables.arrow import require_storable
from ax_rho.errors import InputError

UNIT_ID = "unit_id"
_NUMBER_LIKE = {"boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty"}
# Up to this many rows, copying a column costs less than making a pandas Series of it.
_SHORT_TABLE = 10_000
# Before pandas 3, "str" would spell out missing values.
_STRINGS = "string" if pd.__version__.startswith("2.") else "str"
_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}

_FIGURE = r"[-+$€£]?[\d.][\d.,' ]*%?"
_DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]\d+)?"
_ISO_DATE = r"\d{4}-\d\d-\d\d(?:[t ]\d.*)?"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_DATE = (
    r"(?:\d\d?[/-]\d\d?[/-](?:\d\d){1,2}|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
    rf"|(?:19|20)\d\d[/.-]\d\d?[/.-]\d\d?|\d\d?(?:st|nd|rd|th|\.)?[ -]{MONTH},?[ -](?:\d\d){{1,2}}"
    rf"|(?:[a-z]+, )?{MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}})(?:,? .*)?"
)
_CLOCK = r"(?:[01]?\d|2[0-3]):[0-5]\d"
_EXACT_CLOCK = rf"(?:-?\d+ days?,? \+?)?{_CLOCK}:[0-5]\d(?:\.\d+)?"  # a time of day, or a duration
# With fewer different figures than this, "10%", "$5" and "1:20" are taken for labels.
_MANY_FIGURES = 10
# Text that is mostly of one kind is of that kind, and the odd cell is an error.
_MOSTLY = 0.7

Kind = Literal["number", "date", "category"]


def folded(name: object) -> str:
    """One spelling for a name or a label, whatever its case, padding or Unicode form."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def _header(name: object) -> str:
    return folded(name).replace(" ", "_")


def is_table(value: object) -> bool:
    return isinstance(value, pd.DataFrame) or (
        hasattr(value, "__arrow_c_stream__") and hasattr(value, "schema")
    )


def columns_of(table: Any, what: str) -> list[Any]:
    """The names of a table's columns, none of which is converted for this."""
    if not is_table(table):
        raise InputError(
            f"{what} must be a pandas, Polars or Arrow table, not {type(table).__name__}."
        )
    if isinstance(table, pd.DataFrame):
        return table.columns.tolist()
    names = table.schema.names
    return list(names() if callable(names) else names)


def as_pandas(table: Any, what: str, names: Sequence[str] | None = None) -> pd.DataFrame:
    """A pandas table as it is; and of any that speaks Arrow, such as Polars', the named columns."""
    names = columns_of(table, what) if names is None else list(names)
    if isinstance(table, pd.DataFrame):
        return table
    try:
        if hasattr(table, "get_column"):
            columns = {name: _from_polars(table.get_column(name)) for name in names}
        else:
            whole = pa.table(table)
            columns = {name: _from_arrow(whole[name]) for name in names}
    except (pa.ArrowException, KeyError, ValueError) as error:
        raise InputError(f"{what} has a column that pandas cannot hold: {error}") from error
    return pd.DataFrame(columns, copy=False)


def _from_polars(column: Any) -> pd.Series:
    if str(column.dtype) in ("Object", "Int128", "UInt128"):  # Arrow has no such types.
        return pd.Series(column.to_list(), dtype=object)
    return _from_arrow(pa.chunked_array([column.to_arrow()]))


def _from_arrow(column: pa.ChunkedArray) -> pd.Series:
    if str(column.type) == "extension<arrow.uuid>":
        return pd.Series(column.to_pylist(), dtype=object)
    # Beside a null, whole numbers and truth values need pandas' nullable types.
    if column.null_count and (pa.types.is_integer(column.type) or column.type == pa.bool_()):
        return pd.Series(pd.array(column[:0].to_numpy()).dtype.__from_arrow__(column))
    return column.to_pandas(integer_object_nulls=True)


def lacking(what: str, wanted: str, labels: Iterable[Any]) -> InputError:
    """The error for a table that has no column `wanted`."""
    return InputError(
        f"{what} has no column {wanted}; its columns are {str([*labels][:30])[:1000]}. If it came "
        "from a file, check the separator and the header row."
    )


def select(
    table: Any, required: Sequence[str], what: str, optional: Iterable[str] = ()
) -> pd.DataFrame:
    """The named columns, in any case and with spaces for underscores, without wholly empty rows."""
    labels = columns_of(table, what)
    names = dict.fromkeys([*required, *optional])
    exact: dict[Any, list[int]] = {}
    for position, label in enumerate(labels):
        exact.setdefault(label, []).append(position)
    positions = {}
    for name in names:
        found = exact.get(name) or [
            i for i, x in enumerate(labels) if _header(x) == _header(name) and x not in names
        ]
        if len(found) > 1:
            raise InputError(f"{what} has more than one column named {name!r}.")
        if found:
            positions[name] = found[0]
        elif name in required:
            raise lacking(what, repr(name), labels)
    if not isinstance(table, pd.DataFrame):
        # Rows are counted apart, since a table of no columns may not know how many it has.
        if not (used := list(dict.fromkeys(labels[at] for at in positions.values()))):
            return pd.DataFrame(index=range(len(table)))
        return select(as_pandas(table, what, used), required, what, names)
    # Without ids, an empty row may be a person of whom nothing is known.
    if UNIT_ID in positions and table.iloc[:, positions[UNIT_ID]].hasnans:
        table = table.dropna(how="all")
    chosen = table.take(list(positions.values()), axis=1)
    is_spelled_so = all(labels[position] == name for name, position in positions.items())
    return chosen if is_spelled_so else chosen.set_axis(list(positions), axis=1)


def respelled(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """The frame with headers that differ from `names` only in that way set to them."""
    wanted = {_header(name): name for name in names if name not in frame}
    return frame.rename(columns=lambda label: wanted.pop(_header(label), label))


def is_saved_index(name: str) -> bool:
    """Whether a column has the name that pandas gives to an index that it saves with a table."""
    return "Unnamed: " in name or name.startswith(("__index_level_", "__null_dask_index"))


def first_row(column: pd.Series, flagged: Any) -> str:
    """Words for the first flagged entry of a column."""
    position = int(np.argmax(flagged))
    value = column.iloc[position]
    value = value.item() if isinstance(value, np.generic) else value
    return f"Column {column.name!r} has {value!r} in row {column.index[position]}"


def ordinary(column: pd.Series) -> pd.Series:
    """An Arrow-backed or sparse column of anything but numbers or text, in pandas' usual types."""
    dtype = column.dtype
    if isinstance(dtype, pd.SparseDtype):
        return column.sparse.to_dense()
    if not isinstance(dtype, pd.ArrowDtype):
        return column
    if dtype.kind in "biuf" or str(dtype.pyarrow_dtype) in ("string", "large_string"):
        return column
    array = pa.array(column)
    if isinstance(array.type, pa.BaseExtensionType):  # such as UUIDs
        converted = pd.Series(array.to_pylist(), dtype=object)
    else:
        converted = array.to_pandas(date_as_object=False, integer_object_nulls=True)
    return converted.set_axis(column.index).rename(column.name)


def holds_numbers(column: pd.Series) -> bool:
    """Whether a column's type is a number, a truth value, a time or a duration."""
    column = ordinary(column)
    if types.is_object_dtype(column):
        return types.infer_dtype(column, skipna=True) in _NUMBER_LIKE
    return column.dtype.kind in "biufMm"


def is_time_of_day(column: pd.Series) -> bool:
    """Whether a column holds times of day, as objects or as text."""
    present = _text(column.dropna().head(_SHORT_TABLE)).dropna()
    return len(present) > 0 and bool(present.str.fullmatch(f"{_CLOCK}(?::.*)?").all())


def as_strings(column: pd.Series) -> pd.Series:
    """Any column as text, in which missing values stay missing. Raw bytes become hexadecimal."""
    column = ordinary(column)
    try:  # Each duration by itself, or else whole days would lose their clock.
        return (column.astype(object) if column.dtype.kind == "m" else column).astype(_STRINGS)
    except UnicodeDecodeError:
        return column.astype(object).map(as_text, na_action="ignore").astype(_STRINGS)


def _text(column: pd.Series) -> pd.Series:
    """A column as bare lower-case text, in which a blank is missing."""
    text = (
        as_strings(column).astype("string[pyarrow]").str.normalize("NFKC").str.strip().str.lower()
    )
    return text.mask(text == "")


def kind_of(column: pd.Series) -> Kind:
    """How a feature is meant. Plain digits in text are codes, and a pandas category is one.

    Raises:
        InputError: For dates in any spelling but ISO's, where day and month cannot be told apart.
    """
    column = ordinary(column)
    if types.is_object_dtype(column):
        column = column.infer_objects()
    if column.dtype.kind == "M":
        return "date"
    if holds_numbers(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return "number" if holds_numbers(column) else "category"
    labels = _text(pd.Series(_factorized(column)[1])).dropna().drop_duplicates()
    if len(labels) and labels.isin(["true", "false"]).all():
        return "number"
    if labels.str.isdigit().all() or not labels.str.contains(r"\d").any():
        return "category"
    iso, dated = labels.str.fullmatch(_ISO_DATE), labels.str.fullmatch(_OTHER_DATE)
    if (iso | dated).mean() >= _MOSTLY:
        if (dated & ~iso).any():
            _days(column)  # It refuses them.
        return "date"
    exact, short = labels.str.fullmatch(_EXACT_CLOCK), labels.str.fullmatch(_CLOCK)
    if (exact | short).mean() >= _MOSTLY and (exact.any() or short.sum() >= _MANY_FIGURES):
        return "number"
    decimal = labels.str.fullmatch(_DECIMAL)
    figures = decimal | labels.str.fullmatch(_FIGURE)
    fractional = (decimal & ~labels.str.isdigit()) | labels.str.fullmatch(r"-?[\d.]+,[\d.,]+")
    if figures.mean() >= _MOSTLY and (figures.sum() >= _MANY_FIGURES or fractional.any()):
        return "number"
    return "category"


def _days(column: pd.Series, strict: bool = True) -> np.ndarray:
    """Times as days since 1970, in UTC where they have a zone. Text must be in ISO 8601."""
    times = column
    if column.dtype.kind != "M":
        text = _text(column).str.upper()
        times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
        # pandas also reads a bare year, and slashes.
        times = times.where(text.str.fullmatch(_ISO_DATE, case=False).fillna(False))
        if strict and (unreadable := (times.isna() & text.notna()).to_numpy()).any():
            raise InputError(
                f"{first_row(column, unreadable)}, where a date such as 2024-03-01 is needed. "
                "Convert the column with pd.to_datetime(column, format=...), or make it a pandas "
                "category."
            )
    moments = (times if times.dt.tz is None else times.dt.tz_convert(None)).to_numpy()
    return (moments - np.datetime64(0, "D")) / np.timedelta64(1, "D")


def numbers(
    column: pd.Series, *, complete: bool = False, dates: bool = False, strict: bool = True
) -> np.ndarray:
    """A column as finite float64, with NaN for a missing value unless it must be `complete`.

    Times, durations and times of day count in days. With `dates`, text is read as times.
    Unless `strict`, nothing is refused, and what cannot be read is NaN.
    """
    column = ordinary(column)
    if types.is_object_dtype(column) and types.infer_dtype(column).startswith("timedelta"):
        column = pd.to_timedelta(column)
    if column.dtype.kind == "M" or dates:
        values = _days(column, strict)
    elif column.dtype.kind == "m":
        values = column.to_numpy() / np.timedelta64(1, "D")
    elif column.dtype.kind in "biuf":
        values = column.to_numpy(float, na_value=np.nan)
    else:
        text = _text(column)
        parsed = pd.to_numeric(text.replace(_TRUTH), errors="coerce")
        values = parsed.to_numpy(float, na_value=np.nan)
        if (np.isnan(values) & text.notna().to_numpy()).any():
            clock = text.str.replace(f"^({_CLOCK})$", r"\1:00", regex=True)
            spans = pd.to_timedelta(clock.where(clock.str.fullmatch(_EXACT_CLOCK).fillna(False)))
            values = np.where(spans.isna(), values, spans.to_numpy() / np.timedelta64(1, "D"))
        if strict and (unreadable := np.isnan(values) & text.notna().to_numpy()).any():
            raise InputError(
                f"{first_row(column, unreadable)}, where a number such as 1234.5 is needed. See "
                "read_csv's decimal, thousands and na_values; labels must be a pandas category."
            )
    if strict and (bad := ~np.isfinite(values) if complete else np.isinf(values)).any():
        raise InputError(f"{first_row(column, bad)}, where a finite number is needed.")
    return np.ascontiguousarray(values)


def plain_columns(frame: pd.DataFrame) -> dict[Any, np.ndarray]:
    """A short table's columns of finite NumPy numbers, read in bulk. Others are left out."""
    dtypes = frame.dtypes.tolist() if len(frame) <= _SHORT_TABLE else []
    positions = [
        position
        for position, dtype in enumerate(dtypes)
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.itemsize <= 8
    ]
    if not positions:
        return {}
    block = frame if len(positions) == len(dtypes) else frame.take(positions, axis=1)
    values = np.ascontiguousarray(block.to_numpy("float64").T)
    exact = (np.abs(values) < 2.0**53).all(1)  # Such numbers come back from a float unchanged.
    columns = zip(block.columns.tolist(), values, positions, exact, strict=True)
    return {name: row.astype(dtypes[at], copy=False) for name, row, at, kept in columns if kept}


def flags(column: pd.Series) -> np.ndarray:
    values = numbers(column, complete=True)
    if (bad := (values != 0) & (values != 1)).any():
        raise InputError(f"{first_row(column, bad)}, where true or false is needed.")
    return values == 1


def as_text(value: object) -> str:
    """One spelling for a label, whether a file gave it as 2, 2.0 or " 2"."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, bytes | bytearray | memoryview):
        with suppress(UnicodeDecodeError):
            text = bytes(value).decode()
            if text.strip() and (text.isprintable() or text == text.strip()):
                return text.strip()
        return f"\\x{value.hex()}" if len(value) else ""
    if isinstance(value, Decimal):
        digits = format(value, "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return str(value).strip()


def _factorized(column: pd.Series) -> tuple[np.ndarray, Any]:
    try:
        return pd.factorize(ordinary(column))
    except TypeError as error:
        raise InputError(f"Column {column.name!r} needs one value in each row: {error}.") from error


def levels(
    column: pd.Series, most: float = np.inf, *, fold: bool = False
) -> tuple[np.ndarray, list[str]]:
    """Each row's position in the column's sorted labels. Missing values have the label "".

    With `fold`, labels that differ only in letter case or Unicode form are one.
    """
    codes, values = _factorized(column)
    if len(values) > most:
        raise InputError(
            f"Column {column.name!r} has {len(values):,} different values, such as "
            f"{values[0]!r}, and a category may have {most}. Is it an id, or numbers read as text?"
        )
    labels = [as_text(value) for value in values] + [""] * bool((codes < 0).any())
    labels = [folded(label) for label in labels] if fold else labels
    distinct, position = np.unique(np.array(labels, dtype=object), return_inverse=True)
    return position[codes], distinct.tolist()


def storable(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame, once it is known that every store gives its columns' types back."""
    require_storable(frame)
    return frame
