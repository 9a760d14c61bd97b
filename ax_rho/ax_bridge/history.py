"""A past Ax experiment as a table of old rows."""

import pandas as pd
from ax.core.experiment import Experiment

from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.arm_readings import per_arm_table
from ax_rho.data.goals import target_of
from ax_rho.data.observations import usable
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.samples import N_UNITS, ranked
from ax_rho.data.tables.stacking import stacked
from ax_rho.errors import InputError


def history_table(experiment: Experiment) -> pd.DataFrame:
    """Its unit rows, without ids, if it has any; or else a row for each trial and arm."""
    snapshot = snapshot_of(experiment)
    parameters = snapshot.arms.table.drop(columns="arm_name")
    tables = []
    for batch in snapshot.batches:
        for part in batch.parts:
            arms = parameters.take(part.arm.numpy()).reset_index(drop=True)
            people = ranked(part.units).drop(columns=UNIT_ID)  # Ranks tell who came again.
            table = pd.concat([arms, people, part.outcomes], axis=1)
            tables.append(table[usable(snapshot, batch, part)].assign(trial_index=batch.index))
    if tables:
        return stacked(tables)

    by_metric = {
        name: per_arm_table(snapshot, target_of(name), set()) for name in experiment.metrics
    }
    parts = [
        table.set_index(["trial_index", "label", "arm"])[["mean", "sem", "n"]].set_axis(
            [name, f"{name}_sem", N_UNITS], axis=1
        )
        for name, table in by_metric.items()
        if len(table)
    ]
    if not parts:
        raise InputError("The experiment given as history has no data.")
    table = pd.concat(parts, axis=1)
    table = table.loc[:, ~table.columns.duplicated()].reset_index()
    arms = parameters.take(table["arm"].to_numpy("int64")).reset_index(drop=True)
    table = table.drop(columns=["trial_index", "arm"]).rename(columns={"label": "trial_index"})
    return pd.concat([arms, table], axis=1)
