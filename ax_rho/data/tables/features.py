"""What one feature's values are like: a number and its scale, or a category and its labels."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ax_rho.data.tables import codec
from ax_rho.data.tables.bulk import TINY, Bulk, power_of_two
from ax_rho.data.tables.frames import Kind, kind_of, levels, numbers, ordinary
from ax_rho.data.tables.samples import FEWEST_PEOPLE as FEWEST_PEOPLE
from ax_rho.data.tables.samples import RANK, distinct_pairs, lowest, rank_of, sampled, witnesses
from ax_rho.data.tables.samples import SAMPLE_ROWS as SAMPLE_ROWS
from ax_rho.errors import InputError

MAX_CATEGORIES = 500
# With fewer values than this behind it, a feature's scale, or even its kind, is provisional.
SETTLED = 200

# A factor is a feature and one of its levels. For a number, None is its value. "" is missing.
Factor = tuple[str, str | None]
# The other levels that are not a user's. Labels are in lower case, so none can be taken for these.
OTHER = "(Other)"  # any label that too few people have
FAR_BELOW, FAR_ABOVE = "(Far below)", "(Far above)"  # a wild number
STRAIGHT = "(Straight)"  # a number that is on a log scale, without the logarithm
_UNBOUNDED = Bulk()
_LARGEST = 1e200  # Sums overflow where the largest float is a code for no value.


def _origin_and_scale(values: np.ndarray, origin: float | None = None) -> tuple[float, float]:
    """The mean of sorted values, unless given, and the root mean square about it.

    If few people differ from the rest, those two would give their values away, and are rounded.
    """
    middle = float(values[len(values) // 2])
    if origin is None and values[0] == values[-1]:
        return middle, 0.0
    centre = float(values.mean()) if origin is None else origin
    most = np.abs(values - centre).max()  # Dividing by it keeps the squares from overflowing.
    scale = float(most * np.mean(((values - centre) / most) ** 2) ** 0.5) if most else 0.0
    if np.count_nonzero(values != middle) >= FEWEST_PEOPLE or not scale:
        return centre, scale
    scale = power_of_two(scale)
    return scale * round(centre / scale) if origin is None else origin, scale


@codec.registered("Feature")
@dataclass(frozen=True)
class Feature:
    """A category with its labels, or a number that enters as (bulk.tamed(x) - origin) / scale.

    A number's `labels` say which of missing, `FAR_BELOW` and `FAR_ABOVE` have been seen.
    """

    name: str
    is_number: bool
    origin: float = 0.0
    scale: float = 0.0  # 0 while every value seen has been the origin
    labels: tuple[str, ...] = ()
    is_date: bool = False
    bulk: Bulk = _UNBOUNDED
    given_origin: float = 0.0  # These two serve a cost column, which is also needed untamed.
    given_scale: float = 1.0
    n_values: int = 0  # that it was fitted on
    share_outside: float = 0.0  # of those values
    fitted_at: int = 0  # units enrolled by then
    straight_origin: float = 0.0
    straight_scale: float = 0.0  # 0 if there is no `STRAIGHT` column
    pooled_at: int | None = None  # how many labels there were when the first one went to `OTHER`
    legacy: bool = True  # of format 1 or 2: any label is kept, and a wild number counts as missing

    @property
    def factors(self) -> list[Factor]:
        value: list[str | None] = [None] * self.is_number + [STRAIGHT] * bool(self.straight_scale)
        other = [OTHER] * (self.pooled_at is not None)
        return [(self.name, level) for level in (*value, *self.labels, *other)]

    @property
    def scales(self) -> tuple:
        """Changes whenever rows that were already encoded may change. A label may leave `OTHER`."""
        moved = () if self.pooled_at is None else self.labels[self.pooled_at :]
        numeric = self.origin, self.scale, self.bulk, self.given_scale, self.straight_scale
        return self.name, self.is_number, self.legacy, *numeric, *filter(None, moved)

    @property
    def is_untyped(self) -> bool:
        """Whether it has only ever been missing."""
        return not self.is_number and self.factors == [(self.name, "")]

    @property
    def kind(self) -> Kind:
        return "date" if self.is_date else "number" if self.is_number else "category"

    def value_at(self, encoded: float) -> float:
        """The number, or days since 1970, that has a given value in the design."""
        return self.bulk.untamed(self.origin + (self.scale or 1) * encoded)

    def read(self, column: pd.Series, *, strict: bool = True) -> np.ndarray:
        return numbers(column, dates=self.is_date, strict=strict)

    @classmethod
    def of(cls, frame: pd.DataFrame, name: str, kind: Kind | None, *, raw: bool) -> "Feature":
        """The feature fitted to a table, without labels yet. With `raw` it is left as given."""
        column, (sample, rank) = ordinary(frame[name]), sampled(frame, name)
        if kind is None and column.isna().all():
            return cls(name, False, legacy=False)
        if (kind := kind or kind_of(column if sample.isna().all() else sample)) == "category":
            _refuse_ids(sample)
            return cls(name, False, n_values=int(sample.count()), legacy=False)
        feature = cls(name, True, scale=float(raw), is_date=kind == "date", legacy=False)
        values = feature.read(sample).clip(-_LARGEST, _LARGEST)
        values, rank = values[~np.isnan(values)], rank[~np.isnan(values)]
        feature = replace(feature, n_values=len(np.unique(rank)))
        if raw or feature.n_values < FEWEST_PEOPLE:  # The column is 0 until there are more.
            return feature if raw else replace(feature, bulk=Bulk(0.0, 0.0))
        values = values[distinct_pairs(values, rank)]
        if len(sample) < len(column) and values[0] == values[-1]:
            whole = _present(feature.read(column))  # A rare flag may be missed by the sample.
            values = np.r_[whole[:1], values, whole[-1:]]
        bulk = Bulk.of(values)
        outside = float(bulk.is_outside(values).mean())
        return replace(feature._scaled(bulk, values), n_values=len(values), share_outside=outside)

    def _scaled(self, bulk: Bulk, values: np.ndarray, zero: float | None = None) -> "Feature":
        """With columns of unit spread over sorted `values`, about their mean or else `zero`."""
        usual = values[~bulk.is_wild(values)]
        tamed_zero = None if zero is None else float(bulk.tamed(np.array(zero)))
        origin, scale = _origin_and_scale(bulk.tamed(usual), tamed_zero)
        straight = _origin_and_scale(usual, zero) if bulk.width else (0.0, 0.0)
        given = straight[0] if bulk.width else origin
        return replace(
            self,
            origin=origin,
            scale=scale,
            bulk=bulk,
            straight_origin=straight[0],
            straight_scale=straight[1],
            given_origin=given,
            given_scale=power_of_two(_origin_and_scale(values, given)[1]) or 1.0,
        )

    def varied(self, values: np.ndarray) -> "Feature":
        """A number that has been constant, scaled to `values`. The constant still encodes as 0."""
        constant, values = np.array([self.origin]), _present(values)
        if (values == constant).all() or (self.n_values < FEWEST_PEOPLE and not self.legacy):
            return self
        bulk = Bulk.of(np.r_[values, constant.repeat(len(values))])
        unfit = bulk.is_outside(constant)[0] or bulk.is_wild(values).all()
        return self._scaled(Bulk() if unfit else bulk, values, self.origin)

    def with_labels(self, labels: list[str]) -> "Feature":
        merged = tuple(dict.fromkeys([*self.labels, *labels]))
        return self if merged == self.labels else replace(self, labels=merged)

    def meeting_numbers(self, values: np.ndarray) -> "Feature":
        """This number with a column for each sort of odd value among `values`."""
        feature = self if self.scale else self.varied(values)
        low, high = feature.bulk.wild_below, feature.bulk.wild_above
        if len(values) == 0 or low <= values.min() <= values.max() <= high:
            return feature
        odd = {"": np.isnan(values), FAR_BELOW: values < low, FAR_ABOVE: values > high}
        return feature.with_labels(["" if self.legacy else x for x in odd if odd[x].any()])

    def meeting_labels(self, frame: pd.DataFrame, *, adding: bool = True) -> "Feature":
        """This category with a column for all in `frame`: its own for a label that is common."""
        labels = levels(frame[self.name], fold=True)[1]
        feature = self
        if adding and not {"", *self.labels}.issuperset(labels):
            new = [label for label in common_labels(frame, self.name) if label not in self.labels]
            feature = self.with_labels(sorted(new[: max(0, MAX_CATEGORIES - len(self.labels))]))
        feature = feature.with_labels([""] * ("" in labels))
        if feature.pooled_at is None and not set(feature.labels).issuperset(labels):
            return replace(feature, pooled_at=len(feature.labels))
        return feature

    def recounted(self, frame: pd.DataFrame) -> "Feature":
        """This category, given all the rows so far. Labels make way if commoner ones need room."""
        common = common_labels(frame, self.name)
        if not self.legacy and len({*self.labels, *common}) <= MAX_CATEGORIES:
            return self.meeting_labels(frame)
        kept = tuple(x for x in self.labels if x in {"", *common[:MAX_CATEGORIES]})
        pooled_at = None if kept == self.labels and self.pooled_at is None else 0
        return replace(self, labels=kept, pooled_at=pooled_at, legacy=False).meeting_labels(frame)

    def other_kind(self, column: pd.Series) -> Kind | None:
        """The kind that new values show this feature to be, if too few had suggested another."""
        if self.is_untyped or self.n_values >= (TINY if self.is_number else SETTLED):
            return None
        if self.is_number:
            if _all_read(column, dates=self.is_date) or self.n_values == 0:
                return None
            return "category" if kind_of(column) == "category" else None
        known, found = pd.Series(self.labels, dtype=object), pd.Series(levels(column, fold=True)[1])
        codes = found.str.fullmatch(r"\d*").all()
        if codes or found.isin(known).all() or not _all_read(known):
            return None
        return "number" if kind_of(column) == "number" and _all_read(column) else None


def _present(values: np.ndarray) -> np.ndarray:
    """Sorted, so that their sums do not depend on row order."""
    return np.sort(values[~np.isnan(values)]).clip(-_LARGEST, _LARGEST)


def _all_read(column: pd.Series, *, dates: bool = False) -> bool:
    try:
        numbers(column, dates=dates)
    except InputError:
        return False
    return True


def _refuse_ids(sample: pd.Series) -> None:
    is_meant = isinstance(sample.dtype, pd.CategoricalDtype)
    if not is_meant and len(sample) > MAX_CATEGORIES and len(levels(sample)[1]) == len(sample):
        raise InputError(
            f"Column {sample.name!r} has a different value in every row, such as "
            f"{sample.iloc[0]!r}. Is it an id, or numbers read as text? If it is meant as a "
            "feature, make it a pandas category."
        )


def common_labels(frame: pd.DataFrame, name: str) -> list[str]:
    """A column's labels that enough people have, the commonest more or less first."""
    codes, labels = levels(frame[name], fold=True)
    return [labels[code] for code in witnesses(codes, rank_of(frame))[1] if labels[code]]


def outline(
    frame: pd.DataFrame, known: dict[str, Feature | None], size: int = SAMPLE_ROWS
) -> pd.DataFrame:
    """Rows from which the features `known` are fitted and extended as they would be from all.

    They are the sample, each label's witnesses, and a row for each extreme and missing value. So
    the outline of several tables' outlines is that of the tables together.
    """
    rank = rank_of(frame)
    sample, names = lowest(rank, size), [name for name in known if name in frame]
    kept = sample.copy()
    for name in names if len(frame) > size else ():
        column, feature = ordinary(frame[name]), known[name]
        kept[[column.isna().argmin(), column.isna().argmax()]] = True
        kind = kind_of(column[sample]) if feature is None or feature.is_untyped else feature.kind
        if kind == "category":
            kept[witnesses(levels(column, fold=True)[0], rank)[0]] = True
            continue
        values = numbers(column, dates=kind == "date", strict=False)
        kept[(np.isnan(values) & column.notna().to_numpy()).argmax()] = True  # It is refused later.
        if not np.isnan(values).all():
            kept[[np.nanargmin(values), np.nanargmax(values)]] = True
    return frame.loc[kept, names].assign(**{RANK: rank[kept]})
