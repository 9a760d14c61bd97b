"""What follows once outcomes are in: batches are completed or closed, and summarised for Ax."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pandas as pd
import torch
from ax.core.base_trial import BaseTrial
from ax.core.data import Data, DataRow

from ax_rho.batch.attach.upload import Upload, merge_outcomes, observed_metrics, partial_sums
from ax_rho.data.batches import Batch, BatchPart, StoredPart
from ax_rho.data.log import each_part
from ax_rho.data.moments import moments_by_group, noisy_variances, pooled
from ax_rho.data.people import PeopleReader
from ax_rho.data.settling import summary_reader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.waiting import expected_metrics, missing_outcomes, recounted
from ax_rho.errors import InputError

Missing = Literal["zero", "unknown", "wait"]


def close(
    snapshot: Snapshot, batch: Batch, missing: Missing | Mapping[str, Missing] | None
) -> Batch:
    """Close a batch's metrics, once the user has said what each one's absent outcomes mean."""
    status = batch.trial.status
    if not (status.is_running or status.is_completed):
        raise InputError(f"Trial {batch.index} is {status.name.lower()}, and cannot be closed.")
    meanings = dict(missing) if isinstance(missing, Mapping) else {}
    if missing is not None and not isinstance(missing, Mapping):
        # A metric that had no event in this batch has not begun to arrive, and is zero too.
        every = observed_metrics(snapshot) if missing == "zero" else []
        meanings = dict.fromkeys([*expected_metrics(snapshot, batch), *every], missing)
    for metric, meaning in meanings.items():
        if metric not in observed_metrics(snapshot) or meaning not in ("zero", "unknown", "wait"):
            raise InputError(
                f"missing is {meaning!r} for {metric!r}; give a metric 'zero', 'unknown' or 'wait'."
            )
    for metric, count in missing_outcomes(snapshot, batch).items():
        if metric in snapshot.goals.required and metric not in meanings:
            raise InputError(
                f"{count:,} units of trial {batch.index} have no {metric!r}. Say what that means: "
                "missing='zero' or missing='unknown'."
            )
    if zeros := [metric for metric, meaning in meanings.items() if meaning == "zero"]:

        def filled(part: BatchPart) -> StoredPart:
            columns = part.attached.reindex(columns=zeros).fillna(partial_sums(part)).fillna(0.0)
            return part.with_outcomes(part.attached.assign(**columns))

        batch = batch.updated(pieces=each_part(filled, batch.parts))
    ended = [metric for metric, meaning in meanings.items() if meaning != "wait"]
    return publish(snapshot, stop_waiting(snapshot, batch, ended).updated(accepting_units=False))


def stop_waiting(snapshot: Snapshot, batch: Batch, metrics: Iterable[str]) -> Batch:
    """Let these metrics' outcomes count, with those that are absent left unknown."""
    return recounted(snapshot, batch.updated(closed=sorted({*batch.stored["closed"], *metrics})))


def record_fetched(snapshot: Snapshot, trial: BaseTrial, metric: str, table: pd.DataFrame) -> None:
    """Store what a `UnitMetric` fetched. Once the trial has finished, nothing more is awaited."""
    table = table.assign(trial_index=trial.index)
    batches, _ = merge_outcomes(snapshot, table, Upload(correct=True))
    batch = batches[0] if batches else snapshot.batch(trial.index)
    stop_waiting(snapshot, batch, [] if trial.status.is_running else [metric])


def stop_accepting_units(snapshot: Snapshot) -> bool:
    """End the intake of any batch that is open for more units; whether there was one."""
    open_batches = [batch for batch in snapshot.batches if batch.stored["accepting_units"]]
    for batch in open_batches:
        publish(snapshot, batch.updated(accepting_units=False))
    return bool(open_batches)


def metric_values(snapshot: Snapshot, part: BatchPart, metric: str) -> np.ndarray:
    """Each unit's outcome, or its assigned value of a known metric."""
    if metric not in snapshot.known_metrics:
        return part.outcome(metric)
    reader = PeopleReader.of(snapshot)
    values = reader.known(part.units if reader.unit_values[metric] else pd.DataFrame(), metric)
    return values.expand(len(part), -1)[torch.arange(len(part)), part.arm].numpy()


def arm_data(snapshot: Snapshot, batch: Batch, metrics: Iterable[str]) -> Data:
    """Ax's mean, sem and n for each arm that has outcomes in a batch."""
    rows, names, metrics = [], snapshot.arms.names, list(metrics)
    derived = {m: summary_reader(snapshot, batch, m) for m in metrics if m in snapshot.derived}

    def moments(part: BatchPart) -> list[np.ndarray]:
        columns = (
            derived[m](part) if m in derived else metric_values(snapshot, part, m) for m in metrics
        )
        return [moments_by_group(part.arm.numpy(), values, len(names)) for values in columns]

    by_part = each_part(moments, batch.parts)
    for metric, *parts in zip(metrics, *by_part, strict=True):
        count, mean, squares = by_arm = pooled(np.stack(parts, 1))
        if count.sum() == 0:
            continue
        known = metric in snapshot.known_metrics
        variance = squares / np.maximum(count - 1, 1) if known else noisy_variances(by_arm)
        signature = snapshot.experiment.metrics[metric].signature
        for a in np.flatnonzero(count):
            sem = float(variance[a] / count[a]) ** 0.5
            rows.append(
                DataRow(
                    batch.index, names[a], metric, signature, float(mean[a]), sem, n=int(count[a])
                )
            )
    return Data(data_rows=rows)


def publish(snapshot: Snapshot, batch: Batch) -> Batch:
    """Give Ax the summaries of the outcomes that count, and complete a batch that has them all."""
    experiment, batch = snapshot.experiment, recounted(snapshot, batch)
    data = arm_data(snapshot, batch, experiment.metrics)
    held_back = {name for part in batch.parts for name in part.attached_metrics} - data.metric_names
    if held_back and batch.index in experiment.data.trial_indices:
        rows = experiment.data.full_df
        stale = (rows["trial_index"] == batch.index) & rows["metric_name"].isin(held_back)
        if stale.any():  # They counted under an option that has since been taken back.
            experiment.data = Data(df=rows[~stale])
    if batch.index not in experiment.data.trial_indices:
        # With nothing to replace, this spares `attach_data`'s search of every earlier row.
        experiment.data = Data.from_multiple_data([experiment.data, data])
    elif not data.empty:
        experiment.attach_data(data)
    waiting = missing_outcomes(snapshot, batch).keys() & snapshot.goals.required
    if batch.trial.status.is_running and not (waiting or batch.stored["accepting_units"]):
        batch.trial.mark_completed()
    return batch
