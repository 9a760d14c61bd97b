"""Files that are replaced in one step, so that a crash leaves the old contents or the new."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

_WRITE_SIZE = 1 << 20


def write_json(value: Any, path: str | os.PathLike[str]) -> None:
    """Replace the file at `path` in one step, streaming so that no full copy is held in memory."""
    with replacing(path) as file:
        for piece in json.JSONEncoder().iterencode(value):
            for start in range(0, len(piece), _WRITE_SIZE):
                file.write(piece[start : start + _WRITE_SIZE])


@contextmanager
def replacing(target: str | os.PathLike[str]) -> Iterator[TextIO]:
    """A draft that takes the place of `target` if the block ends without an exception."""
    path = Path(target).resolve()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("x", encoding="ascii") as file:
            if path.exists():
                shutil.copymode(path, draft)  # A private file stays private.
            yield file
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush_to_disk(path.parent)


def flush_to_disk(path: str | os.PathLike[str]) -> None:
    """Make a file's contents, or a folder's names, survive a power cut."""
    if os.name != "posix" and os.path.isdir(path):
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
