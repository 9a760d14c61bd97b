"""An experiment's outcomes as rows for a model: unit rows, Ax's per-arm data, and history."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from ax.core.batch_trial import BatchTrial
from torch import Tensor

from ax_rho.data import dependence, workers
from ax_rho.data.batches import Batch, BatchPart, counts
from ax_rho.data.goals import Target
from ax_rho.data.id_index import repeating_trials
from ax_rho.data.population import BATCH, N_UNITS, enrolled_context
from ax_rho.data.search_space import parameters_in
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import attached_inputs, values_of
from ax_rho.data.tables.frames import numbers, select
from ax_rho.data.tables.ids import keys_of, mix
from ax_rho.errors import InputError

# A mean with a standard error and no count is taken for about this many units.
NOMINAL_UNITS = 100.0
PAST, ONE_ARM_TRIALS = -2, -1  # Labels of batches that are not a trial; past ones go lower.
_NO_DATA = pd.DataFrame(columns=["label", "arm", "mean", "sem", "n"])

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


def learned_part(snapshot: Snapshot, target: Target) -> Target:
    return tuple((name, weight) for name, weight in target if name not in snapshot.known_metrics)


def usable(snapshot: Snapshot, batch: Batch, part: BatchPart) -> np.ndarray:
    """Which of a part's units are on arms that were not abandoned in its trial."""
    dropped = [snapshot.arms.names.index(name) for name in batch.abandoned_arms]
    return ~np.isin(part.arm.numpy(), dropped) if dropped else np.ones(len(part), bool)


def outcome_of(part: BatchPart, target: Target) -> np.ndarray:
    """The weighted sum for each unit; NaN until all of its metrics are in."""
    return sum((weight * part.outcome(name) for name, weight in target), np.zeros(len(part)))


def _observed(
    snapshot: Snapshot, batch: Batch, part: BatchPart, target: Target
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which units have an outcome, and their arms and outcomes."""
    outcome = outcome_of(part, target)
    rows = ~np.isnan(outcome) & usable(snapshot, batch, part)
    return rows, part.arm.numpy()[rows], outcome[rows]


def _returning_column(snapshot: Snapshot) -> str | None:
    """The cluster column, if clusters keep their arms and so show the same luck again."""
    return snapshot.settings.cluster if snapshot.settings.sticky else None


def _keys_in(part: BatchPart, column: str | None) -> np.ndarray:
    return part.keys if column is None else part.keys_in(column)


def _unit_rows(
    snapshot: Snapshot, batch: Batch, part: BatchPart, target: Target, repeats: bool
) -> UnitRows:
    rows, arm, outcome = _observed(snapshot, batch, part, target)
    weight = None
    cluster = snapshot.settings.cluster
    if cluster is not None and cluster in part.units and len(arm):
        weight = dependence.cluster_weights(keys_of(part.units[cluster])[rows], arm, outcome)
    if repeats and len(arm):
        column = _returning_column(snapshot)
        people, pairs, residuals, own_keys = [], [], [], _keys_in(part, column)[rows]
        for earlier in snapshot.batches:
            for other in earlier.parts if earlier.index < batch.index else ():
                seen, other_arm, other_outcome = _observed(snapshot, earlier, other, target)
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
    design = part.design(snapshot.encoding)
    return UnitRows(
        design if rows.all() else design[torch.from_numpy(rows)],
        torch.from_numpy(arm),
        torch.from_numpy(outcome),
        None if weight is None else torch.from_numpy(weight),
        keys=part.keys[rows],
    )


def _count_observed(snapshot: Snapshot, batch: Batch, target: Target) -> int:
    slot = "observed", batch.index, target
    if (n_rows := snapshot.cache.peek(slot, batch.counted_version)) is None:
        by_part = workers.by_part(
            ("observed part", target),
            batch.counted_parts,
            lambda part: (part.version, batch.abandoned_arms),
            lambda part: len(_observed(snapshot, batch, part, target)[1]),
        )
        snapshot.cache.put(slot, batch.counted_version, n_rows := sum(by_part))
    return n_rows


def has_unit_rows(snapshot: Snapshot, target: Target) -> bool:
    learned = learned_part(snapshot, target)
    return any(_count_observed(snapshot, batch, learned) for batch in snapshot.batches)


def unit_rows(snapshot: Snapshot, target: Target) -> list[BatchRows]:
    repeating, cluster = repeating_trials(snapshot), snapshot.settings.cluster
    batch_rows: list[BatchRows] = []
    earlier, column = 0, _returning_column(snapshot)
    for batch in snapshot.batches:
        index, own = batch.index, batch.counted_version
        if n_rows := _count_observed(snapshot, batch, target):
            repeats = index in repeating or (column is not None and bool(batch_rows))
            parts = [
                partial(_unit_rows, snapshot, batch, part, target, repeats)
                for part in batch.counted_parts
            ]
            version = own, earlier if repeats else None, cluster, column
            batch_rows.append(BatchRows(index, version, n_rows, tuple(parts), batch.partitioned))
            if repeating or column is not None:
                earlier = hash((earlier, own))
    return batch_rows


def per_arm_table(snapshot: Snapshot, target: Target, skip: set[int]) -> pd.DataFrame:
    """Ax's data for a weighted sum: `label`, `arm`, `mean`, `sem` and `n` by trial and arm."""
    trials = {t.index: t for t in snapshot.trials if t.index not in skip and counts(t)}
    if not (wanted := trials.keys() & snapshot.data.trial_indices if trials else ()):
        return _NO_DATA.copy(deep=False)
    frame = snapshot.data.filter(trial_indices=wanted).df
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


def batch_column(snapshot: Snapshot, table: pd.DataFrame) -> str | None:
    """The column of a log or a history that says which rows were assigned together."""
    taken = {*snapshot.features, *snapshot.experiment.search_space.parameters}
    names = [name for name in ("trial_index", BATCH) if name not in taken]
    return next(iter(select(table.iloc[:0], [], "The table", names)), None)


def batch_numbers(labels: pd.Series) -> np.ndarray:
    """Each row's batch, from 0. Numbers and dates are sorted; other labels come as they appear."""
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    values = pd.Series(distinct)
    if isinstance(labels.dtype, pd.CategoricalDtype) and labels.dtype.ordered:
        return values.cat.codes.to_numpy().argsort().argsort()[codes]
    for dates in (False, True):
        if not np.isnan(time := numbers(values, dates=dates, strict=False)).any():
            return np.unique(time, return_inverse=True)[1][codes]
    return codes


def history_rows(snapshot: Snapshot, target: Target) -> list[BatchRows]:
    history, discount = snapshot.settings.history, snapshot.settings.discount
    if history is None:
        return []
    inputs = attached_inputs(snapshot.derived, dict(target))
    if lacking := [name for name in inputs if name not in history]:
        if target == learned_part(snapshot, snapshot.goals.objective):
            raise InputError(f"The history has no column {lacking[0]!r}.")
        return []
    space = snapshot.experiment.search_space
    kinds = history.groupby([name for name in space.parameters if name in history], sort=False)
    listed = [snapshot.arms.index(arm) for arm in parameters_in(space, kinds.head(1), "history")]
    batch: np.ndarray | int = 0
    if (column := batch_column(snapshot, history)) is not None:
        number = batch_numbers(history[column])
        batch = number.max() + 1 - number
    table = pd.DataFrame(
        {
            "label": PAST - batch,
            "arm": np.array(listed)[kinds.ngroup()],
            "mean": sum(
                w * values_of(snapshot.derived, n, lambda m: numbers(history[m])) for n, w in target
            ),
        }
    )
    present = table["mean"].notna().to_numpy()
    if all(f"{name}_sem" in history for name, _ in target):
        table["sem"] = sum((w * numbers(history[f"{n}_sem"])) ** 2 for n, w in target) ** 0.5
        table["n"] = numbers(history[N_UNITS]) if N_UNITS in history else np.nan
        return summary_rows(table[present], enrolled_context(snapshot), None, discount)

    def read(rows: np.ndarray) -> UnitRows:
        people = snapshot.described(history.iloc[rows], "history")
        outcome = torch.from_numpy(table["mean"].to_numpy()[rows])
        return UnitRows(
            snapshot.encoding.design(history.iloc[rows, :0] if people is None else people),
            torch.from_numpy(table["arm"].to_numpy()[rows]),
            outcome,
            torch.full_like(outcome, discount),
        )

    groups = {label: rows[present[rows]] for label, rows in table.groupby("label").indices.items()}
    version = snapshot.strategy, tuple(listed), repr(snapshot.derived)
    return [BatchRows(i, version, len(r), (partial(read, r),)) for i, r in groups.items() if len(r)]


def batch_rows(snapshot: Snapshot, target: Target, before: int | None = None) -> list[BatchRows]:
    """All that is known of a target's learned metrics, or only from trials `before` an index."""
    target = learned_part(snapshot, target)
    by_unit = unit_rows(snapshot, target)
    # Where there are unit rows, Ax's data is only their summary.
    if before is None and len(by_unit) == len(snapshot.trials):
        return [*history_rows(snapshot, target), *by_unit]
    names = set(attached_inputs(snapshot.derived, dict(target)))
    parts = (part for batch in snapshot.batches for part in batch.parts)
    skip = {part.slot[0] for part in parts if not names.isdisjoint(part.attached_metrics)}
    if before is not None:
        skip |= {trial.index for trial in snapshot.trials if trial.index >= before}
        by_unit = [source for source in by_unit if source.label < before]
    table, summaries = per_arm_table(snapshot, target, skip), []
    if len(table):
        variance = snapshot.settings.prior.noise_variance if snapshot.settings.prior else None
        if variance is None and by_unit:
            variance = float(by_unit[0].parts[0]().outcome.var().nan_to_num()) or None
        summaries = summary_rows(table, enrolled_context(snapshot), variance)
    return [*history_rows(snapshot, target), *summaries, *by_unit]
