"""Groups a trial's rows into cells of similar units, each of which has seen every arm."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ax_rho.comparison.problems.base import Columns

MAX_SPLIT_LEVELS = 32  # rarer categories are too small to fill a cell of their own


def split_into_cells(
    features: pd.DataFrame, arms: np.ndarray, periods: np.ndarray, min_rows: int
) -> np.ndarray:
    """Each row's cell, from halving the periods while all arms keep `min_rows` on both sides.

    Outcomes are never looked at, so cells cannot favour an arm. Features take turns.
    """
    candidates = _orderings(features)
    n_arms = int(arms.max()) + 1
    cells = np.empty(len(arms), dtype=np.int64)
    pending = [(rows, 0) for rows in pd.Series(periods).groupby(periods).indices.values()]
    n_cells = 0
    while pending:
        rows, turn = pending.pop()
        for step in range(turn, turn + len(candidates)):
            low = _lower_half(candidates[step % len(candidates)][rows])
            counts = np.bincount(arms[rows] + n_arms * low, minlength=2 * n_arms)
            if counts.min() >= min_rows:
                pending += [(rows[low], step + 1), (rows[~low], step + 1)]
                break
        else:
            cells[rows], n_cells = n_cells, n_cells + 1
    return cells


def typical_features(features: pd.DataFrame, cells: np.ndarray) -> Columns:
    """For each cell, the mean of each number and the commonest value of each category."""
    grouped = features.groupby(cells)
    return {
        name: (
            grouped[name].mean().to_numpy(dtype=float, na_value=np.nan)
            if pd.api.types.is_numeric_dtype(column)
            else np.array([part.mode(dropna=False).iloc[0] for _, part in grouped[name]], object)
        )
        for name, column in features.items()
    }


def _orderings(features: pd.DataFrame) -> list[np.ndarray]:
    orderings = []
    for _, column in features.items():
        if pd.api.types.is_numeric_dtype(column):
            orderings.append(column.rank(method="dense", na_option="top").to_numpy(dtype=float))
        else:
            codes, _ = pd.factorize(column, use_na_sentinel=False)
            commonest = np.argsort(-np.bincount(codes), kind="stable")[:MAX_SPLIT_LEVELS]
            orderings += [(codes == code).astype(float) for code in commonest]
    return orderings


def _lower_half(values: np.ndarray) -> np.ndarray:
    """The more even of the two cuts at the median, which differ when values tie."""
    median = np.median(values)
    return min(values < median, values <= median, key=lambda low: abs(low.mean() - 0.5))
