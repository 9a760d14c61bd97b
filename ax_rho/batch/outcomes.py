"""Outcomes merged into their batches, however they arrive, and summarised as Ax data."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pandas as pd
import torch
from ax.core.data import Data, DataRow

from ax_rho.core.moments import moments_by_group, noisy_variances, pooled
from ax_rho.errors import InputError
from ax_rho.experiment import workers
from ax_rho.experiment.batches import Batch, BatchPart, StoredPart
from ax_rho.experiment.id_index import IdIndex, all_parts, id_index
from ax_rho.experiment.observations import usable
from ax_rho.experiment.people import PeopleReader
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.tables.frames import as_text, first_row, numbers, select
from ax_rho.tables.ids import UNIT_ID, keys_of, mix, require_distinct

TRIAL_INDEX = "trial_index"
Missing = Literal["zero", "unknown"]
Changes = dict[tuple[int, int], StoredPart]  # parts with new outcomes, by slot


def observed_metrics(snapshot: Snapshot) -> list[str]:
    return [name for name in snapshot.experiment.metrics if name not in snapshot.known_metrics]


def _unknown_id(
    snapshot: Snapshot, ids: pd.Series, unknown: np.ndarray, trials: np.ndarray
) -> InputError:
    position = int(np.argmax(unknown))
    where = "any batch" if trials[position] < 0 else f"trial {trials[position]}"
    bare = as_text(ids.iloc[position]).lstrip("0").casefold()
    for part in all_parts(snapshot)[::-1][:3]:
        stored = part.units[UNIT_ID].astype("str")
        alike = stored[stored.str.lstrip("0").str.casefold() == bare]
        if len(alike) and trials[position] in (-1, part.slot[0]):
            return InputError(
                f"{first_row(ids, unknown)}, which is not in {where}, though {alike.iloc[0]!r} is. "
                "Leading zeros or letter case were changed: read ids as text, with dtype=str."
            )
    return InputError(f"{first_row(ids, unknown)}, which is not in {where}.")


def locate(
    snapshot: Snapshot, frame: pd.DataFrame, index: IdIndex
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of outcomes, its part (a position in `all_parts`) and its row there."""
    ids = frame[UNIT_ID]
    keys = keys_of(ids)
    trials = np.full(len(frame), -1)
    if TRIAL_INDEX in frame:
        trials = np.nan_to_num(numbers(frame[TRIAL_INDEX]), nan=-1).astype("int64")
    entry, count = index.span(keys)
    if (ambiguous := (count > 1) & (trials < 0)).any():
        raise InputError(
            f"{first_row(ids, ambiguous)}, which is in more than one batch. "
            "Add a trial_index column."
        )
    trial_of = np.array([part.slot[0] for part in all_parts(snapshot)])[index.part]
    last = len(index.keys) - 1
    # A key's entries are in trial order, so a binary search within them finds the trial.
    low, high = entry, entry + np.maximum(count - 1, 0)
    while (low < high).any():
        middle = (low + high) // 2
        later = trial_of[middle.clip(max=last)] < trials
        low, high = np.where(later & (low < high), middle + 1, low), np.where(later, high, middle)
    entry = low.clip(max=last)
    if (unknown := (count == 0) | ((trials >= 0) & (trial_of[entry] != trials))).any():
        raise _unknown_id(snapshot, ids, unknown, trials)
    advice = "Give one row for each unit and batch: sum or drop the others first."
    require_distinct(mix(entry.astype("uint64"), 0), ids, advice)
    return index.part[entry], index.row[entry]


def merge_outcomes(
    snapshot: Snapshot, outcomes: pd.DataFrame, *, correct: bool = False
) -> list[Batch]:
    """Write outcomes into their batches' records, all or none; returns the changed records."""
    frame = checked(snapshot, outcomes)
    return store(
        snapshot, merged(snapshot, frame, *locate(snapshot, frame, id_index(snapshot)), correct)
    )


def checked(snapshot: Snapshot, outcomes: pd.DataFrame) -> pd.DataFrame:
    """`unit_id`, any `trial_index`, and the metrics at hand as numbers."""
    metrics = observed_metrics(snapshot)
    frame = select(outcomes, [UNIT_ID], "The outcomes table", [TRIAL_INDEX, *metrics])
    if not (given := [name for name in metrics if name in frame]):
        raise InputError(f"The outcomes table has no column for any of the metrics {metrics}.")
    if not snapshot.all_batches:
        raise InputError("No batch of units has been assigned yet; call get_next_batch first.")
    return frame.assign(**{name: numbers(frame[name]) for name in given})


def merged(
    snapshot: Snapshot, frame: pd.DataFrame, position: np.ndarray, row: np.ndarray, correct: bool
) -> Changes:
    """The parts that `checked` outcomes change, given where `locate` found each row."""
    values = {name: frame[name].to_numpy() for name in observed_metrics(snapshot) if name in frame}
    parts, changes = all_parts(snapshot), {}
    for place in np.flatnonzero(np.bincount(position)):
        part, chosen = parts[place], np.flatnonzero(position == place)
        updated = {}
        for name, column in values.items():
            new, old = column[chosen], part.outcome(name)[row[chosen]]
            # A value that went through a text file may differ in its last digits.
            differs = ~np.isnan(new) & ~np.isclose(new, old, rtol=1e-12, atol=0)
            if not correct and (clash := differs & ~np.isnan(old)).any():
                first = int(np.argmax(clash))
                raise InputError(
                    f"Unit {frame[UNIT_ID].iloc[chosen[first]]} already has {name} = "
                    f"{old[first]:g} in trial {part.slot[0]}, and now {new[first]:g}. "
                    "To replace it, pass correct=True."
                )
            if differs.any():
                updated[name] = part.outcome(name).copy()
                updated[name][row[chosen[differs]]] = new[differs]
        if updated:
            changes[part.slot] = part.with_outcomes(part.outcomes.assign(**updated))
    return changes


def store(snapshot: Snapshot, changes: Changes) -> list[Batch]:
    stored: dict[int, list] = {}
    for (index, place), part in changes.items():
        parts = stored.setdefault(index, list(snapshot.batch(index).stored["pieces"]))
        parts[place] = part
    return [snapshot.batch(index).updated(pieces=parts) for index, parts in stored.items()]


def missing_outcomes(snapshot: Snapshot, batch: Batch) -> dict[str, int]:
    """For each metric of the optimization that lacks outcomes, how many."""
    required = snapshot.goals.required

    def count(part: BatchPart) -> list[int]:
        used = usable(snapshot, batch, part)
        return [int((np.isnan(part.outcome(name)) & used).sum()) for name in required]

    lacking = np.sum(workers.each(count, batch.parts, batch.partitioned), axis=0)
    return {name: int(total) for name, total in zip(required, lacking, strict=True) if total}


def close(
    snapshot: Snapshot, batch: Batch, missing: Missing | Mapping[str, Missing] | None
) -> Batch:
    """Complete a batch, once the user has said what each metric's absent outcomes mean."""
    status = batch.trial.status
    if not (status.is_running or status.is_completed):
        raise InputError(f"Trial {batch.index} is {status.name.lower()}, and cannot be closed.")
    meanings = dict(missing) if isinstance(missing, Mapping) else {}
    if isinstance(missing, str):
        begun = (name for part in batch.parts for name in part.metrics)
        meanings = dict.fromkeys([*snapshot.goals.required, *begun], missing)
    for metric, meaning in meanings.items():
        if metric not in observed_metrics(snapshot) or meaning not in ("zero", "unknown"):
            raise InputError(
                f"missing is {meaning!r} for {metric!r}; give a metric 'zero' or 'unknown'."
            )
    for metric, count in missing_outcomes(snapshot, batch).items():
        if metric not in meanings:
            raise InputError(
                f"{count:,} units of trial {batch.index} have no {metric!r}. Say what that means: "
                "missing='zero' or missing='unknown'."
            )
    if zeros := [metric for metric, meaning in meanings.items() if meaning == "zero"]:

        def filled(part: BatchPart) -> StoredPart:
            columns = {metric: np.nan_to_num(part.outcome(metric)) for metric in zeros}
            return part.with_outcomes(part.outcomes.assign(**columns))

        batch = batch.updated(pieces=workers.each(filled, batch.parts, batch.partitioned))
    batch = batch.updated(accepting_units=False)
    publish(snapshot, batch)
    batch.trial.mark_completed()
    return batch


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

    def moments(part: BatchPart) -> list[np.ndarray]:
        columns = (metric_values(snapshot, part, metric) for metric in metrics)
        return [moments_by_group(part.arm.numpy(), values, len(names)) for values in columns]

    by_part = workers.each(moments, batch.parts, batch.partitioned)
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


def publish(snapshot: Snapshot, batch: Batch) -> None:
    """Attach a batch's summaries to the experiment, and complete it once nothing is missing."""
    data = arm_data(snapshot, batch, snapshot.experiment.metrics)
    if not data.empty:
        snapshot.experiment.attach_data(data)
    waiting = batch.stored["accepting_units"] or missing_outcomes(snapshot, batch)
    if batch.trial.status.is_running and not waiting:
        batch.trial.mark_completed()
