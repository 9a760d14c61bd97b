"""Recommendations for a Dask table of people: one fit here, applied by the workers."""

from typing import Any

import pandas as pd

from ax_rho.partitioned.survey import survey
from ax_rho.partitioned.table import Table, count_pieces
from ax_rho.plugin import decisions, rules
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.methods import belief
from ax_rho.plugin.population import mean_context, target_population
from ax_rho.tables.ids import UNIT_ID


def recommend(ledger: Ledger, people: Any) -> Any:
    """A lazy Dask DataFrame, row for row with `people`."""
    columns = [*ledger.features, *ledger.rule_columns]
    table = Table.of(people, columns, "The people table", [UNIT_ID])
    found = survey(ledger, table)
    ledger = ledger.covering(found.outline)
    fitted = belief(ledger, ledger.goals.objective)
    # Choosing within bounds, or one arm for all, consults summaries that workers must be handed.
    summaries = bool(ledger.goals.bounds) or ledger.settings.goal == "best_arm"
    if summaries:
        people_so_far, _ = target_population(ledger, None)
        rules.guards_for(ledger, mean_context(ledger).to(people_so_far.design))

    def choose(frame: pd.DataFrame) -> pd.DataFrame:
        return decisions.recommendations(ledger, fitted, frame)

    if not ledger.goals.bounds:
        return table.mapped(choose, summaries=summaries).to_dask()
    # Each bucket keeps to the bounds by itself, which costs little if it is a random sample.
    return table.through_buckets(
        UNIT_ID if UNIT_ID in table.empty else None,
        count_pieces(found.n_rows, ledger.encoding.width + len(ledger.arms)),
        lambda _, frame: choose(frame),
        choose(table.empty),
        summaries=True,
    ).to_dask()
