"""Recommendations for a Dask table of people: one fit here, applied by the workers."""

from typing import Any

import pandas as pd

from ax_rho.batch.recommend import id_columns, ranked_arms, recommendations, require_evidence
from ax_rho.experiment.population import target_population
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.limits.guardrails import guardrails_for
from ax_rho.models.fitting import belief
from ax_rho.partitioned.survey import survey
from ax_rho.partitioned.table import Table, count_parts
from ax_rho.tables.ids import UNIT_ID


def recommend_lazily(snapshot: Snapshot, people: Any) -> Any:
    """A lazy Dask DataFrame, row for row with `people`."""
    require_evidence(snapshot)
    columns = [*snapshot.features, *snapshot.rule_columns]
    table = Table.of(people, columns, "The people table", id_columns(snapshot))
    found = survey(snapshot, table)
    snapshot = snapshot.covering(found.outline)
    fitted = belief(snapshot, snapshot.goals.objective)
    # Choosing within bounds, or one arm for all, consults summaries that workers must be handed.
    summaries = bool(snapshot.goals.constraints) or snapshot.settings.goal == "best_arm"
    if summaries:
        guardrails_for(snapshot, *target_population(snapshot, None))
    if snapshot.settings.goal == "best_arm":
        ranked_arms(snapshot)

    def choose(frame: pd.DataFrame) -> pd.DataFrame:
        return recommendations(snapshot, fitted, frame)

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
