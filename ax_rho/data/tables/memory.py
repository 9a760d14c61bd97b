"""A clear refusal for any result that cannot fit in this process's memory."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ax_rho.errors import InputError

# For each probability: its short form and that form's text; or else the doubles that limits need.
BYTES_IN_BLOCKS, BYTES_AT_ONCE = 6, 26
SURELY_FITS = 50_000_000  # bytes
ADVICE = (
    "Pass a part of the units with `expected_units`, and the rest to `add_units`; or pass a Dask "
    "table."
)


def _memory_limit() -> float:
    if sys.platform == "win32":  # Its memory grows on disk.
        return math.inf
    import resource

    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])


def require_bytes(needed: float, what: str, advice: str) -> None:
    """Refuse at once to make `what`, such as "The effects for 9 people", if it cannot fit."""
    if needed > SURELY_FITS and needed > (limit := _memory_limit()):
        raise InputError(
            f"{what} need over {needed / 1e9:.1f} GB, and this process may use "
            f"{limit / 1e9:.1f} GB. {advice}"
        )


def require_table(n_rows: int, n_columns: int, advice: str) -> None:
    """The same for a table of results, which is held twice while it is put together."""
    require_bytes(16 * n_rows * n_columns, f"{n_rows:,} rows of {n_columns:,} columns", advice)


def require_memory(n_units: int, n_arms: int, *, in_blocks: bool = False) -> None:
    """Refuse units who each need their own probabilities, if there is no room for those."""
    needed = (BYTES_IN_BLOCKS if in_blocks else BYTES_AT_ONCE) * n_units * n_arms
    require_bytes(needed, f"{n_units:,} units with {n_arms:,} arms", ADVICE)


@contextmanager
def explaining_lack_of_memory(advice: str = ADVICE) -> Iterator[None]:
    """For work that passes `require_bytes`, but not with all else that is in memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Torch has no class of its own for this on the processor.
        is_torchs = isinstance(error, torch.cuda.OutOfMemoryError) or "CPUAllocator" in str(error)
        if not (is_torchs or isinstance(error, MemoryError)):
            raise
        raise InputError(f"Memory ran out for this many units and arms. {advice}") from error
