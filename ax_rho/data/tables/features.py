"""What one feature's values are like: their kind, their usual range and their skew."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri

from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import (
    UNIT_ID,
    Kind,
    holds_numbers,
    kind_of,
    levels,
    numbers,
    ordinary,
)
from ax_rho.data.tables.ids import keys_of, mix
from ax_rho.errors import InputError

MAX_CATEGORIES = 500
# Features are fitted on this many rows, chosen by id so that Dask and pandas choose the same.
SAMPLE_ROWS = 8192
# With fewer values than these behind it, a feature's scale, or even its kind, is provisional.
SETTLED, TINY = 200, 30
# Text with more distinct values than this, nearly one to a row, is an id.
_LIKELY_ID = 60
# (99th - 1st percentile) / (75th - 25th) is 3.4 for a normal law, 4.2 for an exponential one, and
# 7 for a log-normal one with sigma 1. Above this, a few rows would decide a straight line.
_SKEWED = 8.0
# Values are capped, and then wild, this many usual ranges beyond the usual range.
_CAPPED_AT, _WILD_AT = 0.5, 3.0
_RARE, _COMMON = 0.05, 0.3
_RANK = "ax_rho rank"
_LEVELS = np.linspace(0.01, 0.99, 50)

# A factor is a feature and one of its levels. For a number, None is its value and "" is missing.
Factor = tuple[str, str | None]


def signed_log(distance: Any) -> Any:
    """sign(d) log(1 + |d|), of an array or a tensor."""
    library = torch if isinstance(distance, torch.Tensor) else np
    return library.sign(distance) * library.log1p(abs(distance))


@codec.registered("Bulk")
@dataclass(frozen=True)
class Bulk:
    """Where a number's values lie.

    A value outside [`wild_below`, `wild_above`] counts as missing. Any other is held within
    [`least`, `most`], and if `width` is not 0 it becomes signed_log((value - centre) / width).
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
        usual, weight = distinct[first : last + 1], _weights(count[first : last + 1])
        share = weight.cumsum() / weight.sum()
        bulk = _above_a_floor(usual, count[first : last + 1]) or (
            _unskewed(usual[share.searchsorted(_LEVELS)]) if len(values) >= TINY else cls()
        )
        low, high = bulk.tamed(usual[share.searchsorted([0.005, 0.995])]).tolist()
        capped, wild = (room * (high - low) * ranges for ranges in (_CAPPED_AT, _WILD_AT))
        below, above = bulk.untamed(low - wild), bulk.untamed(high + wild)
        # A stray value that recurs is a code, such as -999, however near a logarithm brings it.
        if count[:first].max(initial=0) > 1:
            below = max(below, float(distinct[first - 1] / 2 + distinct[first] / 2))
        if count[last + 1 :].max(initial=0) > 1:
            above = min(above, float(distinct[last] / 2 + distinct[last + 1] / 2))
        least, most = bulk.untamed(low - capped), bulk.untamed(high + capped)
        return cls(max(least, below), min(most, above), below, above, bulk.centre, bulk.width)


def _weights(count: np.ndarray) -> np.ndarray:
    """Weights of distinct values, by which a common one, such as 0, cannot hide the others."""
    weight = np.sqrt(count)
    return np.minimum(weight, (weight.sum() - weight) / 4)


def _without_strays(distinct: np.ndarray, count: np.ndarray, ranges: float) -> tuple[int, int]:
    """The first and last of sorted values that no wide gap parts from their densest half."""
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
            if codes or count[position + 1 :].sum() <= _RARE * count.sum():
                return int(position)
        return len(values) - 1

    start, end, top = int(starts[densest]), int(ends[densest]), len(distinct) - 1
    last = reach(distinct, count, start, end)
    return top - reach(-distinct[::-1], count[::-1], top - last, top - start), last


def _above_a_floor(distinct: np.ndarray, count: np.ndarray) -> Bulk | None:
    """A logarithm for an amount that is often at its least, and has a long tail otherwise."""
    if count[0] < _COMMON * count.sum() or len(distinct) < TINY:
        return None
    share = count[1:].cumsum() / count[1:].sum()
    low, median, high = distinct[1:][share.searchsorted([0.25, 0.5, 0.99])] - distinct[0]
    bulk = Bulk(centre=float(distinct[0]), width=float(low) / 4)
    return bulk if high > _SKEWED * median else None


def _unskewed(quantiles: np.ndarray) -> Bulk:
    """No logarithm for light tails; else the one that makes the quantiles most nearly normal."""
    middle = quantiles[37] - quantiles[12]
    if not quantiles[-1] - quantiles[0] > _SKEWED * middle > 0:
        return Bulk()
    centres, widths = quantiles[[0, 25, -1], None, None], middle * 2.0 ** np.arange(-20, 4)[:, None]
    tried = signed_log((quantiles - centres) / widths)
    fit = tried @ ndtri(_LEVELS) / tried.std(-1)
    centre, width = np.unravel_index(fit.argmax(), fit.shape)
    return Bulk(centre=centres[centre].item(), width=widths[width].item())


def _root_mean_square(distance: np.ndarray) -> float:
    most = np.abs(distance).max()  # Dividing by it keeps the squares from overflowing.
    return float(most * np.mean((distance / most) ** 2) ** 0.5) if most else 0.0


@codec.registered("Feature")
@dataclass(frozen=True)
class Feature:
    """A category with its labels, or a number that enters as (bulk.tamed(x) - origin) / scale."""

    name: str
    is_number: bool
    origin: float = 0.0
    scale: float = 0.0  # 0 while every value seen has been the origin
    labels: tuple[str, ...] = ()
    is_date: bool = False
    bulk: Bulk = Bulk()
    given_origin: float = 0.0  # These two serve a cost column, which is also needed untamed.
    given_scale: float = 1.0
    n_values: int = 0  # that it was fitted on
    share_outside: float = 0.0  # of those values
    fitted_at: int = 0  # units enrolled by then

    @property
    def factors(self) -> list[Factor]:
        value: list[Factor] = [(self.name, None)] if self.is_number else []
        return value + [(self.name, label) for label in self.labels]

    @property
    def is_untyped(self) -> bool:
        """Whether it has only ever been missing."""
        return not self.is_number and self.labels == ("",)

    def value_at(self, encoded: float) -> float:
        """The number, or days since 1970, that has a given value in the design."""
        return self.bulk.untamed(self.origin + (self.scale or 1) * encoded)

    def read(self, column: pd.Series, *, strict: bool = True) -> np.ndarray:
        return numbers(column, dates=self.is_date, strict=strict)

    @classmethod
    def of(cls, frame: pd.DataFrame, name: str, kind: Kind | None, *, raw: bool) -> "Feature":
        """The feature fitted to a table, without labels yet. With `raw` it is left as given."""
        column, sample = ordinary(frame[name]), sampled(frame, name)
        sample = column if sample.isna().all() else sample
        if kind is None and sample.isna().all():
            return cls(name, False)
        if (kind := kind or kind_of(sample)) == "category":
            if len(column) < 2 * MAX_CATEGORIES and column.nunique() > 0.95 * len(column):
                levels(column, _LIKELY_ID)
            return cls(name, False, n_values=int(sample.count()))
        feature = cls(name, True, scale=float(raw), is_date=kind == "date")
        values = _present(feature.read(sample))
        feature = replace(feature, n_values=len(values))
        if len(sample) < len(column) and (len(values) == 0 or values[0] == values[-1]):
            whole = _present(feature.read(column))  # A rare flag may be missed by the sample.
            values = np.sort(np.r_[values, whole[:1], whole[-1:]])
        if raw or len(values) == 0:
            return feature
        bulk, median = Bulk.of(values), float(values[len(values) // 2])
        tamed = bulk.tamed(values[~bulk.is_wild(values)])
        origin = float(tamed[0] if tamed[0] == tamed[-1] else tamed.mean())
        return replace(
            feature,
            origin=origin,
            scale=_root_mean_square(tamed - origin),
            bulk=bulk,
            given_origin=median,
            given_scale=_root_mean_square(values - median) or 1.0,
            share_outside=float(bulk.is_outside(values).mean()),
        )

    def varied(self, values: np.ndarray) -> "Feature":
        """A number that has been constant, scaled to `values`. The constant still encodes as 0."""
        constant, values = np.array([self.origin]), _present(values)
        if (values == constant).all():
            return self
        bulk = Bulk.of(np.r_[values, constant.repeat(len(values))])
        bulk = Bulk() if bulk.is_outside(constant)[0] else bulk
        origin = float(bulk.tamed(constant)[0])
        scale = _root_mean_square(bulk.tamed(values) - origin)
        given = _root_mean_square(values - constant)
        return replace(self, origin=origin, scale=scale, bulk=bulk, given_scale=given)

    def with_labels(self, labels: list[str]) -> "Feature":
        if len(merged := tuple(dict.fromkeys([*self.labels, *labels]))) > MAX_CATEGORIES:
            raise InputError(f"Column {self.name!r} has passed {MAX_CATEGORIES} categories.")
        return self if merged == self.labels else replace(self, labels=merged)

    def other_kind(self, column: pd.Series) -> Kind | None:
        """The kind that new values show this feature to be, if too few had suggested another."""
        if self.is_untyped or self.n_values >= (TINY if self.is_number else SETTLED):
            return None
        if self.is_number:
            if _all_read(column, dates=self.is_date) or self.n_values == 0:
                return None
            return "category" if kind_of(column) == "category" else None
        known, found = pd.Series(self.labels), pd.Series(levels(column, len(column), fold=True)[1])
        codes = found.str.fullmatch(r"\d*").all()
        if codes or found.isin(known).all() or not _all_read(known):
            return None
        return "number" if kind_of(column) == "number" and _all_read(column) else None


def _present(values: np.ndarray) -> np.ndarray:
    """Sorted, so that their sums do not depend on row order."""
    return np.sort(values[~np.isnan(values)])


def _all_read(column: pd.Series, *, dates: bool = False) -> bool:
    try:
        numbers(column, dates=dates)
    except InputError:
        return False
    return True


def _rank(frame: pd.DataFrame) -> np.ndarray:
    if _RANK in frame:
        return frame[_RANK].to_numpy()
    has_ids = UNIT_ID in frame and not frame[UNIT_ID].hasnans
    return mix(keys_of(frame[UNIT_ID]) if has_ids else np.arange(len(frame), dtype="uint64"), 2)


def lowest(rank: np.ndarray, size: int) -> np.ndarray:
    """A mask of the `size` rows of lowest rank, and of any that tie with them."""
    if len(rank) <= size:
        return np.ones(len(rank), bool)
    return rank <= np.partition(rank, size - 1)[size - 1]


def ranked(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with its rows' places in the sample, so that ids are hashed only once."""
    return frame if len(frame) <= SAMPLE_ROWS else frame.assign(**{_RANK: _rank(frame)})


def sampled(frame: pd.DataFrame, name: str) -> pd.Series:
    column = ordinary(frame[name])
    return column if len(frame) <= SAMPLE_ROWS else column[lowest(_rank(frame), SAMPLE_ROWS)]


def outline(
    frame: pd.DataFrame, known: dict[str, Feature | None], size: int = SAMPLE_ROWS
) -> pd.DataFrame:
    """Rows from which the features `known` are fitted and extended as they would be from all.

    They are the sample, and a row for each label, extreme and missing value. So the outline of
    several tables' outlines is that of the tables together.
    """
    rank = _rank(frame)
    kept, names = lowest(rank, size), [name for name in known if name in frame]
    for name in names if len(frame) > size else ():
        column, feature = ordinary(frame[name]), known[name]
        kept[column.isna().argmax()] = True
        labelled = feature is not None and not feature.is_number and not feature.is_untyped
        if labelled or not holds_numbers(column):
            first = np.flatnonzero(~column.duplicated())
            kept[first[: 2 * MAX_CATEGORIES]] = True
            if labelled or len(first) <= 2 * MAX_CATEGORIES:
                continue
        dates = feature.is_date if feature else kind_of(column[kept]) == "date"
        values = numbers(column, dates=dates, strict=False)
        kept[np.isnan(values).argmax()] = True
        if not np.isnan(values).all():
            kept[[np.nanargmin(values), np.nanargmax(values)]] = True
    return frame.loc[kept, names].assign(**{_RANK: rank[kept]})
