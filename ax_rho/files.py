"""Files that are replaced in one step, so that a crash leaves the old contents or the new."""

import hashlib
import json
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from ax_rho.errors import ConflictError

if os.name == "posix":
    import fcntl

_WRITE_SIZE = 1 << 20


def digest(file: Any) -> str:
    """Tells one content of an open binary file from another."""
    return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(value: Any, path: str | os.PathLike[str], *, expected: str | None = None) -> str:
    """Replace the file at `path` in one step, streaming so that no full copy is held in memory.

    Returns the new file's `digest`. See `replacing` for `expected`.
    """
    with replacing(path, expected=expected) as file:
        for piece in json.JSONEncoder().iterencode(value):
            for start in range(0, len(piece), _WRITE_SIZE):
                file.write(piece[start : start + _WRITE_SIZE])
        file.seek(0)
        return digest(file.buffer)


@contextmanager
def replacing(target: str | os.PathLike[str], *, expected: str | None = None) -> Iterator[TextIO]:
    """A draft that takes the place of `target` if the block ends without an exception.

    Raises:
        ConflictError: If a `digest` is `expected`, and the file there has another.
    """
    path = Path(target).resolve()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("x+", encoding="ascii") as file:
            if path.exists():
                _copy_access(path, draft)
            yield file
        flush_to_disk(draft)
        with _locked(path.parent):
            if expected is not None:
                _require_unchanged(path, expected)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush_to_disk(path.parent)


def _copy_access(path: Path, draft: Path) -> None:
    """A private file stays private, and a shared one shared, as far as this user may say so."""
    old = path.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)) if os.name == "posix" else ():
        with suppress(OSError):
            os.chown(draft, owner, group)
    # Another group gets no more than everyone had.
    beyond_everyone = stat.S_IRWXG & ~((old.st_mode & stat.S_IRWXO) << 3)
    withheld = beyond_everyone if draft.stat().st_gid != old.st_gid else 0
    draft.chmod(stat.S_IMODE(old.st_mode) & ~withheld)


def _require_unchanged(path: Path, expected: str) -> None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if digest(file) != expected:
            raise ConflictError(
                f"{path} was changed after this client last read or wrote it. Nothing was saved. "
                "Call `load_from_json_file` and repeat your calls on the new client, or save "
                "under another name."
            )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other processes from replacing a file between our check and our own replacement."""
    with ExitStack() as stack:
        if os.name == "posix":
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with suppress(OSError):  # Some network file systems cannot lock a folder.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def flush_to_disk(path: str | os.PathLike[str]) -> None:
    """Make a file's contents, or a folder's names, survive a power cut."""
    if os.name != "posix" and os.path.isdir(path):
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
