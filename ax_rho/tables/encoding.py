"""From feature columns to a design matrix that only ever gains columns."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.errors import InputError
from ax_rho.tables import codec
from ax_rho.tables.frames import kind_of, levels, numbers, plain_columns

MAX_CATEGORIES = 500
MAX_COLUMNS = 2_000
# Text with more distinct values than this, nearly one to a row, is an id.
_LIKELY_ID = 60

# A factor is a feature and one of its levels. For a number, None is its value and "" is missing.
Factor = tuple[str, str | None]


@codec.registered("Feature")
@dataclass(frozen=True)
class Feature:
    name: str
    is_number: bool
    origin: float = 0.0
    scale: float = 0.0  # 0 while every value seen has been the origin
    labels: tuple[str, ...] = ()

    @property
    def factors(self) -> list[Factor]:
        value: list[Factor] = [(self.name, None)] if self.is_number else []
        return value + [(self.name, label) for label in self.labels]


@codec.registered("Encoding")
@dataclass(frozen=True)
class Encoding:
    """Column 0 is the constant; each later one is a product of factors.

    Numbers keep the origin and scale of the batch that first showed them, and new categories
    are appended, so sums over earlier batches stay valid. With `raw`, numbers are left as given.
    """

    raw: bool = False
    features: tuple[Feature, ...] = ()
    columns: tuple[tuple[Factor, ...], ...] = ()

    @property
    def width(self) -> int:
        return len(self.columns) + 1

    @property
    def labels(self) -> list[str]:
        def label(name: str, level: str | None) -> str:
            return name if level is None else f"{name}={level or '(missing)'}"

        return ["constant", *(":".join(label(*f) for f in column) for column in self.columns)]

    def columns_of(self, term: Sequence[str]) -> tuple[int, ...]:
        """Design columns of a product of features; the constant for an empty one."""
        if not term:
            return (0,)
        named = enumerate(self.columns, start=1)
        return tuple(i for i, column in named if {name for name, _ in column} == set(term))

    def extended(self, frame: pd.DataFrame, terms: Sequence[Sequence[str]]) -> "Encoding":
        """The encoding that also covers `frame`; `terms` are the wanted products of features."""
        features = {feature.name: feature for feature in self.features}
        plain = plain_columns(frame)
        for name in dict.fromkeys(itertools.chain(*terms)):
            # A number whose scale is settled can only gain a column for missing values.
            if not (name in plain and name in features and features[name].scale):
                features[name] = self._seen(features.get(name), frame[name])
        factors = [[features[n].factors for n in t] for t in terms]
        if (width := sum(math.prod(map(len, term)) for term in factors)) > MAX_COLUMNS:
            raise InputError(f"The features make {width:,} columns; the limit is {MAX_COLUMNS:,}.")
        products = (column for term in factors for column in itertools.product(*term))
        columns = tuple(dict.fromkeys([*self.columns, *products]))
        extended = replace(self, features=tuple(features.values()), columns=columns)
        return self if extended == self else extended  # Memo keys then compare by identity.

    def _seen(self, feature: Feature | None, column: pd.Series) -> Feature:
        name = str(column.name)
        untyped = Feature(name, False, labels=("",))  # Only ever missing, so far.
        was_missing = feature == untyped
        if feature is None or was_missing:
            if column.isna().all():
                return untyped
            feature = None
        if not (
            kind_of(column) == "number" or column.dtype.kind == "M"
            if feature is None
            else feature.is_number
        ):
            _, labels = levels(column, MAX_CATEGORIES, fold=True)
            if feature is None and len(labels) > max(_LIKELY_ID, 0.95 * len(column)):
                levels(column, _LIKELY_ID)
            merged = tuple(
                dict.fromkeys([*(feature.labels if feature else [""] * was_missing), *labels])
            )
            if len(merged) > MAX_CATEGORIES:
                raise InputError(f"Column {name!r} has passed {MAX_CATEGORIES} categories.")
            return Feature(name, False, labels=merged)
        values = numbers(column)
        present = values[~np.isnan(values)] if np.isnan(values.sum()) else values
        if self.raw:
            feature = feature or Feature(name, True, scale=1.0)
        if feature is None or (feature.scale == 0 and len(present)):
            ordered = np.sort(present)  # Sums of sorted values do not depend on row order.
            centre = ordered[0] if ordered[0] == ordered[-1] else ordered.mean()
            feature = feature or Feature(name, True, origin=float(centre))
            distance = np.abs(ordered - feature.origin)
            if (most := distance.max()) > 0:
                feature = replace(
                    feature, scale=float(most * np.mean((distance / most) ** 2) ** 0.5)
                )
        return (
            replace(feature, labels=("",)) if was_missing or len(present) < len(values) else feature
        )

    def design(self, frame: pd.DataFrame) -> Tensor:
        """(n_rows, width) in float64. A feature that `frame` lacks counts as missing."""
        factors: dict[Factor, np.ndarray] = {}
        plain = plain_columns(frame)
        for feature in self.features:
            if feature.is_number and feature.name in plain:
                factors[feature.name, None] = plain[feature.name].astype(float, copy=False)
            elif feature.name not in frame:
                continue
            elif feature.is_number:
                values = factors[feature.name, None] = numbers(frame[feature.name])
                if feature.labels or np.isnan(values.sum()):
                    factors[feature.name, ""] = missing = np.isnan(values)
                    factors[feature.name, None] = np.where(missing, feature.origin, values)
            else:
                codes, labels = levels(frame[feature.name], MAX_CATEGORIES, fold=True)
                factors |= {(feature.name, x): codes == i for i, x in enumerate(labels)}
        units = {(f.name, None): (f.origin, f.scale or 1.0) for f in self.features}
        design = np.zeros((self.width, len(frame)))
        design[0] = 1
        for row, column in zip(design[1:], self.columns, strict=True):
            if all(factor in factors for factor in column):
                for position, factor in enumerate(column):
                    origin, scale = units.get(factor, (0.0, 1.0))  # type: ignore[arg-type]
                    if position == 0:
                        np.subtract(factors[factor], origin, out=row)
                    else:
                        row *= factors[factor] - origin
                    row *= 1 / scale
        return torch.from_numpy(design).T.contiguous()
