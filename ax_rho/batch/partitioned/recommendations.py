"""Recommendations for a Dask table of people: one fit here, applied by the workers."""

from typing import Any

import numpy as np
import pandas as pd

from ax_rho.batch.partitioned.survey import SAMPLE_SIZE, survey
from ax_rho.batch.partitioned.table import ROW_KEY, Answers, Table, count_parts, row_keys
from ax_rho.data import workers
from ax_rho.data.people import People, PeopleReader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.ids import keys_of, mix
from ax_rho.decision.decision import decide
from ax_rho.decision.recommend import id_columns, recommendations, with_new_labels
from ax_rho.errors import InputError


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
        return table.lazily(choose)
    arms, numbers = snapshot.arms.table, ["mean", "sem"]

    def answer(frame: pd.DataFrame) -> Answers | None:
        if len(frame) == 0:
            return None
        keys = row_keys(frame)
        keys, chosen = np.sort(keys), choose(frame.iloc[keys.argsort()])
        arm = pd.Index(arms["arm_name"]).get_indexer(chosen["arm_name"]).astype("int16")
        if ((keys[1:] == keys[:-1]) & (arm[1:] != arm[:-1])).any():
            raise InputError(
                "Some people cannot be told apart, and the constraints call for giving them "
                "different arms. Give the table a unit_id column, with one id for each row."
            )
        return keys, {"arm": arm} | {name: chosen[name].to_numpy() for name in numbers}

    def shown(frame: pd.DataFrame, found: dict[str, np.ndarray]) -> pd.DataFrame:
        rows = arms.take(found["arm"].astype(int)).set_axis(frame.index)
        if UNIT_ID in frame:
            rows.insert(0, UNIT_ID, frame[UNIT_ID].array)
        return rows.assign(**{name: found[name] for name in numbers})

    # Each bucket keeps to the bounds by itself, which costs little if it is a random sample.
    n_buckets = count_parts(found.n_rows, snapshot.encoding.width + len(snapshot.arms))
    keyed = table.mapped(lambda frame: frame.assign(**{ROW_KEY: row_keys(frame)}))
    buckets = map(workers.shipped(answer), keyed.by_key(column, n_buckets))
    return table.answered(column, list(buckets), row_keys, shown, ["arm", *numbers])


def _sample(table: Table, share: float) -> pd.DataFrame:
    def of_part(frame: pd.DataFrame) -> pd.DataFrame:
        if UNIT_ID not in frame:
            return frame.sample(frac=min(share, 1), random_state=0)
        return frame[mix(keys_of(frame[UNIT_ID]), 0) / 2.0**64 <= share]

    return pd.concat(workers.compute(table.mapped(of_part).parts))
