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


def _final(frame: pd.DataFrame, trials: Mapping[int, BaseTrial]) -> pd.DataFrame:
    """The trials' latest readings, but for those from part of the way along a learning curve.

    A one-arm trial that is running or was stopped counts once it is as far along as a completed
    one. The arms of a batch are all at one step, and are compared only with each other.
    """
    frame = frame[frame["trial_index"].isin(trials)]
    unfinished = [
        i for i, t in trials.items() if isinstance(t, Trial) and not t.status.is_completed
    ]
    if MAP_KEY not in frame or not unfinished:
        return frame
    is_unfinished = frame["trial_index"].isin(unfinished)
    reached = frame[MAP_KEY].mask(is_unfinished).groupby(frame["metric_name"]).transform("min")
    return frame[~is_unfinished | frame[MAP_KEY].isna() | (frame[MAP_KEY] >= reached)]


def exact_arms(table: pd.DataFrame) -> list[int]:
    """The arms that `per_arm_table` shows without noise, of which a repeat would tell nothing."""
    return table["arm"][(table["sem"] == 0) & table["n"].isna()].tolist()


def per_arm_table(snapshot: Snapshot, target: Target, skip: set[int]) -> pd.DataFrame:
    """Ax's data for a weighted sum: `label`, `arm`, `mean`, `sem` and `n` by trial and arm."""
    trials = {t.index: t for t in snapshot.trials if t.index not in skip and counts(t)}
    if not (wanted := trials.keys() & snapshot.data.trial_indices if trials else ()):
        return _NO_DATA.copy(deep=False)
    frame = _final(snapshot.data.df, {index: trials[index] for index in wanted})
    frame = frame.assign(weight=frame["metric_name"].map(dict(target)))
    frame = frame.reindex(columns=["trial_index", "arm_name", "weight", "mean", "sem", "n"])
    frame = frame.dropna(subset=["weight", "mean"]).astype({"sem": float, "n": float})
    if np.isinf(frame[["mean", "sem"]]).any(axis=None):
        row = frame[np.isinf(frame[["mean", "sem"]]).any(axis=1)].iloc[0]
        raise InputError(f"Arm {row.arm_name} has infinite data in trial {row.trial_index}.")
    frame["mean"] *= frame["weight"]
    frame["sem"] = (frame["sem"] * frame["weight"]) ** 2
    grouped = frame.groupby(["trial_index", "arm_name"])
    table = grouped[["mean", "sem"]].sum(min_count=len(target)).assign(n=grouped["n"].min())
    table = table[table["mean"].notna() & (table["n"] != 0)].reset_index()
    batches = {i: trial for i, trial in trials.items() if isinstance(trial, BatchTrial)}
    abandoned = [(i, name) for i, trial in batches.items() for name in trial.abandoned_arm_names]
    table = table[~pd.MultiIndex.from_frame(table[["trial_index", "arm_name"]]).isin(abandoned)]
    return table.assign(
        label=table["trial_index"].where(table["trial_index"].isin(batches), ONE_ARM_TRIALS),
        arm=table["arm_name"].map({name: i for i, name in enumerate(snapshot.arms.names)}),
        sem=np.sqrt(table["sem"]),
    )


def summary_rows(
    table: pd.DataFrame, context: Tensor, unit_variance: float | None, discount: float = 1.0
) -> list[BatchRows]:
    """Per-arm means as weighted rows at the mean context. A mean with no sem is one unit's."""
    if len(table) == 0:
        return []
    mean, sem, n = (table[name].to_numpy(float) for name in ("mean", "sem", "n"))
    # Only a mean with a count can have a sem of zero by chance; without one it claims no noise.
    exact = 1e-4 * (mean.std() or abs(mean[0]) or 1.0)
    sem = np.where(np.isnan(n), np.maximum(sem, exact), sem)
    if unit_variance is None and not np.isnan(sem).all():
        unit_variance = float(np.nanmedian(sem**2 * np.where(np.isnan(n), NOMINAL_UNITS, n)))
    implied = np.where(sem > 0, (unit_variance or exact**2) / np.where(sem > 0, sem, 1) ** 2, 1)
    n = np.where(np.isnan(n), implied, n)
    within = np.where(np.isnan(sem), unit_variance or np.nan, sem**2 * n)
    batch_rows = []
    for label, rows in table.reset_index().groupby("label").indices.items():
        columns = table["arm"].to_numpy("int64"), mean, n * discount, within
        tensors = arm, outcome, weight, spread = [torch.from_numpy(c[rows]) for c in columns]
        observations = UnitRows(context.expand(len(rows), -1), arm, outcome, weight, spread)
        version = b"".join(column.numpy().tobytes() for column in (context, *tensors))
        batch_rows.append(
            BatchRows(label, version, len(rows), (partial(lambda o: o, observations),))
        )
    return batch_rows
