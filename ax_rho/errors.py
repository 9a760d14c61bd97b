"""What can go wrong with input and with stored state."""

from collections.abc import Iterator
from contextlib import contextmanager

from ax.exceptions.core import AxError, UserInputError


class InputError(UserInputError, ValueError):
    """A table or an option is at fault. The message names it, and nothing was changed."""


class ConflictError(AxError):
    """Another client wrote the experiment first. Nothing was overwritten."""


class DamagedStateError(AxError):
    """Stored state cannot be read in full."""


class NewerFormatError(AxError):
    """Stored state was written by a later release of ax-rho."""


@contextmanager
def decoding(source: str) -> Iterator[None]:
    """Name `source` in whatever Ax's decoders raise: on damaged input that can be anything."""
    try:
        yield
    except (DamagedStateError, NewerFormatError, MemoryError):
        raise
    except Exception as error:
        raise DamagedStateError(
            f"Cannot read {source}: {type(error).__name__}: {str(error)[:500]}"
        ) from error
