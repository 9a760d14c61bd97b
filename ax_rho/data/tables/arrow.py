"""pandas tables as Arrow tables that give back the same values and types, also through Parquet.

Where Arrow or Parquet would change a column, its field carries a note of what it was.
"""

import datetime
import json
import uuid
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pybase64
from pandas.api import types

from ax_rho.errors import InputError

Note = dict[str, Any]
_NOTE = b"ax_rho"
# A pandas category may list every customer of the firm; past this, the unused ones are dropped.
_MANY_CATEGORIES = 10_000
_FAILURES = (pa.ArrowException, AttributeError, NotImplementedError, TypeError, ValueError)


def _items(values: Any) -> str:
    return json.dumps([_tagged(value) for value in values])


def _from_items(text: str) -> list[Any]:
    return [_untagged(item) for item in json.loads(text)]


# A stored letter for each class, with the way to text and back. Subclasses come first.
_OBJECTS: dict[str, tuple[Any, Callable[[Any], str], Callable[[str], Any]]] = {
    "n": (type(None), str, lambda _: None),
    "a": (type(pd.NA), str, lambda _: pd.NA),
    "z": (type(pd.NaT), str, lambda _: pd.NaT),
    "s": (str, str, str),
    "b": (bool | np.bool_, str, lambda text: text == "True"),
    "w": (datetime.timedelta | np.timedelta64, lambda x: str(pd.Timedelta(x)), pd.Timedelta),
    "i": (int | np.integer, lambda x: str(Decimal(int(x))), lambda text: int(Decimal(text))),
    "f": (float | np.floating, lambda x: repr(float(x)), float),
    "m": (Decimal, str, Decimal),
    "y": (bytes | bytearray | memoryview, lambda x: x.hex(), bytes.fromhex),
    "u": (uuid.UUID, str, uuid.UUID),
    "p": (pd.Timestamp | np.datetime64, str, pd.Timestamp),
    "e": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "d": (datetime.date, str, datetime.date.fromisoformat),
    "t": (datetime.time, str, datetime.time.fromisoformat),
    "l": (list, _items, _from_items),
    "g": (tuple, _items, lambda text: tuple(_from_items(text))),
    "r": (np.ndarray, _items, lambda text: pd.Series(_from_items(text)).to_numpy()),
    "k": (dict, lambda x: _items(x.items()), lambda text: dict(_from_items(text))),
}
_TAG_OF: dict[type, str] = {}


def _tagged(value: Any) -> str:
    if (cls := type(value)) not in _TAG_OF:
        tags = [tag for tag, (classes, _, _) in _OBJECTS.items() if issubclass(cls, classes)]
        if not tags:
            raise TypeError(f"it holds {value!r}, of the class {cls.__name__}")
        _TAG_OF[cls] = tags[0]
    return _TAG_OF[cls] + _OBJECTS[_TAG_OF[cls]][1](value)


def _untagged(text: str) -> Any:
    return _OBJECTS[text[0]][2](text[1:])


def to_stream(table: pa.Table) -> pa.Buffer:
    def write(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)

    # Measured first, as a growing buffer is copied often. Arrow's own pool would keep freed pages.
    write(measure := pa.MockOutputStream())
    stream = pa.py_buffer(np.empty(measure.size(), "uint8"))
    write(pa.FixedSizeBufferWriter(stream))
    return stream


def from_stream(data: Any) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def to_parquet(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    # Dictionaries of floats, or of weights, are slow to build and seldom pay.
    varied = (pa.float16(), pa.float32(), pa.float64(), pa.int32())
    repetitive = [field.name for field in table.schema if field.type not in varied]
    pq.write_table(table, sink, use_dictionary=repetitive, write_statistics=False)
    return sink.getvalue()


def from_parquet(data: Any, columns: Sequence[str] | None = None) -> pa.Table:
    """The table, or those of `columns` that it has."""
    file = pq.ParquetFile(pa.BufferReader(data), thrift_string_size_limit=2**31 - 1)
    wanted = [name for name in file.schema_arrow.names if columns is None or name in columns]
    return file.read(wanted, use_threads=False).select(wanted)


def _inline(table: pa.Table) -> str:
    return pybase64.b64encode_as_string(to_stream(table).to_pybytes())


def _from_inline(text: str) -> pa.Table:
    return from_stream(pybase64.b64decode(text))


def _needs_no_note(dtype: Any) -> bool:
    """Whether a type is plain numbers or pandas' default text, which every store keeps."""
    if isinstance(dtype, np.dtype):
        return dtype.kind in "biuf"
    return str(dtype) == "str"


def _encoded(column: pd.Series) -> tuple[Any, Note]:
    dtype = column.dtype
    if (
        isinstance(dtype, np.dtypes.Float64DType)
        and not np.isnan(values := column.to_numpy()).any()
    ):
        return pa.array(values), {}  # Arrow's own search for NaN is several times slower.
    if _needs_no_note(dtype):
        return pa.array(column), {}
    if isinstance(dtype, pd.CategoricalDtype):
        if len(dtype.categories) > _MANY_CATEGORIES:
            column = column.cat.remove_unused_categories()
        categories = _inline(to_arrow(column.cat.categories.to_frame(name=column.name)))
        return pa.array(column.cat.codes), {"categories": categories, "ordered": dtype.ordered}
    if isinstance(dtype, pd.SparseDtype):
        dense = column.sparse.to_dense()
        array, note = _encoded(dense)
        return array, note | {"sparse": _tagged(dtype.fill_value)}
    if types.is_object_dtype(dtype) or (isinstance(dtype, np.dtype) and dtype.kind == "S"):
        values = column.to_numpy(object)
        if types.infer_dtype(values, skipna=True) != "string":
            return pa.array(list(map(_tagged, values)), pa.large_string()), {"objects": True}
        missing = next(iter(values[pd.isna(values)]), None)
        return pa.array(values, pa.large_string(), from_pandas=True), {"text": _tagged(missing)}
    array, note = pa.array(column), {}
    if isinstance(dtype, pd.ArrowDtype):
        note = {"arrow": True}
    elif isinstance(dtype, pd.StringDtype):
        note = {"dtype": f"string[{dtype.storage}]"}
    elif not isinstance(dtype, np.dtype | pd.DatetimeTZDtype):
        note = {"dtype": str(dtype)}
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array, note | {"type": _inline(pa.table([array[:0]], [""]))}


def _decoded(array: pa.ChunkedArray, note: Note) -> Any:
    if "sparse" in note:
        dense = _decoded(array, {key: item for key, item in note.items() if key != "sparse"})
        return pd.arrays.SparseArray(dense, fill_value=_untagged(note["sparse"]))
    if "categories" in note:
        categories = to_pandas(_from_inline(note["categories"])).iloc[:, 0].rename(None)
        index = pd.Index(categories, dtype=categories.dtype, tupleize_cols=False)
        return pd.Categorical.from_codes(array.to_numpy(), index, note["ordered"])
    if "objects" in note:
        values = np.fromiter(map(_untagged, array.to_numpy()), object, len(array))
        return pd.Series(values, dtype=object)
    if "text" in note:
        values = array.to_numpy()
        return pd.Series(np.where(pd.isna(values), _untagged(note["text"]), values), dtype=object)
    if "type" in note and (kind := _from_inline(note["type"]).schema.types[0]) != array.type:
        is_dictionary = pa.types.is_dictionary(kind)
        array = (array.dictionary_encode() if is_dictionary else array).cast(kind)
    if "arrow" in note:
        return pd.arrays.ArrowExtensionArray(array)
    if "dtype" in note:
        return types.pandas_dtype(note["dtype"]).__from_arrow__(array)
    return array.to_pandas()


def _refusal(name: object, dtype: object, error: Exception) -> InputError:
    return InputError(
        f"Column {name!r}, of type {dtype}, cannot be stored: {str(error)[:200]}. Convert it to "
        "numbers or text, or leave it out."
    )


def to_arrow(frame: pd.DataFrame, plain: dict[Any, np.ndarray] | None = None) -> pa.Table:
    """The table without its index. `plain` has any of its columns that are at hand as arrays."""
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"A table has more than one column named {twice!r}.")
    arrays, fields = [], []
    for name in frame.columns.tolist():
        try:
            array, note = (
                (pa.array(plain[name]), {}) if plain and name in plain else _encoded(frame[name])
            )
        except _FAILURES as error:
            raise _refusal(name, frame[name].dtype, error) from error
        arrays.append(array)
        metadata = {_NOTE: json.dumps(note)} if note else None
        fields.append(pa.field(str(name), array.type, metadata=metadata))
    return pa.table(arrays, schema=pa.schema(fields))


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """The inverse of `to_arrow`."""
    notes = {f.name: f.metadata[_NOTE] for f in table.schema if _NOTE in (f.metadata or ())}
    if not notes:
        return table.to_pandas(use_threads=False)  # Its threads would wait on those of torch.
    names = table.column_names
    columns = {name: _decoded(table[name], json.loads(notes.get(name, "{}"))) for name in names}
    return pd.DataFrame(columns, copy=False)


def require_storable(frame: pd.DataFrame) -> None:
    """Refuse a column of a type that Parquet cannot hold, wherever the rows are kept today."""
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, np.dtype | pd.StringDtype | pd.CategoricalDtype):
            continue
        table = to_arrow(frame.iloc[:1, [position]])
        try:
            to_pandas(from_parquet(to_parquet(table)))
        except _FAILURES as error:
            raise _refusal(frame.columns[position], dtype, error) from error
