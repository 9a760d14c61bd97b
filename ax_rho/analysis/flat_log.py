"""The flat log: a row for each unit in each batch."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from ax.core.experiment import Experiment
from ax.core.trial_status import TrialStatus
from pyarrow import csv, parquet

from ax_rho.analysis.wording import arm_columns
from ax_rho.data.evidence import observed_metrics
from ax_rho.data.observations import usable
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID, as_strings, ordinary
from ax_rho.data.waiting import LEFT_UNKNOWN, left_unknown
from ax_rho.errors import InputError
from ax_rho.files import replacing

AX_LEAST_BASELINE = 1e-10  # Below this, Ax refuses to give a relative change.
# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


def log_parts(snapshot: Snapshot) -> Iterator[pd.DataFrame]:
    """The log a part at a time. Every part has the same columns, of the same types."""
    if not snapshot.batches:
        raise InputError("There is no batch of units yet, so the log is empty.")
    parts = [(batch, part) for batch in snapshot.batches for part in batch.parts]
    begun = (name for _, part in parts for name in part.attached_metrics)
    metrics = list(dict.fromkeys([*observed_metrics(snapshot), *begun]))
    types = _common_types([part.units.iloc[:1].copy() for _, part in parts])
    arms = arm_columns(snapshot, [*types, *metrics]).convert_dtypes()
    taken = ["trial_index", "arm_name", "propensity", *metrics]
    renamed = {name: f"{name}_feature" for name in taken}
    # Without this column, `attach_log` would take a closed batch's gaps for outcomes yet to come.
    gaps = {batch.index: left_unknown(snapshot, batch) for batch in snapshot.batches}
    for batch, part in parts:
        units = part.units.reindex(columns=list(types)).reset_index(drop=True)
        units = pd.DataFrame({name: _typed(units[name], kind) for name, kind in types.items()})
        counted = usable(snapshot, batch, part)
        propensity = part.propensity().numpy()
        attached = part.attached.reindex(columns=metrics)
        outcomes = {name: np.where(counted, attached[name], np.nan) for name in metrics}
        columns = [
            units[[UNIT_ID]].assign(trial_index=batch.index),
            units.drop(columns=UNIT_ID).rename(columns=renamed),
            arms.iloc[part.arm.numpy()].reset_index(drop=True),
            pd.DataFrame({"propensity": propensity} | outcomes),
        ]
        closed = {LEFT_UNKNOWN: json.dumps(gaps[batch.index])} if any(gaps.values()) else {}
        yield pd.concat(columns, axis=1).assign(**closed)


def _common_types(samples: list[pd.DataFrame]) -> dict[str, object]:
    """Batches may hold a column as numbers and as text, or not at all. None stands for text."""
    kinds = {str(name): ordinary(column).dtype for name, column in pd.concat(samples).items()}
    return {name: kind if kind.kind in "biufMm" else None for name, kind in kinds.items()}


def _typed(column: pd.Series, kind: object) -> pd.Series:
    return as_strings(column) if kind is None else ordinary(column).astype(kind)


def write_log(snapshot: Snapshot, path: str | os.PathLike[str]) -> None:
    """Write the log as Parquet or CSV, by the path's ending, replacing any old file in one step."""
    ending = Path(path).suffix.lower()
    if ending not in (".csv", ".parquet"):
        raise InputError(f"{os.fspath(path)!r} must end in .csv or .parquet.")
    frames = map(_inert, log_parts(snapshot)) if ending == ".csv" else log_parts(snapshot)
    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    writer_class = csv.CSVWriter if ending == ".csv" else parquet.ParquetWriter
    with replacing(path) as file, writer_class(file.buffer, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _inert(frame: pd.DataFrame) -> pd.DataFrame:
    def guarded(text: pd.Series) -> pd.Series:
        return text.str.replace(FORMULA_START, r"'\1", regex=True)

    text = {str(name): guarded(column) for name, column in frame.select_dtypes("string").items()}
    return frame.assign(**text).set_axis(guarded(frame.columns.to_series().astype("str")), axis=1)


def trial_summary(
    experiment: Experiment, trial_indices: Iterable[int] | None, statuses: Sequence[str] | None
) -> pd.DataFrame | None:
    """Ax's summary where Ax's own fails, on no data or a status quo of 0; otherwise None."""
    data, control = experiment.lookup_data(trial_indices=trial_indices).df, experiment.status_quo
    if control is None:
        return None
    at_zero = (data["arm_name"] == control.name) & (data["mean"].abs() < AX_LEAST_BASELINE)
    if len(data) and not at_zero.any():
        return None
    return experiment.to_df(
        trial_indices=trial_indices,
        trial_statuses=None if statuses is None else [TrialStatus[s.upper()] for s in statuses],
        relativize=len(data) > 0,
        metric_names_to_relativize=list({*data["metric_name"]} - {*data["metric_name"][at_zero]}),
    )
