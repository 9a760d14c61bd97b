"""Noise laws with mean 0 and variance 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from ax_rho.comparison.problems.problem import place_in_queue
from ax_rho.errors import InputError

NoiseLaw = Literal["gaussian", "gumbel", "student_t"]
STUDENT_DEGREES = 3  # the heaviest whole number of degrees of freedom with a finite variance

_LAWS: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "gumbel": lambda rng, shape: (rng.gumbel(size=shape) - np.euler_gamma) * np.sqrt(6) / np.pi,
    "student_t": lambda rng, shape: (
        rng.standard_t(STUDENT_DEGREES, shape) * np.sqrt(1 - 2 / STUDENT_DEGREES)
    ),
}


def require_law(law: NoiseLaw) -> NoiseLaw:
    if law not in tuple(_LAWS):
        raise InputError(f"noise must be one of {list(_LAWS)}, not {law!r}.")
    return law


def queued_noise(
    rng: np.random.Generator, law: NoiseLaw, arms: np.ndarray, n_arms: int
) -> np.ndarray:
    """Standardised noise (n_units,), dealt to the units from one queue for each arm."""
    return _LAWS[law](rng, (n_arms, len(arms)))[arms, place_in_queue(arms)]
