"""Tables, tensors and settings as JSON text. Loading builds registered dataclasses only."""

import json
import math
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pybase64
import torch
from torch import Tensor

from ax_rho.data.tables import arrow
from ax_rho.data.tables.frames import plain_columns
from ax_rho.errors import DamagedStateError, UnknownClassError

Blob = dict[str, Any]
Class = TypeVar("Class", bound=type)

_CLASSES: dict[str, tuple[type, dict[str, str]]] = {}
_STORED_AS: dict[type, tuple[str, dict[str, str]]] = {}
_PROBE_BYTES, _FRAME_BYTES = 1 << 14, 1 << 22


def registered(name: str, **stored_fields: str) -> Callable[[Class], Class]:
    """Allow a dataclass in stored text, as `name`. That name and its fields are the format.

    `stored_fields` gives the stored name of each field that the code calls otherwise.
    """

    def register(cls: Class) -> Class:
        _CLASSES[name] = cls, {stored: field for field, stored in stored_fields.items()}
        _STORED_AS[cls] = name, {f.name: stored_fields.get(f.name, f.name) for f in fields(cls)}
        return cls

    return register


def _compressed(view: memoryview) -> Any:
    """Long data in frames made by several threads, which zstd reads as one."""
    if len(view) <= _FRAME_BYTES:
        return pa.compress(view, "zstd")
    frames = (view[start : start + _FRAME_BYTES] for start in range(0, len(view), _FRAME_BYTES))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return b"".join(pool.map(lambda frame: pa.compress(frame, "zstd"), frames))


def _pack(data: Any) -> Blob:
    """Bytes as base64 with a checksum; compressed unless samples show that it would not pay."""
    view = memoryview(data).cast("B")
    starts = range(0, len(view), max(_PROBE_BYTES, len(view) // 16))
    probe = b"".join(view[start : start + _PROBE_BYTES] for start in starts)
    blob: Blob = {"size": len(view), "zstd": len(pa.compress(probe, "zstd")) < 0.8 * len(probe)}
    if blob["zstd"]:
        view = memoryview(_compressed(view))
    text = pybase64.b64encode_as_string(view)
    return blob | {"crc32": zlib.crc32(view), "base64": text}


def checked_bytes(blob: Blob) -> bytes:
    """A blob's bytes as stored, or an error if any has changed."""
    try:
        data = pybase64.b64decode(blob["base64"], validate=True)
        if zlib.crc32(data) == blob["crc32"]:
            return data
    except (KeyError, TypeError, ValueError):
        pass
    raise DamagedStateError("Stored rows do not match their checksum.")


def _unpack(blob: Blob) -> Any:
    data = checked_bytes(blob)
    return pa.decompress(data, blob["size"], "zstd") if blob["zstd"] else data


def pack_table(frame: pd.DataFrame) -> Blob:
    return _pack(arrow.to_stream(arrow.to_arrow(frame, plain_columns(frame))))


def unpack_table(blob: Blob) -> pd.DataFrame:
    return arrow.to_pandas(arrow.from_stream(_unpack(blob)))


def pack_tensor(tensor: Tensor) -> Blob:
    array = tensor.detach().cpu().numpy()
    data = np.ascontiguousarray(array).reshape(-1).view("uint8")
    return _pack(data) | {"dtype": array.dtype.str, "shape": list(array.shape)}


def unpack_tensor(blob: Blob) -> Tensor:
    return torch.from_numpy(
        np.frombuffer(_unpack(blob), blob["dtype"]).reshape(blob["shape"]).copy()
    )


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if type(value) in _STORED_AS:
        name, stored = _STORED_AS[type(value)]
        named = {key: _plain(getattr(value, field)) for field, key in stored.items()}
        return {"class": name, "fields": named}
    if isinstance(value, Tensor):
        return {"tensor": pack_tensor(value)}
    if isinstance(value, pd.DataFrame):
        return {"table": pack_table(value)}
    if isinstance(value, dict):
        return {"pairs": [[_plain(key), _plain(item)] for key, item in value.items()]}
    return value.item() if isinstance(value, np.generic) else value


def _built(value: Any) -> Any:
    match value:
        case list():
            return tuple(_built(item) for item in value)
        case {"tensor": blob}:
            return unpack_tensor(blob)
        case {"table": blob}:
            return unpack_table(blob)
        case {"pairs": pairs}:
            return dict(_built(pairs))
        case {"float": text}:
            return float(text)
        case {"class": name, "fields": named}:
            if name not in _CLASSES:
                raise UnknownClassError.named(name)
            cls, field_of = _CLASSES[name]
            return cls(**{field_of.get(key, key): _built(item) for key, item in named.items()})
    return value


def dumps(value: Any) -> str:
    return json.dumps(_plain(value), separators=(",", ":"), allow_nan=False)


def loads(text: str) -> Any:
    """The inverse of `dumps`, with tuples for lists."""
    return _built(json.loads(text))
