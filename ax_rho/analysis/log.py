"""The flat log: a row for each unit in each batch."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

from ax_rho.analysis.blocks import observed_metrics
from ax_rho.analysis.wording import arm_columns
from ax_rho.errors import InputError
from ax_rho.files import replacing
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.observations import usable
from ax_rho.tables.ids import UNIT_ID

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


def log_pieces(ledger: Ledger) -> Iterator[pd.DataFrame]:
    """The log a piece at a time. Every piece has the same columns, of the same types."""
    if not ledger.records:
        raise InputError("There is no batch of units yet, so the log is empty.")
    metrics = observed_metrics(ledger)
    pieces = [(record, piece) for record in ledger.records for piece in record.pieces]
    types = _common_types([piece.units.iloc[:1].copy() for _, piece in pieces])
    arms = arm_columns(ledger, [*types, *metrics]).convert_dtypes()
    taken = ["trial_index", "arm_name", "propensity", *metrics]
    renamed = {name: f"{name}_feature" for name in taken}
    for record, piece in pieces:
        units = piece.units.reindex(columns=list(types)).astype(types).reset_index(drop=True)
        counted = usable(ledger, record, piece)
        propensity = piece.probabilities().gather(1, piece.arm[:, None])[:, 0].numpy()
        outcomes = {name: np.where(counted, piece.outcome(name), np.nan) for name in metrics}
        parts = [
            units[[UNIT_ID]].assign(trial_index=record.index),
            units.drop(columns=UNIT_ID).rename(columns=renamed),
            arms.iloc[piece.arm.numpy()].reset_index(drop=True),
            pd.DataFrame({"propensity": propensity} | outcomes),
        ]
        yield pd.concat(parts, axis=1)


def _common_types(samples: list[pd.DataFrame]) -> dict[str, object]:
    """Batches may hold a column as numbers and as text, or not at all."""
    joined = pd.concat(samples)
    mixed = joined.select_dtypes(["object", "category"], exclude="str").columns
    return {str(name): "str" if name in mixed else kind for name, kind in joined.dtypes.items()}


def write_log(ledger: Ledger, path: str | os.PathLike[str]) -> None:
    """Write the log as Parquet or CSV, by the path's ending, replacing any old file in one step."""
    ending = Path(path).suffix.lower()
    if ending not in (".csv", ".parquet"):
        raise InputError(f"{os.fspath(path)!r} must end in .csv or .parquet.")
    frames = map(_inert, log_pieces(ledger)) if ending == ".csv" else log_pieces(ledger)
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
