"""The flat log: a row for each unit in each batch."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from ax.core.experiment import Experiment
from ax.core.trial_status import TrialStatus
from pandas.api import types
from pyarrow import csv, parquet

from ax_rho.analysis.wording import arm_columns
from ax_rho.data.evidence import observed_metrics
from ax_rho.data.observations import usable
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID, as_strings, ordinary
from ax_rho.data.tables.memory import require_table
from ax_rho.data.tables.stacking import common_types, extremes, with_types
from ax_rho.data.waiting import LEFT_UNKNOWN, left_unknown
from ax_rho.errors import InputError
from ax_rho.files import replacing

AX_LEAST_BASELINE = 1e-10  # Below this, Ax refuses to give a relative change.
# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"
# Arrow would round these, or cannot hold them.
_NOT_OF_ONE_TYPE = ("integer", "mixed-integer", "mixed-integer-float")


def log_parts(snapshot: Snapshot) -> Iterator[pd.DataFrame]:
    """The log a part at a time. Every part has the same columns, of the same types."""
    if not snapshot.batches:
        raise InputError("There is no batch of units yet, so the log is empty.")
    parts = [(batch, part) for batch in snapshot.batches for part in batch.parts]
    begun = (name for _, part in parts for name in part.attached_metrics)
    metrics = list(dict.fromkeys([*observed_metrics(snapshot), *begun]))
    dtypes = common_types([extremes(part.units) for _, part in parts])
    arms = arm_columns(snapshot, [*dtypes, *metrics]).convert_dtypes()
    taken = ["trial_index", "arm_name", "propensity", *metrics]
    renamed = {name: f"{name}_feature" for name in taken}
    # Without this column, `attach_log` would take a closed batch's gaps for outcomes yet to come.
    gaps = {batch.index: left_unknown(snapshot, batch) for batch in snapshot.batches}
    for batch, part in parts:
        units = with_types(part.units, dtypes)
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


def whole_log(snapshot: Snapshot) -> pd.DataFrame:
    parts = log_parts(snapshot)
    first, n_units = next(parts), sum(batch.n_units for batch in snapshot.batches)
    require_table(n_units, first.shape[1], "Write it to a file with export_log.")
    return pd.concat([first, *parts], ignore_index=True)


def write_log(snapshot: Snapshot, path: str | os.PathLike[str]) -> None:
    """Write the log as Parquet or CSV, by the path's ending, replacing any old file in one step."""
    ending = Path(path).suffix.lower()
    if ending not in (".csv", ".parquet"):
        raise InputError(f"{os.fspath(path)!r} must end in .csv or .parquet.")
    tables: Iterator[pa.Table]
    if ending == ".csv":
        frames = (_inert(_with_text(frame, "biufM")) for frame in log_parts(snapshot))
        tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    else:
        tables = _as_arrow(snapshot)
    first = next(tables)
    writer_class = csv.CSVWriter if ending == ".csv" else parquet.ParquetWriter
    with replacing(path) as file, writer_class(file.buffer, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _with_text(frame: pd.DataFrame, kinds: str, others: Collection[str] = ()) -> pd.DataFrame:
    """With every column as text, but those of NumPy's `kinds` and the `others`."""
    # Arrow's dates are left alone, since pandas' own types would make times of them.
    columns = {str(n): c if c.dtype.kind == "M" else ordinary(c) for n, c in frame.items()}
    rest = {n: c for n, c in columns.items() if not isinstance(c.dtype, pd.StringDtype)}
    text = {n: as_strings(c) for n, c in rest.items() if c.dtype.kind not in kinds}
    return pd.DataFrame(columns | {name: text[name] for name in text if name not in others})


def _as_arrow(snapshot: Snapshot) -> Iterator[pa.Table]:
    """The log's parts in one schema. A category is text, or its codes would return as numbers."""
    kinds: dict[str, pa.DataType | None] = {}
    for frame in log_parts(snapshot):
        columns = {str(name): ordinary(column) for name, column in frame.items()}
        if not (objects := {n: column for n, column in columns.items() if column.dtype == object}):
            break
        kinds = {n: _arrow_type(column, kinds.get(n, pa.null())) for n, column in objects.items()}
    kept = {name: pa.field(name, kind) for name, kind in kinds.items() if kind is not None}
    for frame in log_parts(snapshot):
        table = pa.Table.from_pandas(_with_text(frame, "biufMm", kept), preserve_index=False)
        fields = [kept.get(field.name, field) for field in table.schema]
        yield table.cast(pa.schema(fields, table.schema.metadata))


def _arrow_type(column: pd.Series, so_far: pa.DataType | None) -> pa.DataType | None:
    """The type for objects, such as decimals, in this part and earlier ones; None if only text."""
    if so_far is None or types.infer_dtype(column) in _NOT_OF_ONE_TYPE:
        return None
    try:
        kinds = so_far, pa.array(column, from_pandas=True).type
        schemas = [pa.schema([("", kind)]) for kind in kinds]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowException, TypeError):
        return None
    return None if isinstance(kind, pa.BaseExtensionType) else kind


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
