"""Recommendations for a Dask table of people: one fit here, applied by the workers."""

from typing import Any

import pandas as pd

from ax_rho.batch.partitioned.survey import SAMPLE_SIZE, survey
from ax_rho.batch.partitioned.table import Table, count_parts
from ax_rho.data import workers
from ax_rho.data.people import People, PeopleReader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.ids import keys_of, mix
from ax_rho.decision.decision import decide
from ax_rho.decision.recommend import id_columns, recommendations, with_new_labels


def recommend_lazily(snapshot: Snapshot, people: Any) -> Any:
    """A lazy Dask DataFrame, row for row with `people`."""
    decision = decide(snapshot)
    columns = [*snapshot.features, *snapshot.rule_columns]
    table = Table.of(people, columns, "The people table", id_columns(snapshot))
    found = survey(snapshot, table)
    wider = with_new_labels(snapshot, found.outline)

    def sample() -> People:
        return PeopleReader.of(snapshot).read(_sample(table, SAMPLE_SIZE / found.n_rows))

    if found.n_rows:
        # The log is read once, here, and its bounds for a sample of the people serve every bucket.
        decision = decision.for_workers(sample)

    def choose(frame: pd.DataFrame) -> pd.DataFrame:
        return recommendations(decision, frame, wider)

    column = next((name for name in id_columns(snapshot) if name in table.empty), None)
    if not snapshot.goals.constraints and column in (UNIT_ID, None):
        return table.mapped(choose).to_dask()
    # Each bucket keeps to the bounds by itself, which costs little if it is a random sample.
    return table.through_buckets(
        column,
        count_parts(found.n_rows, snapshot.encoding.width + len(snapshot.arms)),
        lambda _, frame: choose(frame),
        choose(table.empty),
    ).to_dask()


def _sample(table: Table, share: float) -> pd.DataFrame:
    def of_part(frame: pd.DataFrame) -> pd.DataFrame:
        if UNIT_ID not in frame:
            return frame.sample(frac=min(share, 1), random_state=0)
        return frame[mix(keys_of(frame[UNIT_ID]), 0) / 2.0**64 <= share]

    return pd.concat(workers.compute(table.mapped(of_part).parts))
