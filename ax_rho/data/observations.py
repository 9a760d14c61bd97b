"""The units' outcomes as rows for a model."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.data import dependence, workers
from ax_rho.data.batches import Batch, BatchPart
from ax_rho.data.goals import Target
from ax_rho.data.id_index import repeating_trials
from ax_rho.data.log import Log
from ax_rho.data.tables.ids import keys_of, mix

PAST, ONE_ARM_TRIALS = -2, -1  # Labels of batches that are not a trial; past ones go lower.
Summary = TypeVar("Summary")


@dataclass(frozen=True)
class UnitRows:
    design: Tensor  # (n_rows, n_columns)
    arm: Tensor  # (n_rows,)
    outcome: Tensor  # (n_rows,)
    weight: Tensor | None = None  # (n_rows,): units that a row counts for
    within_variance: Tensor | None = None  # (n_rows,): where a row is a mean of units
    keys: np.ndarray | None = None  # (n_rows,): of the units' ids, to sample rows in any order


@dataclass(frozen=True, slots=True)
class BatchRows:
    """Rows that share a batch effect. They are read only if `version` is new to the reader."""

    label: int  # the trial's index, or negative
    version: Hashable
    n_rows: int
    parts: tuple[Callable[[], UnitRows], ...]
    partitioned: bool = False

    def map(self, summarise: Callable[[UnitRows], Summary]) -> list[Summary]:
        """A summary of each part, made by Dask's workers if the batch came from Dask."""
        return workers.each(lambda read: summarise(read()), self.parts, self.partitioned)


def learned_part(log: Log, target: Target) -> Target:
    return tuple((name, weight) for name, weight in target if name not in log.known_metrics)


def usable(log: Log, batch: Batch, part: BatchPart) -> np.ndarray:
    """Which of a part's units are on arms that were not abandoned in its trial."""
    dropped = [log.arms.names.index(name) for name in batch.abandoned_arms]
    return ~np.isin(part.arm.numpy(), dropped) if dropped else np.ones(len(part), bool)


def outcome_of(part: BatchPart, target: Target) -> np.ndarray:
    """The weighted sum for each unit; NaN until all of its metrics are in."""
    return sum((weight * part.outcome(name) for name, weight in target), np.zeros(len(part)))


def _observed(
    log: Log, batch: Batch, part: BatchPart, target: Target
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which units have an outcome, and their arms and outcomes."""
    outcome = outcome_of(part, target)
    rows = ~np.isnan(outcome) & usable(log, batch, part)
    return rows, part.arm.numpy()[rows], outcome[rows]


def _returning_column(log: Log) -> str | None:
    """The cluster column, if clusters keep their arms and so show the same luck again."""
    return log.settings.cluster if log.settings.sticky else None


def _keys_in(part: BatchPart, column: str | None) -> np.ndarray:
    return part.keys if column is None else part.keys_in(column)


def _unit_rows(log: Log, batch: Batch, part: BatchPart, target: Target, repeats: bool) -> UnitRows:
    rows, arm, outcome = _observed(log, batch, part, target)
    weight = None
    cluster = log.settings.cluster
    if cluster is not None and cluster in part.units and len(arm):
        weight = dependence.cluster_weights(keys_of(part.units[cluster])[rows], arm, outcome)
    if repeats and len(arm):
        column = _returning_column(log)
        people, pairs, residuals, own_keys = [], [], [], _keys_in(part, column)[rows]
        for earlier in log.batches:
            for other in earlier.parts if earlier.index < batch.index else ():
                seen, other_arm, other_outcome = _observed(log, earlier, other, target)
                if seen.any():
                    # Of a partition, keep only these people: all of them may not fit in memory.
                    keys = _keys_in(other, column)[seen]
                    ours = pd.Index(keys).isin(own_keys) if other.partitioned else slice(None)
                    people.append(keys[ours])
                    pairs.append((mix(keys, 0) + other_arm.astype("uint64"))[ours])
                    residuals.append(dependence.residuals(other_arm, other_outcome)[ours])
        if any(map(len, pairs)):
            pair = mix(own_keys, 0) + arm.astype("uint64")
            before = np.concatenate(pairs), np.concatenate(residuals)
            share = dependence.repeat_weights(pair, dependence.residuals(arm, outcome), *before)
            share = dependence.evened(share, arm, own_keys, np.concatenate(people))
            weight = share if weight is None else weight * share
    design = part.design(log.encoding)
    return UnitRows(
        design if rows.all() else design[torch.from_numpy(rows)],
        torch.from_numpy(arm),
        torch.from_numpy(outcome),
        None if weight is None else torch.from_numpy(weight),
        keys=part.keys[rows],
    )


def _count_observed(log: Log, batch: Batch, target: Target) -> int:
    slot = "observed", batch.index, target
    if (n_rows := log.cache.peek(slot, batch.counted_version)) is None:
        by_part = log.per_part(
            ("observed part", target),
            lambda part: len(_observed(log, batch, part, target)[1]),
            batch.counted_parts,
            given=batch.abandoned_arms,
        )
        log.cache.put(slot, batch.counted_version, n_rows := sum(by_part))
    return n_rows


def unit_rows(log: Log, target: Target) -> list[BatchRows]:
    repeating, cluster = repeating_trials(log), log.settings.cluster
    batch_rows: list[BatchRows] = []
    earlier, column = 0, _returning_column(log)
    for batch in log.batches:
        index, own = batch.index, batch.counted_version
        if n_rows := _count_observed(log, batch, target):
            repeats = index in repeating or (column is not None and bool(batch_rows))
            parts = [
                partial(_unit_rows, log, batch, part, target, repeats)
                for part in batch.counted_parts
            ]
            version = own, earlier if repeats else None, cluster, column
            batch_rows.append(BatchRows(index, version, n_rows, tuple(parts), batch.partitioned))
            if repeating or column is not None:
                earlier = hash((earlier, own))
    return batch_rows
