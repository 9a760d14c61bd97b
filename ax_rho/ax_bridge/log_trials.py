"""Each batch of a log becomes a batch trial like any other."""

import json
import re
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from ax.core.batch_trial import BatchTrial
from ax.core.experiment import Experiment
from ax.core.generator_run import GeneratorRun

from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.batch import outcomes
from ax_rho.batch.attach import log_rows as log
from ax_rho.batch.attach.log_rows import LogColumns, LogRows, Placement
from ax_rho.batch.outcomes import Missing
from ax_rho.batch.partitioned.survey import survey
from ax_rho.batch.partitioned.table import Table, count_parts, with_categories
from ax_rho.batch.partitioned.units import require_distinct_ids
from ax_rho.data import workers
from ax_rho.data.batches import ASSIGNED, FORMAT, KEY, Batch, StoredBatch, StoredPart
from ax_rho.data.settings import ArmSelector, Settings
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.data.tables.batch_labels import batch_numbers, times_of
from ax_rho.data.tables.frames import UNIT_ID, as_text, columns_of
from ax_rho.data.waiting import expected_metrics
from ax_rho.errors import InputError

# A finished log with no more gaps than this in a batch is not waiting for them.
STRAY_GAPS = 0.01


@dataclass(frozen=True)
class _Log:
    cells: pd.DataFrame  # from `log.totals`
    strata: pd.DataFrame  # from `log.stratum_counts`
    to_encode: pd.DataFrame
    pack: Callable[[Snapshot, Mapping[Any, Placement]], list[dict[int, StoredPart]]]


@dataclass(frozen=True, eq=False)
class _Arriving:
    """One of the log's batches."""

    label: Any
    cells: pd.DataFrame
    entry: dict[str, Any]  # what is stored about its origin
    namesakes: list[Batch]
    attached_as: Batch | None  # so that a job that is run again adds nothing

    @classmethod
    def of(
        cls, snapshot: Snapshot, columns: LogColumns, cells: pd.DataFrame, n_tests: int
    ) -> "_Arriving":
        entry = _entry(snapshot, columns, cells, n_tests)

        def is_namesake(batch: Batch) -> bool:
            if (name := _label_of(batch)) is None:  # Our own log, given back to its experiment.
                return columns.batch == "trial_index" and entry["batch"] == str(batch.index)
            return log.ONE_BATCH in (name, entry["batch"]) or _day(name) == _day(entry["batch"])

        namesakes = list(filter(is_namesake, snapshot.batches))
        same = (b for b in namesakes if b.stored.get("log", {}).get("units") == entry["units"])
        earlier = next(same, None)
        if earlier is not None and earlier.stored["log"]["outcomes"] != entry["outcomes"]:
            raise InputError(
                f"The units of {entry['batch']!r} are already trial {earlier.index}, with other "
                "outcomes. Add to those with attach_outcomes, or mark that trial failed first. "
                "If this is a later batch, give it a name of its own in a batch column."
            )
        return cls(cells["label"].iloc[0], cells, entry, namesakes, earlier)


def _label_of(batch: Batch) -> str | None:
    return batch.stored.get("log", {}).get("batch")


def _day(label: str) -> str:
    """A date's label is the same whether it came as text or as a time."""
    return label.removesuffix(" 00:00:00")


def attach_log(
    experiment: Experiment,
    table: Any,
    *,
    fixed_shares: bool,
    probabilities: Mapping[ArmSelector, str],
    missing: Missing | Mapping[str, Missing] | None,
    keep: Sequence[str] | None,
    cluster: str | None,
    strata: Sequence[str],
) -> pd.DataFrame:
    """See `BatchClient.attach_log`."""
    snapshot = snapshot_of(experiment)
    _ = snapshot.goals  # Refuses an experiment that has no objective yet.
    design = Settings(cluster=cluster, strata=(strata,) if isinstance(strata, str) else (*strata,))
    settings = replace(snapshot.settings, cluster=cluster or snapshot.settings.cluster)
    snapshot, is_dask = replace(snapshot, settings=settings), workers.is_dask(table)
    labels = list(table.columns) if is_dask else columns_of(table, "The log")
    columns = LogColumns.of(snapshot, labels, keep, probabilities, fixed_shares, design.strata)
    found = (_read_dask if is_dask else _read)(snapshot, columns, table)
    if len(cells := found.cells) == 0:
        raise InputError("The log has no rows.")
    log.require_few_batches(cells["label"], columns)
    outcomes.stop_accepting_units(snapshot)
    arms = [json.loads(text) for text in cells["arm"].unique()]
    snapshot = replace(snapshot_of(experiment, extra_arms=arms), settings=settings)

    order = batch_numbers(cells["label"].rename(columns.batch))
    batches = [
        _Arriving.of(snapshot, columns, rows, len(cells))
        for _, rows in cells.groupby([order, cells["label"]], observed=True)
    ]
    new = [batch for batch in batches if batch.attached_as is None]
    queue = _in_order_of_time(snapshot, new)
    index_of = {item: snapshot.next_index + position for position, item in enumerate(queue)}
    places = {b.label: _placement(snapshot, b, found.strata, index_of[b]) for b in new}
    snapshot = snapshot.enrolling(found.to_encode) if new else snapshot
    parts = found.pack(snapshot, places) if new else []
    for item, index in index_of.items():
        if isinstance(item, Batch):
            _move_to_the_end(snapshot, item)
        else:
            pieces = [stored[index] for stored in parts if index in stored]
            _add_trial(snapshot, places[item.label].shares, _stored(snapshot, item.entry, pieces))

    snapshot = snapshot_of(experiment)
    for item, index in index_of.items():
        if isinstance(item, Batch):
            outcomes.publish(snapshot, snapshot.batch(index))
        else:
            _finish(snapshot, snapshot.batch(index), columns, item.cells, missing)
    report = []
    for batch in batches:
        holder = batch.attached_as or batch
        index = index_of[holder] if holder in index_of else cast(Batch, holder).index
        warning = " ".join(batch.entry["warnings"])
        report.append((batch.label, index, int(batch.cells["n"].sum()), warning))
    summary = pd.DataFrame(report, columns=["batch", "trial_index", "n_units", "warning"])
    if flagged := [text for text in summary["warning"] if text]:
        more = f" So it is in {len(flagged) - 1} more batches." * (len(flagged) > 1)
        warnings.warn(flagged[0] + more, stacklevel=4)
    return summary


def _read(snapshot: Snapshot, columns: LogColumns, table: Any) -> _Log:
    rows = LogRows.of(snapshot, columns, table)
    return _Log(
        log.combined([log.totals(snapshot, columns, rows)]),
        log.stratum_counts(columns, rows),
        rows.frame,
        lambda snapshot, places: [log.packed(snapshot, columns, rows, places)],
    )


def _read_dask(snapshot: Snapshot, columns: LogColumns, frame: Any) -> _Log:
    """Workers total the partitions, and then store them, with each person and cluster whole."""
    if "rows" not in snapshot.properties:
        raise InputError("A Dask table's rows are kept in Parquet: call store_rows_in first.")
    table = Table.of(frame, columns.names, "The log")
    found, cluster = survey(snapshot, table), snapshot.settings.cluster
    categories = table.categories
    column, n_buckets = cluster or UNIT_ID, count_parts(found.n_rows, len(columns.names))

    def total(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        rows = LogRows.of(snapshot, columns, frame)
        return log.totals(snapshot, columns, rows), log.stratum_counts(columns, rows)

    def pack(snapshot: Snapshot, places: Mapping[Any, Placement]) -> list[dict[int, StoredPart]]:
        def store(bucket: int, rows: pd.DataFrame) -> dict[int, StoredPart]:
            rows = with_categories(rows.sort_index(kind="stable"), categories)
            checked = LogRows.of(snapshot, columns, rows)
            parts = log.packed(snapshot, columns, checked, places, bucket)
            return {index: part | {"partition": {}} for index, part in parts.items()}

        buckets = table.by_key(column, n_buckets) if column in table.empty else table.parts
        tasks = list(map(workers.shipped(store), range(len(buckets)), buckets))
        checks = []
        if cluster is not None and UNIT_ID in table.empty:
            checks = require_distinct_ids(table, n_buckets, columns.batch)
        return workers.compute([tasks, checks])[0]

    tasks = list(map(workers.shipped(total), table.parts))
    cells, strata = zip(*workers.compute(tasks), strict=True)
    return _Log(log.combined(cells), pd.concat(strata), found.outline, pack)


def _entry(snapshot: Snapshot, columns: LogColumns, cells: pd.DataFrame, n_tests: int) -> dict:
    """What is kept about a batch's origin: its design, checksums, and any warning."""
    cells = cells.sort_values("arm")

    def checksum(*names: str) -> int:
        return zlib.crc32(cells[["arm", *names]].to_csv(index=False).encode())

    # Without ids, only the outcomes tell one batch from another of the same shape.
    anonymous = [f"what {columns.metrics[0]}"] * (UNIT_ID not in columns.stored)
    return {
        "batch": as_text(cells["label"].iloc[0]),
        "cluster": snapshot.settings.cluster,
        "strata": columns.strata,
        "units": checksum("n", "who", *anonymous),
        "outcomes": checksum(*(f"what {name}" for name in columns.metrics)),
        "warnings": list(filter(None, [log.contradiction(snapshot, cells, n_tests)])),
    }


def _in_order_of_time(snapshot: Snapshot, new: list[_Arriving]) -> list[_Arriving | Batch]:
    """The trials to add: the new batches, and any of an earlier upload that must follow them."""
    earlier = [batch for batch in snapshot.batches if _label_of(batch) not in (None, log.ONE_BATCH)]
    labels = [*map(_label_of, earlier), *(batch.entry["batch"] for batch in new)]
    if not (new and earlier) or (times := times_of(labels)) is None:  # type: ignore[arg-type]
        return list(new)
    time_of: dict[Any, tuple] = dict(zip([*earlier, *new], times, strict=True))
    # Batches 1, 2, 3 and then 1, 2 of other people have been counted afresh; dates never are.
    if any(batch.namesakes and not re.search(r"\d{4}", batch.entry["batch"]) for batch in new):
        return list(new)
    oldest = min(new, key=time_of.__getitem__)
    if not (later := [batch for batch in earlier if time_of[batch] > time_of[oldest]]):
        return list(new)
    moved = [batch for batch in snapshot.batches if batch.index >= later[0].index]
    if fixed := [batch for batch in moved if batch not in time_of]:
        raise InputError(
            f"The batch {oldest.entry['batch']!r} is older than {_label_of(later[0])!r}, which is "
            f"trial {later[0].index}, and trial {fixed[0].index} has followed that one. Give the "
            "older rows to the strategy as history=, or start again with the whole log."
        )
    return sorted([*moved, *new], key=time_of.__getitem__)


def _move_to_the_end(snapshot: Snapshot, batch: Batch) -> None:
    """Trials run in order of time, and Ax cannot number them anew. The old one is left empty."""
    shares = np.zeros(len(snapshot.arms))
    for arm, weight in cast(BatchTrial, batch.trial).arm_weights.items():
        shares[snapshot.arms.index(arm.parameters)] = weight
    stored = _stored(snapshot, batch.stored["log"], batch.stored["pieces"])
    stored["closed"] = batch.stored["closed"]
    trial = _add_trial(snapshot, shares, stored)
    for name in batch.abandoned_arms:
        trial.mark_arm_abandoned(name)
    batch.trial.mark_abandoned(f"Its batch is now trial {trial.index}.", unsafe=True)
    del batch.trial.run_metadata[KEY]


def _placement(
    snapshot: Snapshot, batch: _Arriving, strata: pd.DataFrame, trial_index: int
) -> Placement:
    cells, n_arms = batch.cells, len(snapshot.arms)
    shares, fixed = cells["n"] / cells["n"].sum(), "inverse" not in cells
    if not fixed and log.is_fixed(cells):
        stated = cells["n"] / cells["inverse"]
        if fixed := abs(stated.sum() - 1) < 1e-6:
            shares = stated
    position = {text: snapshot.arms.index(json.loads(text)) for text in cells["arm"]}
    by_arm, by_stratum = np.zeros(n_arms), None
    by_arm[list(position.values())] = shares
    if len(strata):
        counts = strata[strata["label"] == batch.label].groupby(["stratum", "arm"])["n"].sum()
        table = counts.unstack(fill_value=0).rename(columns=position)
        by_stratum = table.div(table.sum(axis=1), axis=0).reindex(columns=range(n_arms)).fillna(0.0)
    return Placement(trial_index, by_arm, bool(fixed), by_stratum, batch.namesakes)


def _stored(snapshot: Snapshot, entry: dict, parts: list[StoredPart]) -> StoredBatch:
    return {
        "crc32": 0,
        "format": FORMAT,
        "arms": json.dumps(snapshot.arms.parameters),
        "encoding": codec.dumps(snapshot.encoding),
        "policy": "",
        "memory": None,
        "unprotected_share": 1.0 * any(not limit.known for limit in snapshot.goals.constraints),
        "accepting_units": False,
        "closed": [],
        "log": entry,
        "pieces": parts,
    }


def _add_trial(snapshot: Snapshot, shares: np.ndarray, stored: StoredBatch) -> BatchTrial:
    experiment, given = snapshot.experiment, np.flatnonzero(shares).tolist()
    run = GeneratorRun(
        arms=[snapshot.arms.ax_arm(position, experiment) for position in given],
        weights=shares[given].tolist(),
        generator_key="Log",
        gen_metadata={ASSIGNED: stored["pieces"][0]["token"]},
    )
    trial = experiment.new_batch_trial(generator_runs=[run])
    trial.update_run_metadata({KEY: stored | {"crc32": Batch.checksum(stored)}})
    trial.mark_running(no_runner_required=True)
    return trial


def _finish(
    snapshot: Snapshot,
    batch: Batch,
    columns: LogColumns,
    cells: pd.DataFrame,
    missing: Missing | Mapping[str, Missing] | None,
) -> None:
    """Close the metrics whose gaps are explained or stray; the others wait, as in any batch."""
    meanings: dict[str, Missing] = dict.fromkeys(expected_metrics(snapshot, batch), "wait")
    for name in columns.metrics:
        stray = cells[f"missing {name}"].sum() <= STRAY_GAPS * cells["n"].sum()
        if isinstance(missing, str):
            meanings[name] = missing
        elif stray or np.any(cells.get(f"closed {name}", 0)):
            meanings[name] = "unknown"
    outcomes.close(
        snapshot, batch, meanings | dict(missing if isinstance(missing, Mapping) else {})
    )
