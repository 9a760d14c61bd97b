"""Recommendations for a Dask table of people: one fit here, applied by the workers."""

from typing import Any

import pandas as pd

from ax_rho.batch.partitioned.survey import SAMPLE_SIZE, survey
from ax_rho.batch.partitioned.table import Table, count_parts
from ax_rho.data import workers
from ax_rho.data.evidence import evidence_of
from ax_rho.data.people import PeopleReader
from ax_rho.data.population import target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.ids import keys_of, mix
from ax_rho.decision.best_within import confirmed_bounds
from ax_rho.decision.recommend import (
    id_columns,
    ranked_arms,
    recommendations,
    require_evidence,
    with_new_labels,
)
from ax_rho.limits.guardrails import guardrails_for
from ax_rho.models.fitting import belief


def recommend_lazily(snapshot: Snapshot, people: Any) -> Any:
    """A lazy Dask DataFrame, row for row with `people`."""
    require_evidence(snapshot)
    columns = [*snapshot.features, *snapshot.rule_columns]
    table = Table.of(people, columns, "The people table", id_columns(snapshot))
    found = survey(snapshot, table)
    wider = with_new_labels(snapshot, found.outline)
    fitted = belief(evidence_of(snapshot, snapshot.goals.objective))
    # Choosing within bounds, or one arm for all, consults summaries that workers must be handed.
    summaries = bool(snapshot.goals.constraints) or snapshot.settings.goal == "best_arm"
    guardrails = (
        guardrails_for(snapshot, *target_population(snapshot, None))[0] if summaries else []
    )
    logged = None
    if snapshot.settings.goal == "best_arm":
        ranked_arms(snapshot)
    elif guardrails and found.n_rows:
        # The log is read once, here, and its bounds for a sample of the people serve every bucket.
        sample = PeopleReader.of(snapshot).read(_sample(table, SAMPLE_SIZE / found.n_rows))
        logged = confirmed_bounds(snapshot, fitted.predict, sample)

    def choose(frame: pd.DataFrame) -> pd.DataFrame:
        return recommendations(snapshot, fitted, frame, logged, wider)

    column = next((name for name in id_columns(snapshot) if name in table.empty), None)
    if not snapshot.goals.constraints and column in (UNIT_ID, None):
        return table.mapped(choose, summaries=summaries).to_dask()
    # Each bucket keeps to the bounds by itself, which costs little if it is a random sample.
    return table.through_buckets(
        column,
        count_parts(found.n_rows, snapshot.encoding.width + len(snapshot.arms)),
        lambda _, frame: choose(frame),
        choose(table.empty),
        summaries=True,
    ).to_dask()


def _sample(table: Table, share: float) -> pd.DataFrame:
    def of_part(frame: pd.DataFrame) -> pd.DataFrame:
        if UNIT_ID not in frame:
            return frame.sample(frac=min(share, 1), random_state=0)
        return frame[mix(keys_of(frame[UNIT_ID]), 0) / 2.0**64 <= share]

    return pd.concat(workers.compute(table.mapped(of_part).parts))
