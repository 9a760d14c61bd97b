"""From feature columns to a design matrix."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.data.tables import codec
from ax_rho.data.tables.bulk import Bulk, signed_log
from ax_rho.data.tables.features import FAR_ABOVE, FAR_BELOW, OTHER, SETTLED, STRAIGHT
from ax_rho.data.tables.features import MAX_CATEGORIES as MAX_CATEGORIES
from ax_rho.data.tables.features import Factor as Factor
from ax_rho.data.tables.features import Feature as Feature
from ax_rho.data.tables.frames import Kind, levels, plain_columns
from ax_rho.data.tables.samples import FEWEST_PEOPLE, SAMPLE_ROWS, ranked, sampled
from ax_rho.errors import InputError
from ax_rho.linalg import block_rows

MAX_COLUMNS = 2_000
AS_GIVEN = "(as given)"  # The level of a number that is neither capped nor bent.
# A number is fitted again once this much more of a batch is outside its caps, and the
# experiment has grown by a tenth: then all refits together cost a few passes over the rows.
_DRIFT, _GROWTH = 0.05, 1.1
_RECOUNT = 1.5  # The growth at which a category's rare labels are counted again over all rows.
Terms = Sequence[Sequence[str]]


@codec.registered("Encoding")
@dataclass(frozen=True)
class Encoding:
    """Column 0 is the constant; each later one is a product of factors.

    While `scales` stays the same, columns are only appended, so sums over earlier batches stay
    valid. With `raw`, numbers are left as given.
    """

    raw: bool = False
    features: tuple[Feature, ...] = ()
    columns: tuple[tuple[Factor, ...], ...] = ()
    costs: tuple[str, ...] = ()  # features that also need a column AS_GIVEN

    @property
    def width(self) -> int:
        return len(self.columns) + 1

    @property
    def labels(self) -> list[str]:
        def label(name: str, level: str | None) -> str:
            return name if level is None else f"{name}={level or '(missing)'}"

        return ["constant", *(":".join(label(*f) for f in column) for column in self.columns)]

    @cached_property
    def scales(self) -> tuple:
        """A key that changes whenever the design of rows already encoded may change."""
        return (*(feature.scales for feature in self.features), self.costs)

    def columns_of(self, term: Sequence[str]) -> tuple[int, ...]:
        """Design columns of a product of features; the constant for an empty one."""
        if not term:
            return (0,)
        return tuple(
            position
            for position, column in enumerate(self.columns, start=1)
            if {name for name, _ in column} == set(term) and not self._is_cost(column[0])
        )

    def _is_cost(self, factor: Factor) -> bool:
        return factor[1] == AS_GIVEN and factor[0] in self.costs

    def exact_column(self, name: str) -> tuple[int, float, float] | None:
        """(position, origin, scale) with cost = origin + scale * design[position], once seen."""
        if (feature := next((f for f in self._numbers if f.name == name), None)) is None:
            return None
        if feature.bulk == Bulk():
            return 1 + self.columns.index(((name, None),)), feature.origin, feature.scale or 1.0
        position = 1 + self.columns.index(((name, AS_GIVEN),))
        return position, feature.given_origin, feature.given_scale

    def with_costs(self, names: Iterable[str], terms: Terms) -> "Encoding":
        """The encoding from which the features among `names` can be read back exactly."""
        costs = tuple(dict.fromkeys([*self.costs, *(n for n in names if (n,) in terms)]))
        if costs == self.costs:
            return self
        return replace(self, costs=costs)._with({f.name: f for f in self.features}, [])

    def extended(self, frame: pd.DataFrame, terms: Terms, *, adding: bool = True) -> "Encoding":
        """The encoding that also covers `frame`; `terms` are the wanted products of features.

        Unless `adding`, a known category's new labels all go to `OTHER`, however common they are.
        """
        features = {feature.name: feature for feature in self.features}
        return self._covering(features, frame, terms, plain_columns(frame), 0, adding)

    def _covering(
        self,
        known: dict[str, Feature],
        frame: pd.DataFrame,
        terms: Terms,
        plain: dict,
        total: int,
        adding: bool = True,
    ) -> "Encoding":
        features, names = dict(known), dict.fromkeys(itertools.chain(*terms))
        if new := [n for n in names if n not in features or features[n].is_untyped]:
            frame = ranked(frame)
        for name in new:
            fitted = Feature.of(frame, name, None, raw=self.raw)
            fitted = fitted if fitted.n_values == 0 else replace(fitted, fitted_at=total)
            features[name] = fitted.with_labels([""] * (name in features))
        for name in names:
            features[name] = _labelled(
                features[name], frame, plain.get(name), adding or name in new
            )
        return self._with(features, terms)

    def enrolling(
        self,
        frame: pd.DataFrame,
        terms: Terms,
        n_earlier: int,
        with_earlier: Callable[[], pd.DataFrame],
    ) -> "Encoding":
        """As `extended`, for units that join `n_earlier` others.

        Features that were fitted on too few values, that these units have drifted from, or whose
        rare labels may have become common, are fitted again on `with_earlier()`, the outline of
        all the rows.
        """
        total, plain = n_earlier + min(len(frame), SAMPLE_ROWS), plain_columns(frame)
        features = {feature.name: feature for feature in self.features}
        due: dict[str, Kind] = {}
        for name, feature in features.items():
            if feature.n_values < SETTLED and (kind := feature.other_kind(frame[name])):
                due[name] = kind
                continue
            if feature.is_number:
                is_due = not self.raw and _is_due(feature, frame, plain.get(name), n_earlier, total)
            else:
                is_due = feature.pooled_at is not None and total >= _RECOUNT * feature.fitted_at
                if feature.n_values < SETTLED and not feature.is_untyped:
                    seen = feature.n_values + int(frame[name].count())
                    features[name] = replace(feature, n_values=min(seen, SETTLED))
            due |= {name: feature.kind} if is_due else {}
        if due:
            features |= self._refitted(features, due, with_earlier(), total)
        return self._covering(features, frame, terms, plain, total)

    def upgraded(self, terms: Terms, rows: pd.DataFrame, n_units: int) -> "Encoding":
        """An encoding of format 1 or 2, fitted again on the outline of its `rows`."""
        features = {feature.name: feature for feature in self.features}
        due = {name: feature.kind for name, feature in features.items() if feature.legacy}
        features |= self._refitted(features, due, rows.reindex(columns=[*{*rows, *due}]), n_units)
        return self._with(features, [term for term in terms if features.keys() >= set(term)])

    def _refitted(
        self, features: dict[str, Feature], due: dict[str, Kind], rows: pd.DataFrame, total: int
    ) -> dict[str, Feature]:
        def refitted(feature: Feature, kind: Kind) -> Feature:
            if kind == feature.kind == "category":
                return feature.recounted(rows)
            fitted = Feature.of(rows, feature.name, kind, raw=self.raw)
            return _labelled(fitted.with_labels([""] * ("" in feature.labels)), rows)

        return {n: replace(refitted(features[n], kind), fitted_at=total) for n, kind in due.items()}

    def _with(self, features: dict[str, Feature], terms: Terms) -> "Encoding":
        factors = [[features[name].factors for name in term] for term in terms]
        if (width := sum(math.prod(map(len, term)) for term in factors)) > MAX_COLUMNS:
            raise InputError(f"The features make {width:,} columns; the limit is {MAX_COLUMNS:,}.")
        tamed = (f for name in self.costs if (f := features.get(name)) and f.bulk != Bulk())
        exact = [((feature.name, AS_GIVEN),) for feature in tamed]
        alive = {factor for feature in features.values() for factor in feature.factors}
        kept = (column for column in self.columns if alive.issuperset(column) or column in exact)
        products = (column for term in factors for column in itertools.product(*term))
        columns = tuple(dict.fromkeys([*kept, *products, *exact]))
        changed = replace(self, features=tuple(features.values()), columns=columns)
        return self if changed == self else changed  # Cache keys then compare by identity.

    @cached_property
    def _numbers(self) -> list[Feature]:
        return [feature for feature in self.features if feature.is_number]

    @cached_property
    def encoder(self) -> "Encoder":
        return Encoder(self)

    def wild_counts(self, frame: pd.DataFrame) -> dict[str, int]:
        """For each number, how many of a table's values are so far out as to be set apart."""
        present = (feature for feature in self._numbers if feature.name in frame)
        return {f.name: int(f.bulk.is_wild(f.read(frame[f.name])).sum()) for f in present}

    def design(self, frame: pd.DataFrame) -> Tensor:
        """(n_rows, width) in float64. The columns of a feature that `frame` lacks are 0."""
        values: list[np.ndarray] = []
        codes: list[np.ndarray] = []
        plain = plain_columns(frame)
        for feature in (*self.encoder.numbers, *self.encoder.categories):
            if (name := feature.name) not in frame:
                found = np.zeros(len(frame), "int16")
            elif not feature.is_number:
                found, labels = levels(frame[name], fold=True)
                place = {label: position for position, label in enumerate(feature.labels)}
                found = np.array([place.get(label, -1) for label in labels], "int16")[found]
            elif name in plain and not feature.is_date:
                found = plain[name]
            else:
                found = feature.read(frame[name])
            (values if feature.is_number else codes).append(found)
        # NumPy asks the system for large pages, which are several times quicker to fill.
        design, encoder = torch.from_numpy(np.empty((len(frame), self.width))), self.encoder
        step = max(1024, block_rows(torch.device("cpu"), 4 * self.width))
        for start in range(0, len(frame), step):
            rows = slice(start, min(start + step, len(frame)))
            block = _block(values, rows, "f8")
            design[rows] = encoder(block, _block(codes, rows, "i2"), encoder.all_usual(block))
        if lacking := {feature.name for feature in self.features if feature.name not in frame}:
            named = enumerate(self.columns, start=1)
            design[:, [i for i, column in named if lacking & {name for name, _ in column}]] = 0
        return design


def _block(columns: list[np.ndarray], rows: slice, dtype: str) -> Tensor:
    block = np.array([column[rows] for column in columns], dtype)
    return torch.from_numpy(block.reshape(len(columns), rows.stop - rows.start))


def _labelled(
    feature: Feature, frame: pd.DataFrame, values: np.ndarray | None = None, adding: bool = True
) -> Feature:
    """The feature with a column for all in `frame`. `values` are its numbers, if at hand."""
    if not feature.is_number:
        return feature.meeting_labels(frame, adding=adding)
    at_hand = values is not None and not feature.is_date
    return feature.meeting_numbers(values if at_hand else feature.read(frame[feature.name]))  # type: ignore[arg-type]


def _is_due(
    feature: Feature, frame: pd.DataFrame, values: np.ndarray | None, n_earlier: int, total: int
) -> bool:
    """Whether a number should be fitted again, now that `frame` brings the units to `total`."""
    discarded = feature.fitted_at > n_earlier
    if discarded or (feature.n_values < SETTLED and total >= 2 * feature.fitted_at):
        return True
    values = feature.read(frame[feature.name]) if values is None else values
    if not feature.bulk.is_outside(values).any():
        return False
    outside = feature.bulk.is_outside(feature.read(sampled(frame, feature.name)[0]))
    expected = feature.share_outside * len(outside)
    beyond_chance = FEWEST_PEOPLE + 4 * math.sqrt(expected)  # such as a new group of big customers
    drifted = outside.sum() - expected > min(_DRIFT * len(outside), beyond_chance)
    return not feature.scale or (drifted and total >= _GROWTH * feature.fitted_at)


class Encoder:
    """An encoding's arithmetic, in torch operations that can be traced for export."""

    def __init__(self, encoding: Encoding) -> None:
        numbers = [feature for feature in encoding.features if feature.is_number]
        self.numbers = numbers = sorted(numbers, key=lambda feature: feature.bulk.width > 0)
        self.categories = [feature for feature in encoding.features if not feature.is_number]
        self.n_straight = sum(not feature.bulk.width for feature in numbers)

        def by_number(read: Callable[[Feature], Any]) -> Tensor:
            return torch.from_numpy(np.array([read(f) for f in numbers], float))

        fields = by_number(lambda f: list(vars(f.bulk).values())).reshape(-1, 6).T[..., None]
        self.least, self.most, self.wild_below, self.wild_above = fields[:4]
        self.centre, self.width = fields[4:, self.n_straight :]
        self.origin = by_number(lambda f: f.origin)[:, None]
        self.per_unit = by_number(lambda f: 1 / (f.scale or 1))[:, None]
        self.given_origin = by_number(lambda f: f.given_origin)[:, None]
        self.given_scale = by_number(lambda f: f.given_scale)[:, None]
        bent = slice(self.n_straight, None)
        self.straight_origin = by_number(lambda f: f.straight_origin)[bent, None]
        self.straight_scale = by_number(lambda f: f.straight_scale or 1)[bent, None]
        self.gappy = [i for i, feature in enumerate(numbers) if feature.labels]
        self.wild_is_missing = by_number(lambda f: f.legacy)[self.gappy, None] == 1
        self.costs = [i for i, feature in enumerate(numbers) if feature.name in encoding.costs]
        pairs = [(i, j) for i, f in enumerate(self.categories) for j in range(-1, len(f.labels))]
        self.category, level = torch.from_numpy(np.array(pairs, "int64").reshape(-1, 2).T)
        self.level = level[:, None].short()
        factors: list[Factor] = [
            *((feature.name, None) for feature in numbers),
            *((feature.name, STRAIGHT) for feature in numbers[bent]),
            *((numbers[i].name, odd) for odd in ("", FAR_BELOW, FAR_ABOVE) for i in self.gappy),
            *((numbers[i].name, AS_GIVEN) for i in self.costs),
            *((f.name, label) for f in self.categories for label in (OTHER, *f.labels)),
        ]
        row = {factor: position for position, factor in enumerate(factors, start=1)}
        rows = [[0], *([row[factor] for factor in column] for column in encoding.columns)]
        self.factors = torch.from_numpy(np.array([*itertools.zip_longest(*rows, fillvalue=0)]))

    def _is_usual(self, values: Tensor) -> Tensor:
        return (values >= self.wild_below) & (values <= self.wild_above)

    def all_usual(self, values: Tensor) -> bool:
        """Whether none of `values` is missing or wild."""
        return bool(self._is_usual(torch.stack([values.amin(1), values.amax(1)], 1)).all())

    def __call__(self, values: Tensor, codes: Tensor, all_usual: bool = False) -> Tensor:
        """The design, (n_rows, width).

        Args:
            values: (len(numbers), n_rows), with NaN for a missing one.
            codes: (len(categories), n_rows): positions among the labels, or -1 for any other.
            all_usual: Spares the masks, which take half of the time.
        """
        factors = [torch.ones(1, values.shape[1], dtype=torch.float64)]
        if self.numbers:
            usual = None if all_usual else self._is_usual(values)
            tamed = torch.minimum(torch.maximum(values, self.least), self.most)
            straight = []
            if self.n_straight < len(self.numbers):
                held = tamed[self.n_straight :]
                straight = [((held - self.straight_origin) / self.straight_scale, self.n_straight)]
                bent = signed_log((held - self.centre) / self.width)
                tamed = torch.cat([tamed[: self.n_straight], bent])
            for scaled, first in (((tamed - self.origin) * self.per_unit, 0), *straight):
                factors.append(scaled if usual is None else torch.where(usual[first:], scaled, 0.0))
            if self.gappy:
                odd = values[self.gappy]
                below, above = odd < self.wild_below[self.gappy], odd > self.wild_above[self.gappy]
                missing = odd.isnan() | (self.wild_is_missing & (below | above))
                factors += [missing.double(), below.double(), above.double()]
            if self.costs:
                given = ((values - self.given_origin) / self.given_scale)[self.costs]
                factors.append(torch.where(given.isnan(), 0.0, given))
        if len(self.level):
            factors.append((codes.index_select(0, self.category) == self.level).double())
        table = torch.cat(factors)
        design = table.index_select(0, self.factors[0])
        for position in range(1, len(self.factors)):
            design = design * table.index_select(0, self.factors[position])
        return design.T
