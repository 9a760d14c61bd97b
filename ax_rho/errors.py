"""What can go wrong with input and with stored state."""

from collections.abc import Iterator
from contextlib import contextmanager

from ax.exceptions.core import AxError, UserInputError
from ax.exceptions.storage import JSONEncodeError, SQAEncodeError
from ax.orchestration.orchestrator import OrchestratorInternalError

# How the json module and Ax word it, in a TypeError and an AttributeError.
_REFUSALS = "is not JSON serializable", "which is needed by its constructor"


class InputError(UserInputError, ValueError):
    """A table or an option is at fault. The message names it, and nothing was changed."""


class UnknownClassError(InputError):
    """Stored state names a class of the user's that this process has not imported."""

    @classmethod
    def named(cls, name: str | None, role: str | None = None) -> "UnknownClassError":
        what = " ".join(filter(None, ["the class", name and repr(name), role and f"of {role}"]))
        return cls(
            f"The experiment needs {what}, which this process does not know. Import the module "
            "that defines it, or register it, and load again. Nothing is wrong with what is stored."
        )


class FetchError(OrchestratorInternalError):
    """A delivered batch's outcomes could not be had. The batch stays running, to be asked again.

    The base class is one that Ax's `Orchestrator` lets through. On any other, it would abandon
    the batch and generate a new one.
    """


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
    except (
        DamagedStateError,
        NewerFormatError,
        UnknownClassError,
        MemoryError,
        OSError,
        ImportError,
    ):
        raise
    except Exception as error:
        raise DamagedStateError(
            f"Cannot read {source}: {type(error).__name__}: {str(error)[:500]}"
        ) from error


@contextmanager
def encoding() -> Iterator[None]:
    """Turn an encoder's refusal of one of the user's objects into an `InputError`."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "orig", error)  # SQLAlchemy wraps what a column's encoder raises.
        refused = isinstance(cause, JSONEncodeError | SQAEncodeError)
        if not (refused or any(words in str(cause) for words in _REFUSALS)):
            raise
        raise InputError(
            f"This cannot be stored: {str(cause)[:300]} A runner or metric must keep each argument "
            "of `__init__` as an attribute of that name, made of numbers, text, lists and dicts."
        ) from error
