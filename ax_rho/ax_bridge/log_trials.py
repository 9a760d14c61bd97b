"""Each batch of a log becomes a batch trial like any other."""

import json
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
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
from ax_rho.data.old_rows import batch_numbers
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import UNIT_ID, as_pandas, as_text
from ax_rho.data.waiting import expected_metrics
from ax_rho.errors import InputError

# A finished log with no more gaps than this in a batch is not waiting for them.
STRAY_GAPS = 0.01


@dataclass(frozen=True)
class _Log:
    cells: pd.DataFrame  # from `log.totals`
    to_encode: pd.DataFrame
    pack: Callable[[Snapshot, Mapping[Any, Placement]], list[dict[int, StoredPart]]]


def attach_log(
    experiment: Experiment,
    table: Any,
    *,
    fixed_shares: bool,
    probabilities: Mapping[ArmSelector, str],
    missing: Missing | Mapping[str, Missing] | None,
    keep: Sequence[str] | None,
) -> pd.DataFrame:
    """See `BatchClient.attach_log`."""
    snapshot = snapshot_of(experiment)
    _ = snapshot.goals  # Refuses an experiment that has no objective yet.
    table = table if workers.is_dask(table) else as_pandas(table, "The log")
    columns = LogColumns.of(snapshot, list(table.columns), keep, probabilities, fixed_shares)
    found = (_read_dask if workers.is_dask(table) else _read)(snapshot, columns, table)
    if len(cells := found.cells) == 0:
        raise InputError("The log has no rows.")
    log.require_few_batches(cells["label"], columns)
    outcomes.stop_accepting_units(snapshot)
    arms = [json.loads(text) for text in cells["arm"].unique()]
    snapshot = snapshot_of(experiment, extra_arms=arms).enrolling(found.to_encode)

    order = batch_numbers(cells["label"])
    batches = [rows for _, rows in cells.groupby([order, cells["label"]], observed=True)]
    places: dict[Any, Placement] = {}
    entries, report = {}, []
    for rows in batches:
        label, entry = rows["label"].iloc[0], _entry(snapshot, columns, rows, len(cells))
        if (index := _attached_before(snapshot, entry)) is None:
            index = snapshot.next_index + len(places)
            places[label], entries[index] = _placement(snapshot, rows, index), (entry, rows)
        report.append((label, index, int(rows["n"].sum()), " ".join(entry["warnings"])))
    parts = found.pack(snapshot, places) if places else []
    for place in places.values():
        index = place.trial_index
        _add_trial(snapshot, place, entries[index][0], [p[index] for p in parts if index in p])

    snapshot = snapshot_of(experiment)
    for index, (_, rows) in entries.items():
        _finish(snapshot, snapshot.batch(index), columns, rows, missing)
    summary = pd.DataFrame(report, columns=["batch", "trial_index", "n_units", "warning"])
    if flagged := [text for text in summary["warning"] if text]:
        more = f" So it is in {len(flagged) - 1} more batches." * (len(flagged) > 1)
        warnings.warn(flagged[0] + more, stacklevel=4)
    return summary


def _read(snapshot: Snapshot, columns: LogColumns, table: pd.DataFrame) -> _Log:
    rows = LogRows.of(snapshot, columns, table)
    return _Log(
        log.combined([log.totals(snapshot, columns, rows)]),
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
    total = workers.shipped(
        lambda t: log.totals(snapshot, columns, LogRows.of(snapshot, columns, t))
    )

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

    return _Log(log.combined(workers.compute(list(map(total, table.parts)))), found.outline, pack)


def _entry(snapshot: Snapshot, columns: LogColumns, cells: pd.DataFrame, n_tests: int) -> dict:
    """What is kept about a batch's origin: checksums to know it again, and any warning."""
    cells = cells.sort_values("arm")

    def checksum(*names: str) -> int:
        return zlib.crc32(cells[["arm", *names]].to_csv(index=False).encode())

    # Without ids, only the outcomes tell one batch from another of the same shape.
    anonymous = [f"what {columns.metrics[0]}"] * (UNIT_ID not in columns.stored)
    return {
        "batch": as_text(cells["label"].iloc[0]),
        "units": checksum("n", "who", *anonymous),
        "outcomes": checksum(*(f"what {name}" for name in columns.metrics)),
        "warnings": list(filter(None, [log.contradiction(snapshot, cells, n_tests)])),
    }


def _attached_before(snapshot: Snapshot, entry: dict) -> int | None:
    """The trial that already holds a batch, so that a job that is run again adds nothing."""
    for batch in snapshot.batches:
        earlier = batch.stored.get("log", {})
        if all(earlier.get(name) == entry[name] for name in ("batch", "units")):
            if earlier["outcomes"] != entry["outcomes"]:
                raise InputError(
                    f"The units of {entry['batch']!r} are already trial {batch.index}, with other "
                    "outcomes. Add to those with attach_outcomes, or mark that trial failed "
                    "first. If this is a later batch, give it a name of its own in a batch column."
                )
            return batch.index
    return None


def _placement(snapshot: Snapshot, cells: pd.DataFrame, trial_index: int) -> Placement:
    shares, fixed = cells["n"] / cells["n"].sum(), "inverse" not in cells
    if not fixed and log.is_fixed(cells):
        stated = cells["n"] / cells["inverse"]
        if fixed := abs(stated.sum() - 1) < 1e-6:
            shares = stated
    by_arm = np.zeros(len(snapshot.arms))
    by_arm[[snapshot.arms.index(json.loads(text)) for text in cells["arm"]]] = shares
    return Placement(trial_index, by_arm, bool(fixed))


def _add_trial(snapshot: Snapshot, place: Placement, entry: dict, parts: list[StoredPart]) -> None:
    experiment, given = snapshot.experiment, np.flatnonzero(place.shares).tolist()
    run = GeneratorRun(
        arms=[snapshot.arms.ax_arm(position, experiment) for position in given],
        weights=place.shares[given].tolist(),
        generator_key="Log",
        gen_metadata={ASSIGNED: parts[0]["token"]},
    )
    stored: StoredBatch = {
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
    trial = experiment.new_batch_trial(generator_runs=[run])
    trial.update_run_metadata({KEY: stored | {"crc32": Batch.checksum(stored)}})
    trial.mark_running(no_runner_required=True)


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
