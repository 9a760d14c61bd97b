"""Ax's per-arm data as rows for a model, for trials that show no units."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
import torch
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from ax.core.data import MAP_KEY
from ax.core.trial import Trial
from torch import Tensor

from ax_rho.data.batches import counts
from ax_rho.data.goals import Target
from ax_rho.data.observations import ONE_ARM_TRIALS, BatchRows, UnitRows
from ax_rho.data.snapshot import Snapshot
from ax_rho.errors import InputError

# A mean with a standard error and no count is taken for about this many units.
NOMINAL_UNITS = 100.0
_NO_DATA = pd.DataFrame(columns=["trial_index", "label", "arm", "mean", "sem", "n"])

Readings = dict[tuple[int, str], np.ndarray]  # by trial and arm name: the mean, sem and n


def _final_rows(snapshot: Snapshot, metric: str, trials: Mapping[int, BaseTrial]) -> Readings:
    """A metric's latest readings, but for those from part of the way along a learning curve.

    A one-arm trial that is running or was stopped counts once it is as far along as a completed
    one. The arms of a batch are all at one step, and are compared only with each other.
    """
    frame = snapshot.data.df
    wanted = (frame["metric_name"] == metric).to_numpy() & np.isin(frame["trial_index"], [*trials])
    numbers = [
        frame[name].to_numpy(float, na_value=np.nan)
        if name in frame
        else np.full(len(frame), np.nan)
        for name in ("mean", "sem", "n", MAP_KEY)
    ]
    index, arm, values = (
        frame["trial_index"].to_numpy(),
        frame["arm_name"].to_numpy(),
        np.stack(numbers, 1),
    )
    unfinished = [
        i for i, t in trials.items() if isinstance(t, Trial) and not t.status.is_completed
    ]
    is_unfinished, step = np.isin(index, unfinished), values[:, -1]
    reached = np.nanmin(step[wanted & ~is_unfinished], initial=np.inf)
    wanted = wanted & ~np.isnan(values[:, 0]) & ~(is_unfinished & (step < reached))
    return dict(
        zip(zip(index[wanted].tolist(), arm[wanted], strict=True), values[wanted, :-1], strict=True)
    )


def exact_arms(table: pd.DataFrame) -> list[int]:
    """The arms that `per_arm_table` shows without noise, of which a repeat would tell nothing."""
    arm, sem, n = (table[name].to_numpy(float) for name in ("arm", "sem", "n"))
    return arm[(sem == 0) & np.isnan(n)].astype(int).tolist()


def per_arm_table(snapshot: Snapshot, target: Target, skip: set[int]) -> pd.DataFrame:
    """Ax's data for a weighted sum: `label`, `arm`, `mean`, `sem` and `n` by trial and arm."""
    trials = {t.index: t for t in snapshot.trials if t.index not in skip and counts(t)}
    if not (wanted := trials.keys() & snapshot.data.trial_indices if trials else ()):
        return _NO_DATA.copy(deep=False)
    trials = {index: trials[index] for index in wanted}
    by_metric = [_final_rows(snapshot, name, trials) for name, _ in target]
    batches = {i: trial for i, trial in trials.items() if isinstance(trial, BatchTrial)}
    abandoned = {(i, name) for i, trial in batches.items() for name in trial.abandoned_arm_names}
    keys = sorted(set(by_metric[0]).intersection(*by_metric[1:]) - abandoned)
    if not keys:
        return _NO_DATA.copy(deep=False)
    mean, sem, n = np.array([[rows[key] for rows in by_metric] for key in keys]).transpose(2, 0, 1)
    if (is_infinite := (np.isinf(mean) | np.isinf(sem)).any(1)).any():
        index, name = keys[is_infinite.argmax()]
        raise InputError(f"Arm {name} has infinite data in trial {index}.")
    weights, positions = np.array([w for _, w in target]), snapshot.arms.positions_by_name
    table = pd.DataFrame(
        {
            "trial_index": [index for index, _ in keys],
            "label": [index if index in batches else ONE_ARM_TRIALS for index, _ in keys],
            "arm": [positions[name] for _, name in keys],
            "mean": (mean * weights).sum(1),
            "sem": np.linalg.norm(sem * weights, axis=1),
            "n": np.fmin.reduce(n, 1),
        }
    )
    return table[table["n"] != 0] if (n == 0).any() else table


def summary_rows(
    table: pd.DataFrame, context: Tensor, unit_variance: float | None, discount: float = 1.0
) -> list[BatchRows]:
    """Per-arm means as weighted rows at the mean context. A mean with no sem is one unit's."""
    if len(table) == 0:
        return []
    mean, sem, n = (table[name].to_numpy(float) for name in ("mean", "sem", "n"))
    if (
        np.isnan(sem).any() and not (sem > 0).any()
    ):  # An absent sem is to be learned, not taken for 0.
        sem = np.full_like(sem, np.nan)
    # Only a mean with a count can have a sem of zero by chance; without one it claims no noise.
    exact = 1e-4 * (mean.std() or abs(mean[0]) or 1.0)
    sem = np.where(np.isnan(n), np.maximum(sem, exact), sem)
    if unit_variance is None and not np.isnan(sem).all():
        unit_variance = float(np.nanmedian(sem**2 * np.where(np.isnan(n), NOMINAL_UNITS, n)))
    implied = np.where(sem > 0, (unit_variance or exact**2) / np.where(sem > 0, sem, 1) ** 2, 1)
    n = np.where(np.isnan(n), implied, n)
    within = np.where(np.isnan(sem), unit_variance or np.nan, sem**2 * n)
    batch_rows, labels = [], table["label"].to_numpy("int64")
    for label in np.unique(labels).tolist():
        rows = np.flatnonzero(labels == label)
        columns = table["arm"].to_numpy("int64"), mean, n * discount, within
        tensors = arm, outcome, weight, spread = [torch.from_numpy(c[rows]) for c in columns]
        observations = UnitRows(context.expand(len(rows), -1), arm, outcome, weight, spread)
        version = b"".join(column.numpy().tobytes() for column in (context, *tensors))
        batch_rows.append(
            BatchRows(label, version, len(rows), (partial(lambda o: o, observations),))
        )
    return batch_rows
