"""A quick refusal for a batch whose probabilities cannot fit in this process's memory."""

import math
import os
import sys

from ax_rho.errors import InputError

BYTES_PER_PROBABILITY = 16  # It and its score are held at once, as doubles.
SURELY_FITS = 10_000_000  # units times arms


def _memory_limit() -> float:
    if sys.platform == "win32":  # Its memory grows on disk.
        return math.inf
    import resource

    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])


def require_memory(n_units: int, n_arms: int) -> None:
    """Refuse units who each need their own probabilities, if there is no room for those."""
    needed, limit = BYTES_PER_PROBABILITY * n_units * n_arms, _memory_limit()
    if needed > limit:
        raise InputError(
            f"{n_units:,} units with {n_arms:,} arms need over {needed / 1e9:.1f} GB, and this "
            f"process may use {limit / 1e9:.1f} GB. Pass a part of them with `expected_units`, and "
            "the rest to `add_units`; or pass a Dask table."
        )
