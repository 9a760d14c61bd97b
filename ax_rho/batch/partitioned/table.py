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
ROW_KEY = "ax_rho key"  # Holds `row_keys` through a shuffle, which may change types.
# Some rows' answers: their sorted keys, and a column of numbers for each name.
Answers = tuple[np.ndarray, dict[str, np.ndarray]]


def count_parts(n_rows: int, numbers_in_a_row: int) -> int:
    return max(1, math.ceil(n_rows / min(ROWS_IN_A_PART, NUMBERS_IN_A_PART / numbers_in_a_row)))


@dataclass(frozen=True)
class Table:
    parts: list[Delayed]  # each gives a pandas DataFrame
    empty: pd.DataFrame  # their columns, types and index, without rows
    source: Any = None  # those columns of the user's table, if the parts are no more than that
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
        labels, names = list(frame.columns[found.to_numpy(int)[0]]), list(found.columns)
        # Taken one by one, they stay in one read with any others that the user goes on to select.
        columns = {name: frame[label] for name, label in zip(names, labels, strict=True)}
        source = columns[names[0]].to_frame(names[0]).assign(**columns) if names else frame[[]]
        frame = frame[labels]
        parts = [dask.delayed(_plain)(part, names) for part in frame.optimize().to_delayed()]
        categories = {
            name: frame[label].dtype if frame[label].cat.known else "category"
            for name, label in zip(names, frame.columns, strict=True)
            if isinstance(frame[label].dtype, pd.CategoricalDtype)
        }
        return cls(parts, _plain(frame._meta, names), source, categories)

    @classmethod
    def of_pandas(cls, frame: pd.DataFrame) -> "Table":
        import dask

        frame = _plain(frame, list(frame.columns))
        if frame.index.nlevels > 1:
            frame = frame.reset_index(drop=True)
        return cls([dask.delayed(frame, traverse=False)], frame.iloc[:0])

    def mapped(self, function: Callable[[pd.DataFrame], pd.DataFrame]) -> "Table":
        """`function` of each part. It is tried here on the empty table, for its columns."""
        task = workers.shipped(function)
        return Table([task(part) for part in self.parts], function(self.empty))

    def by_key(self, column: str | None, n_buckets: int) -> list[Delayed]:
        """The rows in buckets that depend on nothing but their ids in `column`, or their values."""
        import dask

        parts = [dask.delayed(_by_key)(part, column, n_buckets) for part in self.parts]
        return workers.regroup(parts, self.empty, n_buckets)

    def lazily(self, function: Callable[[pd.DataFrame], pd.DataFrame]) -> Any:
        """`function` of each partition, as a Dask table that can be assigned to the user's.

        It must come straight from the user's table. Dask lines up any two others by their indices,
        which repeat in a table that was read from files, and so pairs the wrong rows.
        """
        return self._lazily(lambda frame, _: function(frame), None, function(self.empty))

    def answered(
        self,
        column: str | None,
        buckets: Sequence[Delayed | None],
        key_of: Callable[[pd.DataFrame], np.ndarray],
        shown: Callable[[pd.DataFrame, dict[str, np.ndarray]], pd.DataFrame],
        names: Sequence[str],
    ) -> Any:
        """As `lazily`, where each row's answer is among the `Answers` of its bucket of `by_key`.

        Dask may yet merge the user's partitions, so rows are found by key and not by position.
        """
        import dask

        def look_up(frame: pd.DataFrame, answers: Sequence[Answers | None]) -> pd.DataFrame:
            keys, found = key_of(frame), {name: np.zeros(len(frame)) for name in names}
            in_bucket = pd.Series(keys).groupby(_buckets(frame, column, len(answers))).indices
            for bucket, rows in in_bucket.items():
                known, columns = answers[bucket] or (~keys[rows[:1]], {})
                at = known.searchsorted(keys[rows]).clip(max=len(known) - 1)
                if (known[at] != keys[rows]).any():
                    raise InputError(
                        "The table has changed since it was handed over, or Dask has moved its "
                        "filter. Before you filter it by a result, assign that to it."
                    )
                for name, values in columns.items():
                    found[name][rows] = values[at]
            return shown(frame, found)

        empty = shown(self.empty, {name: np.zeros(0) for name in names})
        return self._lazily(look_up, dask.delayed(tuple)(list(buckets)), empty)

    def _lazily(self, function: Callable[..., pd.DataFrame], given: Any, meta: pd.DataFrame) -> Any:
        names = list(self.empty.columns)
        return workers.on_partitions(
            lambda frame, given: function(_plain(frame, names), given), self.source, given, meta
        )


def row_keys(frame: pd.DataFrame) -> np.ndarray:
    """A key for each row that tells it from any with other values or another index."""
    return (frame[ROW_KEY] if ROW_KEY in frame else pd.util.hash_pandas_object(frame)).to_numpy()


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


def _buckets(frame: pd.DataFrame, column: str | None, n_buckets: int) -> np.ndarray:
    return bucket_of(row_keys(frame) if column is None else keys_of(frame[column]), n_buckets)


def _by_key(frame: pd.DataFrame, column: str | None, n_buckets: int) -> pd.DataFrame:
    return workers.addressed(frame, _buckets(frame, column, n_buckets))
