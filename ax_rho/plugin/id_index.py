"""Which batch holds each unit id."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ax_rho.plugin import workers
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.records import Piece
from ax_rho.tables.ids import UNIT_ID, mix

KEYS_IN_A_BUCKET = 1_000_000


@dataclass(frozen=True)
class Repeats:
    keys: np.ndarray  # those that stand more than once, sorted
    trials: frozenset[int]  # the batches in which one stands again


@dataclass(frozen=True)
class IdIndex:
    keys: np.ndarray  # sorted; a key stands once for each batch that holds it
    piece: np.ndarray  # position in `all_pieces`
    row: np.ndarray
    repeating: frozenset[int]  # pieces with a unit that an earlier piece holds

    @classmethod
    def of(cls, entries: pd.DataFrame) -> "IdIndex":
        """The index of one bucket of `spread_index`."""
        keys, piece, row = (entries[name].to_numpy() for name in ("key", "piece", "row"))
        order = np.lexsort((piece, keys))
        keys, piece = keys[order], piece[order]
        repeating = np.unique(piece[1:][keys[1:] == keys[:-1]])
        return cls(keys, piece, row[order], frozenset(repeating.tolist()))

    def span(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each key, its first entry and its number of entries."""
        order = np.argsort(keys)  # Searching in order is several times faster.
        first, count = np.empty((2, len(keys)), np.int64)
        first[order] = np.searchsorted(self.keys, keys[order], "left")
        count[order] = np.searchsorted(self.keys, keys[order], "right")
        return first, count - first


def all_pieces(ledger: Ledger) -> list[Piece]:
    return [piece for record in ledger.all_records for piece in record.pieces]


def id_index(ledger: Ledger) -> IdIndex:
    pieces = all_pieces(ledger)

    def add(index: IdIndex, position: int) -> IdIndex:
        rows = np.argsort(pieces[position].keys)
        keys = pieces[position].keys[rows]
        at = np.searchsorted(index.keys, keys, "right")
        repeats = len(index.keys) > 0 and bool((index.keys[at - 1] == keys).any())
        return IdIndex(
            np.insert(index.keys, at, keys),
            np.insert(index.piece, at, position),
            np.insert(index.row, at, rows),
            index.repeating | ({position} if repeats else set()),
        )

    empty = IdIndex(np.empty(0, "uint64"), np.empty(0, "int32"), np.empty(0, "int32"), frozenset())
    return ledger.memo.fold("ids", [piece.token for piece in pieces], add, empty)


def repeats(ledger: Ledger, column: str = UNIT_ID) -> Repeats:
    """What recurs among the ids in a stored column. Workers search partitioned batches."""
    pieces = all_pieces(ledger)

    def find() -> Repeats:
        if column == UNIT_ID and len(ledger.all_records) == 1:
            return Repeats(np.empty(0, "uint64"), frozenset())
        search = workers.shipped(lambda entries: _repeats(IdIndex.of(entries), pieces))
        found = workers.compute([search(entries) for entries in spread_index(ledger, column)])
        trials = frozenset().union(*(part.trials for part in found))
        return Repeats(np.sort(np.concatenate([part.keys for part in found])), trials)

    return ledger.memo.get(("repeats", column), [piece.token for piece in pieces], find)


def repeating_trials(ledger: Ledger) -> frozenset[int]:
    """The batches with a unit that an earlier batch holds."""
    pieces = all_pieces(ledger)
    if workers.any_partitioned(pieces):
        return repeats(ledger).trials
    return frozenset(pieces[position].slot[0] for position in id_index(ledger).repeating)


def _repeats(index: IdIndex, pieces: list[Piece]) -> Repeats:
    again = index.keys[1:] == index.keys[:-1]
    trials = frozenset(pieces[position].slot[0] for position in index.repeating)
    return Repeats(np.unique(index.keys[1:][again]), trials)


def bucket_of(keys: np.ndarray, n_buckets: int) -> np.ndarray:
    """Buckets that are random samples of the keys, whatever pattern the ids follow."""
    return (mix(keys, 0) % np.uint64(n_buckets)).astype("int64")


def spread_index(ledger: Ledger, column: str = UNIT_ID) -> list[workers.Delayed]:
    """The entries of the index as Dask tasks, one for each bucket of keys."""
    pieces = all_pieces(ledger)
    n_buckets = math.ceil(sum(map(len, pieces)) / KEYS_IN_A_BUCKET)

    def entries(keys: np.ndarray, position: int) -> pd.DataFrame:
        rows = np.arange(len(keys), dtype="int32")
        return pd.DataFrame({"key": keys, "piece": np.full_like(rows, position), "row": rows})

    def of_piece(position: int) -> pd.DataFrame:
        keys = pieces[position].keys_in(column)
        return workers.addressed(entries(keys, position), bucket_of(keys, n_buckets))

    task = workers.shipped(of_piece)
    parts = [task(position) for position in range(len(pieces))]
    return workers.regroup(parts, entries(np.empty(0, "uint64"), 0), n_buckets)
