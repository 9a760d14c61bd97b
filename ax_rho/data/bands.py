"""Cuts of a number, and groups of people by one column, that give no single person away."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from ax_rho.data.tables.frames import holds_numbers, kind_of, levels, numbers
from ax_rho.data.tables.samples import FEWEST_PEOPLE

MINUTES_IN_A_DAY = 24 * 60
_DIGITS = 15  # that a float holds


def round_numbers(low: float, high: float, near: float) -> Iterator[float]:
    """Numbers from `low` to `high`, those with fewest digits first, and then the nearest."""
    top = math.ceil(math.log10(max(abs(low), abs(high)) or 1))
    for places in range(-top - 1, _DIGITS - top):
        step = 10.0**-places
        around = {round(near + shift * step, places) + 0.0 for shift in (-1, 0, 1)}
        yield from sorted((x for x in around if low <= x <= high), key=lambda x: abs(x - near))


def cut_between(low: float, high: float, values: np.ndarray) -> float:
    """A short number that parts two neighbours among `values`, and that nobody can have.

    It keeps clear of both, and lies between the steps in which the column is written, such as whole
    years or cents. So a database that holds the column less exactly still parts it the same way.
    """
    quarter, middle = high / 4 - low / 4, low / 2 + high / 2
    cut = next(round_numbers(low + quarter, high - quarter, middle), middle)
    for places in range(_DIGITS // 2):
        if (values.round(places) == values).all():
            beside = round(cut + 10.0**-places / 2, places + 1)
            return beside if round(cut, places) == cut and beside < high else cut
    return cut


def written(cut: float, *, is_date: bool = False) -> str:
    """A cut with all its digits. A date's is in days since 1970, and is written to the second."""
    if is_date:
        moment = str(np.datetime64(round(cut * MINUTES_IN_A_DAY * 60), "s"))
        return moment.removesuffix(":00").removesuffix("T00:00").replace("T", " ")
    return f"{cut:,.{_DIGITS}g}" if abs(cut) >= 1e4 else f"{cut:.{_DIGITS}g}"


@dataclass(frozen=True)
class Bands:
    """People in a few groups by one column: stretches of a number, or its commonest labels.

    Attributes:
        name: The column.
        labels: The groups that enough people are in to be shown, in order; "" is for no value.
        cuts: Where a number's stretches end, the cut included; None if the groups are labels.
        is_date: Whether the cuts are days since 1970.
    """

    name: str
    labels: tuple[str, ...]
    cuts: tuple[float, ...] | None = None
    is_date: bool = False

    @classmethod
    def of(cls, column: pd.Series, count: int) -> Self:
        """Up to `count` groups, and one of those with no value. `column` has a row a person."""
        name, kind = str(column.name), kind_of(column)
        if kind == "category" or column.nunique() <= count:
            codes, found = levels(column, fold=not holds_numbers(column))
            size = np.bincount(codes)
            commonest = np.sort(np.argsort(-size, kind="stable")[: count + ("" in found)])
            return cls(name, tuple(found[i] for i in commonest if size[i] >= FEWEST_PEOPLE))
        values = numbers(column, dates=kind == "date", strict=False)
        bands = cls(
            name, (), _even_cuts(np.sort(values[np.isfinite(values)]), count), kind == "date"
        )
        codes, found = bands._stretches(column)
        size = np.bincount(codes, minlength=len(found))
        shown = (label for label, n in zip(found, size, strict=True) if n >= FEWEST_PEOPLE)
        return replace(bands, labels=tuple(shown))

    def split(self, column: pd.Series) -> tuple[np.ndarray, list[str]]:
        """Each row's position among the groups, and their labels.

        Every row has a group. Those that are not in `labels` must not be shown in a report.
        """
        if self.cuts is not None:
            return self._stretches(column)
        codes, found = levels(column, fold=not holds_numbers(column))
        place = {label: position for position, label in enumerate(self.labels)}
        positions = np.array([place.get(label, len(place)) for label in found], int)
        return positions[codes], [*self.labels, "(other)"]

    def _stretches(self, column: pd.Series) -> tuple[np.ndarray, list[str]]:
        cuts, values = self.cuts or (), numbers(column, dates=self.is_date, strict=False)
        ends = [written(cut, is_date=self.is_date) for cut in cuts]
        starts = ["", *(f"{'after' if self.is_date else 'over'} {end}" for end in ends)]
        stops = [*(f"up to {end}" for end in ends), ""]
        pairs = zip(starts, stops, strict=True)
        labels = [", ".join(filter(None, pair)) or "known" for pair in pairs]
        return np.where(np.isnan(values), len(labels), np.searchsorted(cuts, values)), [*labels, ""]

    def described(self, label: str, name: str | None = None) -> str:
        """A group in words, with the column called `name`."""
        joint = " = " if label and self.cuts is None else " "
        return f"{name or self.name}{joint}{label or 'missing'}"


def _even_cuts(values: np.ndarray, count: int) -> tuple[float, ...]:
    """Round numbers that part sorted values into up to `count` stretches of about equal size."""
    count = min(count, len(values) // (2 * FEWEST_PEOPLE))
    cuts, start = [], 0
    for position in np.arange(1, count) * len(values) // max(count, 1):
        # The roundest number among the nearest quarter of a stretch's people, on each side.
        reach = len(values) // (4 * count)
        low, near, high = values[[position - reach, position, position + reach]].tolist()
        for cut in round_numbers(low, high, near):
            first, end = values.searchsorted(cut, "left"), values.searchsorted(cut, "right")
            is_personal = 0 < end - first < FEWEST_PEOPLE
            if not is_personal and start + FEWEST_PEOPLE <= end <= len(values) - FEWEST_PEOPLE:
                cuts.append(cut)
                start = int(end)
                break
    return tuple(cuts)
