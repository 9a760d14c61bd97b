"""Which batch holds each unit id."""

from dataclasses import dataclass

import numpy as np

from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.records import Piece


@dataclass(frozen=True)
class IdIndex:
    keys: np.ndarray  # sorted; a key stands once for each batch that holds it
    piece: np.ndarray  # position in `all_pieces`
    row: np.ndarray
    repeating: frozenset[int]  # pieces with a unit that an earlier piece holds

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
