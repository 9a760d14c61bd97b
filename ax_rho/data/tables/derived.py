"""Metrics that are worked out from others, unit by unit: ratios and capped amounts."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ax_rho.data.tables import codec

Read = Callable[[str], np.ndarray]
Array = TypeVar("Array", np.ndarray, Tensor)


@codec.registered("Ratio")
@dataclass(frozen=True)
class Ratio:
    """One metric's mean over another's.

    A ratio has no value for one unit, so models and limits are given `R + (numerator - R *
    denominator) / D`, with `R` the `point` and `D` the `scale`. Under any arm or mix of arms, the
    mean of that is above `R` just when the ratio is. A batch's `season`, by which all its ratios
    lie above the run's, is taken off first.
    """

    numerator: str
    denominator: str
    point: float = 0.0
    scale: float = 1.0
    season: float = 0.0
    sizes: tuple[float, ...] = ()  # under a relative bound, each arm's denominator over `scale`

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.numerator, self.denominator

    def values(self, read: Read) -> np.ndarray:
        top, bottom = read(self.numerator), read(self.denominator)
        return linearised(top, bottom, self.point + self.season, self.scale) - self.season


def linearised(numerator: Array, denominator: Array, point: Any, scale: Any) -> Array:
    """The delta method's outcome, for arrays or tensors."""
    return point + (numerator - point * denominator) / scale


@codec.registered("Capped")
@dataclass(frozen=True)
class Capped:
    """A metric whose values above `at` count as that. A `quantile` finds `at` from the data."""

    metric: str
    at: float | None = None
    quantile: float | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.metric,)

    def values(self, read: Read) -> np.ndarray:
        return np.minimum(read(self.metric), math.inf if self.at is None else self.at)


Derived = Mapping[str, Ratio | Capped]


def attached_inputs(derived: Derived, names: Iterable[str]) -> list[str]:
    """The metrics that must be attached for `names` to be known."""
    found = (attached_inputs(derived, derived[n].inputs) if n in derived else [n] for n in names)
    return list(dict.fromkeys(name for some in found for name in some))


def values_of(derived: Derived, name: str, read: Read) -> np.ndarray:
    """A metric's values, given a way to `read` those that are attached."""
    if name not in derived:
        return read(name)
    return derived[name].values(lambda other: values_of(derived, other, read))
