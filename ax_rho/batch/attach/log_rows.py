"""The log of an experiment that was run elsewhere, checked and cut into batches.

It is read in two passes, each a table at a time, so that pandas and Dask share the code: `totals`
adds up each batch and arm, and `packed` then stores the rows.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import betainc

from ax_rho.batch.attach.upload import observed_metrics
from ax_rho.data.arms import describe
from ax_rho.data.batches import Batch, BatchPart, StoredPart
from ax_rho.data.old_rows import batch_column
from ax_rho.data.people import PeopleReader
from ax_rho.data.search_space import MAX_ARMS, parameters_in
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import (
    UNIT_ID,
    as_text,
    first_row,
    is_saved_index,
    lacking,
    numbers,
    respelled,
    select,
    storable,
)
from ax_rho.data.tables.ids import joint_keys, keys_of, mix, require_distinct
from ax_rho.data.waiting import LEFT_UNKNOWN
from ax_rho.errors import InputError

PROPENSITY = "propensity"
MAX_BATCHES = 1_000
FALSE_ALARMS = 1e-3  # the chance that a log with true propensities is flagged
ROUNDING = 1e-3  # Stated probabilities may have been printed with few digits.
ONE_BATCH = "the log"
_IDS_IN_A_PART = 10**9


@dataclass(frozen=True)
class LogColumns:
    """What each column of a log is for."""

    batch: str | None
    parameters: list[str]
    metrics: list[str]
    stored: list[str]  # `unit_id` if there is one, the features, and all else that is kept
    probabilities: dict[ArmSelector, str]
    others: list[str]  # `propensity`, unless the shares were fixed; and `left_unknown`
    strata: list[str]  # the strategy's or the log's own, if the log has them all

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        labels: Sequence[Any],
        keep: Sequence[str] | None,
        probabilities: Mapping[ArmSelector, str],
        fixed_shares: bool,
        strata: Sequence[str],
    ) -> "LogColumns":
        settings, metrics = snapshot.settings, observed_metrics(snapshot)
        parameters = list(snapshot.experiment.search_space.parameters)
        needed = [*snapshot.features, *settings.cost_columns, *(keep or ()), *strata]
        needed += [settings.cluster] * (settings.cluster is not None)  # type: ignore[list-item]
        wanted = [UNIT_ID, *settings.eligible.values(), *settings.group_columns, *settings.strata]
        own = ["trial_index", "arm_name", PROPENSITY, LEFT_UNKNOWN, *snapshot.experiment.metrics]
        own += [*parameters, *probabilities.values()]
        header = pd.DataFrame(columns=[str(label) for label in labels])
        header = respelled(header, [*needed, *wanted, *own, "batch"])
        if not (given := [name for name in metrics if name in header]):
            raise lacking("The log", f"for any of the metrics {metrics}", labels)
        if not (fixed_shares or probabilities or PROPENSITY in header):
            raise InputError(
                "The log has no column 'propensity', each unit's probability of the arm it got. "
                "If everyone in a batch was randomised with the same shares, pass "
                "fixed_shares=True. Rows that were not randomised can still serve as history=. "
                f"Its columns are {list(labels)[:30]}."
            )
        if fixed_shares and probabilities:
            raise InputError("Give probabilities or fixed_shares=True, not both.")
        batch = batch_column(snapshot, header)
        rest = [name for name in header if name not in (*own, batch) and not is_saved_index(name)]
        stored = [name for name in rest if keep is None or name in (*needed, *wanted)]
        strata = strata or (settings.strata if {*settings.strata} <= {*header} else ())
        others = [LEFT_UNKNOWN] if fixed_shares else [LEFT_UNKNOWN, PROPENSITY]
        return cls(
            batch=batch,
            parameters=[n for n in parameters if n in header or n in snapshot.arms.varying],
            metrics=given,
            stored=list(dict.fromkeys([*stored, *needed])),
            probabilities=dict(probabilities),
            others=[name for name in others if name in header],
            strata=list(strata),
        )

    @property
    def shares_by_stratum(self) -> bool:
        return bool(self.strata) and not (self.probabilities or PROPENSITY in self.others)

    @property
    def names(self) -> list[str]:
        named = [*self.stored, *self.parameters, *self.metrics, *self.probabilities.values()]
        return list(dict.fromkeys([*named, *self.others, *filter(None, [self.batch])]))


@dataclass(frozen=True)
class LogRows:
    """Some rows of a log. A *cell* is one batch and one arm."""

    frame: pd.DataFrame
    cell: np.ndarray  # (n_rows,): a position in `cells`
    cells: pd.DataFrame  # `label`, the batch's; and `arm`, its parameters as JSON
    keys: np.ndarray | None  # of the ids, if there are any
    propensity: np.ndarray | None
    outcomes: pd.DataFrame

    @classmethod
    def of(cls, snapshot: Snapshot, columns: LogColumns, table: pd.DataFrame) -> "LogRows":
        frame = select(table, columns.names, "The log")
        if all(frame[name].hasnans for name in columns.parameters):
            frame = frame.dropna(how="all")
        if columns.batch is not None and (unplaced := frame[columns.batch].isna()).any():
            raise InputError(
                f"{first_row(frame[columns.batch], unplaced)}; each row needs a batch."
            )
        by = [*filter(None, [columns.batch]), *columns.parameters]
        cell = frame.groupby(by, sort=False, dropna=False, observed=True).ngroup().to_numpy()
        first = np.empty(cell.max(initial=-1) + 1, "int64")
        first[cell[::-1]] = np.arange(len(cell))[::-1]
        heads = frame.iloc[first]
        label = heads[columns.batch].array if columns.batch else [ONE_BATCH] * len(heads)
        require_few_batches(pd.Series(label), columns)
        cells = pd.DataFrame({"label": label, "arm": _arms_in(snapshot, heads[columns.parameters])})
        propensity = None
        if PROPENSITY in columns.others:
            propensity = _probability(frame[PROPENSITY], zero_allowed=False)
        return cls(
            frame=frame,
            cell=cell,
            cells=cells,
            keys=keys_of(frame[UNIT_ID]) if UNIT_ID in frame else None,
            propensity=propensity,
            outcomes=pd.DataFrame({name: numbers(frame[name]) for name in columns.metrics}),
        )


def require_few_batches(labels: pd.Series, columns: LogColumns) -> None:
    if (count := labels.nunique()) > MAX_BATCHES:
        raise InputError(
            f"Column {columns.batch!r} has {count:,} different values, and a log may have "
            f"{MAX_BATCHES:,} batches. If it holds times, round them, as to the day."
        )


def _arms_in(snapshot: Snapshot, table: pd.DataFrame) -> list[str]:
    space = snapshot.experiment.search_space
    kinds = table.groupby(list(table), sort=False, dropna=False, observed=True)
    if kinds.ngroups > MAX_ARMS:
        raise InputError(f"The log has {kinds.ngroups:,} arms, and the limit is {MAX_ARMS:,}.")
    heads, control = kinds.head(1), snapshot.experiment.status_quo
    arms = parameters_in(space, heads, "The log")
    for row, arm in zip(heads.index, arms, strict=True):
        if not (space.check_membership(arm) or (control and arm == control.parameters)):
            raise InputError(
                f"Row {row} of the log has the arm {describe(arm)}, which is not in the search "
                "space. Add it to the parameters; retire_arms keeps it from being given again."
            )
    return np.array([json.dumps(arm) for arm in arms], object)[kinds.ngroup().to_numpy()].tolist()


def _probability(column: pd.Series, *, zero_allowed: bool) -> np.ndarray:
    values = numbers(column, complete=True)
    if (bad := (values < 0) | (values > 1 + 1e-9) | ((values == 0) & (not zero_allowed))).any():
        least = "from 0" if zero_allowed else "above 0 and up"
        raise InputError(f"{first_row(column, bad)}, where a probability {least} to 1 is needed.")
    return values


def _checked_probabilities(
    snapshot: Snapshot, columns: LogColumns, rows: LogRows, arm: np.ndarray
) -> np.ndarray:
    """(n_rows, n_arms), where the log has a column for each arm."""
    table = np.zeros((len(arm), len(snapshot.arms)))
    for selector, name in columns.probabilities.items():
        if (chosen := snapshot.arms.select(selector).numpy()).sum() > 1:
            raise InputError(f"In probabilities, {selector!r} matches more than one arm.")
        table[:, chosen.argmax()] = _probability(rows.frame[name], zero_allowed=True)
    given, total = table[np.arange(len(arm)), arm], table.sum(1)
    stated = given if rows.propensity is None else rows.propensity
    faults = {
        "do not add up to 1": np.abs(total - 1) > ROUNDING * len(columns.probabilities),
        "are 0 for the arm that was given": given == 0,
        "differ from its propensity": np.abs(given - stated) > ROUNDING,
    }
    for fault, bad in faults.items():
        if bad.any():
            raise InputError(f"The probabilities in row {rows.frame.index[bad.argmax()]} {fault}.")
    return table / total[:, None]


def totals(snapshot: Snapshot, columns: LogColumns, rows: LogRows) -> pd.DataFrame:
    """A row for each cell. `combined` joins those of several tables."""
    cell, n_cells = rows.cell, len(rows.cells)

    def total(values: Any) -> np.ndarray:
        return np.bincount(cell, values, n_cells)

    found: dict[str, Any] = {"n": np.bincount(cell, minlength=n_cells)}
    if (propensity := rows.propensity) is not None:
        found |= {"inverse": total(1 / propensity), "inverse_square": total(propensity**-2.0)}
    # Units of a cluster got their arm together, so counts vary by more than their number says.
    found["companions"] = found["n"]
    if (cluster := snapshot.settings.cluster) is not None:
        member = pd.factorize(keys_of(rows.frame[cluster]) + mix(cell.astype("uint64"), 0))[0]
        found["companions"] = total(np.bincount(member)[member])
    for name in columns.metrics:
        found[f"missing {name}"] = total(rows.outcomes[name].isna())
        if LEFT_UNKNOWN in rows.frame:
            listed = (
                rows.frame[LEFT_UNKNOWN].astype("str").str.contains(json.dumps(name), regex=False)
            )
            found[f"closed {name}"] = total(listed.fillna(False).to_numpy(bool))
    # Sums of hashes tell a batch that was attached before. Their 20 bits keep the sums exact.
    who = np.zeros(len(cell), "uint64") if rows.keys is None else mix(rows.keys, 0)
    found["who"] = total(who >> np.uint64(44))
    for name in columns.metrics:
        bits = rows.outcomes[name].fillna(-np.pi).to_numpy("float32").view("uint32")
        found[f"what {name}"] = total(mix(who + bits, 1) >> np.uint64(44))
    return rows.cells.assign(**found)


def combined(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    cells = pd.concat([table for table in tables if len(table)] or tables)
    return cells.groupby(["label", "arm"], sort=False, observed=True).sum().reset_index()


def stratum_counts(columns: LogColumns, rows: LogRows) -> pd.DataFrame:
    """`n` by `label`, `arm` and `stratum`, if the shares were fixed within strata; else no rows."""
    frame = rows.frame if columns.shares_by_stratum else rows.frame.iloc[:0]
    found = pd.DataFrame({"cell": rows.cell[: len(frame)]})
    found = found.assign(stratum=joint_keys(frame, columns.strata)).value_counts().reset_index()
    cells = rows.cells.take(found["cell"])
    return cells.assign(stratum=found["stratum"].to_numpy(), n=found["count"].to_numpy())


def is_fixed(cells: pd.DataFrame) -> bool:
    """Whether each arm of a batch has one propensity: `sum(1/p)^2 = n sum(1/p^2)` only then."""
    evenness = cells["inverse"] ** 2 / (cells["n"] * cells["inverse_square"])
    return bool((evenness > 1 - 1e-9).all())


def contradiction(snapshot: Snapshot, cells: pd.DataFrame, n_tests: int) -> str | None:
    """How a batch's propensities contradict the numbers of units on its arms, if they do.

    Each unit stands for `1 / p` units, so an arm's stand for the whole batch. With the typical
    propensity `q = sum(1/p) / sum(1/p^2)`, the count `q sum(1/p)` is about Binomial(n, q), and
    exactly so where `p` is fixed. Where it is not, too few may only mean that some units could
    not get that arm, so it is flagged only if that is so of every arm.
    """
    if "inverse" not in cells:
        return None
    n_units = cells["n"].sum()
    typical = (cells["inverse"] / cells["inverse_square"]).to_numpy().clip(max=1 - 1e-12)
    ratio, n = cells["inverse"].to_numpy() / n_units, n_units**2 / cells["companions"].sum()
    count, level = (n * typical * ratio).clip(max=n), FALSE_ALARMS / n_tests / 2
    too_many = (betainc(count, n - count + 1, typical) < level) & (ratio > 1.02)
    too_few = (betainc((n - count).clip(min=1e-9), count + 1, 1 - typical) < level) & (ratio < 0.98)
    if not (flagged := too_many | (too_few & (is_fixed(cells) or too_few.all()))).any():
        return None
    worst = int(np.argmax(np.abs(np.log(ratio)) * flagged))
    arm, given = snapshot.arms.index(json.loads(cells["arm"].iloc[worst])), cells["n"].iloc[worst]
    label = cells["label"].iloc[0]
    where = label if label == ONE_BATCH else f"the log's batch {as_text(label)}"
    return (
        f"In {where}, {given:,} of {n_units:,} units got {snapshot.arms.labels[arm]}, where their "
        f"propensities imply about {given / ratio[worst]:,.0f}. Rows may be missing, or the "
        "propensities wrong, and either can bias the results."
    )


@dataclass(frozen=True)
class Placement:
    """Where one of the log's batches goes."""

    trial_index: int
    shares: np.ndarray  # (n_arms,): everyone's probabilities if `fixed`, and else the observed
    fixed: bool
    by_stratum: pd.DataFrame | None  # the shares, with a row for each stratum's key
    namesakes: Sequence[Batch]  # earlier batches of the same label, whose rows must be others


def packed(
    snapshot: Snapshot,
    columns: LogColumns,
    rows: LogRows,
    places: Mapping[Any, Placement],
    partition: int = 0,
) -> dict[int, StoredPart]:
    """The rows as a part of each batch in `places`, by trial index."""
    positions = {text: snapshot.arms.index(json.loads(text)) for text in rows.cells["arm"].unique()}
    arm = rows.cells["arm"].map(positions).to_numpy("int64")[rows.cell]
    table = _checked_probabilities(snapshot, columns, rows, arm) if columns.probabilities else None
    batch, labels = pd.factorize(rows.cells["label"])
    members = pd.Series(arm).groupby(batch[rows.cell]).indices
    parts, reader = {}, PeopleReader.of(snapshot)
    for number, chosen in members.items():
        if (place := places.get(labels[number])) is None:
            continue
        units = _units(snapshot, columns, rows, chosen, 10**4 * place.trial_index + partition)
        reader.read(units, torch.ones(len(units), 1))  # Refuses what later readers would.
        for earlier in place.namesakes:
            _require_other_rows(earlier, rows, chosen, as_text(labels[number]))
        probabilities = place.shares[None] if table is None else table[chosen]
        if place.by_stratum is not None:
            probabilities = place.by_stratum.loc[joint_keys(units, columns.strata)].to_numpy(
                copy=True
            )
        if only_given := table is None and not place.fixed:
            assert rows.propensity is not None
            probabilities = rows.propensity[chosen, None]
        tensors = torch.from_numpy(arm[chosen]), torch.from_numpy(probabilities)
        stored = BatchPart.pack(units, *tensors, {}, snapshot.properties.get("rows"))
        if only_given:
            stored["shares"] = place.shares.tolist()
        outcomes = rows.outcomes.iloc[chosen].dropna(axis=1, how="all").reset_index(drop=True)
        part = BatchPart(stored, snapshot.cache, (place.trial_index, partition))
        parts[place.trial_index] = part.with_outcomes(outcomes) if outcomes.shape[1] else stored
    return parts


def _require_other_rows(earlier: Batch, rows: LogRows, chosen: np.ndarray, label: str) -> None:
    """Refuse rows that may be in `earlier`. Without ids, only their outcomes can tell."""
    for part in earlier.parts:
        if rows.keys is None or _has_made_up_ids(part):
            values = rows.outcomes.iloc[chosen, 0].astype("float32")
            before = part.attached.reindex(columns=[values.name]).astype("float32")
            shared = values.isin(before[values.name]).to_numpy()
        else:
            shared = np.isin(rows.keys[chosen], part.keys)
        if shared.any():
            raise InputError(
                f"Row {rows.frame.index[chosen[shared.argmax()]]} of {label!r} may already be in "
                f"trial {earlier.index}, whose other rows differ from these. If this is that batch "
                f"grown or corrected, call mark_trial_abandoned({earlier.index}) and attach it "
                "again. If it is another, give it a name of its own in a batch column."
            )


def _has_made_up_ids(part: BatchPart) -> bool:
    first = part.units[UNIT_ID].iloc[:1].tolist()[0]
    return isinstance(first, int) and first < 0 and -first % _IDS_IN_A_PART == 1


def _units(
    snapshot: Snapshot, columns: LogColumns, rows: LogRows, chosen: np.ndarray, serial: int
) -> pd.DataFrame:
    units = rows.frame[columns.stored].iloc[chosen]
    if rows.keys is None:  # Negative, so that they meet no id of the user's.
        units.insert(0, UNIT_ID, -(_IDS_IN_A_PART * serial + 1 + np.arange(len(units))))
    else:
        advice = (
            "A unit may be in a batch only once: add up its rows, give the log a batch column, or "
            "name a person's rows with cluster= and leave unit_id out."
        )
        require_distinct(rows.keys[chosen], units[UNIT_ID], advice)
    rules = set(snapshot.rule_columns) - {*snapshot.features, *snapshot.settings.cost_columns}
    # In a log of ours, batches from before a rule was set have its column empty.
    return storable(units.drop(columns=[n for n in rules if n in units and units[n].isna().all()]))
