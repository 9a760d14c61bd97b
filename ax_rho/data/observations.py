"""The units' outcomes as rows for a model."""

from collections.abc import Callable, Hashable, Sequence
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
from ax_rho.data.steering import Levels, unconfounded
from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import UNIT_ID, flags
from ax_rho.data.tables.ids import keys_of, mix
from ax_rho.linalg import block_rows, pad_to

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
    levels: Levels | None = None  # where arms were closed to some of the units

    @property
    def units(self) -> Tensor:
        """`weight`, or 1 for each row."""
        return torch.ones_like(self.outcome) if self.weight is None else self.weight

    def net(self, outcome: Tensor) -> Tensor:
        """What a fit takes in place of these rows' `outcome`, or of any map of it."""
        return outcome if self.levels is None else outcome - self.levels.of(outcome)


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
    cluster = log.cluster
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


def open_arms(log: Log, part: BatchPart) -> Tensor:
    """(n_units, n_arms) whether each unit could have got each arm."""
    read, n_arms = probability_reader(log, part), len(log.arms)
    size = block_rows(torch.device("cpu"), n_arms)
    return torch.cat([read(slice(at, at + size)) > 0 for at in range(0, len(part), size)])


def probability_reader(log: Log, part: BatchPart) -> Callable[[Tensor | slice], Tensor]:
    """A function that gives some rows of a part's probabilities, with a column for every arm.

    For a log with only the given arm's, they say no more than which arms were open.
    """
    read, n_arms = part.probability_reader(), len(log.arms)
    if not part.propensity_only:
        return lambda rows: pad_to(read(rows), n_arms)
    arm, is_certain = part.arm, part.propensity() > 1 - 1e-9
    rules = [
        (log.arms.select(governed), torch.from_numpy(flags(part.units[column])))
        for governed, column in log.settings.eligible.items()
        if column in part.unit_columns
    ]
    # A rule that the log breaks was made for later batches.
    rules = [(governed, allowed) for governed, allowed in rules if allowed[governed[arm]].all()]

    def probabilities(rows: Tensor | slice) -> Tensor:
        table = pad_to(read(rows), n_arms)
        for governed, allowed in rules:
            table = table * (allowed[rows, None] | ~governed)
        given = arm[rows, None] == torch.arange(n_arms)
        return given.to(table).where(is_certain[rows, None], table)

    return probabilities


def _is_steered(log: Log, batch: Batch, repeats: bool) -> bool:
    """Whether a unit's probabilities may have depended on more than its own features."""
    if not batch.stored["policy"]:  # A log from elsewhere.
        return True
    settings, first = log.settings, batch.parts[0]
    by_cluster = settings.cluster is not None and bool(log.features)
    # Limits are priced afresh for each part of an open batch, and who comes early may differ.
    by_arrival = len(batch.parts) > 1 and not batch.partitioned and log.is_limited

    def columns() -> set[str]:
        others = set(first.unit_columns) - {UNIT_ID, *log.features}
        return set(codec.loads(batch.stored["policy"]).columns) if others else others

    read = log.cache.get(("policy columns", batch.index), first.token, columns)
    return by_cluster or by_arrival or (settings.sticky and repeats) or not read <= {*log.features}


def _steered_rows(
    log: Log, batch: Batch, parts: Sequence[BatchPart], target: Target, repeats: bool
) -> UnitRows:
    """The rows of some parts as one, on which the design can no longer confound a fit."""
    found = [_unit_rows(log, batch, part, target, repeats) for part in parts]
    design, arm, outcome = (
        torch.cat([getattr(rows, name) for rows in found]) for name in ("design", "arm", "outcome")
    )
    if len(arm) == 0:
        return found[0]
    seen = np.concatenate([_observed(log, batch, part, target)[0] for part in parts])

    def compute() -> tuple[Tensor, Levels | None]:
        propensity = torch.cat([part.propensity() for part in parts])[seen]
        is_open = torch.cat([open_arms(log, part) for part in parts])[seen]
        logged = not parts[0].propensity_only
        return unconfounded(design, arm, outcome, propensity, is_open, fully_logged=logged)

    # A fit reads a new batch several times in a row, so the latest answer is kept.
    key = [part.token for part in parts], batch.version_for(dict(target)), log.encoding, log.setup
    weight, levels = log.cache.get(("unconfounded", target), key, compute)
    weight = weight * torch.cat([rows.units for rows in found])
    keys = np.concatenate([part.keys for part in parts])[seen]
    return UnitRows(design, arm, outcome, weight, keys=keys, levels=levels)


def _readers(
    log: Log, batch: Batch, target: Target, repeats: bool, steered: bool
) -> tuple[Callable[[], UnitRows], ...]:
    parts = batch.counted_parts
    if not steered:
        return tuple(partial(_unit_rows, log, batch, part, target, repeats) for part in parts)
    # Each of Dask's parts is a large random sample, and can be made valid by itself.
    groups = [[part] for part in parts] if batch.partitioned else [parts]
    return tuple(partial(_steered_rows, log, batch, group, target, repeats) for group in groups)


def _count_observed(log: Log, batch: Batch, target: Target) -> int:
    slot, version = ("observed", batch.index, target), batch.version_for(dict(target))
    if (n_rows := log.cache.peek(slot, version)) is None:
        by_part = log.per_part(
            ("observed part", target),
            lambda part: len(_observed(log, batch, part, target)[1]),
            batch.counted_parts,
            given=batch.abandoned_arms,
        )
        log.cache.put(slot, version, n_rows := sum(by_part))
    return n_rows


def unit_rows(log: Log, target: Target) -> list[BatchRows]:
    repeating, cluster = repeating_trials(log), log.cluster
    batch_rows: list[BatchRows] = []
    earlier, column = 0, _returning_column(log)
    for batch in log.batches:
        index, own = batch.index, batch.version_for(dict(target))
        if n_rows := _count_observed(log, batch, target):
            repeats = index in repeating or (column is not None and bool(batch_rows))
            steered = _is_steered(log, batch, repeats)
            parts = _readers(log, batch, target, repeats, steered)
            rules = steered and tuple(log.settings.eligible.items())
            version = own, earlier if repeats else None, cluster, column, rules
            batch_rows.append(BatchRows(index, version, n_rows, parts, batch.partitioned))
            if repeating or column is not None:
                earlier = hash((earlier, own))
    return batch_rows
