"""Which batch holds each unit id."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ax_rho.data import workers
from ax_rho.data.batches import BatchPart
from ax_rho.data.log import Log
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.ids import mix

KEYS_IN_A_BUCKET = 1_000_000


@dataclass(frozen=True)
class Repeats:
    keys: np.ndarray  # those that stand more than once, sorted
    trials: frozenset[int]  # the batches in which one stands again


@dataclass(frozen=True)
class IdIndex:
    keys: np.ndarray  # sorted; a key stands once for each batch that holds it
    part: np.ndarray  # position in `all_parts`
    row: np.ndarray
    repeating: frozenset[int]  # parts with a unit that an earlier part holds

    @classmethod
    def of(cls, entries: pd.DataFrame) -> "IdIndex":
        """The index of one bucket of `spread_index`."""
        keys, part, row = (entries[name].to_numpy() for name in ("key", "piece", "row"))
        order = np.lexsort((part, keys))
        keys, part = keys[order], part[order]
        repeating = np.unique(part[1:][keys[1:] == keys[:-1]])
        return cls(keys, part, row[order], frozenset(repeating.tolist()))

    def span(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each key, its first entry and its number of entries."""
        order = np.argsort(keys)  # Searching in order is several times faster.
        first, count = np.empty((2, len(keys)), np.int64)
        keys = keys[order]
        first[order] = start = np.searchsorted(self.keys, keys, "left")
        if self.repeating or len(self.keys) == 0:
            count[order] = np.searchsorted(self.keys, keys, "right") - start
        else:
            count[order] = self.keys.take(start, mode="clip") == keys
        return first, count


def all_parts(log: Log) -> list[BatchPart]:
    return [part for batch in log.all_batches for part in batch.parts]


def id_index(log: Log) -> IdIndex:
    parts = all_parts(log)

    def add(index: IdIndex, position: int) -> IdIndex:
        rows = np.argsort(parts[position].keys)
        keys = parts[position].keys[rows]
        at = np.searchsorted(index.keys, keys, "right")
        repeats = len(index.keys) > 0 and bool((index.keys[at - 1] == keys).any())
        return IdIndex(
            np.insert(index.keys, at, keys),
            np.insert(index.part, at, position),
            np.insert(index.row, at, rows),
            index.repeating | ({position} if repeats else set()),
        )

    empty = IdIndex(np.empty(0, "uint64"), np.empty(0, "int32"), np.empty(0, "int32"), frozenset())
    return log.cache.fold("ids", [part.token for part in parts], add, empty)


def repeats(log: Log, column: str = UNIT_ID) -> Repeats:
    """What recurs among the ids in a stored column. Workers search partitioned batches."""
    parts = all_parts(log)

    def find() -> Repeats:
        if column == UNIT_ID and len(log.all_batches) == 1:
            return Repeats(np.empty(0, "uint64"), frozenset())
        search = workers.shipped(lambda entries: _repeats(IdIndex.of(entries), parts))
        found = workers.compute([search(entries) for entries in spread_index(log, column)])
        trials = frozenset().union(*(bucket.trials for bucket in found))
        return Repeats(np.sort(np.concatenate([bucket.keys for bucket in found])), trials)

    return log.cache.get(("repeats", column), [part.token for part in parts], find)


def repeating_trials(log: Log) -> frozenset[int]:
    """The batches with a unit that an earlier batch holds."""
    parts = all_parts(log)
    if any(part.partitioned for part in parts):
        return repeats(log).trials
    return frozenset(parts[position].slot[0] for position in id_index(log).repeating)


def _repeats(index: IdIndex, parts: list[BatchPart]) -> Repeats:
    again = index.keys[1:] == index.keys[:-1]
    trials = frozenset(parts[position].slot[0] for position in index.repeating)
    return Repeats(np.unique(index.keys[1:][again]), trials)


def bucket_of(keys: np.ndarray, n_buckets: int) -> np.ndarray:
    """Buckets that are random samples of the keys, whatever pattern the ids follow."""
    return (mix(keys, 0) % np.uint64(n_buckets)).astype("int64")


def spread_index(log: Log, column: str = UNIT_ID) -> list[workers.Delayed]:
    """The entries of the index as Dask tasks, one for each bucket of keys."""
    parts = all_parts(log)
    n_buckets = math.ceil(sum(map(len, parts)) / KEYS_IN_A_BUCKET)

    def entries(keys: np.ndarray, position: int) -> pd.DataFrame:
        rows = np.arange(len(keys), dtype="int32")
        return pd.DataFrame({"key": keys, "piece": np.full_like(rows, position), "row": rows})

    def of_part(position: int) -> pd.DataFrame:
        keys = parts[position].keys_in(column)
        return workers.addressed(entries(keys, position), bucket_of(keys, n_buckets))

    task = workers.shipped(of_part)
    tasks = [task(position) for position in range(len(parts))]
    return workers.regroup(tasks, entries(np.empty(0, "uint64"), 0), n_buckets)
