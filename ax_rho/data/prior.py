"""The `prior` option: what the user states about the outcome before any data."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from ax_rho.data.tables import codec
from ax_rho.errors import InputError

CONSTANT = "constant"
ROUNDED = 1e-4  # A correlation that was copied from a printed table may be off by this much.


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
        coefficients: The means of further coefficients, by name, as an earlier study gives them.
            A name is "constant", or a product such as "offer=coupon:age" or "price:region=north",
            of features, parameters and arms' attributes.
        covariance: Between those coefficients: a matrix in their order, or a table that has
            their names as its index and columns.

    Raises:
        InputError: If a variance is negative or not finite, the noise is 0, or `covariance` is not
            one for `coefficients`.

    Example:
        >>> only_own_slopes = Prior(noise_variance=0.2, arm_slopes=0.001)
        >>> from_a_study = Prior(
        ...     noise_variance=0.2,
        ...     coefficients={"constant": 1.0, "offer=coupon": 0.3, "offer=coupon:age": -0.01},
        ...     covariance=[[0.1, 0, 0], [0, 0.04, -0.0008], [0, -0.0008, 0.00002]],
        ... )
    """

    noise_variance: float
    mean: float = 0.0
    level: float = 0.0
    batch_effects: float = 0.0
    shared_slopes: float = 0.0
    arm_effects: float = 0.0
    arm_slopes: float = 0.0
    shared_terms: float = 0.0
    # Both are kept as tuples, so that priors can be compared and stored.
    coefficients: Any = ()
    covariance: Any = ()

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is float):
            value = getattr(self, name)
            finite = isinstance(value, Real) and math.isfinite(value)
            if not finite or (value < 0 and name != "mean"):
                raise InputError(f"Prior.{name} is {value}; give a finite variance >= 0.")
        if self.noise_variance == 0:
            raise InputError("Prior.noise_variance must be above 0.")
        try:
            means = {str(name): float(mean) for name, mean in dict(self.coefficients).items()}
            given, names = self.covariance, list(means)
            matrix = np.array(given.loc[names, names] if hasattr(given, "loc") else given, float)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                "Prior.coefficients must map names to numbers, and Prior.covariance must have a "
                f"row and a column of numbers for each of them: {error}"
            ) from error
        if means or matrix.size:
            _check(np.array(list(means.values())), matrix)
        object.__setattr__(self, "coefficients", tuple(means.items()))
        object.__setattr__(self, "covariance", tuple(map(tuple, matrix.tolist())))


def _check(means: np.ndarray, covariance: np.ndarray) -> None:
    if covariance.shape != (len(means), len(means)):
        raise InputError(
            f"Prior.covariance has the shape {covariance.shape}; it needs a row and a column for "
            f"each of the {len(means)} coefficients."
        )
    if not (np.isfinite(means).all() and np.isfinite(covariance).all()):
        raise InputError("Prior.coefficients and Prior.covariance must be finite.")
    sd = np.sqrt(abs(covariance.diagonal()))
    correlation = covariance / np.outer(*[np.where(sd > 0, sd, 1)] * 2)
    if max(abs(correlation - correlation.T).max(), -np.linalg.eigvalsh(correlation)[0]) > ROUNDED:
        raise InputError("Prior.covariance must be symmetric, and give no sum a negative variance.")
