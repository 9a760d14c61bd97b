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

from ax_rho.errors import InputError
from ax_rho.plugin import dependence, workers
from ax_rho.plugin.goals import Target
from ax_rho.plugin.id_index import repeating_trials
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.population import N_UNITS, enrolled_context
from ax_rho.plugin.records import Piece, Record, counts
from ax_rho.plugin.search_space import parameters_in
from ax_rho.tables.frames import numbers
from ax_rho.tables.ids import keys_of, mix

# A mean with a standard error and no count is taken for about this many units.
NOMINAL_UNITS = 100.0
PAST, ONE_ARM_TRIALS = -2, -1  # Labels of batches that are not a trial; past ones go lower.


Summary = TypeVar("Summary")


@dataclass(frozen=True)
class Observations:
    design: Tensor  # (n_rows, n_columns)
    arm: Tensor  # (n_rows,)
    outcome: Tensor  # (n_rows,)
    weight: Tensor | None = None  # (n_rows,): units that a row counts for
    within_variance: Tensor | None = None  # (n_rows,): where a row is a mean of units


@dataclass(frozen=True)
class Source:
    """Rows that share a batch effect. They are read only if `version` is new to the reader."""

    label: int  # the trial's index, or negative
    version: Hashable
    n_rows: int
    parts: tuple[Callable[[], Observations], ...]
    partitioned: bool = False

    def map(self, summarise: Callable[[Observations], Summary]) -> list[Summary]:
        """A summary of each part, made by Dask's workers if the batch came from Dask."""
        return workers.each(lambda read: summarise(read()), self.parts, self.partitioned)


def learned_part(ledger: Ledger, target: Target) -> Target:
    return tuple((name, weight) for name, weight in target if name not in ledger.known_metrics)


def usable(ledger: Ledger, record: Record, piece: Piece) -> np.ndarray:
    """Which of a piece's units are on arms that were not abandoned in its trial."""
    dropped = [ledger.arms.names.index(name) for name in record.abandoned_arms]
    return ~np.isin(piece.arm.numpy(), dropped) if dropped else np.ones(len(piece), bool)


def outcome_of(piece: Piece, target: Target) -> np.ndarray:
    """The weighted sum for each unit; NaN until all of its metrics are in."""
    return sum((weight * piece.outcome(name) for name, weight in target), np.zeros(len(piece)))


def _observed(
    ledger: Ledger, record: Record, piece: Piece, target: Target
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which units have an outcome, and their arms and outcomes."""
    outcome = outcome_of(piece, target)
    rows = ~np.isnan(outcome) & usable(ledger, record, piece)
    return rows, piece.arm.numpy()[rows], outcome[rows]


def _unit_rows(
    ledger: Ledger, record: Record, piece: Piece, target: Target, repeats: bool
) -> Observations:
    rows, arm, outcome = _observed(ledger, record, piece, target)
    weight = None
    cluster = ledger.settings.cluster
    if cluster is not None and cluster in piece.units and len(arm):
        weight = dependence.cluster_weights(keys_of(piece.units[cluster])[rows], arm, outcome)
    if repeats and len(arm):
        pairs, residuals, own_keys = [], [], piece.keys[rows]
        for earlier in ledger.records:
            for other in earlier.pieces if earlier.index < record.index else ():
                seen, other_arm, other_outcome = _observed(ledger, earlier, other, target)
                if seen.any():
                    # Of a partition, keep only these people: all of them may not fit in memory.
                    keys = other.keys[seen]
                    ours = pd.Index(keys).isin(own_keys) if other.partitioned else slice(None)
                    pairs.append((mix(keys, 0) + other_arm.astype("uint64"))[ours])
                    residuals.append(dependence.residuals(other_arm, other_outcome)[ours])
        if any(map(len, pairs)):
            pair = mix(own_keys, 0) + arm.astype("uint64")
            before = np.concatenate(pairs), np.concatenate(residuals)
            share = dependence.repeat_weights(pair, dependence.residuals(arm, outcome), *before)
            weight = share if weight is None else weight * share
    design = piece.design(ledger.encoding)
    return Observations(
        design if rows.all() else design[torch.from_numpy(rows)],
        torch.from_numpy(arm),
        torch.from_numpy(outcome),
        None if weight is None else torch.from_numpy(weight),
    )


def _count_observed(ledger: Ledger, record: Record, target: Target) -> int:
    def count(piece: Piece) -> int:
        return len(_observed(ledger, record, piece, target)[1])

    return sum(workers.each(count, record.pieces, record.partitioned))


def unit_sources(ledger: Ledger, target: Target) -> list[Source]:
    repeating = repeating_trials(ledger)
    sources: list[Source] = []
    for record in ledger.records:
        n_rows = ledger.memo.get(
            ("observed", record.index, target),
            record.version,
            partial(_count_observed, ledger, record, target),
        )
        if n_rows:
            repeats = record.index in repeating
            earlier = hash(tuple(source.version for source in sources)) if repeats else None
            parts = (partial(_unit_rows, ledger, record, p, target, repeats) for p in record.pieces)
            version = record.version, earlier, ledger.settings.cluster
            sources.append(Source(record.index, version, n_rows, tuple(parts), record.partitioned))
    return sources


def per_arm_table(ledger: Ledger, target: Target, skip: set[int]) -> pd.DataFrame:
    """Ax's data for a weighted sum: `label`, `arm`, `mean`, `sem` and `n` by trial and arm."""
    trials = {t.index: t for t in ledger.trials if counts(t) and t.index not in skip}
    if not (wanted := trials.keys() & ledger.data.trial_indices if trials else ()):
        return pd.DataFrame(columns=["label", "arm", "mean", "sem", "n"])
    frame = ledger.data.filter(trial_indices=wanted).df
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
        arm=table["arm_name"].map({name: i for i, name in enumerate(ledger.arms.names)}),
        sem=np.sqrt(table["sem"]),
    )


def summary_sources(
    table: pd.DataFrame, context: Tensor, unit_variance: float | None, discount: float = 1.0
) -> list[Source]:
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
    sources = []
    for label, rows in table.reset_index().groupby("label").indices.items():
        columns = table["arm"].to_numpy("int64"), mean, n * discount, within
        tensors = [torch.from_numpy(column[rows]) for column in columns]
        observations = Observations(context.expand(len(rows), -1), *tensors)
        version = b"".join(column.numpy().tobytes() for column in (context, *tensors))
        sources.append(Source(label, version, len(rows), (partial(lambda o: o, observations),)))
    return sources


def history_sources(ledger: Ledger, target: Target) -> list[Source]:
    history, discount = ledger.settings.history, ledger.settings.discount
    if history is None:
        return []
    if lacking := [name for name, _ in target if name not in history]:
        if target == learned_part(ledger, ledger.goals.objective):
            raise InputError(f"The history has no column {lacking[0]!r}.")
        return []
    space = ledger.experiment.search_space
    kinds = history.groupby([name for name in space.parameters if name in history], sort=False)
    listed = [ledger.arms.index(arm) for arm in parameters_in(space, kinds.head(1), "history")]
    batch = pd.factorize(history["trial_index"])[0] + 1 if "trial_index" in history else 0
    table = pd.DataFrame(
        {
            "label": PAST - batch,
            "arm": np.array(listed)[kinds.ngroup()],
            "mean": sum(weight * numbers(history[name]) for name, weight in target),
        }
    )
    present = table["mean"].notna().to_numpy()
    if all(f"{name}_sem" in history for name, _ in target):
        table["sem"] = sum((w * numbers(history[f"{n}_sem"])) ** 2 for n, w in target) ** 0.5
        table["n"] = numbers(history[N_UNITS]) if N_UNITS in history else np.nan
        return summary_sources(table[present], enrolled_context(ledger), None, discount)

    def read(rows: np.ndarray) -> Observations:
        people = ledger.described(history.iloc[rows], "history")
        outcome = torch.from_numpy(table["mean"].to_numpy()[rows])
        return Observations(
            ledger.encoding.design(history.iloc[rows, :0] if people is None else people),
            torch.from_numpy(table["arm"].to_numpy()[rows]),
            outcome,
            torch.full_like(outcome, discount),
        )

    groups = {label: rows[present[rows]] for label, rows in table.groupby("label").indices.items()}
    version = ledger.strategy, tuple(listed)
    return [Source(i, version, len(r), (partial(read, r),)) for i, r in groups.items() if len(r)]


def sources(ledger: Ledger, target: Target, before: int | None = None) -> list[Source]:
    """All that is known of a target's learned metrics, or only from trials `before` an index."""
    target = learned_part(ledger, target)
    by_unit = unit_sources(ledger, target)
    skip = {source.label for source in by_unit}
    skip |= {t.index for t in ledger.trials if before is not None and t.index >= before}
    by_unit = [source for source in by_unit if before is None or source.label < before]
    table, summaries = per_arm_table(ledger, target, skip), []
    if len(table):
        variance = ledger.settings.prior.noise_variance if ledger.settings.prior else None
        if variance is None and by_unit:
            variance = float(by_unit[0].parts[0]().outcome.var().nan_to_num()) or None
        summaries = summary_sources(table, enrolled_context(ledger), variance)
    return [*history_sources(ledger, target), *summaries, *by_unit]
