"""The `prior` option: what the user states about the outcome before any data."""

import math
from dataclasses import dataclass, fields
from numbers import Real

from ax_rho.data.tables import codec
from ax_rho.errors import InputError


@codec.registered("Prior")
@dataclass(frozen=True, kw_only=True)
class Prior:
    """A Gaussian prior and noise stated outright, in the data's own units.

    Each group's field is the variance of one of its coefficients; zero leaves the group out.

    Args:
        noise_variance: Of one unit's outcome around its mean.
        mean: The outcome that is expected before any data.
        level: The overall level around `mean`.
        batch_effects: Each batch's own level.
        shared_slopes: The slopes on the features that all arms share.
        arm_effects: Each arm's own level.
        arm_slopes: Each arm's own slopes.
        shared_terms: The terms of a formula, or those that like arms share.

    Raises:
        InputError: If a variance is negative or not finite, or the noise is 0.

    Example:
        >>> only_own_slopes = Prior(noise_variance=0.2, arm_slopes=0.001)
    """

    noise_variance: float
    mean: float = 0.0
    level: float = 0.0
    batch_effects: float = 0.0
    shared_slopes: float = 0.0
    arm_effects: float = 0.0
    arm_slopes: float = 0.0
    shared_terms: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            finite = isinstance(value, Real) and math.isfinite(value)
            if not finite or (value < 0 and field.name != "mean"):
                raise InputError(f"Prior.{field.name} is {value}; give a finite variance >= 0.")
        if self.noise_variance == 0:
            raise InputError("Prior.noise_variance must be above 0.")
