"""Tables as Parquet files that are written once, and referred to by URL and checksum.

A file is complete before its reference is stored, and never changes afterwards. So a crash can
leave a file that nothing refers to, but no reference to a partial file.
"""

import os
import secrets
import zlib
from collections.abc import Sequence
from typing import Any

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from ax_rho.errors import DamagedStateError, InputError
from ax_rho.files import flush_to_disk

Reference = dict[str, Any]


def folder_url(location: str | os.PathLike[str]) -> str:
    """A path or URL in a form that means the same from any working directory."""
    system, path = fsspec.url_to_fs(os.fspath(location))
    if "memory" in system.protocol:
        raise InputError(f"Rows in {location!r} would be lost when this process ends.")
    return path if isinstance(system, LocalFileSystem) else os.fspath(location).rstrip("/")


def write(frame: pd.DataFrame, folder: str, name: str) -> Reference:
    table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1).replace_schema_metadata()
    sink = pa.BufferOutputStream()
    # Dictionaries of floats are slow to build and seldom pay.
    repetitive = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    pq.write_table(table, sink, use_dictionary=repetitive, write_statistics=False)
    data = memoryview(sink.getvalue())
    url = f"{folder}/{name}-{secrets.token_hex(8)}.parquet"
    system, path = fsspec.url_to_fs(url)
    system.makedirs(os.path.dirname(path), exist_ok=True)
    with system.open(path, "wb") as file:
        file.write(data)
    if isinstance(system, LocalFileSystem):
        flush_to_disk(path)
        flush_to_disk(os.path.dirname(path))
    return {
        "parquet": url,
        "size": len(data),
        "crc32": zlib.crc32(data),
        "columns": table.column_names,
    }


def read(reference: Reference, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """The table, or those of `columns` that it has."""
    require_present(reference)
    system, path = fsspec.url_to_fs(reference["parquet"])
    data = system.cat_file(path)
    if zlib.crc32(data) != reference["crc32"]:
        raise DamagedStateError(f"{reference['parquet']} does not match its checksum.")
    file = pq.ParquetFile(pa.BufferReader(data))
    wanted = [name for name in file.schema_arrow.names if columns is None or name in columns]
    return file.read(wanted, use_threads=False).select(wanted).to_pandas()


def require_present(reference: Reference) -> None:
    """The check that needs no reading: the file is there, at its full size."""
    system, path = fsspec.url_to_fs(reference["parquet"])
    try:
        if system.size(path) == reference["size"]:
            return
    except FileNotFoundError:
        pass
    raise DamagedStateError(f"The unit rows in {reference['parquet']} are missing or cut short.")
