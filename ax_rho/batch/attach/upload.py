"""A table of outcomes, matched to its units and merged into their batches."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from ax_rho.data.batches import Batch, BatchPart, StoredPart
from ax_rho.data.id_index import IdIndex, all_parts, id_index
from ax_rho.data.snapshot import OUTPUT_COLUMNS, Snapshot
from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import (
    UNIT_ID,
    as_strings,
    as_text,
    columns_of,
    first_row,
    is_saved_index,
    lacking,
    numbers,
    respelled,
    select,
)
from ax_rho.data.tables.ids import keys_of, mix, require_distinct
from ax_rho.errors import InputError

TRIAL_INDEX = "trial_index"
_ROW = "ax_rho row"
PARTS_SEARCHED = 3  # for ids that differ only in their spelling


@dataclass(frozen=True)
class Upload:
    """How a table is to be read; see `BatchClient.attach_outcomes`."""

    correct: bool = False
    combine: Literal["sum"] | None = None
    unknown_ids: Literal["error", "skip"] = "error"

    def __post_init__(self) -> None:
        if self.combine not in (None, "sum"):
            raise InputError(f"combine is {self.combine!r}; it must be 'sum' or None.")
        if self.unknown_ids not in ("error", "skip"):
            raise InputError(f"unknown_ids is {self.unknown_ids!r}; it must be 'error' or 'skip'.")


@dataclass(frozen=True)
class Merged:
    """What some rows of a table would do to one part."""

    slot: tuple[int, int]
    stored: StoredPart | None  # None if they change nothing
    n_rows: int
    n_other_arm: int  # rows that name an arm which the unit did not get
    first_other_arm: tuple[str, str] | None  # the row's label, and what is wrong in words


def observed_metrics(snapshot: Snapshot) -> list[str]:
    computed = {*snapshot.known_metrics, *snapshot.derived}
    return [name for name in snapshot.experiment.metrics if name not in computed]


def optional_columns(snapshot: Snapshot) -> list[str]:
    return [TRIAL_INDEX, *snapshot.arms.table, *observed_metrics(snapshot)]


def merge_outcomes(
    snapshot: Snapshot, outcomes: pd.DataFrame, upload: Upload
) -> tuple[list[Batch], pd.Series]:
    """Write outcomes into their batches, all or none. Returns what `store` does."""
    table = checked(snapshot, outcomes)
    frame, position, row = locate(snapshot, with_ids(table, upload), id_index(snapshot), upload)
    parts, order = all_parts(snapshot), np.argsort(position, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(position[order])) + 1) if len(order) else []
    found = [
        merged(snapshot, parts[position[rows[0]]], frame.iloc[rows], row[rows], upload)
        for rows in groups
    ]
    return store(snapshot, found, len(table), columns_of(outcomes, "The outcomes table"))


def checked(snapshot: Snapshot, outcomes: pd.DataFrame) -> pd.DataFrame:
    """`unit_id`, any `trial_index` and arm, and the metrics at hand as numbers."""
    metrics = observed_metrics(snapshot)
    frame = select(outcomes, [UNIT_ID], "The outcomes table", optional_columns(snapshot))
    if not (given := [name for name in metrics if name in frame]):
        labels = columns_of(outcomes, "The outcomes table")
        raise lacking("The outcomes table", f"for any of the metrics {metrics}", labels)
    if not snapshot.all_batches:
        raise InputError("No batch of units has been assigned yet; call get_next_batch first.")
    return frame.assign(**{name: numbers(frame[name]) for name in given})


def with_ids(frame: pd.DataFrame, upload: Upload) -> pd.DataFrame:
    """A row without an id, such as a guest's order, is someone outside the experiment."""
    skipping = upload.unknown_ids == "skip" and frame[UNIT_ID].hasnans
    return frame.dropna(subset=UNIT_ID) if skipping else frame


def locate(
    snapshot: Snapshot, frame: pd.DataFrame, index: IdIndex, upload: Upload
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The rows of known units; and for each, its part (in `all_parts`) and its row there."""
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
        _require_same_spelling(snapshot, ids, count == 0)
        if upload.unknown_ids != "skip":
            trial = trials[np.argmax(unknown)]
            where = "any batch" if trial < 0 else f"trial {trial}"
            raise InputError(
                f"{first_row(ids, unknown)}, which is not in {where}. If the table also lists "
                "people outside the experiment, pass unknown_ids='skip'."
            )
        frame, entry = frame[~unknown], entry[~unknown]
    if upload.combine is None:
        advice = "Give one row for each unit and batch, or pass combine='sum' to add them up."
        require_distinct(mix(entry.astype("uint64"), 0), frame[UNIT_ID], advice)
    return frame, index.part[entry], index.row[entry]


def _require_same_spelling(snapshot: Snapshot, ids: pd.Series, unknown: np.ndarray) -> None:
    """Refuse ids that a file has mangled, which would otherwise pass for other people's."""
    for part in all_parts(snapshot)[-PARTS_SEARCHED:] if unknown.any() else ():
        stored = part.units[UNIT_ID]
        if stored.dtype.kind in "iuf" and ids.dtype.kind in "iuf":
            continue
        sides = [as_strings(side).str.strip().str.removesuffix(".0") for side in (ids, stored)]
        # Where both sides show leading zeros, or both cases, those tell different people apart.
        if not all(side.str.match("0.").any() for side in sides):
            sides = [side.str.lstrip("0") for side in sides]
        if not all(side.str.contains(c).any() for side in sides for c in ("[a-z]", "[A-Z]")):
            sides = [side.str.lower() for side in sides]
        if (mangled := unknown & sides[0].isin(sides[1]).to_numpy()).any():
            alike = stored[sides[1] == sides[0][mangled].iloc[0]].iloc[0]
            raise InputError(
                f"{first_row(ids, mangled)}, which is not in any batch, though "
                f"{as_text(alike)!r} is. Leading zeros or letter case were changed: read ids as "
                "text, with dtype=str."
            )


def merged(
    snapshot: Snapshot, part: BatchPart, frame: pd.DataFrame, row: np.ndarray, upload: Upload
) -> Merged:
    """The effect of `checked` outcomes on a part, given each one's row there."""
    n_other_arm, first_other_arm = _other_arms(snapshot, frame, part.arm.numpy()[row])
    attached, updated, partial = part.attached, {}, partial_sums(part)
    for name in (name for name in observed_metrics(snapshot) if name in frame and not n_other_arm):
        old = attached[name].to_numpy() if name in attached else np.full(len(part), np.nan)
        new, size, is_partial = _totals(frame[name].to_numpy(), row, len(part))
        if (is_partial := is_partial & np.isnan(old)).any():
            partial[name] = np.where(is_partial, new, partial.get(name, np.nan))
            new[is_partial] = np.nan
        # A value that went through a text file may differ in its last digits.
        differs = ~np.isnan(new) & ~(np.abs(new - old) <= 1e-12 * size)
        if not upload.correct and (clash := (differs & ~np.isnan(old))[row]).any():
            first = int(np.argmax(clash))
            raise InputError(
                f"Unit {frame[UNIT_ID].iloc[first]} already has {name} = {old[row[first]]:g} in "
                f"trial {part.slot[0]}, and now {new[row[first]]:g}. To replace it, pass "
                "correct=True" + (", with all of its rows so far." if upload.combine else ".")
            )
        if differs.any():
            updated[name] = np.where(differs, new, old)
    stored = part.with_outcomes(attached.assign(**updated)) if updated else None
    if partial.shape[1]:
        kept = partial.dropna(how="all").reset_index(names=_ROW)
        stored = (stored or part.stored) | {"partial": codec.pack_table(kept)}
    return Merged(part.slot, stored, len(frame), n_other_arm, first_other_arm)


def partial_sums(part: BatchPart) -> pd.DataFrame:
    """By unit and metric, the sum of the amounts at hand where another was empty; else NaN."""
    if "partial" not in part.stored:
        return pd.DataFrame(index=range(len(part)))
    return codec.unpack_table(part.stored["partial"]).set_index(_ROW).reindex(range(len(part)))


def _totals(values: np.ndarray, row: np.ndarray, n_units: int) -> tuple[np.ndarray, ...]:
    """Each unit's sum, or NaN; its sum of sizes; and whether it also has an empty value."""
    given = np.flatnonzero(~np.isnan(values))
    count = np.bincount(row[given], minlength=n_units)
    if count.max() > 1:  # So that the sum's rounding does not depend on the order of the rows.
        given = given[values[given].argsort()]
    total, size = (np.bincount(row[given], x[given], n_units) for x in (values, np.abs(values)))
    is_partial = (count > 0) & (count < np.bincount(row, minlength=n_units))
    return np.where(count > 0, total, np.nan), size, is_partial


def _other_arms(
    snapshot: Snapshot, frame: pd.DataFrame, arm: np.ndarray
) -> tuple[int, tuple[str, str] | None]:
    """How many rows name another arm than the logged `arm`, and the first of them."""
    arms = snapshot.arms.table
    differing = {name: _differs(frame[name], arms[name], arm) for name in arms if name in frame}
    wrong = np.logical_or.reduce([np.zeros(len(frame), bool), *differing.values()])
    if not wrong.any():
        return 0, None
    first = int(np.argmax(wrong))
    name = next(name for name, differs in differing.items() if differs[first])
    logged = as_text(arms[name].iloc[arm[first]])
    words = f"{first_row(frame[name], wrong)}, but unit {frame[UNIT_ID].iloc[first]} got {logged!r}"
    return int(wrong.sum()), (f"{frame.index[first]!s:>20}", words)


def _differs(stated: pd.Series, by_arm: pd.Series, arm: np.ndarray) -> np.ndarray:
    """Where a stated label is not that of the row's arm, however a file has spelled it."""

    def forms(values: Iterable[object]) -> tuple[np.ndarray, np.ndarray]:
        text = np.array([as_text(value).casefold() for value in values], object)
        figures = [{"true": "1", "false": "0"}.get(label, label) for label in text]
        return text, pd.to_numeric(np.array(figures, object), errors="coerce").astype(float)

    codes, labels = pd.factorize(stated)
    pair, pairs = pd.factorize(codes.astype("int64") % (len(labels) + 1) * len(by_arm) + arm)
    code, own = np.divmod(pairs, len(by_arm))
    (text, figure), (own_text, own_figure) = forms([*labels, ""]), forms(by_arm)
    # A fraction may have lost digits in a file; a whole number has not.
    gap, room = np.abs(figure[code] - own_figure[own]), 1e-6 * np.abs(own_figure[own])
    same = (text[code] == own_text[own]) | (gap <= room * (own_figure[own] % 1 != 0))
    return (~same & (text[code] != ""))[pair]


def store(
    snapshot: Snapshot, found: Sequence[Merged], n_rows: int, columns: Sequence[object]
) -> tuple[list[Batch], pd.Series]:
    """Put merged parts on their trials, unless the table as a whole is at fault.

    Returns:
        The batches that the table reached, and the numbers of its rows `attached` and `skipped`.
    """
    if wrong := [part.first_other_arm for part in found if part.first_other_arm]:
        raise InputError(
            f"{sum(part.n_other_arm for part in found):,} of the outcomes table's rows name "
            f"another arm than the one assigned. {min(wrong)[1]}. Is it the right table? If some "
            "units were treated otherwise than assigned, leave the arm's columns out: outcomes "
            "then count for the arm that was assigned."
        )
    if n_rows and not found:
        raise InputError(f"None of the outcomes table's {n_rows:,} rows has an id in any batch.")
    _warn_of_unused(snapshot, columns)
    stored: dict[int, list[StoredPart]] = {}
    for part in found:
        index, place = part.slot
        parts = stored.setdefault(index, list(snapshot.batch(index).stored["pieces"]))
        parts[place] = part.stored or parts[place]
    batches = [snapshot.batch(index).updated(pieces=parts) for index, parts in stored.items()]
    n_attached = sum(part.n_rows for part in found)
    return batches, pd.Series({"attached": n_attached, "skipped": n_rows - n_attached})


def _warn_of_unused(snapshot: Snapshot, columns: Sequence[object]) -> None:
    def unused(known: list[str]) -> list[str]:
        if set(columns) <= set(known):
            return []
        labels = pd.DataFrame(columns=[str(label) for label in columns])
        return [n for n in respelled(labels, known) if n not in known and not is_saved_index(n)]

    known = [*OUTPUT_COLUMNS, *snapshot.arms.table, *snapshot.experiment.metrics]
    if unused(known) and (names := unused([*known, *all_parts(snapshot)[-1].units])):
        warnings.warn(
            f"These columns of the outcomes table are not metrics, and were not stored: {names}. "
            f"To keep one, call configure_tracking_metrics([{names[0]!r}]) and attach it again.",
            stacklevel=6,
        )
