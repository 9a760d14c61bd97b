"""The `history` option as rows for a model, and the batches of a table from elsewhere."""

from functools import partial

import numpy as np
import pandas as pd
import torch

from ax_rho.data.arm_readings import summary_rows
from ax_rho.data.goals import Target
from ax_rho.data.observations import PAST, BatchRows, UnitRows, learned_part
from ax_rho.data.population import BATCH, enrolled_context
from ax_rho.data.search_space import parameters_in
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.batch_labels import batch_numbers
from ax_rho.data.tables.derived import attached_inputs, values_of
from ax_rho.data.tables.frames import numbers, select
from ax_rho.data.tables.samples import N_UNITS
from ax_rho.errors import InputError


def batch_column(snapshot: Snapshot, table: pd.DataFrame) -> str | None:
    """The column of a log or a history that says which rows were assigned together."""
    taken = {*snapshot.features, *snapshot.experiment.search_space.parameters}
    names = [name for name in ("trial_index", BATCH) if name not in taken]
    return next(iter(select(table.iloc[:0], [], "The table", names)), None)


def history_rows(snapshot: Snapshot, target: Target) -> list[BatchRows]:
    """A batch for each of the history's, with a label of `PAST` or lower."""
    history, discount = snapshot.settings.history, snapshot.settings.discount
    if history is None:
        return []
    inputs = attached_inputs(snapshot.derived, dict(target))
    if lacking := [name for name in inputs if name not in history]:
        if dict(target).keys() == dict(learned_part(snapshot, snapshot.goals.objective)).keys():
            raise InputError(f"The history has no column {lacking[0]!r}.")
        return []
    space = snapshot.experiment.search_space
    kinds = history.groupby(
        [name for name in space.parameters if name in history], sort=False, dropna=False
    )
    listed = [snapshot.arms.index(arm) for arm in parameters_in(space, kinds.head(1), "history")]
    batch: np.ndarray | int = 0
    if (column := batch_column(snapshot, history)) is not None:
        number = batch_numbers(history[column])
        batch = number.max() + 1 - number
    table = pd.DataFrame(
        {
            "label": PAST - batch,
            "arm": np.array(listed)[kinds.ngroup()],
            "mean": sum(
                w * values_of(snapshot.derived, n, lambda m: numbers(history[m])) for n, w in target
            ),
        }
    )
    present = table["mean"].notna().to_numpy()
    if all(f"{name}_sem" in history for name, _ in target):
        table["sem"] = sum((w * numbers(history[f"{n}_sem"])) ** 2 for n, w in target) ** 0.5
        table["n"] = numbers(history[N_UNITS]) if N_UNITS in history else np.nan
        return summary_rows(table[present], enrolled_context(snapshot), None, discount)

    def read(rows: np.ndarray) -> UnitRows:
        people = snapshot.described(history.iloc[rows], "history")
        outcome = torch.from_numpy(table["mean"].to_numpy()[rows])
        return UnitRows(
            snapshot.encoding.design(history.iloc[rows, :0] if people is None else people),
            torch.from_numpy(table["arm"].to_numpy()[rows]),
            outcome,
            torch.full_like(outcome, discount),
        )

    groups = {label: rows[present[rows]] for label, rows in table.groupby("label").indices.items()}
    version = snapshot.strategy, tuple(listed), repr(snapshot.derived)
    return [BatchRows(i, version, len(r), (partial(read, r),)) for i, r in groups.items() if len(r)]
