"""The order in time of the labels that a log or a history gives its batches."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ax_rho.data.tables.frames import MONTH, as_text, folded, kind_of, numbers

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_PIECE = re.compile(rf"\d+|\b{MONTH}")


def times_of(labels: Sequence[str]) -> list[tuple[float, ...]] | None:
    """For each label, numbers that sort as its time does; None if the labels do not tell.

    Numbers and ISO dates tell, and so do labels that differ in nothing but one number, such as
    "week 10", or in a year and a part of it, such as "2024-03", "Q1 2024" or "March 2024".
    """
    column = pd.Series(labels, dtype=object)
    for dates in (False, True):
        if not np.isnan(time := numbers(column, dates=dates, strict=False)).any():
            return [(value,) for value in time.tolist()]
    texts, times = list(map(folded, labels)), []
    for pieces in map(_PIECE.findall, texts):
        values = [int(x) if x.isdigit() else 1 + _MONTHS.index(x[:3]) for x in pieces]
        years = [value for piece, value in zip(pieces, values, strict=True) if _is_year(piece)]
        if len(years) == 1 and (len(values) == 2 or _is_year(pieces[0])):
            values.remove(years[0])
            times.append((years[0], *values))
        elif len(pieces) == 1 and pieces[0].isdigit():
            times.append(tuple(values))
    is_one_form = len({_PIECE.sub("0", text) for text in texts}) == 1
    return times if is_one_form and len(times) == len(labels) else None  # type: ignore[return-value]


def _is_year(piece: str) -> bool:
    return piece.isdigit() and len(piece) == 4


def batch_numbers(labels: pd.Series) -> np.ndarray:
    """Each row's batch, from 0, in order of time if the labels tell it, or else as they appear.

    Raises:
        InputError: For dates such as 01/03/2024, whose day and month cannot be told apart.
    """
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    if isinstance(labels.dtype, pd.CategoricalDtype) and labels.dtype.ordered:
        return pd.Series(distinct).cat.codes.to_numpy().argsort().argsort()[codes]
    if (times := times_of(list(map(as_text, distinct)))) is None:
        kind_of(labels)  # It refuses such dates.
        return codes
    place = {time: position for position, time in enumerate(sorted(set(times)))}
    return np.array([place[time] for time in times], "int64")[codes]
