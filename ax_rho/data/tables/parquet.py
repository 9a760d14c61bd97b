"""Tables as Parquet files that are written once, and referred to by URL and checksum.

A file is complete before its reference is stored, and never changes afterwards. So a crash can
leave a file that nothing refers to, but no reference to a partial file.
"""

import os
import secrets
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import fsspec
import pandas as pd
from fsspec.implementations.local import LocalFileSystem

from ax_rho.data.tables import arrow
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
    table = arrow.to_arrow(frame)
    data = memoryview(arrow.to_parquet(table))
    url = f"{folder}/{name}-{secrets.token_hex(8)}.parquet"
    system, path = fsspec.url_to_fs(url)
    # A path with no root starts with a bucket, which needs no folders and `makedirs` would create.
    if system.root_marker or path.startswith("/"):
        system.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with system.open(path, "wb") as file:
            file.write(data)
    except FileNotFoundError as error:
        raise InputError(f"Cannot write to {folder}: check that its bucket exists.") from error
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
    return arrow.to_pandas(arrow.from_parquet(data, columns))


def require_present(reference: Reference) -> None:
    """The check that needs no reading: the file is there, at its full size."""
    system, path = fsspec.url_to_fs(reference["parquet"])
    for _ in range(2):
        with suppress(FileNotFoundError):
            if system.size(path) == reference["size"]:
                return
        system.invalidate_cache()  # fsspec's listing may be older than another process's file.
    raise DamagedStateError(f"The unit rows in {reference['parquet']} are missing or cut short.")
