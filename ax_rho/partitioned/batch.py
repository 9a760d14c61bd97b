"""Assigning a Dask table.

The rows are dealt into pieces by a hash of their id or cluster. Each piece is thus a random
sample, which can keep to its share of every limit, and the result does not depend on how the
table was ordered or partitioned.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from ax_rho.errors import InputError
from ax_rho.partitioned.survey import Survey, id_sum, survey
from ax_rho.partitioned.table import Table, count_pieces
from ax_rho.plugin import assignment, workers
from ax_rho.plugin.assignment import Arrivals
from ax_rho.plugin.id_index import all_pieces
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.records import Piece, Record, Stored
from ax_rho.tables.ids import UNIT_ID, keys_of, require_distinct


@dataclass(frozen=True)
class PartitionedUnits:
    table: Table
    survey: Survey
    keep: Sequence[str]

    @classmethod
    def of(cls, ledger: Ledger, units: Any, keep: Sequence[str]) -> "PartitionedUnits":
        if "rows" not in ledger.properties:
            raise InputError(
                "A Dask table's rows are kept in Parquet: call store_rows_in first, with a folder "
                "or URL that every worker can reach."
            )
        table = Table.of(units, Arrivals.columns(ledger, keep), "The units table")
        # The order in which a pandas table is sampled, so that both are planned on the same rows.
        salt = assignment.draw_salt(ledger, ledger.next_index, 0) ^ assignment.PLANNING_ORDER
        return cls(table, survey(ledger, table, salt), keep)

    def sample(self, ledger: Ledger, expected_units: int | None) -> Arrivals:
        """What the batch is planned on."""
        n_rows = self.survey.n_rows
        if expected_units is not None and expected_units < n_rows:
            raise InputError(f"expected_units is {expected_units}, but {n_rows} are here already.")
        arrivals = Arrivals.of(ledger, self.survey.sample, self.keep, expected_units or n_rows)
        return replace(arrivals, outline=self.survey.outline)

    def retried(self, ledger: Ledger, key: str | None) -> list[Piece]:
        """The pieces already assigned under `key`, which must hold these same units."""
        pieces = [p for p in all_pieces(ledger) if key is not None and p.stored["key"] == str(key)]
        if pieces and not pieces[0].partitioned:
            raise InputError(f"The key {key!r} was used with a pandas table; retry with that one.")
        if pieces and not self._same_units([piece.stored for piece in pieces]):
            trial_index = pieces[0].slot[0]
            raise InputError(f"The key {key!r} was used for other units, in trial {trial_index}.")
        return pieces

    def drawn(self, ledger: Ledger, record: Record, key: str | None) -> list[Stored]:
        """Every unit's arm under the record's policy. Workers write the rows."""
        policy, n_rows, keep = (
            assignment.stored_policy(ledger, record),
            self.survey.n_rows,
            self.keep,
        )
        column = ledger.settings.cluster or UNIT_ID
        n_buckets = count_pieces(n_rows, ledger.encoding.width + len(ledger.arms))

        def draw(bucket: int, rows: pd.DataFrame) -> Stored | None:
            if len(rows) == 0:
                return None
            # Rows arrive in any order, and sums in another order differ in their last bits.
            rows = rows.iloc[keys_of(rows[UNIT_ID]).argsort()]
            arrivals = Arrivals.of(ledger, rows, keep)
            allowances = [cap.allowance(n_rows) * (len(rows) / n_rows) for cap in policy.caps]
            place = record.index, bucket
            piece = assignment.draw_piece(ledger, policy, arrivals, allowances, place, shares=True)
            partition = {"column": column, "bucket": bucket, "of": n_buckets}
            return piece | {
                "key": None if key is None else str(key),
                "partition": partition | {"id_sum": id_sum(arrivals.keys)},
            }

        task = workers.shipped(draw)
        tasks = [task(i, rows) for i, rows in enumerate(self.table.by_key(column, n_buckets))]
        if column != UNIT_ID:  # Otherwise equal ids meet in one piece, which refuses them.
            check = workers.shipped(_require_distinct_ids)
            ids = self.table.mapped(lambda frame: frame[[UNIT_ID]])
            tasks += [check(rows) for rows in ids.by_key(UNIT_ID, n_buckets)]
        pieces = [piece for piece in workers.compute(tasks) if piece is not None]
        if not self._same_units(pieces):
            raise InputError(
                "The units table gave other rows when it was read again. Persist it, or save it "
                "to files, and pass that."
            )
        return pieces

    def assigned(self, ledger: Ledger, pieces: list[Piece]) -> Any:
        """The stored assignment as a lazy Dask DataFrame, row for row with the units."""
        held = {piece.stored["partition"]["bucket"]: piece for piece in pieces}
        column, n_buckets = (pieces[0].stored["partition"][name] for name in ("column", "of"))

        def look_up(bucket: int, rows: pd.DataFrame) -> pd.DataFrame:
            table = None
            if bucket in held:
                table = assignment.in_order(ledger, held[bucket], rows, keys_of(rows[UNIT_ID]))
            if table is None:
                raise InputError("The units table has changed since its batch was assigned.")
            return table

        needed = list(dict.fromkeys([UNIT_ID, column]))
        ids = self.table.mapped(lambda frame: frame[needed])
        empty = ledger.arms.table.iloc[:0].set_axis(ids.empty.index).assign(propensity=0.0)
        empty.insert(0, "trial_index", 0)
        empty.insert(0, UNIT_ID, ids.empty[UNIT_ID].array)
        return ids.through_buckets(column, n_buckets, look_up, empty).to_dask()

    def _same_units(self, pieces: list[Stored]) -> bool:
        n_rows = sum(piece["n_units"] for piece in pieces)
        checksum = sum(piece["partition"]["id_sum"] for piece in pieces) % 2**64
        return (n_rows, checksum) == (self.survey.n_rows, self.survey.id_sum)


def _require_distinct_ids(rows: pd.DataFrame) -> None:
    require_distinct(keys_of(rows[UNIT_ID]), rows[UNIT_ID], "A unit may be in a batch only once.")
