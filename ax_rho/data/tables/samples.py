"""The rows that features are fitted on: chosen by id, so that Dask and pandas choose the same."""

import numpy as np
import pandas as pd

from ax_rho.data.tables.frames import UNIT_ID, numbers, ordinary, select
from ax_rho.data.tables.ids import keys_of, mix

SAMPLE_ROWS = 8192
# Nothing that is passed on, such as a label in a policy or a segment in a report, rests on fewer.
FEWEST_PEOPLE = 10
N_UNITS = "n_units"  # a column of a forecast or a history: how many units a row stands for
RANK = "ax_rho rank"


def rank_of(frame: pd.DataFrame) -> np.ndarray:
    """Each row's place in a random order. A person's rows share one."""
    if RANK in frame:
        return frame[RANK].to_numpy()
    has_ids = UNIT_ID in frame and not frame[UNIT_ID].hasnans
    return mix(keys_of(frame[UNIT_ID]) if has_ids else np.arange(len(frame), dtype="uint64"), 2)


def lowest(rank: np.ndarray, size: int) -> np.ndarray:
    """A mask of the `size` rows of lowest rank, and of any that tie with them."""
    if len(rank) <= size:
        return np.ones(len(rank), bool)
    return rank <= np.partition(rank, size - 1)[size - 1]


def ranked(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with its rows' ranks, so that ids are hashed only once."""
    return frame if RANK in frame else frame.assign(**{RANK: rank_of(frame)})


def sampled(frame: pd.DataFrame, name: str) -> tuple[pd.Series, np.ndarray]:
    """A column's sample, and its rows' ranks."""
    column, rank = ordinary(frame[name]), rank_of(frame)
    if len(frame) <= SAMPLE_ROWS:
        return column, rank
    return column[kept := lowest(rank, SAMPLE_ROWS)], rank[kept]


def as_people(described: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Some columns of a forecast, a target or a history, with a rank for each person in it.

    A row that stands for many units is repeated, up to the number that makes a label common.
    """
    about = select(table, [], "The table", [UNIT_ID, N_UNITS, RANK])
    if len(about) != len(described):  # It has dropped empty rows.
        about = about.iloc[:, :0].reindex(range(len(described)))
    if N_UNITS in about and N_UNITS not in described and UNIT_ID not in about:
        times = np.nan_to_num(numbers(about[N_UNITS])).clip(1, FEWEST_PEOPLE).astype(int)
        return ranked(described.iloc[np.arange(len(described)).repeat(times)])
    return described.assign(**{RANK: rank_of(about)})


def distinct_pairs(value: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """The rows in order of value and then rank, with one for each person who has that value."""
    order = np.lexsort((rank, value))
    value, rank, is_new = value[order], rank[order], np.ones(len(order), bool)
    is_new[1:] = (value[1:] != value[:-1]) | (rank[1:] != rank[:-1])
    return order[is_new]


def witnesses(label: np.ndarray, rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each label's first `FEWEST_PEOPLE` people; and the labels that have so many.

    Those labels come in the order in which they reach that number, so the commonest tend to lead.
    Both are the same for the witnesses of a table's parts as for the whole table.
    """

    def among(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = rows[distinct_pairs(label[rows], rank[rows])]
        place = np.arange(len(rows)) - label[rows].searchsorted(label[rows])
        return rows[place < FEWEST_PEOPLE], rows[place == FEWEST_PEOPLE - 1]

    # Most labels are settled by the sample, which spares sorting their other rows.
    sample = lowest(rank, SAMPLE_ROWS)
    first, last = among(np.flatnonzero(sample))
    if not sample.all():
        first, last = among(np.flatnonzero(sample | ~np.isin(label, label[last])))
    # Or else a column of nearly distinct values would keep every row.
    first = first[lowest(rank[first], FEWEST_PEOPLE * SAMPLE_ROWS)]
    last = last[np.isin(last, first)]
    return first, label[last[np.argsort(rank[last], kind="stable")]]
