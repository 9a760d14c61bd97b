"""A user's Dask table as a list of tasks, and results that line up with it row for row."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ax_rho.data import workers
from ax_rho.data.id_index import bucket_of
from ax_rho.data.tables.frames import select
from ax_rho.data.tables.ids import keys_of
from ax_rho.data.workers import Delayed
from ax_rho.errors import InputError

ROWS_IN_A_PART = 250_000
# A task holds a few copies of its rows' design and probabilities.
NUMBERS_IN_A_PART = 10_000_000
_PART, _ROW = "ax_rho part", "ax_rho row"


def count_parts(n_rows: int, numbers_in_a_row: int) -> int:
    return max(1, math.ceil(n_rows / min(ROWS_IN_A_PART, NUMBERS_IN_A_PART / numbers_in_a_row)))


@dataclass(frozen=True)
class Table:
    parts: list[Delayed]  # each gives a pandas DataFrame
    empty: pd.DataFrame  # their columns, types and index, without rows
    divisions: tuple
    # Categorical columns travel as plain values, since their codes differ between parts.
    categories: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, frame: Any, required: Sequence[str], what: str, optional: Iterable[str] = ()
    ) -> "Table":
        """The named columns of a Dask DataFrame, found as `select` finds them."""
        import dask

        if getattr(frame, "ndim", None) != 2 or not hasattr(frame, "columns"):
            raise InputError(f"{what} must be a DataFrame, not a Dask {type(frame).__name__}.")
        positions = pd.DataFrame([range(len(frame.columns))], columns=frame.columns)
        found = select(positions, required, what, optional)
        # Selecting first lets Dask leave the other columns unread.
        frame = frame[list(frame.columns[found.to_numpy(int)[0]])].optimize()
        names = list(found.columns)
        parts = [dask.delayed(_plain)(part, names) for part in frame.to_delayed()]
        categories = {
            name: frame[label].dtype if frame[label].cat.known else "category"
            for name, label in zip(names, frame.columns, strict=True)
            if isinstance(frame[label].dtype, pd.CategoricalDtype)
        }
        return cls(parts, _plain(frame._meta, names), frame.divisions, categories)

    @classmethod
    def of_pandas(cls, frame: pd.DataFrame) -> "Table":
        import dask

        frame = _plain(frame, list(frame.columns))
        if frame.index.nlevels > 1:
            frame = frame.reset_index(drop=True)
        return cls([dask.delayed(frame, traverse=False)], frame.iloc[:0], (None, None))

    def mapped(self, function: Callable[[pd.DataFrame], pd.DataFrame], **options: Any) -> "Table":
        """`function` of each part. It is tried here on the empty table, for its columns."""
        task = workers.shipped(function, **options)
        return Table([task(part) for part in self.parts], function(self.empty), self.divisions)

    def by_key(self, column: str, n_buckets: int) -> list[Delayed]:
        """The rows in buckets that depend on nothing but their ids in `column`."""
        import dask

        parts = [dask.delayed(_by_key)(part, column, n_buckets) for part in self.parts]
        return workers.regroup(parts, self.empty, n_buckets)

    def through_buckets(
        self,
        column: str | None,
        n_buckets: int,
        function: Callable[[int, pd.DataFrame], pd.DataFrame],
        empty: pd.DataFrame,
        **options: Any,
    ) -> "Table":
        """Apply `function` to each bucket of `by_key`, and put its rows back in this order.

        Without a `column` the rows are dealt by position. `empty` has the results' columns.
        """
        import dask

        def apply(bucket: int, rows: pd.DataFrame) -> pd.DataFrame:
            rows = rows.sort_values([_PART, _ROW])
            result = function(bucket, rows.drop(columns=[_PART, _ROW])) if len(rows) else empty
            result = result.assign(**{_ROW: rows[_ROW].to_numpy()})
            return workers.addressed(result, rows[_PART].to_numpy())

        numbered = [dask.delayed(_numbered)(part, i) for i, part in enumerate(self.parts)]
        buckets = Table(numbered, _numbered(self.empty, 0), ()).by_key(column or _ROW, n_buckets)
        task = workers.shipped(apply, **options)
        results = [task(bucket, rows) for bucket, rows in enumerate(buckets)]
        blank = empty.assign(**{_ROW: np.arange(0)})
        back = workers.regroup(results, blank, len(self.parts))
        return Table([dask.delayed(_in_order)(part) for part in back], empty, self.divisions)

    def to_dask(self) -> Any:
        import dask
        import dask.dataframe as dd

        with dask.config.set({"dataframe.convert-string": False}):  # Ids keep their type.
            return dd.from_delayed(self.parts, self.empty, self.divisions, verify_meta=False)


def with_categories(frame: pd.DataFrame, categories: dict[str, Any]) -> pd.DataFrame:
    """Rows of a `Table` with its categorical columns as the user gave them."""
    return frame.astype({name: dtype for name, dtype in categories.items() if name in frame})


def _plain(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Under the wanted names, and without categoricals."""
    frame = select(frame.set_axis(names, axis=1), names, "The table")
    coded = (name for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.CategoricalDtype))
    # Nullable types, since a missing value would turn whole numbers into floats.
    values = {name: frame[name].cat.categories.to_series().convert_dtypes().dtype for name in coded}
    return frame.astype(values) if values else frame


def _by_key(frame: pd.DataFrame, column: str, n_buckets: int) -> pd.DataFrame:
    return workers.addressed(frame, bucket_of(keys_of(frame[column]), n_buckets))


def _numbered(frame: pd.DataFrame, part: int) -> pd.DataFrame:
    return frame.assign(**{_PART: part, _ROW: np.arange(len(frame))})


def _in_order(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sort_values(_ROW).drop(columns=_ROW)
