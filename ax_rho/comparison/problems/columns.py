"""Checks on the tables that problems are built from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ax_rho.data.tables.frames import as_pandas
from ax_rho.errors import InputError


def require_columns(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """The table in pandas. Each name must be one of its columns, and play one role only."""
    table = as_pandas(table, "The table")
    for name in names:
        found = int((table.columns == name).sum())
        if found != 1:
            raise InputError(
                f"The table needs one column named {name!r} and has {found}; "
                f"its columns are {list(table.columns)}."
            )
        if names.count(name) > 1:
            raise InputError(f"Column {name!r} is given more than one role.")
    if table.empty:
        raise InputError("The table has no rows.")
    return table


def finite_numbers(table: pd.DataFrame, name: str) -> np.ndarray:
    values = pd.to_numeric(table[name], errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    refuse_rows(table, name, ~np.isfinite(values), "a finite number")
    return values


def labels(table: pd.DataFrame, name: str) -> tuple[np.ndarray, list[object]]:
    """Each row's code, and the sorted values that the codes stand for."""
    codes, values = pd.factorize(table[name], sort=True)
    refuse_rows(table, name, codes < 0, "a value")
    return codes, values.tolist()


def refuse_rows(table: pd.DataFrame, name: str, bad: np.ndarray, need: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise InputError(
            f"Column {name!r} needs {need} in every row; row {table.index[row]} has "
            f"{table[name].iloc[[row]].tolist()[0]!r} ({int(bad.sum())} such rows)."
        )
