"""Assigning a Dask table.

The rows are dealt into parts by a hash of their id or cluster. Each part is thus a random
sample, which can keep to its share of every limit, and the result does not depend on how the
table was ordered or partitioned.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ax_rho.batch import assign, retries
from ax_rho.batch.assign import UnitTable
from ax_rho.batch.partitioned.survey import Survey, id_sum, survey
from ax_rho.batch.partitioned.table import Answers, Table, count_parts, with_categories
from ax_rho.batch.terms import under_policy
from ax_rho.data import workers
from ax_rho.data.batches import Batch, BatchPart, StoredPart
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.ids import keys_of, mix, require_distinct
from ax_rho.errors import InputError
from ax_rho.limits.budgets import Room
from ax_rho.limits.strata import LARGEST_STRATIFIED, too_large


@dataclass(frozen=True)
class PartitionedUnits:
    table: Table
    survey: Survey
    keep: Sequence[str]

    @classmethod
    def of(cls, snapshot: Snapshot, units: Any, keep: Sequence[str]) -> "PartitionedUnits":
        if "rows" not in snapshot.properties:
            raise InputError(
                "A Dask table's rows are kept in Parquet: call store_rows_in first, with a folder "
                "or URL that every worker can reach."
            )
        table = Table.of(units, UnitTable.columns(snapshot, keep), "The units table")
        # The order in which a pandas table is sampled, so that both are planned on the same rows.
        salt = assign.draw_salt(snapshot, snapshot.next_index, 0) ^ assign.PLANNING_ORDER
        return cls(table, survey(snapshot, table, salt), keep)

    def sample(self, snapshot: Snapshot, expected_units: int | None) -> UnitTable:
        """What the batch is planned on."""
        n_rows = self.survey.n_rows
        if expected_units is not None and expected_units < n_rows:
            raise InputError(f"expected_units is {expected_units}, but {n_rows} are here already.")
        units = UnitTable.of(snapshot, self.survey.sample, self.keep, expected_units or n_rows)
        return replace(units, outline=self.survey.outline)

    def retried(self, snapshot: Snapshot, key: str | None) -> list[BatchPart]:
        """The parts already assigned under `key`, which must hold these same units."""
        parts = retries.parts_with_key(snapshot, key)
        if parts and not parts[0].partitioned:
            raise InputError(f"The key {key!r} was used with a pandas table; retry with that one.")
        if parts and not self._same_units([part.stored for part in parts]):
            trial_index = parts[0].slot[0]
            raise InputError(f"The key {key!r} was used for other units, in trial {trial_index}.")
        return parts

    def drawn(self, snapshot: Snapshot, batch: Batch, key: str | None) -> list[StoredPart]:
        """Every unit's arm under the record's policy. Workers write the rows."""
        policy, n_rows, keep = (
            assign.stored_policy(snapshot, batch),
            self.survey.n_rows,
            self.keep,
        )
        strata, categories = snapshot.settings.strata, self.table.categories
        column = strata[0] if strata else snapshot.settings.cluster or UNIT_ID
        n_buckets = count_parts(n_rows, snapshot.encoding.width + len(snapshot.arms))
        protection = under_policy(snapshot, policy, batch.index)
        protection = protection and protection.without_rows()

        def draw(bucket: int, rows: pd.DataFrame) -> StoredPart | None:
            if len(rows) == 0:
                return None
            if strata and len(rows) > LARGEST_STRATIFIED * n_rows / n_buckets:
                raise too_large(rows[column])
            # Rows arrive in any order, and sums in another order differ in their last bits.
            rows = with_categories(rows.iloc[keys_of(rows[UNIT_ID]).argsort()], categories)
            units = UnitTable.of(snapshot, rows, keep)
            rooms = [Room.of(b, n_rows, share=len(rows) / n_rows) for b in policy.budgets]
            place = batch.index, bucket
            part = assign.draw_part(
                snapshot, policy, units, rooms, place, protection, n_buckets=n_buckets
            )
            partition = {"column": column, "bucket": bucket, "of": n_buckets}
            return part | {
                "key": None if key is None else str(key),
                "partition": partition | {"id_sum": id_sum(units.keys)},
            }

        task = workers.shipped(draw)
        tasks = [task(i, rows) for i, rows in enumerate(self.table.by_key(column, n_buckets))]
        if column != UNIT_ID:  # Otherwise equal ids meet in one part, which refuses them.
            tasks += require_distinct_ids(self.table, n_buckets)
        parts = [part for part in workers.compute(tasks) if part is not None]
        if not self._same_units(parts):
            raise InputError(
                "The units table gave other rows when it was read again. Persist it, or save it "
                "to files, and pass that."
            )
        return parts

    def assigned(self, snapshot: Snapshot, parts: list[BatchPart]) -> Any:
        """The stored assignment as a lazy Dask DataFrame, row for row with the units."""
        column, n_buckets = (parts[0].stored["partition"][name] for name in ("column", "of"))
        arms, trial_index = snapshot.arms.table, parts[0].slot[0]

        def read(position: int) -> Answers:
            part = parts[position]
            order = part.keys.argsort()
            columns = {"arm": part.arm.short(), "propensity": part.propensity()}
            return part.keys[order], {name: x.numpy()[order] for name, x in columns.items()}

        def shown(frame: pd.DataFrame, found: dict[str, np.ndarray]) -> pd.DataFrame:
            table = arms.take(found["arm"].astype(int)).set_axis(frame.index)
            table.insert(0, "trial_index", trial_index)
            table.insert(0, UNIT_ID, frame[UNIT_ID].array)
            return table.assign(propensity=found["propensity"])

        task = workers.shipped(read)
        held = {part.stored["partition"]["bucket"]: task(i) for i, part in enumerate(parts)}
        buckets = [held.get(bucket) for bucket in range(n_buckets)]
        return self.table.answered(
            column, buckets, lambda frame: keys_of(frame[UNIT_ID]), shown, ["arm", "propensity"]
        )

    def _same_units(self, parts: list[StoredPart]) -> bool:
        n_rows = sum(part["n_units"] for part in parts)
        checksum = sum(part["partition"]["id_sum"] for part in parts) % 2**64
        return (n_rows, checksum) == (self.survey.n_rows, self.survey.id_sum)


def require_distinct_ids(table: Table, n_buckets: int, within: str | None = None) -> list[Any]:
    """Tasks that refuse an id which stands twice in the table, or in a group of `within`."""

    def check(rows: pd.DataFrame) -> None:
        keys = keys_of(rows[UNIT_ID])
        if within is not None:
            keys = mix(keys, 0) + pd.factorize(rows[within])[0].astype("uint64")
        require_distinct(keys, rows[UNIT_ID], "A unit may be in a batch only once.")

    ids = table.mapped(lambda frame: frame[[UNIT_ID, *filter(None, [within])]])
    return list(map(workers.shipped(check), ids.by_key(UNIT_ID, n_buckets)))
