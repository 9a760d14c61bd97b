"""Where a number's values lie: their usual range, their skew, and which of them stand apart."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri

from ax_rho.data.tables import codec
from ax_rho.data.tables.samples import FEWEST_PEOPLE

TINY = 30  # Fewer values than this show no shape.
# The usual range over the middle half's is about 4 for a normal law, 5.5 for an exponential one,
# and 8 or more for a log-normal one with sigma 1. Above this, a few rows decide a straight line.
_SKEWED = 6.0
# Values are capped, and then wild, this many usual ranges beyond the usual range.
_CAPPED_AT, _WILD_AT = 0.5, 3.0
_STRAIGHT_FOR = 50  # The same for a skewed number, in ranges without the logarithm.
_RARE, _COMMON = 0.05, 0.3
_LEVELS = np.linspace(0.01, 0.99, 50)


def signed_log(distance: Any) -> Any:
    """sign(d) log(1 + |d|), of an array or a tensor."""
    library = torch if isinstance(distance, torch.Tensor) else np
    return library.sign(distance) * library.log1p(abs(distance))


def power_of_two(size: float) -> float:
    """The largest that is not above `size`: a stand-in that gives nobody's value away."""
    return math.ldexp(0.5, math.frexp(size)[1]) if size else 0.0


@codec.registered("Bulk")
@dataclass(frozen=True)
class Bulk:
    """Where a number's values lie.

    A value outside [`wild_below`, `wild_above`] is set apart. Any other is held within
    [`least`, `most`], and if `width` is not 0 it becomes signed_log((value - centre) / width).
    None of these numbers is one person's value, since they travel with every policy.
    """

    least: float = -math.inf
    most: float = math.inf
    wild_below: float = -math.inf
    wild_above: float = math.inf
    centre: float = 0.0
    width: float = 0.0

    def is_wild(self, values: np.ndarray) -> np.ndarray:
        return (values < self.wild_below) | (values > self.wild_above)

    def is_outside(self, values: np.ndarray) -> np.ndarray:
        return (values < self.least) | (values > self.most)

    def tamed(self, values: np.ndarray) -> np.ndarray:
        held = values.clip(self.least, self.most)
        return signed_log((held - self.centre) / self.width) if self.width else held

    def untamed(self, tamed: float) -> float:
        """The inverse of `tamed`, within the caps."""
        if not self.width:
            return float(tamed)
        return self.centre + self.width * math.copysign(math.expm1(min(abs(tamed), 700)), tamed)

    @classmethod
    def of(cls, values: np.ndarray) -> "Bulk":
        distinct, count = np.unique(values, return_counts=True)
        if len(distinct) == 1:
            return cls(float(distinct[0]), float(distinct[0]))
        room = 1 + TINY / len(values)  # A few values understate the range.
        first, last = _without_strays(distinct, count, _WILD_AT * room)
        usual = distinct[first : last + 1], count[first : last + 1]
        ends = _usual_range(*usual)
        bulk = _above_a_floor(*usual) or (_unskewed(*usual, ends) if len(values) >= TINY else cls())
        step = power_of_two(np.ptp(ends := bulk.tamed(ends))) / 8
        low, high = step * math.floor(ends[0] / step), step * math.ceil(ends[1] / step)
        capped, wild = (room * (high - low) * ranges for ranges in (_CAPPED_AT, _WILD_AT))
        below, above = bulk.untamed(low - wild), bulk.untamed(high + wild)
        if bulk.width:  # A logarithm puts those very far out, and the straight line must end.
            start, end = bulk.untamed(low), bulk.untamed(high)
            below = max(bulk.untamed(low - capped), start - _STRAIGHT_FOR * (end - start))
            above = min(bulk.untamed(high + capped), end + _STRAIGHT_FOR * (end - start))
        # A stray value that recurs, such as -999, stands apart however near a logarithm brings it.
        if count[:first].max(initial=0) > 1:
            below = max(below, _between(distinct[first - 1], distinct[first]))
        if count[last + 1 :].max(initial=0) > 1:
            above = min(above, _between(distinct[last], distinct[last + 1]))
        least, most = bulk.untamed(low - capped), bulk.untamed(high + capped)
        return cls(max(least, below), min(most, above), below, above, bulk.centre, bulk.width)


def _between(low: float, high: float) -> float:
    """A round number near the middle."""
    step = power_of_two(high / 4 - low / 4)
    return step * round((low / 2 + high / 2) / step)


def _weights(count: np.ndarray) -> np.ndarray:
    """Weights of distinct values, by which a common one, such as 0, cannot hide the others."""
    weight = np.sqrt(count)
    return np.minimum(weight, (weight.sum() - weight) / 4)


def _quantiles(distinct: np.ndarray, count: np.ndarray, levels: Any) -> np.ndarray:
    weight = _weights(count)
    return distinct[(weight.cumsum() / weight.sum()).searchsorted(levels)]


def _usual_range(distinct: np.ndarray, count: np.ndarray) -> np.ndarray:
    """All but the outer half percents, and as far out as enough people go."""
    ends, values = _quantiles(distinct, count, [0.005, 0.995]), distinct.repeat(count)
    outermost = values[:FEWEST_PEOPLE][-1], values[-FEWEST_PEOPLE:][0]
    return np.array([min(ends[0], outermost[0]), max(ends[1], outermost[1])])


def _blurred(values: np.ndarray, value: float) -> float:
    """The mean of the `FEWEST_PEOPLE` sorted values around one, or itself if so many share it."""
    middle = int(values.searchsorted(value) + values.searchsorted(value, "right")) // 2
    start = max(0, min(middle - FEWEST_PEOPLE // 2, len(values) - FEWEST_PEOPLE))
    return float(value + (values[start : start + FEWEST_PEOPLE] - value).mean())


def _without_strays(distinct: np.ndarray, count: np.ndarray, ranges: float) -> tuple[int, int]:
    """The first and last of sorted values that no wide gap parts from their densest half.

    Beyond such a gap lie a few slips, or a single code or tier. A group with a spread of its own,
    such as big customers, is no stray.
    """
    total = np.r_[0, _weights(count).cumsum()]
    ends = total.searchsorted(total[:-2] + total[-1] / 2) - 1
    starts = np.flatnonzero(ends < len(distinct))
    ends = np.maximum(ends[starts], starts + 1)
    densest = np.argmin(distinct[ends] - distinct[starts])

    def reach(values: np.ndarray, count: np.ndarray, start: int, end: int) -> int:
        gap = np.diff(values[end:])
        for position in end + np.flatnonzero(gap / ranges > values[end:-1] - values[start]):
            beyond = values[position + 1 :]
            codes = len(beyond) <= 3 and np.ptp(beyond) < _RARE * gap[position - end]
            if codes or count[position + 1 :].sum() < min(FEWEST_PEOPLE, _RARE * count.sum()):
                return int(position)
        return len(values) - 1

    start, end, top = int(starts[densest]), int(ends[densest]), len(distinct) - 1
    last = reach(distinct, count, start, end)
    return top - reach(-distinct[::-1], count[::-1], top - last, top - start), last


def _above_a_floor(distinct: np.ndarray, count: np.ndarray) -> Bulk | None:
    """A logarithm for an amount that is often at its least, and has a long tail otherwise."""
    if count[0] < _COMMON * count.sum() or len(distinct) < TINY:
        return None
    excess = (distinct[1:] - distinct[0]).repeat(count[1:])
    low, median, high = np.quantile(excess, [0.25, 0.5, 0.99], method="inverted_cdf")
    bulk = Bulk(centre=float(distinct[0]), width=_blurred(excess, low) / 4)
    return bulk if high > _SKEWED * median else None


def _unskewed(distinct: np.ndarray, count: np.ndarray, ends: np.ndarray) -> Bulk:
    """No logarithm for light tails; else the one that makes the quantiles most nearly normal."""
    quantiles = _quantiles(distinct, count, _LEVELS)
    if not np.ptp(ends) > _SKEWED * (quantiles[37] - quantiles[12]) > 0:
        return Bulk()
    values = distinct.repeat(count)
    least, low, median, high, most = (_blurred(values, q) for q in quantiles[[0, 12, 25, 37, -1]])
    centres = np.array([least, median, most])[:, None, None]
    widths = (high - low or power_of_two(np.ptp(ends))) * 2.0 ** np.arange(-20, 4)[:, None]
    tried = signed_log((quantiles - centres) / widths)
    fit = tried @ ndtri(_LEVELS) / (tried.std(-1) + 1e-9)  # A far centre makes them all equal.
    centre, width = np.unravel_index(fit.argmax(), fit.shape)
    return Bulk(centre=centres[centre].item(), width=widths[width].item())
